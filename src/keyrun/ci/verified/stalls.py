"""What keeps a branch from being verified when no commit is to blame: another try, or else the team is told."""

from keyrun.ci.hub import Hub
from keyrun.ci.markdown import code
from keyrun.ci.notices import telling
from keyrun.ci.notices.rows import Notice
from keyrun.ci.rows import Change, RunRow
from keyrun.ci.runs import latest_runs, run_again
from keyrun.ci.verified import moving, proof
from keyrun.ci.verified.rows import BREAKAGES
from keyrun.model.results import UNFINISHED
from keyrun.store.history import History

_TRIES = 3


def look_at(hub: Hub, change: Change) -> None:
    """In a transaction. Only the head counts, for which no later commit can stand in."""
    since = moving.state_of(hub, change.repository, change.branch).change
    for run in latest_runs(hub, change) if change.is_current else ():
        key, why = run.id, None
        if run.status in (*UNFINISHED, "CANCELED"):
            continue
        if run.request.kind == "external":
            key = f"{run.check_name} {since}"
            why = (
                f'the check "{run.check_name}" has failed'
                if run.status == "FAILED" and run.check_name in change.required
                else None
            )
        elif run.error and (run.error.exit_status != 3 or not change.tested):
            key, why = f"{run.error.code} {run.error.path} {since}", run.error.message
        elif run.error or _is_excused(hub, change, run):
            why = try_again(hub, change, run)
        elif run.status == "FAILED" and not (run.counts or {}).get("failed"):
            key, why = f"{run.check_name} {since}", proof.lack_in(hub, run)
        if why:
            alert(hub, change.repository, change.branch, key, why)


def try_again(hub: Hub, change: Change, run: RunRow) -> str | None:
    """Returns why not."""
    tasks = History(hub.db, bool).tasks(run.record, with_hits=False).values()
    if any(reason[:2] == ("uncached", "open") for task in tasks for reason in task.reasons):
        return f"{run.id} should be run again, but its open tasks are not run unasked"
    tries = hub.db.value("SELECT count(*) FROM runs WHERE change = ? AND check_name = ?", change.id, run.check_name)
    if tries >= _TRIES:
        return f'the check "{run.check_name}" has been tried {tries} times, last in {run.id}'
    run_again(hub, change, run)
    return None


def alert(hub: Hub, repository: str, branch: str, key: str, why: str, more: str = "") -> None:
    text, url = f"A protected branch of {repository} is red, and needs a person.", moving.page_of(hub, repository)
    about = {"branch": branch, "why": why}
    telling.tell(
        hub, Notice(repository, f"red {branch} {key}", "branch_red", text, url, f"{code(why)}\n\n{more}", about)
    )


def _is_excused(hub: Hub, change: Change, run: RunRow) -> bool:
    """By a flake, the machine, or a result that has been revoked."""
    if run.status == "PASSED":
        return proof.lack_in(hub, run) is not None
    own = BREAKAGES.select(
        hub.db, "repository = ? AND branch = ? AND run = ?", change.repository, change.branch, run.id
    )
    verdicts = hub.db.column("SELECT verdict FROM run_tasks WHERE run = ? AND status = 'FAILED'", run.number)
    said = {*(each.state for each in own), *verdicts}
    return "searching" not in said and not said.isdisjoint(("flaky", "machine"))
