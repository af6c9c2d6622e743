"""When a pull request's checks have ended: its clusters, and waking its author if the fault is theirs."""

from keyrun.ci import policy
from keyrun.ci.hub import Hub
from keyrun.ci.markdown import code, described, fenced
from keyrun.ci.mirror import Mirror
from keyrun.ci.notices import clusters, telling
from keyrun.ci.notices.rows import NOTICES, Member, Notice
from keyrun.ci.questions import failures_of, served_failures
from keyrun.ci.repositories import run_page
from keyrun.ci.rows import CHANGES, Change, Repo, RunRow
from keyrun.ci.runs import latest_runs
from keyrun.ci.session import open_session
from keyrun.ci.sources import tested_repo
from keyrun.ci.values import RunError, ServerFailures
from keyrun.ci.verified import breakages, own_pulls
from keyrun.local.selection import Selected
from keyrun.model.errors import DefinitionError, UsageError
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.plain import plain
from keyrun.model.results import UNFINISHED

_SHOWN, _SENT = 5, 20


def judge(hub: Hub, change_id: str) -> None:
    change = CHANGES.get(hub.db, change_id)
    repo, runs = tested_repo(hub, change.repository), latest_runs(hub, change)
    if not (repo and change.is_current):
        return
    if culprit := own_pulls.reverted(hub, change):
        hub.wakes.wake("revert", culprit.id)
    if any(run.status in UNFINISHED and run.request.kind == "check" for run in runs):
        return
    failed = [run for run in runs if run.status == "FAILED"]
    found = served_failures(hub, failed, change.pull_request) if failed else None
    members = clusters.members_of(change, found) if found else []
    is_searched = (
        repo.automation.verifies and change.tier == "shared" and policy.is_protected(repo, change.target or "")
    )
    old = [
        (run, each)
        for run in failed
        if is_searched and found and found.pre_existing
        for each in failures_of(hub, [run]).pre_existing
    ]
    error = next((run.error for run in failed if change.tier == "shared" and _is_its_own(hub, repo, change, run)), None)
    with hub.db.transaction():
        clusters.record(hub, change, members)
        for run, failure in old:
            breakages.note_pre_existing(hub, repo, change, run, failure)
        # What a stranger's code prints is not repeated under the server's name.
        if found and change.tier == "shared" and not culprit and not repo.automation.shadow:
            _tell_author(hub, repo, change, failed[0], found, members, error)
        hub.wakes.wake("recheck", f"{repo.name} {change.target}")


def _tell_author(
    hub: Hub,
    repo: Repo,
    change: Change,
    run: RunRow,
    found: ServerFailures,
    members: list[Member],
    error: RunError | None,
) -> None:
    own = [each for each in found.failures if each.verdict == "code"]
    if not (own or error or found.failed_elsewhere):
        return None
    parts = [fenced(f"{error.message}\n{error.hint}")] if error else []
    parts += [
        *map(described, own[:_SHOWN]),
        *(f"{code(name)} failed, in another system." for name in found.failed_elsewhere),
    ]
    lists = {name: plain(getattr(found, name)[:_SENT]) for name in ("failures", "pre_existing", "flaky", "clusters")}
    about = {"commit": change.commit_id, "branch": change.branch, "run": run.id, "result": plain(found) | lists}
    pull, limit = change.pull_request, repo.automation.rounds
    notice = Notice(
        repo.name, "", "check_failed", f"A check of pull request {pull} in {repo.name} has failed.", run_page(hub, run),
        "\n\n".join(parts), about, change.author, pull, change.id,
    )  # fmt: skip
    series = f"failed {pull} {_last_pass(hub, change)} "
    if change.lane != "agents":  # a person is told of each new failure, and not of each push
        kinds = [
            sorted(each.cluster for each in members if not each.is_pre_existing),
            error and error.code,
            found.failed_elsewhere,
        ]
        return telling.tell(hub, notice._replace(key=f"person {series}{digest_of(canonical_json(kinds))}"))
    earlier = [each.key for each in NOTICES.select(hub.db, "repository = ? AND key LIKE ?", repo.name, f"{series}%")]
    if (key := f"{series}{change.commit_id}") in earlier:
        return None
    if len(earlier) >= limit:
        text = f"Pull request {pull} in {repo.name} still fails after {limit} rounds. "
        text += "Its agent is not woken again: it needs a person."
        return telling.tell(
            hub, notice._replace(key=f"stuck {series}", event="needs_person", text=text, recipient=None)
        )
    rounds = {"round": len(earlier) + 1, "rounds": limit}
    notice = notice._replace(
        key=key, text=f"{notice.text} This is round {len(earlier) + 1} of {limit}.", data=about | rounds
    )
    return telling.tell(hub, notice, change.agents)


def _is_its_own(hub: Hub, repo: Repo, change: Change, run: RunRow) -> bool:
    """Definitions that are broken on the target are broken alike in every pull request."""
    if not run.error or run.error.exit_status != 2:
        return False
    if change.tested and change.base:
        Mirror(hub, repo, is_patient=False).ensure(change)
        with open_session(hub, repo, change) as session:
            try:
                Selected(session, run.targets, change.base, None)
            except DefinitionError as there:
                return (there.message, there.at and there.at.path) != (run.error.message, run.error.path)
            except UsageError:  # such as a check that is new
                return True
    return True


def _last_pass(hub: Hub, change: Change) -> int:
    condition = "repository = ? AND ref = ? AND number < ? ORDER BY number DESC"
    for earlier in CHANGES.select(hub.db, condition, change.repository, change.ref, change.number):
        if (runs := latest_runs(hub, earlier)) and all(run.status == "PASSED" for run in runs):
            return earlier.number
    return 0
