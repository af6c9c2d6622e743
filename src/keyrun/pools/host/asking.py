"""Asking the server about one runner. A running job outlasts a server's restart, so questions wait for it."""

import threading
import time
from typing import Any, TypeVar

from keyrun.model.errors import Canceled, KeyrunError, MachineError
from keyrun.model.plain import revive
from keyrun.pools.messages import Admission, Concluded
from keyrun.remote.client import Client

T = TypeVar("T")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 3
_CONCLUDED_WITHIN_S = 60


class Server:
    def __init__(self, client: Client, runner: str, cancel: threading.Event) -> None:
        self._client, self._path, self._cancel = client, f"/pool-runners/{runner}", cancel

    def once(self, kind: type[T], question: str, **body: Any) -> T:
        return revive(kind, self._client.post(f"{self._path}/{question}", **body))

    def admission(self, hint: str, *, is_target: bool) -> Admission:
        """Whatever goes wrong is a refusal."""
        pause_s = _FIRST_PAUSE_S
        while True:
            try:
                if (answer := self.once(Admission, "admission", hint=hint, is_target=is_target)).decision != "unknown":
                    return answer
            except MachineError:
                pass
            except KeyrunError as error:
                return Admission("refused", error.message)
            if self._cancel.wait(pause_s := min(_LONGEST_PAUSE_S, 1.5 * pause_s)):
                return Admission("refused", "its runner was stopped before the server had admitted it")

    def conclusion(self, *, is_patient: bool) -> str | None:
        deadline, pause_s = time.monotonic() + _CONCLUDED_WITHIN_S * is_patient, _FIRST_PAUSE_S
        while True:
            try:
                if conclusion := self.once(Concluded, "conclusion").conclusion:
                    return conclusion
            except KeyrunError:
                pass
            if time.monotonic() >= deadline or self._cancel.wait(pause_s := min(_LONGEST_PAUSE_S, 1.5 * pause_s)):
                return None

    def end(self, quitting: threading.Event, **body: Any) -> None:
        while True:
            try:
                self._client.post(f"{self._path}/end", **body)
            except MachineError:
                if quitting.wait(1):
                    raise Canceled from None
            else:
                return
