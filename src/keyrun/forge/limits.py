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


class Limiter:
    def __init__(self, quotas: Sequence[Quota] = (), clock: Callable[[], float] = time.monotonic) -> None:
        self._sent: dict[Quota, deque[float]] = {quota: deque(maxlen=quota.calls) for quota in quotas}
        self._clock = clock
        self._paused_until = -math.inf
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


def rate_limited(seconds: float) -> ForgeError:
    message = f"the forge's rate limit allows no such call for {math.ceil(seconds)} s"
    hint = "Try again then. If this is frequent, give keyrun a credential that nothing else uses."
    return ForgeError("forge_rate_limited", message, hint, seconds)


# A forge counts by credential, whichever repository it is used for, so these belong to the process.
_shared: dict[Digest, Limiter] = {}


def limiter_for(api_url: str, credential: str, quotas: Sequence[Quota] = ()) -> Limiter:
    return _shared.setdefault(digest_of(canonical_json([api_url, credential])), Limiter(quotas))
