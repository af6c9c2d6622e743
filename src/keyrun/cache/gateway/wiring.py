"""What a tool is told of its gateway, in variables and in files of our own."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keyrun.cache.values import Upstream
from keyrun.store.folders import write_atomically

Env = dict[str, str]


class Gateway(NamedTuple):
    address: str
    secret: str
    token: str
    """Opens the same doors as the secret, for clients that send a header."""
    folder: str
    """Private, and gone when the command has ended."""
    state: str
    upstreams: Sequence[Upstream]
    workdir: str
    has_session: bool
    grpc_port: int | None = None
    proxy: str | None = None
    authority: bytes = b""

    @property
    def url(self) -> str:
        return f"http://{self.address}/{self.secret}"

    def write(self, name: str, text: str) -> str:
        os.makedirs(os.path.dirname(path := os.path.join(self.folder, name)), exist_ok=True)
        write_atomically(path, text.encode(errors="surrogateescape"))
        return path

    def upstream(self, protocol: str) -> Upstream | None:
        return next((each for each in self.upstreams if each.protocol == protocol), None)


Wire = Callable[[Gateway], Env]


class Unwired(Exception):
    """Why a tool is left as it is."""


def addresses(gateway: Gateway) -> Env:
    return {"KEYRUN_CACHE_URL": gateway.url, "KEYRUN_CACHE_REGISTRY": f"{gateway.address}/{gateway.secret}"}
