"""Budgets: a task's estimate is debited before it starts, and settled when it ends."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

from keyrun.model.times import DAY_S

AccountKind = Literal["session", "agent", "campaign", "project"]
Period = Literal["day", "total"]

ACCOUNT_KINDS: tuple[AccountKind, ...] = ("session", "agent", "campaign", "project")
"""Narrowest first."""
PERIODS: tuple[Period, ...] = ("day", "total")

EACH = "*"
"""As a budget's account name: a cap of its own for each account of the kind that has no budget for that period."""


class Account(NamedTuple):
    kind: AccountKind
    name: str


class Budget(NamedTuple):
    account: Account
    period: Period
    cap: int


class Shortfall(NamedTuple):
    account: Account
    period: Period
    cap: int
    spent: int


class Posting(NamedTuple):
    """An account has spent the sum of its postings: those of today for a daily budget, else all."""

    account: Account
    day: int
    amount: int


class Ledger:
    """The budgets at one moment. It remembers what `spent` said, so make a new one after any posting."""

    def __init__(self, budgets: Iterable[Budget], spent: Callable[[Account, Period], int]) -> None:
        self._caps = {(budget.account, budget.period): budget.cap for budget in budgets}
        self.spent = cache(spent)

    def cap(self, account: Account, period: Period) -> int | None:
        own = self._caps.get((account, period))
        return self._caps.get((Account(account.kind, EACH), period)) if own is None else own

    def shortfall(self, accounts: Sequence[Account], estimate: int) -> Shortfall | None:
        """Names the widest account that is short, so one that holds a whole queue costs a single look-up."""
        if not self._caps:
            return None
        for account in sorted(accounts, key=lambda account: -ACCOUNT_KINDS.index(account.kind)):
            for period in reversed(PERIODS):  # the total first: waiting for tomorrow will not lift it
                cap = self.cap(account, period)
                if cap is not None and (spent := self.spent(account, period)) + estimate > cap:
                    return Shortfall(account, period, cap, spent)
        return None


def day_of(timestamp: float) -> int:
    """Days since 1970, in UTC."""
    return int(timestamp // DAY_S)


def postings(accounts: Iterable[Account], day: int, amount: int) -> list[Posting]:
    """Each account bears the whole amount, once."""
    return [Posting(account, day, amount) for account in dict.fromkeys(accounts)]


def settlement(accounts: Iterable[Account], debit_day: int, *, estimate: int, actual: int) -> list[Posting]:
    """Turns a debit into the real cost. On a later day, a refund would let that day spend more than its cap."""
    return postings(accounts, debit_day, actual - estimate)
