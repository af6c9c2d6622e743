"""Standing between a runner and a system that has no hook before a job's steps.

The host holds the runner's token, and keeps a job that it has fetched until the server has admitted it. So a job that
is refused never enters the sandbox, and neither do its secrets.
"""

import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.struct_pb2 import Struct
from google.protobuf.unknown_fields import UnknownFieldSet

from keyrun.forge.queues.protocol import System
from keyrun.forge.queues.systems.gitea import RUNNER_SERVICE
from keyrun.model.times import timestamp
from keyrun.pools.host.exchange import Exchange
from keyrun.pools.host.outbound import NotAllowed, Outbound

_AS_IT_IS = ("content-type", "x-gitlab-last-update", "retry-after")


class Fetched(NamedTuple):
    id: str
    is_target: bool = False
    token: str = ""


class Relay(ABC):
    fetching: str
    """The path at which a runner asks for a job."""

    def __init__(
        self, settings: Mapping[str, str], outbound: Outbound, admit: Callable[[Fetched], bool | None]
    ) -> None:
        """`admit` soon gives None if it is not yet decided, for a runner does not wait long."""
        self._settings, self._url, self._outbound, self._admit = settings, settings["url"], outbound, admit
        self._turn = threading.Lock()
        self._held: tuple[Fetched, httpx.Response] | None = None
        self._is_closed = False

    def __call__(self, exchange: Exchange, target: str) -> None:
        if target == self.fetching and exchange.method != "POST":  # `post` would be passed on, and answered
            raise ValueError
        if target != self.fetching:
            return self._outbound.forward(exchange, self._url + target, None, self._credentials(target))
        body, response = exchange.read(), None
        with self._turn:
            if not self._held and not self._is_closed:
                response = self._outbound.fetch(self._fetch(exchange, body))
                if fetched := self._job_in(response) if response.is_success else None:
                    self._held, self._is_closed, response = (fetched, response), False, None
            if self._held and not self._is_closed and self._admit(self._held[0]):
                response, self._is_closed = self._held[1], True
        if response is None:
            return self._answer_none(exchange)
        headers = {name: response.headers[name] for name in _AS_IT_IS if name in response.headers}
        return exchange.answer(response.status_code, response.content, headers)

    def close_if_idle(self) -> bool:
        """A fetch that is under way may still bring a job."""
        self._is_closed = self._is_closed or not self._held
        return not self._turn.locked() and not self._held

    def fail(self, why: str) -> None:
        """Or the system would wait long for a runner that is gone."""
        if self._held:
            for request in self._failure(self._held[0], f"keyrun: {why}"):
                with suppress(httpx.HTTPError, NotAllowed, OSError):
                    self._outbound.fetch(request)

    def _credentials(self, target: str) -> dict[str, str]:
        return {}

    @abstractmethod
    def _fetch(self, exchange: Exchange, body: bytes) -> httpx.Request: ...

    @abstractmethod
    def _job_in(self, response: httpx.Response) -> Fetched | None:
        """Raises ValueError if it cannot tell, so that such an answer is not passed on."""

    @abstractmethod
    def _answer_none(self, exchange: Exchange) -> None: ...

    @abstractmethod
    def _failure(self, job: Fetched, why: str) -> list[httpx.Request]: ...


class GiteaRelay(Relay):
    fetching = f"{RUNNER_SERVICE}FetchTask"

    def _credentials(self, target: str) -> dict[str, str]:
        if target not in (RUNNER_SERVICE + call for call in ("Declare", "FetchTask", "UpdateTask", "UpdateLog")):
            return {}
        return {"x-runner-uuid": self._settings["uuid"], "x-runner-token": self._settings["token"]}

    def _fetch(self, exchange: Exchange, body: bytes) -> httpx.Request:
        if exchange.headers.get("content-type", "").partition(";")[0] not in ("application/json", "application/proto"):
            raise ValueError
        return exchange.request_to(self._url + self.fetching, self._credentials(self.fetching) | {"host": ""}, body)

    def _job_in(self, response: httpx.Response) -> Fetched | None:
        """Its API calls pull_request_target a pull_request. Only the task has the event's real name."""
        try:
            if "json" in response.headers["content-type"]:
                task = response.json().get("task")
                return task and Fetched(str(task["id"]), task["context"]["event_name"] == "pull_request_target")
            if not (task := _fields(response.content).get(1)):
                return None
            return Fetched(
                str(_fields(task)[1]), Struct.FromString(_fields(task)[3])["event_name"] == "pull_request_target"
            )
        except (DecodeError, LookupError, TypeError, AttributeError):
            raise ValueError from None

    def _answer_none(self, exchange: Exchange) -> None:
        kind = exchange.headers.get("content-type", "")
        exchange.answer(200, "{}" * ("json" in kind), {"content-type": kind})

    def _failure(self, job: Fetched, why: str) -> list[httpx.Request]:
        now = timestamp(time.time())
        calls: dict[str, Any] = {
            "UpdateLog": {"taskId": job.id, "index": 0, "rows": [{"time": now, "content": why}], "noMore": True},
            "UpdateTask": {"state": {"id": job.id, "result": "RESULT_FAILURE", "stoppedAt": now}},
        }
        headers = self._credentials(self.fetching)
        return [
            httpx.Request("POST", self._url + RUNNER_SERVICE + name, headers=headers, json=body)
            for name, body in calls.items()
        ]


class GitLabRelay(Relay):
    fetching = "/api/v4/jobs/request"

    def _fetch(self, exchange: Exchange, body: bytes) -> httpx.Request:
        if not isinstance(asked := json.loads(body), dict):
            raise ValueError
        token = self._settings["token"]
        body = json.dumps(asked | {"token": token}).encode()
        return exchange.request_to(self._url + self.fetching, {"runner-token": token, "host": ""}, body)

    def _job_in(self, response: httpx.Response) -> Fetched | None:
        match None if response.status_code == 204 else response.json():
            case None:
                return None
            case {"id": int(number), "token": str(token)}:
                return Fetched(str(number), token=token)
        raise ValueError

    def _answer_none(self, exchange: Exchange) -> None:
        exchange.answer(204)

    def _failure(self, job: Fetched, why: str) -> list[httpx.Request]:
        url, line = f"{self._url}/api/v4/jobs/{job.id}", f"{why}\n".encode()
        headers = {"job-token": job.token, "content-range": f"0-{len(line) - 1}", "content-type": "text/plain"}
        ending = {"token": job.token, "state": "failed", "failure_reason": "runner_system_failure"}
        return [
            httpx.Request("PATCH", f"{url}/trace", headers=headers, content=line),
            httpx.Request("PUT", url, json=ending),
        ]


RELAYS: dict[System, type[Relay]] = {"gitea": GiteaRelay, "gitlab": GitLabRelay}


def _fields(message: bytes) -> dict[int, Any]:
    """By number, with no schema."""
    found: Any = UnknownFieldSet(Empty.FromString(message))
    return {field.field_number: field.data for field in found}
