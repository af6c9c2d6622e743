"""Budgets and spending, in the records."""

import time
from collections.abc import Iterable

from keyrun.admission.budgets import Account, Budget, Ledger, Period, Posting, day_of
from keyrun.db.server import Database


def budgets(db: Database) -> list[Budget]:
    rows = db.execute("SELECT kind, name, period, cap FROM budgets ORDER BY kind, name, period")
    return [Budget(Account(kind, name), period, cap) for kind, name, period, cap in rows]


def spent(db: Database, account: Account, period: Period) -> int:
    since = day_of(time.time()) if period == "day" else 0
    return int(
        db.value("SELECT sum(amount) FROM spending WHERE kind = ? AND name = ? AND day >= ?", *account, since) or 0
    )


def open_ledger(db: Database) -> Ledger:
    return Ledger(budgets(db), lambda account, period: spent(db, account, period))


def post(db: Database, postings: Iterable[Posting]) -> None:
    query = """INSERT INTO spending AS old VALUES (?, ?, ?, ?)
               ON CONFLICT (kind, name, day) DO UPDATE SET amount = old.amount + excluded.amount"""
    db.executemany(query, [(*account, day, amount) for account, day, amount in postings])
