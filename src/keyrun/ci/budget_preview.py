"""What a change to a budget would release. Nothing is changed."""

from collections import Counter

from keyrun.admission.budgets import EACH, Account, Budget, Ledger, Period
from keyrun.admission.lanes import LANES
from keyrun.admission.prices import nano, usd
from keyrun.auth.roles import Caller
from keyrun.ci import ledger
from keyrun.ci.holds import NEXT_ESTIMATE, budget_named
from keyrun.ci.hub import Hub
from keyrun.ci.rows import CHANGES, RUNS, RunRow
from keyrun.ci.spending import require_say_over
from keyrun.ci.values import BudgetPreview, Release

_LISTED = 200


def preview(hub: Hub, caller: Caller, account: Account, period: Period, cap_usd: float | None) -> BudgetPreview:
    """By estimates. As in the queue, each run gets its next task before any gets the rest."""
    require_say_over(hub, caller, account)
    db, debits = hub.db, Counter[Account]()
    with db.snapshot():
        budgets = [each for each in ledger.budgets(db) if (each.account, each.period) != (account, period)]
        own_caps = {each.account for each in budgets if each.period == period}

        def bound(run: RunRow) -> list[Account]:
            if account.name != EACH:
                return [each for each in run.accounts if each == account]
            return [each for each in run.accounts if each.kind == account.kind and each not in own_caps]

        nexts = dict(db.execute(f"SELECT id, ({NEXT_ESTIMATE}) FROM runs WHERE status = 'HELD'"))
        held = [r for r in RUNS.select(db, "status = 'HELD'") if r.held and r.held.reason == "budget" and bound(r)]
        held.sort(key=lambda run: (LANES.index(run.lane), run.number))
        first = {run.id: nexts[run.id] or 0 for run in held}
        whole = {run.id: max(run.remaining, first[run.id]) for run in held}
        now = ledger.open_ledger(db)
        budgets += [] if cap_usd is None else [Budget(account, period, nano(cap_usd))]

        def debit(run: RunRow, amount: int) -> str | None:
            """Returns the budget that is short."""
            book = Ledger(budgets, lambda each, its_period: now.spent(each, its_period) + debits[each])
            if short := book.shortfall(run.accounts, amount):
                return budget_named(short)
            debits.update(dict.fromkeys(run.accounts, amount))
            return None

        stays = {run.id: debit(run, first[run.id]) for run in held}
        stops = {run.id: stays[run.id] or debit(run, whole[run.id] - first[run.id]) for run in held}
        needs = Counter[Account]()
        for run in held:
            needs.update(dict.fromkeys(bound(run), whole[run.id]))
        enough = max((now.spent(each, period) + amount for each, amount in needs.items()), default=None)
        runs = [
            Release(
                run.id, run.repository, CHANGES.get(db, run.change).ref,
                "held" if stays[run.id] else "partly" if stops[run.id] else "released",
                usd(whole[run.id]), stops[run.id],
            )
            for run in held[:_LISTED]
        ]  # fmt: skip
        cap, spent = now.cap(account, period), None if account.name == EACH else usd(now.spent(account, period))
    released = sum(not why for why in stays.values())
    return BudgetPreview(
        *account, period, None if cap is None else usd(cap), cap_usd, spent, None if enough is None else usd(enough),
        len(held), released, usd(sum(whole[run] if not stops[run] else first[run] for run in stays if not stays[run])),
        runs,
    )  # fmt: skip
