"""Showing which runs a budget holds. The holding itself is done where workers claim."""

from keyrun.admission.budgets import Shortfall
from keyrun.admission.prices import dollars, usd
from keyrun.ci import jobs
from keyrun.ci.endings import wake_report
from keyrun.ci.hub import Hub
from keyrun.ci.ledger import budgets, open_ledger
from keyrun.ci.rows import CHANGES, IS_UNFINISHED, RUNS, RunRow
from keyrun.ci.values import BudgetName, Hold

NEXT_WANT = """FROM wants JOIN jobs ON jobs.id = job
               WHERE run = runs.id AND state = 'queued' ORDER BY rank, wants.number LIMIT 1"""
_IS_RUNNING = "EXISTS (SELECT 1 FROM wants JOIN jobs ON jobs.id = job WHERE run = runs.id AND state = 'leased')"
_HAS_RUN = "EXISTS (SELECT 1 FROM leases WHERE run = runs.id)"


def refresh_holds(hub: Hub, run_id: str | None = None) -> None:
    """In a transaction. A run is held when nothing runs for it, and its next task does not fit a budget."""
    which, values = (f"{IS_UNFINISHED} AND id = ?", [run_id]) if run_id else (IS_UNFINISHED, [])
    which += "" if run_id or budgets(hub.db) else " AND status = 'HELD'"
    query = f"SELECT id, (SELECT estimate {NEXT_WANT}), {_IS_RUNNING}, {_HAS_RUN} FROM runs WHERE {which}"
    states, ledger = {row[0]: row[1:] for row in hub.db.execute(query, values)}, open_ledger(hub.db)
    for run in RUNS.select(hub.db, which, *values):
        if run.request.kind == "external" or (run.held and run.held.reason == "approval"):
            continue
        estimate, is_running, has_run = states[run.id]
        short = None if is_running or estimate is None else ledger.shortfall(run.accounts, estimate)
        held = _hold(run, short, estimate) if short else None
        status = "HELD" if held else "RUNNING" if is_running or has_run or run.status == "RUNNING" else "QUEUED"
        if (status, held) != (run.status, run.held):
            RUNS.update(hub.db, run.id, status=status, held=held)
            wake_report(hub, CHANGES.get(hub.db, run.change))
            if held and run.request.kind == "check" and (run.counts or {}).get("failed") and run.status != "HELD":
                jobs.wake_run(hub, run)  # it may be waiting only to explain a failure
            hub.queue_changed()


def budget_named(short: Shortfall) -> str:
    return f"the {'daily' if short.period == 'day' else 'total'} budget of {short.account.kind} {short.account.name}"


def _hold(run: RunRow, short: Shortfall, estimate: int) -> Hold:
    remaining = usd(max(run.remaining, estimate))
    message = f"{budget_named(short)} is {dollars(usd(short.cap))}; about {dollars(remaining)} remains to run"
    return Hold("budget", message, remaining, BudgetName(*short.account, short.period))
