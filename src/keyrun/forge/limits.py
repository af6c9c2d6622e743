"""When a credential may be used. Nothing here waits: a call that is too early fails, and says for how long."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keyrun.forge.protocol import ForgeError
from keyrun.model.ids import Digest, canonical_json, digest_of


class Quota(NamedTuple):
    methods: tuple[str, ...]
    calls: int
    window_s: float


REGISTRATION = "registration"
"""Counted in place of POST for a runner's: GitHub allows 1,500 of those in five minutes."""
GITHUB_QUOTAS = (Quota(("POST",), 80, 60), Quota(("POST",), 500, 3600), Quota(("POST", "PATCH", REGISTRATION), 180, 60))
"""GitHub's secondary limits: two on creating content, and 900 points a minute at 5 for a write."""
_FIRST_BACK_OFF_S, _LAST_BACK_OFF_S = 60, 960


class Limiter:
    def __init__(self, quotas: Sequence[Quota] = (), clock: Callable[[], float] = time.monotonic) -> None:
        self._sent: dict[Quota, deque[float]] = {quota: deque(maxlen=quota.calls) for quota in quotas}
        self._clock = clock
        self._paused_until = -math.inf
        self._back_off_s = 0
        self._lock = threading.Lock()

    def admit(self, method: str) -> None:
        with self._lock:
            now = self._clock()
            counted = {quota: sent for quota, sent in self._sent.items() if method in quota.methods}
            full = [sent[0] + quota.window_s for quota, sent in counted.items() if len(sent) == quota.calls]
            if (until := max([self._paused_until, *full])) > now:
                raise rate_limited(until - now)
            for sent in counted.values():
                sent.append(now)

    def pause(self, seconds: float) -> None:
        with self._lock:
            self._paused_until = max(self._paused_until, self._clock() + seconds)

    def back_off(self) -> float:
        """For a limit that names no time. GitHub asks for a minute, and for ever longer while it goes on refusing."""
        with self._lock:
            if (now := self._clock()) < self._paused_until:  # calls that were under way together count once
                return self._paused_until - now
            goes_on = now < self._paused_until + _FIRST_BACK_OFF_S
            self._back_off_s = min(max(2 * self._back_off_s * goes_on, _FIRST_BACK_OFF_S), _LAST_BACK_OFF_S)
            self._paused_until = now + self._back_off_s
            return self._back_off_s


def rate_limited(seconds: float) -> ForgeError:
    message = f"the forge's rate limit allows no such call for {math.ceil(seconds)} s"
    hint = "Try again then. If this is frequent, give keyrun a credential that nothing else uses."
    return ForgeError("forge_rate_limited", message, hint, seconds)


# A forge counts by credential, whichever repository it is used for, so these belong to the process.
_shared: dict[Digest, Limiter] = {}


def limiter_for(api_url: str, credential: str, quotas: Sequence[Quota] = ()) -> Limiter:
    return _shared.setdefault(digest_of(canonical_json([api_url, credential])), Limiter(quotas))
