"""From a new version of a ref to its runs: what is tested, whose it is, and which checks it gets."""

from contextlib import suppress
from typing import NamedTuple

from keyrun.admission.budgets import Account
from keyrun.admission.lanes import is_agent
from keyrun.ci import holdings, policy
from keyrun.ci.endings import end_run, run_error, start_run, wake_report, wake_verify
from keyrun.ci.gate import UNRELATED, definition_changes, required_checks
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import CHANGES, EXTERNAL_CHECKS, REPOS, Change, Repo, Request
from keyrun.ci.session import open_session
from keyrun.ci.verified import batches, own_pulls
from keyrun.ci.versions import release_replaced
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import DefinitionError, KeyrunError, MachineError, UsageError
from keyrun.model.ids import GitId
from keyrun.model.task import Definitions

EVERYTHING = "all"
"""The check of a repository that defines none."""

_TRIES = 6


class _Prepared(NamedTuple):
    change: Change
    checks: dict[str, list[str]]
    """With their targets."""
    error: KeyrunError | None = None


def prepare(hub: Hub, change_id: str) -> None:
    change = CHANGES.get(hub.db, change_id)
    repo = REPOS.get(hub.db, change.repository)
    has_own_run = change.kind == "protected" and not repo.automation.batches
    if change.is_prepared or not (change.is_current or has_own_run) or batches.must_wait(hub, repo, change):
        return
    try:
        prepared = _prepare(hub, repo, change)
    except KeyrunError as error:
        failures = hub.db.value("SELECT failures FROM wakes WHERE kind = 'change' AND subject = ?", change.id) or 0
        if isinstance(error, MachineError) and (failures < _TRIES or getattr(error, "retry_after_s", None)):
            raise
        prepared = _Prepared(change, {EVERYTHING: []}, error)
    with hub.db.transaction():
        now = CHANGES.get(hub.db, change.id)
        if (
            not now.is_prepared
            and (now.is_current or now.kind == "protected")
            and not batches.must_wait(hub, repo, now)
        ):
            _open_runs(hub, prepared, now)


def _open_runs(hub: Hub, prepared: _Prepared, stored: Change) -> None:
    change, checks, error = prepared
    external = EXTERNAL_CHECKS.select(
        hub.db, "repository = ? AND is_post_merge = ?", change.repository, change.kind == "protected"
    )
    required = (*(change.required or checks), *(check.name for check in external if check.is_required))
    change = change._replace(is_prepared=True, is_current=stored.is_current, required=required)
    CHANGES.update(hub.db, change.id, **{f: v for f, v in change._asdict().items() if v != getattr(stored, f)})
    for name, targets in checks.items():
        run = start_run(hub, change, name, targets, Request())
        if error:
            end_run(hub, run, "FAILED", error=run_error(error))
    for check in () if error else external:
        start_run(hub, change, check.name, [], Request("external"))
    release_replaced(hub, change)
    wake_report(hub, change)
    if change.kind == "protected" and not checks:
        wake_verify(hub, change.repository, change.branch)


def _prepare(hub: Hub, repo: Repo, change: Change) -> _Prepared:
    mirror, head = Mirror(hub, repo, is_patient=False), change.commit_id
    assert head
    # A pull request is merged onto its target as that is now.
    if change.kind == "pull_request" or not mirror.has(head):
        mirror.fetch_branches()
        mirror.fetch_commit(head, change.ref)
    target = mirror.repository.find_commit(f"refs/heads/{change.target}") if change.target else None
    if change.kind in ("pull_request", "merge_queue") and target is None:
        raise UsageError("unknown_revision", f'its target, "{change.target}", is gone', "Choose another target.")
    change = _attributed(hub, repo, mirror, change, head, target)._replace(tested=head)
    conflict = None
    # An unprotected default branch. Compared with itself, nothing would be affected and every push would pass.
    is_own_target = change.kind == "branch" and change.branch == change.target
    if target and not is_own_target:
        change = change._replace(base=mirror.merge_base(head, target))
        if change.tier == "untrusted":
            mirror.refuse_if_huge(head, change.base or target)
        try:
            if change.kind == "pull_request":
                change = change._replace(tested=mirror.merged(head, target), base=target)
        except UsageError as error:
            conflict, change = error, change._replace(tested=None)
    if target and change.tested:
        change = change._replace(pack=holdings.keep(hub, repo.name, mirror.pack(change.tested, target)))

    with open_session(hub, repo, change) as session:
        session.trusted.add(target)
        at_target = _definitions(session, target)
        files_read = set(session.loader.files_read) if at_target else set()
        own, limits_met = _own_definitions(session, change.tested)
        required = required_checks(at_target, change.target or "")
        # Its own checks must not take the place of the one that a target without any has.
        is_implied = change.kind != "branch" and at_target is not None and not at_target.checks
        if change.tested and change.is_gated and not is_own_target:
            found = [UNRELATED]
            if change.base:
                at_base = at_target if change.base == target else _definitions(session, change.base)
                paths = mirror.differing(change.base, change.tested)
                found = definition_changes(paths, files_read, at_base, own, required) + limits_met
            change = change._replace(definitions_changed=tuple(found))
    checks = _checks(change, own, at_target, required)
    if is_implied or (change.awaits_approval and not checks):
        checks, required = checks | {EVERYTHING: []}, [EVERYTHING]
    if own and (broken := own_pulls.tasks_to_mend(hub, change, own)):
        checks = {own_pulls.MENDED: broken} | checks
        required += [own_pulls.MENDED] * bool(required and own_pulls.relanded(hub, change))
    return _Prepared(change._replace(required=tuple(required)), checks, conflict)


def _checks(
    change: Change, own: Definitions | None, at_target: Definitions | None, required: list[str]
) -> dict[str, list[str]]:
    """Where its own definitions are broken, the target's checks are the ones that say so."""
    defined = (own or at_target or Definitions({}, {})).checks
    names = [name for name, check in defined.items() if check.post_merge == (change.kind == "protected")]
    if not required and (not defined or not (own or names)):
        return {EVERYTHING: []}
    # A required check that has been taken out is given every task.
    return {name: [name] if name in defined else [] for name in (*required, *names)}


def _definitions(session: Session, commit: GitId | None) -> Definitions | None:
    with suppress(DefinitionError):
        return Project.at(session, commit).definitions if commit else None
    return None


def _own_definitions(session: Session, commit: GitId | None) -> tuple[Definitions | None, list[str]]:
    """Those that run into a limit now may just keep within it in the run, and nobody has seen what they drop."""
    try:
        return Project.at(session, commit).definitions if commit else None, []
    except DefinitionError as error:
        return None, [error.message] * (error.code == "limit")


def _attributed(hub: Hub, repo: Repo, mirror: Mirror, change: Change, head: GitId, target: GitId | None) -> Change:
    accounts = [Account("project", repo.name)]
    query = "SELECT sender, is_bot FROM pushes WHERE repository = ? AND commit_id = ? ORDER BY at"
    pushers: list[tuple[str, bool]] = hub.db.execute(query, (repo.name, head))
    if change.kind in ("protected", "merge_queue"):
        return change._replace(accounts=tuple(accounts), author=pushers[0][0] if pushers else "")
    if own_pulls.reverted(hub, change):
        return change._replace(accounts=tuple(accounts), lane="main")
    if (culprit := own_pulls.relanded(hub, change)) and culprit.pull:
        change = change._replace(author=culprit.pull.author, is_bot=culprit.pull.author_is_bot)
        pushers = []
    written = mirror.authorship(head, target)
    who = [(change.author, change.is_bot), *pushers, *((name, False) for name in written.names)]
    who, rules = [(name[:200], bool(is_bot)) for name, is_bot in who if name], policy.agent_rules(repo)
    author = who[0][0] if who else ""
    agent = next((name for name, is_bot in who if is_agent(rules, accounts=[name], is_bot=is_bot, branch="")), None)
    if agent or is_agent(rules, accounts=(), is_bot=False, branch=change.branch):
        change = change._replace(lane="agents")
        # A stranger's commits can name anyone, and must not spend what is theirs.
        accounts.append(Account("agent", (agent if change.tier == "shared" else None) or author or change.branch))
    if change.tier == "shared":
        accounts += [Account("session", written.session)] if written.session else []
        accounts += [Account("campaign", written.campaign)] if written.campaign else []
    return change._replace(accounts=tuple(accounts), author=author)
