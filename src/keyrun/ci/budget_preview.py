"""What a change to a budget would release. Nothing is changed."""

from collections import Counter
from typing import NamedTuple

from keyrun.admission.budgets import EACH, Account, Budget, Ledger, Period
from keyrun.admission.lanes import LANES
from keyrun.admission.prices import nano, usd
from keyrun.auth.roles import Caller
from keyrun.ci import ledger
from keyrun.ci.holds import NEXT_WANT, budget_named
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, RUNS, RunRow
from keyrun.ci.spending import require_say_over
from keyrun.ci.values import BudgetPreview, Release

_LISTED = 200


class _Work(NamedTuple):
    """A branch's run and its pull request's share their executions, which are paid for once."""

    runs: list[RunRow]
    bound: list[Account]
    """Those of its accounts that the changed cap is for."""
    first: int
    whole: int


def preview(hub: Hub, caller: Caller, account: Account, period: Period, cap_usd: float | None) -> BudgetPreview:
    """By estimates. As in the queue, each run gets its next task before any gets the rest."""
    require_say_over(hub, caller, account)
    debits, needs, listed = Counter[Account](), Counter[Account](), list[Release]()
    with hub.db.snapshot():
        now = ledger.open_ledger(hub.db)
        budgets = [each for each in ledger.budgets(hub.db) if (each.account, each.period) != (account, period)]
        held = _held_by(hub, account, {each.account for each in budgets if each.period == period})
        budgets += [] if cap_usd is None else [Budget(account, period, nano(cap_usd))]
        released = spent = 0

        def debit(work: _Work, amount: int) -> str | None:
            """Returns the budget that is short."""
            nonlocal spent
            book = Ledger(budgets, lambda each, its_period: now.spent(each, its_period) + debits[each])
            if short := book.shortfall(work.runs[0].accounts, amount):
                return budget_named(short)
            debits.update(dict.fromkeys(work.runs[0].accounts, amount))
            spent += amount
            return None

        for work, stays in [(work, debit(work, work.first)) for work in held]:
            stops = stays or debit(work, work.whole - work.first)
            needs.update(dict.fromkeys(work.bound, work.whole))
            released += 0 if stays else len(work.runs)
            for run in work.runs[: _LISTED - len(listed)]:
                about = run.id, run.repository, CHANGES.get(hub.db, run.change).ref
                listed.append(
                    Release(*about, "held" if stays else "partly" if stops else "released", usd(work.whole), stops)
                )
        enough = max((usd(now.spent(each, period) + amount) for each, amount in needs.items()), default=None)
        cap, used = now.cap(account, period), None if account.name == EACH else usd(now.spent(account, period))
    return BudgetPreview(
        *account, period, None if cap is None else usd(cap), cap_usd, used, enough,
        sum(len(work.runs) for work in held), released, usd(spent), listed,
    )  # fmt: skip


def _held_by(hub: Hub, account: Account, with_own_caps: set[Account]) -> list[_Work]:
    """In the order of the queue."""
    query = f"SELECT id, (SELECT job {NEXT_WANT}), (SELECT estimate {NEXT_WANT}) FROM runs WHERE status = 'HELD'"
    nexts = {run: (job, estimate or 0) for run, job, estimate in hub.db.execute(query)}
    found: dict[object, _Work] = {}
    for run in sorted(RUNS.select(hub.db, "status = 'HELD'"), key=lambda run: (LANES.index(run.lane), run.number)):
        is_for_each = account.name == EACH
        bound = [
            a
            for a in run.accounts
            if a == account or (is_for_each and a.kind == account.kind and a not in with_own_caps)
        ]
        if bound and run.held and run.held.reason == "budget":
            job, first = nexts[run.id]
            work = _Work([], bound, first, max(run.remaining, first))
            found.setdefault((job or run.id, run.commit_id, work.whole, run.accounts), work).runs.append(run)
    return list(found.values())
