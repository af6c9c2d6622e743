"""What one attempt of a task fetched, and what follows for its verdict and its reuse."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from keyrun.egress.messages import FetchError, Refused, Reply, Request, Unavailable, page
from keyrun.egress.upstream import SILENCE_S
from keyrun.model.results import UNPINNED_REUSE_S, Fetch

MAX_FETCHES = 100_000
_MAX_NOTES = 20
_MAX_WAIT_S = SILENCE_S + 5
_WAIT_PAST_TIMEOUT_S = 3


class Account(NamedTuple):
    fetches: list[Fetch]
    notes: list[str]
    outage: str | None
    """Why a failure of the task says nothing about its code."""
    reuse_s: int | None
    """How long a pass holds. None is for ever."""


class Ledger:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._fetches: set[Fetch] = set()
        self._errors: dict[str, FetchError] = {}
        """By address. One that a later try overcomes is dropped."""
        self._pending: Counter[str] = Counter()
        self._notes: list[str] = []

    def note(self, text: str) -> None:
        with self._changed:
            if text not in self._notes and len(self._notes) < _MAX_NOTES:
                self._notes.append(text)

    def record(self, request: Request, answer: Callable[[Request], Reply]) -> Reply:
        url = request.url
        with self._changed:
            is_full = len(self._fetches) + len(self._errors) >= MAX_FETCHES
            if not is_full:
                self._pending[url] += 1
        if is_full:
            url = "(further addresses)"
            outcome: Reply | FetchError = Refused(f"a task may make at most {MAX_FETCHES:,} different fetches")
        else:
            outcome = _attempt(request, answer)
        with self._changed:
            self._pending -= Counter([url])
            self._changed.notify_all()
            if isinstance(outcome, FetchError):
                self._errors[url] = outcome
                return page(f"keyrun: {outcome}\n".encode(errors="backslashreplace"), status=outcome.status)
            self._errors.pop(url, None)
            self._fetches.add(Fetch(url, outcome.status, outcome.sha256, outcome.size, outcome.pinned))
            return outcome

    def close(self, cancel: threading.Event, *, timed_out: bool) -> Account:
        """Waits for fetches that the task gave up on: only their end tells a hung upstream from a busy one."""
        deadline = time.monotonic() + (_WAIT_PAST_TIMEOUT_S if timed_out else _MAX_WAIT_S)
        with self._changed:
            while self._pending and not cancel.is_set() and time.monotonic() < deadline:
                self._changed.wait(0.1)
            unfinished = {url: Unavailable("its upstream had not finished answering") for url in self._pending}
            errors = sorted({**self._errors, **unfinished}.items())
            fetches = [*self._fetches, *(Fetch(url, e.status, None, 0, False, str(e)) for url, e in errors)]
            noted = [f"{url}: {error}" for url, error in errors if error.is_noted]
            if len(noted) > _MAX_NOTES:
                noted[_MAX_NOTES:] = [f"and {len(noted) - _MAX_NOTES} more fetches failed; see `keyrun explain`"]
            notes = self._notes + noted
        outage = next((f"{url}: {error}" for url, error in errors if error.is_machine), None)
        reuse_s = None if all(fetch.pinned for fetch in fetches) else UNPINNED_REUSE_S
        if any(error.forbids_reuse for _, error in errors):
            reuse_s = 0
        return Account(sorted(fetches, key=lambda fetch: (fetch.url, fetch.sha256 or "")), notes, outage, reuse_s)


def _attempt(request: Request, answer: Callable[[Request], Reply]) -> Reply | FetchError:
    try:
        return answer(request)
    except FetchError as error:
        return error
    except OSError as error:
        return Unavailable(f"the proxy failed: {error.strerror}")
    except Exception as error:  # whatever it is, it is not the code's fault; its text might quote a setting
        return Unavailable(f"the proxy failed with a {type(error).__name__}; check this machine's client settings")
