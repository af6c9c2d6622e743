"""Grouping pull requests' failures by test and error. Errors are already the same in any run of one failure."""

from collections.abc import Iterator, Sequence
from itertools import islice

from keyrun.ci.hub import Hub
from keyrun.ci.notices.rows import MEMBERS, Member
from keyrun.ci.notices.values import Cluster, Clusters
from keyrun.ci.rows import CHANGES, Change
from keyrun.ci.verified.rows import BREAKAGES, CULPRITS, Culprit
from keyrun.db.protocol import marks
from keyrun.local.failures import Failure, Failures
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.task import unsharded

_FOR_EACH_CHANGE, _LISTED = 50, 100
_IS_LIVE = "change IN (SELECT id FROM changes WHERE kind = 'pull_request' AND is_current = 1)"


def members_of(change: Change, found: Failures) -> list[Member]:
    """What fails on a protected branch is pre-existing for all that is built on it."""
    failed = [each for each in (*found.failures, *found.pre_existing) if each.verdict != "machine"]
    members = (member for failure in failed for member in _members(change, failure))
    return list({member.cluster: member for member in islice(members, _FOR_EACH_CHANGE)}.values())


def record(hub: Hub, change: Change, members: Sequence[Member]) -> None:
    """In a transaction."""
    hub.db.execute("DELETE FROM cluster_members WHERE change = ?", (change.id,))
    MEMBERS.insert(hub.db, *members)


def met_by(hub: Hub, change: Change, found: Failures) -> list[Cluster]:
    return [_cluster(hub, member, change) for member in members_of(change, found)]


def largest(hub: Hub, repositories: Sequence[str]) -> Clusters:
    query = f"""SELECT cluster, max(change) FROM cluster_members
                WHERE repository IN ({marks(repositories)}) AND {_IS_LIVE}
                GROUP BY cluster ORDER BY count(*) DESC, cluster LIMIT {_LISTED}"""
    rows = hub.db.execute(query, repositories)
    members = (member for row in rows for member in MEMBERS.select(hub.db, "cluster = ? AND change = ?", *row))
    return Clusters([_cluster(hub, member, CHANGES.get(hub.db, member.change)) for member in members])


def _members(change: Change, failure: Failure) -> Iterator[Member]:
    task, is_old = unsharded(failure.task), failure.verdict == "pre_existing" or change.kind == "protected"
    tests = [test for test in failure.failing_tests if not test.quarantined]
    whole = (failure.first_error.message if failure.first_error else failure.message) or ""
    ways: list[tuple[str | None, str, bool]] = [(t.test_id, t.message or "", is_old or t.pre_existing) for t in tests]
    for test, error, is_pre_existing in ways or [(None, whole, is_old)]:
        named = [change.repository, change.target or change.branch, test or task, error, is_pre_existing]
        yield Member(
            digest_of(canonical_json(named))[:12], change.id, change.repository, task, test, error, is_pre_existing
        )


def _cluster(hub: Hub, member: Member, change: Change) -> Cluster:
    query = """SELECT pull_request FROM cluster_members JOIN changes ON changes.id = change
               WHERE cluster_members.repository = ? AND cluster = ? AND is_current = 1"""
    own = [change.pull_request] if change.pull_request and change.is_current else []
    pulls = sorted({*hub.db.column(query, member.repository, member.cluster), *own})
    found = Cluster(
        member.cluster, member.repository, member.task, member.test, member.error, "code", len(pulls), pulls[:_LISTED]
    )
    if not member.is_pre_existing:
        return found
    if not (culprit := _culprit_of(hub, member, change)):
        return found._replace(verdict="pre_existing")
    return found._replace(
        verdict="pre_existing", since=culprit.commit_id, culprit_author=culprit.author or None,
        culprit_pull_request=culprit.pull.number if culprit.pull else None,
    )  # fmt: skip


def _culprit_of(hub: Hub, member: Member, change: Change) -> Culprit | None:
    """Of the first breakage that had not been mended when the change was merged onto its target."""
    condition = """repository = ? AND branch = ? AND task = ? AND culprit IS NOT NULL
                   AND (bad = ? OR blocks = 1 AND (closed_at IS NULL OR closed_at > ?)) ORDER BY number"""
    about = member.repository, change.target or change.branch, member.task, change.base or "", change.created_at
    for breakage in BREAKAGES.select(hub.db, condition, *about):
        if breakage.culprit and (member.test in breakage.tests if member.test else not breakage.tests):
            return CULPRITS.get(hub.db, breakage.culprit)
    return None
