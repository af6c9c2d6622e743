"""The times at which nothing is delivered. No I/O."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_FORMS = "write 2027-01-04, 2026-12-20..2027-01-04, 2026-12-20T18:00+01:00..2026-12-21T08:00+01:00 or fri..sun"


def covering(freezes: Iterable[str], moment: datetime) -> str | None:
    return next((freeze for freeze in freezes if covers(freeze, moment)), None)


def covers(freeze: str, moment: datetime) -> bool:
    """Raises ValueError for what is no freeze. A day is one of UTC, and the last one counts whole."""
    first, dots, last = (part.strip() for part in freeze.partition(".."))
    last = last if dots else first
    start, end = _weekday(first), _weekday(last)
    if start is not None and end is not None:
        return (moment.astimezone(UTC).weekday() - start) % 7 <= (end - start) % 7
    since, until = _moment(freeze, first), _moment(freeze, last) + timedelta(days=len(last) == len("2027-01-04"))
    if until <= since:
        raise ValueError(f'the freeze "{freeze}" does not end after its start')
    return since <= moment < until


def _weekday(text: str) -> int | None:
    return next((number for number, day in enumerate(_DAYS) if text.lower() in (day, day[:3])), None)


def _moment(freeze: str, text: str) -> datetime:
    try:
        if not re.match(r"[2-8]\d{3}-\d\d-\d\d", text):
            raise ValueError
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f'"{freeze}" is no freeze; {_FORMS}') from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
