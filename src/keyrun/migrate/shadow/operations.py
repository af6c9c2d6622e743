"""Starting, reading, annotating and stopping a repository's shadow."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.ci import insights, policy, repositories, repository_setup
from keyrun.ci.endings import wake_report
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, Repo
from keyrun.db.table import Table
from keyrun.insights import settings as cost_settings
from keyrun.insights.values import MAX_DAYS, Scope
from keyrun.insights.window import Window
from keyrun.migrate.shadow import comparing, sides
from keyrun.migrate.shadow.values import COMMITS, DAYS, Difference, Shadow, Side
from keyrun.model.errors import UsageError
from keyrun.model.times import DAY_S, timestamp
from keyrun.model.wording import counted

_MAX_LISTED, _MOST_UNTESTED = 200, 0.05
_HIDES_COMMITS = ("not_synced", "runs_not_read")
_EARLIER_S = 600
"""Actions may have begun on a commit before keyrun saw it."""
_KEEP_NOTE = """INSERT INTO shadow_notes VALUES (?, ?, ?, ?, ?) ON CONFLICT (repository, commit_id, verdicts)
                DO UPDATE SET note = excluded.note, author = excluded.author"""


class _Row(NamedTuple):
    repository: str
    started_at: float
    days: int = DAYS
    commits: int = COMMITS
    ignored: tuple[str, ...] = ()
    stopped_at: float | None = None


_SHADOWS = Table("shadows", _Row, "repository")


def shadowed(hub: Hub, caller: Caller) -> list[str]:
    known = set(hub.db.column("SELECT repository FROM shadows"))
    return [repo.name for repo in insights.on_github(hub, caller) if repo.name in known]


def configure(
    hub: Hub,
    caller: Caller,
    name: str | None,
    *,
    is_running: bool | None,
    days: int | None,
    commits: int | None,
    ignored: Sequence[str] | None,
) -> Shadow:
    """Starting one that has been stopped starts the count again."""
    repo = _find(hub, caller, name)
    with hub.db.transaction():
        if is_running and not _SHADOWS.first(hub.db, "repository = ?", repo.name):
            _SHADOWS.insert(hub.db, _Row(repo.name, time.time()))
        row = _row_of(hub, repo)
        if is_running and row.stopped_at:
            row = row._replace(started_at=time.time(), stopped_at=None)
        elif is_running is False:
            row = row._replace(stopped_at=row.stopped_at or time.time())
        given = {"days": days, "commits": commits, "ignored": None if ignored is None else tuple(filter(None, ignored))}
        changed = row._asdict() | {field: value for field, value in given.items() if value is not None}
        _SHADOWS.update(hub.db, repo.name, **changed)
        note(
            hub.db, caller, "shadow.set", ", ".join(f"{field} = {value}" for field, value in changed.items()), repo.name
        )
        if repo.automation.shadow != (row.stopped_at is None):
            repository_setup.configure(hub, caller, repo.name, {"shadow": row.stopped_at is None})
            # Open pull requests need the check that is about to be required.
            for change in CHANGES.select(
                hub.db, "repository = ? AND is_current = 1 AND kind = 'pull_request'", repo.name
            ):
                wake_report(hub, change)
    if is_running and repo.is_insights_only:
        repository_setup.start_running_tasks(hub, repo)
    return show(hub, caller, repo.name)


def explain(hub: Hub, caller: Caller, name: str | None, commit: str, text: str) -> Shadow:
    """A note holds for the verdicts that it was written about."""
    if caller.role == "agent":
        raise Forbidden(
            "a difference is explained by a person, and this is an agent's token", "Ask a member of the team."
        )
    repo = _find(hub, caller, name)
    found = [each for each in _compared(hub, repo).differences if each.commit.startswith(commit.lower())]
    if len({each.commit for each in found}) != 1:
        problem = f'"{commit}" is the start of several commits' if found else f'no commit "{commit}" has a difference'
        raise UsageError("unknown_revision", problem, "`keyrun migrate shadow` lists them.")
    with hub.db.transaction():
        for each in found:
            hub.db.execute(
                _KEEP_NOTE, (repo.name, each.commit, _verdicts(each.actions, each.keyrun), text, caller.name)
            )
        note(hub.db, caller, "shadow.explain", f"{found[0].commit}: {text}", repo.name)
    return show(hub, caller, repo.name)


def show(hub: Hub, caller: Caller, name: str | None, *, refresh: bool = False) -> Shadow:
    repo = _find(hub, caller, name)
    if refresh:
        days = min(MAX_DAYS, int((time.time() - _row_of(hub, repo).started_at) / DAY_S) + 1)
        insights.refresh(hub, caller, Scope(repo.name, False, days))
    found = _compared(hub, repo)
    del found.differences[_MAX_LISTED:]
    return found


def _find(hub: Hub, caller: Caller, name: str | None) -> Repo:
    if any(each.name == name and each.forge != "github" for each in repositories.visible(hub, caller)):
        hint = "Add it by its address on GitHub, with a token or an App."
        raise UsageError("unknown_repository", f"{name} is not on GitHub, so it has no Actions to compare with", hint)
    return insights.find_on_github(hub, caller, name)


def _row_of(hub: Hub, repo: Repo) -> _Row:
    if row := _SHADOWS.first(hub.db, "repository = ?", repo.name):
        return row
    raise UsageError(
        "no_shadow", f"no shadow of {repo.name} has been started", "Have an admin run `keyrun migrate shadow --start`."
    )


def _compared(hub: Hub, repo: Repo) -> Shadow:
    row, now, settings = _row_of(hub, repo), time.time(), cost_settings.show(hub.db).settings
    since = max(row.started_at, now - MAX_DAYS * DAY_S)
    window = Window(hub.db, insights.watched(repo), settings, since - _EARLIER_S, now)
    on_actions = sides.OnActions(window, settings, row.ignored, partial(policy.is_protected, repo))
    on_keyrun = {
        subject: each
        for subject, each in sides.on_keyrun(hub.db, repo.name, since).items()
        if each[0].started_at <= (row.stopped_at or now)
    }
    query = "SELECT commit_id, verdicts, note, author FROM shadow_notes WHERE repository = ?"
    notes = {(commit, verdicts): rest for commit, verdicts, *rest in hub.db.execute(query, (repo.name,))}
    differences, tested, compared = [], [], set()
    for (commit, occasion), (keyrun, pull) in on_keyrun.items():
        if not (actions := on_actions.sides.get((commit, occasion))) or actions.verdict == "canceled":
            continue
        compared.add(commit)
        tested += [(commit, actions, keyrun)] * comparing.both_tested(actions, keyrun)
        if comparing.outcome(actions) != comparing.outcome(keyrun):
            why = comparing.own_explanation(actions, keyrun)
            difference = Difference(commit, occasion, pull, actions, keyrun, *(why or (None, None)))
            if written := notes.get((commit, _verdicts(actions, keyrun))):
                difference = difference._replace(explained_by="note", explanation=written[0], author=written[1])
            differences.append(difference)
    differences.sort(key=lambda each: (each.explained_by is not None, -each.keyrun.started_at))
    times = [keyrun.started_at for _, _, keyrun in tested]
    days, commits = (max(times) - min(times)) / DAY_S if times else 0, len({commit for commit, _, _ in tested})
    unexplained, gaps = sum(each.explained_by is None for each in differences), window.gaps()
    waiting = [f"an explanation of {counted(unexplained, 'difference')}"] * bool(unexplained)
    waiting += [counted(row.commits - commits, "more commit")] * (commits < row.commits)
    waiting += [f"commits over {counted(row.days, 'day')}"] * (days < row.days)
    is_gating = any(
        side.run
        for subject, (side, _) in on_keyrun.items()
        if subject[1] == "pull_request" and subject in on_actions.sides
    )
    waiting += ["a check that runs before a merge"] * (not is_gating)
    untested = sum(comparing.outcome(each.keyrun) == "machine" for each in differences)
    waiting += ["fewer failures of keyrun's machines"] * (untested > _MOST_UNTESTED * len(compared))
    seen = {
        commit for (commit, _), side in on_actions.sides.items() if since <= side.started_at <= (row.stopped_at or now)
    }
    waiting += ["the rest of the runs to be read from GitHub"] * any(gap.code in _HIDES_COMMITS for gap in gaps)
    names = on_actions.compared, on_actions.staying, on_actions.workflows
    return Shadow(
        repo=repo.name,
        is_running=row.stopped_at is None,
        since=timestamp(since),
        ready=not waiting,
        waiting_for=waiting,
        days=int(days * 10) / 10,
        days_needed=row.days,
        commits=commits,
        commits_needed=row.commits,
        not_compared=len(seen.union(commit for commit, _ in on_keyrun) - compared),
        unexplained=unexplained,
        differences=differences,
        actions=comparing.totals([actions for _, actions, _ in tested]),
        keyrun=comparing.totals([keyrun for _, _, keyrun in tested]),
        ignored=list(row.ignored),
        switch=None if waiting else comparing.switch(repo.name, repo.default_branch or "the default branch", *names),
        missing=gaps,
    )


def _verdicts(actions: Side, keyrun: Side) -> str:
    return f"{comparing.outcome(actions)} {comparing.outcome(keyrun)}"
