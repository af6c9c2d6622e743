"""The health key: where it is kept, making one, and sending with it."""

import os
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from keyrun.insights.health import HealthKey, Heartbeat, JobReport
from keyrun.machines.secret_files import credential, read_secret
from keyrun.model.errors import UsageError
from keyrun.model.plain import plain, revive
from keyrun.remote.client import Client
from keyrun.store.folders import make_state_folder, write_atomically
from keyrun.store.settings import read_settings

KEY_FILE, _SERVER_FILE = "runner-key", "runner-server"
_TIMEOUT_S = 10
_HOW = "Run `keyrun runner key` with KEYRUN_SERVER and an admin's KEYRUN_TOKEN, or pipe a key to it with --stdin."


@dataclass(frozen=True)
class Key:
    server: str
    secret: str = field(repr=False)

    def send(self, told: Heartbeat | JobReport) -> None:
        self._call("POST", "heartbeat" if isinstance(told, Heartbeat) else "job", json=plain(told))

    def identify(self, repo: str | None = None) -> HealthKey:
        """With `repo`, it is also an error if reports on that would be refused."""
        try:
            return revive(HealthKey, self._call("GET", "key", query={"repo": repo}))
        except UsageError as error:
            if error.code != "forbidden":
                raise
            message = "that token is no health key: it could do more, and jobs may get to read it"
            raise UsageError(
                "not_a_health_key", message, "Make one with `keyrun token create --role health`."
            ) from None

    def _call(self, method: str, path: str, **body: Any) -> Any:
        with closing(Client(self.server, self.secret)) as client:
            return client.call(method, f"/health/{path}", timeout=_TIMEOUT_S, **body)


@dataclass(frozen=True)
class SavedKey:
    id: str
    name: str
    server: str
    path: str
    is_new: bool


def find_key() -> Key | None:
    """A saved key goes only to the server that it was saved for."""
    if given := os.environ.get("KEYRUN_RUNNER_KEY", "").strip():
        return Key(_server(), given)
    if path := credential(KEY_FILE):
        return Key(_server(), read_secret(path))
    return _saved()


def require_key() -> Key:
    if key := find_key():
        return key
    raise UsageError("no_runner_key", "this machine has no health key", _HOW)


def ensure_key(host: str, repositories: list[str], *, given: str | None = None, rotate: bool = False) -> SavedKey:
    """Keeps the saved one while its server takes it, unless another is asked for."""
    old, server = _saved(), _server()
    known = _identity(old) if old and old.server == server else None
    if old and known and given is None and not rotate and not repositories:
        return SavedKey(*known, server, _path(KEY_FILE), False)
    if given is not None:
        return _save(Key(server, given))
    if not os.environ.get("KEYRUN_TOKEN"):
        raise UsageError("no_token", "making a health key takes an admin's token", _HOW)
    with closing(Client(server, os.environ["KEYRUN_TOKEN"])) as client:
        made = client.post("/tokens", role="health", name=host, repositories=repositories or None)
        saved = _save(Key(server, made["token"]))
        if known and rotate:
            client.call("DELETE", f"/tokens/{known.id}")
    return saved


def _identity(key: Key) -> HealthKey | None:
    try:
        return key.identify()
    except UsageError as error:
        if error.code not in ("unauthorized", "not_a_health_key"):
            raise
        return None


def _save(key: Key) -> SavedKey:
    known = key.identify()
    make_state_folder(read_settings().home)
    with suppress(FileNotFoundError):  # so that no crash leaves one server's key with another's address
        os.unlink(_path(KEY_FILE))
    write_atomically(_path(_SERVER_FILE), f"{key.server}\n".encode())
    write_atomically(_path(KEY_FILE), f"{key.secret}\n".encode(), 0o600)
    return SavedKey(*known, key.server, _path(KEY_FILE), True)


def _saved() -> Key | None:
    if not os.path.exists(_path(KEY_FILE)):
        return None
    return Key(_saved_server() or _server(), read_secret(_path(KEY_FILE)))


def _saved_server() -> str | None:
    return read_secret(_path(_SERVER_FILE)) if os.path.exists(_path(_SERVER_FILE)) else None


def _server() -> str:
    if server := os.environ.get("KEYRUN_SERVER", "").strip().rstrip("/") or _saved_server():
        return server
    raise UsageError("no_server", "health is reported to a server", "Set KEYRUN_SERVER to its address.")


def _path(name: str) -> str:
    return os.path.join(read_settings().home, name)
