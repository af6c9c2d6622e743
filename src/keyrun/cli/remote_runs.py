"""The engine's commands, when they are about a server."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from keyrun.ci.values import ServerRunDetail
from keyrun.cli.output import writing_to
from keyrun.cli.place import Place, connect
from keyrun.client import following, preflight
from keyrun.local.audit import Audit
from keyrun.local.culprit import Culprit
from keyrun.local.interrupts import signals_cancel
from keyrun.local.plan import Plan
from keyrun.local.session import Session
from keyrun.model.errors import UsageError
from keyrun.model.plain import revive
from keyrun.remote.client import Client


def run(
    session: Session,
    client: Client,
    place: Place,
    targets: Sequence[str],
    rev: str | None,
    base: str | None,
    **options: bool,
) -> ServerRunDetail:
    if _is_pushed(session, place, rev, base):
        started = revive(ServerRunDetail, client.post("/runs", **_chosen(client, place, targets, rev, base), **options))
    else:
        started = preflight.start(session, client, place.name(client), targets, rev, base, **options)
    with signals_cancel(session):
        return following.follow(client, started, session.observer, session.cancel)


def plan(
    session: Session, client: Client, place: Place, targets: Sequence[str], rev: str | None, base: str | None
) -> Plan:
    if _is_pushed(session, place, rev, base):
        return revive(Plan, client.post("/plan", **_chosen(client, place, targets, rev, base)))
    return preflight.plan(session, client, place.name(client), targets, rev, base)


def culprit(
    session: Session, client: Client, place: Place, task: str, good: str, bad: str, test: str | None
) -> Culprit:
    with suppress(UsageError):  # outside a clone, the server reads them
        good, bad = (session.repository.find_commit(rev) or rev for rev in (good, bad))
    asked = {"task": task, "good": good, "bad": bad, "test": test}
    started = client.call("POST", "/culprit", query=place.which(client), json=asked)
    with signals_cancel(session):
        return following.answer(Culprit, client, started, session.observer, session.cancel)


def audit(session: Session, client: Client, place: Place, sample: int) -> Audit:
    started = client.call("POST", "/audit", query=place.which(client) | {"sample": sample})
    with signals_cancel(session):
        return following.answer(Audit, client, started, session.observer, session.cancel)


def copy_log(place: Place, task: str, lines: str, follow: bool) -> None:
    with connect() as client:
        query = place.which(client) | {"task": task, "lines": lines, "follow": follow}
        with client.open("GET", "/log/raw", query=query, **({"timeout": None} if follow else {})) as response:
            for chunk in response.iter_bytes():
                with writing_to(sys.stdout):
                    sys.stdout.buffer.write(chunk)


def _is_pushed(session: Session, place: Place, rev: str | None, base: str | None) -> bool:
    """Else the work is in this clone, and has to be sent."""
    if place.pull_request and (rev or base):
        raise UsageError("usage", "a pull request has its own commit and base", "Leave out --rev and --base.")
    with suppress(UsageError):
        return bool(place.pull_request or not session.repository)
    return True


def _chosen(client: Client, place: Place, targets: Sequence[str], rev: str | None, base: str | None) -> dict[str, Any]:
    return {
        "repo": place.name(client),
        "pull_request": place.pull_request,
        "targets": targets,
        "rev": rev,
        "base": base,
    }
