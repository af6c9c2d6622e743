"""`keyrun budget`."""

import time

from keyrun.admission.budgets import EACH, PERIODS, Account, Period, day_of
from keyrun.admission.prices import nano, usd
from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci import ledger
from keyrun.ci.holds import refresh_holds
from keyrun.ci.hub import Hub
from keyrun.ci.preflights import asked_for
from keyrun.ci.repositories import find_repo, visible
from keyrun.ci.rows import CHANGES, RUNS
from keyrun.ci.runs import Which, find_change
from keyrun.ci.values import Budgets, BudgetUse, HeldRun
from keyrun.model.ids import GitId

_LISTED = 200


def show(hub: Hub, caller: Caller, which: Which) -> Budgets:
    """The accounts that the run, the pull request or the caller spends from. An admin also sees all others."""
    db = hub.db
    repos = [find_repo(hub, caller, which.repo)] if which.repo else visible(hub, caller)
    held = [
        run for run in RUNS.select(db, "status = 'HELD' ORDER BY number") if run.held and run.held.reason == "budget"
    ]
    held = [run for run in held if run.repository in {repo.name for repo in repos}]
    if which.run or which.pull_request:
        change = find_change(hub, caller, which)
        accounts, held = list(change.accounts), [run for run in held if run.change == change.id]
    else:
        accounts = [account for repo in repos for account in asked_for(caller, repo, GitId("")).accounts]
        accounts += [account for run in held[:_LISTED] for account in run.accounts]
        if caller.repositories is None and caller.role != "agent" and not which.repo:
            accounts += [budget.account for budget in ledger.budgets(db)]
            today = "SELECT kind, name FROM spending WHERE day = ? ORDER BY amount DESC LIMIT ?"
            accounts += [Account(*row) for row in db.execute(today, (day_of(time.time()), _LISTED))]
    book, uses = ledger.open_ledger(db), []
    for account in sorted(set(accounts)):
        for period in PERIODS:
            cap, spent = book.cap(account, period), ledger.spent(db, account, period)
            if cap is not None:
                uses.append(BudgetUse(*account, period, usd(cap), usd(spent), usd(max(0, cap - spent))))
            elif account.name != EACH:
                uses.append(BudgetUse(*account, period, None, usd(spent), None))
    waiting = [
        HeldRun(run.id, run.repository, CHANGES.get(db, run.change).ref, *run.held[1:])
        for run in held[:_LISTED]
        if run.held
    ]
    return Budgets(uses, waiting, hub.config.rates.vcpu_hour_usd)


def set_budget(hub: Hub, caller: Caller, account: Account, period: Period, cap_usd: float | None) -> Budgets:
    """None takes the budget away."""
    repository = require_say_over(hub, caller, account)
    with hub.db.transaction():
        hub.db.execute("DELETE FROM budgets WHERE kind = ? AND name = ? AND period = ?", (*account, period))
        if cap_usd is not None:
            hub.db.execute("INSERT INTO budgets VALUES (?, ?, ?, ?)", (*account, period, nano(cap_usd)))
        said = f"{account.kind} {account.name}, {period}: {'none' if cap_usd is None else f'${cap_usd}'}"
        note(hub.db, caller, "budget.set", said, repository)
        refresh_holds(hub)
        hub.queue_changed()
    return show(hub, caller, Which())


def require_say_over(hub: Hub, caller: Caller, account: Account) -> str | None:
    """Returns the repository, if the account is one's."""
    if account.kind == "project" and account.name != EACH:
        return find_repo(hub, caller, account.name).name
    caller.require_every_repository("set a budget that spans repositories")
    return None
