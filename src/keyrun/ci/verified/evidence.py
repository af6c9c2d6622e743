"""What is said about a culprit: to its author, on its revert, and when it is offered again."""

from keyrun.ci.hub import Hub
from keyrun.ci.markdown import code, described
from keyrun.ci.notices import telling
from keyrun.ci.notices.rows import Notice
from keyrun.ci.proposals import Proposal
from keyrun.ci.repositories import own_url_for
from keyrun.ci.runs import pull_ref
from keyrun.ci.verified import moving
from keyrun.ci.verified.own_pulls import MENDED
from keyrun.ci.verified.rows import BREAKAGES, Breakage, Culprit
from keyrun.ci.versions import latest
from keyrun.model.plain import plain

_SHOWN = 3


def breakages_of(hub: Hub, culprit: Culprit) -> list[Breakage]:
    condition = "repository = ? AND branch = ? AND culprit = ? ORDER BY number"
    return BREAKAGES.select(hub.db, condition, culprit.repository, culprit.branch, culprit.id)


def revert_of(hub: Hub, culprit: Culprit) -> Proposal:
    body = f"This reverts {_named(culprit)}, which broke {code(culprit.branch)}.\n\n{_evidence(hub, culprit)}"
    return Proposal(culprit.revert_branch, culprit.branch, f'Revert "{_title(culprit)}"', body)


def reland_of(hub: Hub, culprit: Culprit) -> Proposal:
    by = f" by #{culprit.revert.number}" if culprit.revert else ""
    body = f"This offers {_named(culprit)} again. It broke {code(culprit.branch)}, and was reverted{by}. "
    body += f"Push the mend to this branch: the check `{MENDED}` runs what it broke.\n\n{_evidence(hub, culprit)}"
    return Proposal(culprit.reland_branch, culprit.branch, f"Reland: {_title(culprit)}", body)


def tell_author(hub: Hub, culprit: Culprit) -> None:
    """In a transaction."""
    if culprit.revert:
        outcome = f"Its revert is #{culprit.revert.number}."
    elif culprit.state == "proposed":
        outcome = f"Its revert is the branch `{culprit.revert_branch}`."
    else:
        outcome = f"It has not been reverted: {code(culprit.why)}."
    broken = {each.task: each for each in breakages_of(hub, culprit)}.values()
    about = {
        "branch": culprit.branch,
        "commit": culprit.commit_id,
        "failures": plain([each.failure for each in broken]),
    }
    about |= {"revert": plain(culprit.revert), "not_reverted": None if culprit.state == "proposed" else culprit.why}
    notice = Notice(
        culprit.repository, f"culprit {culprit.id}", "culprit",
        f"Commit {culprit.commit_id[:12]} broke a protected branch of {culprit.repository}.",
        moving.page_of(hub, culprit.repository), f"{outcome}\n\n{_evidence(hub, culprit)}", about, culprit.author,
        culprit.pull.number if culprit.pull else None,
    )  # fmt: skip
    last = latest(hub, culprit.repository, pull_ref(culprit.pull.number)) if culprit.pull else None
    telling.tell(hub, notice, last.agents if last else ())


def _title(culprit: Culprit) -> str:
    return culprit.pull.title if culprit.pull else culprit.subject


def _named(culprit: Culprit) -> str:
    return culprit.commit_id + (f" of #{culprit.pull.number}" if culprit.pull else "")


def _evidence(hub: Hub, culprit: Culprit) -> str:
    runs = f"{own_url_for(hub, culprit.repository)}/runs"
    return "\n\n".join(
        f"{code(each.task)} failed in [{each.run}]({runs}/{each.run}). "
        f"In [the search]({runs}/{each.search}), {each.why}.\n\n{described(each.failure)}"
        for each in list({each.task: each for each in breakages_of(hub, culprit)}.values())[:_SHOWN]
    )
