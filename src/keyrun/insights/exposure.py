"""How an outsider's code could reach a repository's own runners."""

from contextlib import suppress
from typing import Literal, NamedTuple

from keyrun.forge import actions as github
from keyrun.forge.actions import Actions
from keyrun.forge.actions_values import About
from keyrun.forge.http import Refused
from keyrun.forge.runners import Runners
from keyrun.insights.definitions import Definitions
from keyrun.insights.records import Facts, WorkflowFile
from keyrun.insights.sync import workflow_files
from keyrun.insights.values import Gap

Severity = Literal["high", "medium", "low", "informational"]
ALL_NEED_APPROVAL, NO_FORKS, NO_APPROVAL = "all_external_contributors", "forks_do_not_run", "none"


class Finding(NamedTuple):
    code: str
    severity: Severity
    message: str
    repo: str
    path: str | None = None
    line: int | None = None
    url: str | None = None


class Exposure(NamedTuple):
    fork_approval: str | None
    pull_request_target: list[str]
    files: tuple[WorkflowFile, ...]
    findings: list[Finding]
    missing: list[Gap]


def exposure(actions: Actions, runners: Runners, about: About, *, has_runners: bool) -> Exposure:
    findings, gaps = [], []
    if (approval := _fork_approval(actions, runners, about)) is None:
        message = f"whether forks' pull requests need approval cannot be read; that takes {github.ADMINISTRATION}"
        gaps.append(Gap("fork_approval_not_read", message))
    elif approval not in (ALL_NEED_APPROVAL, NO_FORKS):
        message = (
            f"not all outside contributors need approval (it is {approval}), so a fork's pull request can run code on "
            "any own runner. Require it under Settings, Actions, General."
        )
        severity: Severity = "low" if not has_runners else "medium" if about.is_private else "high"
        findings.append(Finding("fork_approval", severity, message, about.name, url=f"{about.url}/settings/actions"))
    files: tuple[WorkflowFile, ...] = ()
    try:
        files = workflow_files(actions, Facts(about))
    except Refused:
        gaps.append(Gap("workflows_not_read", f"no workflow file can be read; that takes {github.CONTENTS}"))
    definitions = Definitions(Facts(about, files=files))
    targets = [each for each in definitions.workflows.by_path.values() if "pull_request_target" in each.triggers]
    message = "pull_request_target starts it for any fork, with secrets and no approval. It must run no fork's code."
    findings += [Finding("pull_request_target", "medium", message, about.name, *each.node["on"].at) for each in targets]
    gaps = [gap._replace(repo=about.name) for gap in (*gaps, *definitions.problems())]
    return Exposure(approval, [each.path for each in targets], files, findings, gaps)


def _fork_approval(actions: Actions, runners: Runners, about: About) -> str | None:
    """A private repository has a setting of its own."""
    if about.is_private:
        with suppress(Refused):
            may_run, need_approval = runners.private_forks()
            return NO_FORKS if not may_run else ALL_NEED_APPROVAL if need_approval else NO_APPROVAL
    with suppress(Refused):
        return actions.fork_approval()
    return None
