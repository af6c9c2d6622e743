"""Asking a server's routes about GitHub Actions."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from keyrun.model.plain import revive
from keyrun.remote.client import Client

T = TypeVar("T")


class ActionsRoutes:
    def __init__(self, connect: Callable[[], Client] = Client.from_environment) -> None:
        self._connect = connect

    def _call(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        with closing(self._connect()) as client:
            return revive(kind, client.call(method, f"/actions/{path}", **options))
