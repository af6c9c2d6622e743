"""Verified branches, clusters and notices, as text for people."""

from keyrun.ci.notices.values import Cluster, Clusters, NoticeInfo, Notices
from keyrun.ci.verified.values import CulpritInfo, VerifiedBranch, VerifiedBranches
from keyrun.cli.text import labelled, table
from keyrun.model.wording import counted

_SHOWN = 5


def branches(value: VerifiedBranches) -> str:
    return "\n".join(map(_branch, value.branches)) or "No protected branch has been seen yet."


def clusters(value: Clusters) -> str:
    rows = [
        (each.repo, counted(each.pull_request_count, "pull request"), each.test or each.task, whose(each), each.error)
        for each in value.clusters
    ]
    return "\n".join(table(rows)) or "No open pull request has a failure."


def whose(cluster: Cluster) -> str:
    if not cluster.since:
        return "new" if cluster.verdict == "code" else "pre-existing"
    return f"pre-existing since {cluster.since[:12]}" + f", by {cluster.culprit_author}" * bool(cluster.culprit_author)


def notices(value: Notices) -> str:
    listeners = [
        (each.name, each.host or f"by the comment {each.mention}", ", ".join(each.agents) or "the team")
        for each in value.listeners
    ]
    rows = [
        (n.created_at, n.event, n.recipient or "the team", f"#{n.pull_request}" if n.pull_request else "", _ways(n))
        for n in value.notices
    ]
    return "\n".join(
        [
            *(table(listeners) or ["No listeners: see `keyrun notify add --help`."]),
            "",
            *(table(rows) or ["No notices yet."]),
        ]
    )


def _branch(each: VerifiedBranch) -> str:
    rows = [("verified", f"{each.verified[:12]}, since {each.moved_at}" if each.verified else "no commit yet")]
    rows += labelled("why", filter(None, [each.why]))
    rows += labelled(
        "failing", (f"{b.task}: {b.why or 'searching, in ' + b.search}" for b in each.breakages if not b.closed_at)
    )
    rows += labelled("culprits", map(_culprit, each.culprits[:_SHOWN]))
    return "\n".join([f"{each.repo} {each.branch}: {each.state}", *table(("", *row) for row in rows)])


def _culprit(each: CulpritInfo) -> str:
    pull = f" of #{each.pull_request.number}" if each.pull_request else ""
    revert = each.revert.url if each.revert else each.revert_branch
    details = [revert, each.reopened and f"offered again as #{each.reopened.number}", each.why]
    return "; ".join([f"{each.commit[:12]}{pull} by {each.author or 'somebody'}: {each.state}", *filter(None, details)])


def _ways(notice: NoticeInfo) -> str:
    ways = (
        f"{each.listener or 'comment'} {each.state}" + f" ({each.error})" * bool(each.error) for each in notice.sendings
    )
    return ", ".join(ways) or "nobody listens"
