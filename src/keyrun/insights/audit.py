"""`runner audit`: who can run jobs for a repository, and whose code can reach them."""

import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from keyrun.forge import actions as github
from keyrun.forge.actions import Actions, repositories_in_scope
from keyrun.forge.actions_values import About, Runner
from keyrun.forge.github_login import Login
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.runners import Runners
from keyrun.insights.exposure import Finding, Severity, exposure
from keyrun.insights.runner_names import host_label, host_of, lasting_name
from keyrun.insights.values import Gap
from keyrun.insights.zizmor import lint
from keyrun.model.observer import Observer

_WORM = re.compile(r"sh[a4][i1l]?h[uv][l1][uv]d")
"""Shai-Hulud registers the machines that it infects as runners, named SHA1HULUD."""


class AuditedRunner(NamedTuple):
    name: str
    owner: str
    """The repository, or the organization that shares it."""
    status: str
    labels: tuple[str, ...]
    origin: Literal["keyrun", "unconfirmed", "other"]
    """`unconfirmed` is named as keyrun names them, but no heartbeat on the server lists it."""
    is_suspicious: bool


class AuditedRepo(NamedTuple):
    repo: str
    is_private: bool
    fork_approval: str | None
    pull_request_target: list[str]
    workflows: int


@dataclass(frozen=True)
class Audit:
    repos: list[AuditedRepo] = field(default_factory=list)
    runners: list[AuditedRunner] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """The gravest first."""
    missing: list[Gap] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return 1 if any(each.severity == "high" for each in self.findings) else 3 if self.missing else 0


def audit(login: Login, slug: str | None, heard_of: Collection[str] | None, observer: Observer, is_all: bool) -> Audit:
    """`heard_of` are the runners that a server's heartbeats list, if there is a server."""
    found, shared = Audit(), dict[str, list[Runner] | None]()
    with closing(login.open()) as api:
        names = repositories_in_scope(api, slug, is_all=is_all)
        for name in names:
            observer.preparing(f"reading {name}")
            try:
                _add(found, Actions(api, login.api_url, name), Runners(api, name), shared, heard_of)
            except ForgeError as error:
                if len(names) == 1:
                    raise
                found.missing.append(Gap(error.code, f"it is left out: {error.message}. {error.hint}", name))
            finally:
                observer.prepared(f"reading {name}")
    found.findings.sort(key=lambda each: get_args(Severity).index(each.severity))
    return found


def _add(
    found: Audit,
    actions: Actions,
    runners: Runners,
    shared: dict[str, list[Runner] | None],
    heard_of: Collection[str] | None,
) -> None:
    about = actions.about()
    owner, own = about.name.partition("/")[0], _listed(found, actions, about, is_shared=False)
    audited = [_audited(runner, about.name, heard_of) for runner in own or ()]
    if about.is_of_organization and owner not in shared:
        shared[owner] = _listed(found, actions, about, is_shared=True)
        audited += [_audited(runner, owner, heard_of) for runner in shared[owner] or ()]
    found.runners.extend(audited)
    found.findings.extend(finding for runner in audited for finding in _flags(runner))
    exposed = exposure(actions, runners, about, has_runners=own != [] or shared.get(owner, []) != [])
    linted, unread = lint(exposed.files, about.name)
    found.repos.append(
        AuditedRepo(
            about.name, about.is_private, exposed.fork_approval, exposed.pull_request_target, len(exposed.files)
        )
    )
    found.findings.extend([*exposed.findings, *linted])
    found.missing.extend([*exposed.missing, *unread])


def _listed(found: Audit, actions: Actions, about: About, *, is_shared: bool) -> list[Runner] | None:
    try:
        return actions.organization_runners() if is_shared else actions.runners()
    except Refused as refusal:
        if refusal.status == 401:
            raise
    gap = Gap("runners_not_listed", f"runners cannot be listed; that takes {github.ADMINISTRATION}", about.name)
    if is_shared:
        message = f"the organization's runners cannot be listed; that takes {github.ORGANIZATION_RUNNERS}"
        gap = Gap("organization_runners_not_listed", message, about.name)
    found.missing.append(gap)
    return None


def _audited(runner: Runner, owner: str, heard_of: Collection[str] | None) -> AuditedRunner:
    spelled = (re.sub(r"[^a-z0-9]", "", text.lower()) for text in (runner.name, *runner.labels))
    host = host_of(runner.name)
    is_ours = host and not runner.is_of_organization and host_label(host) in map(str.lower, runner.labels)
    is_heard = heard_of is None or lasting_name(runner.name) in heard_of
    origin: Literal["keyrun", "unconfirmed", "other"] = (
        "other" if not is_ours else "keyrun" if is_heard else "unconfirmed"
    )
    return AuditedRunner(runner.name, owner, runner.status, runner.labels, origin, any(map(_WORM.search, spelled)))


def _flags(runner: AuditedRunner) -> Iterator[Finding]:
    if runner.is_suspicious:
        message = (
            f"{runner.name} is named like the runners that the Shai-Hulud worm registers. Remove it, take its machine "
            "for compromised, and replace every token and secret that it could reach."
        )
        yield Finding("suspicious_runner", "high", message, runner.owner)
    elif runner.origin == "unconfirmed":
        message = f"{runner.name} is named as keyrun's are, but no machine's heartbeat lists it. Check whose it is."
        yield Finding("unconfirmed_runner", "medium", message, runner.owner)
    elif runner.origin == "other":
        message = f"keyrun did not set up {runner.name}. Check that you know its machine, and what jobs leave on it."
        yield Finding("unknown_runner", "medium", message, runner.owner)
