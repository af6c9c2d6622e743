"""A server's folder in KEYRUN_HOME, its settings and its master key."""

import os
import secrets
from contextlib import suppress

from keyrun.ci.config import Config, read_config
from keyrun.model.errors import UsageError
from keyrun.store.folders import make_state_folder, write_atomically
from keyrun.store.locks import FileLock
from keyrun.store.settings import read_settings

_KEY_SIZE = 32


class Home:
    """Apart from the local store, whose eviction knows nothing of the server's records."""

    def __init__(self, config_path: str | None = None) -> None:
        settings = read_settings()
        make_state_folder(settings.home)
        self.folder = os.path.join(settings.home, "server")
        make_state_folder(self.folder)
        self.settings = settings._replace(home=self.path("work"))
        default = os.path.join(settings.home, "keyrun.toml")
        self.config_path = config_path or self._read("config-path") or (default if os.path.exists(default) else None)
        self.config: Config = read_config(self.config_path)
        self.key_path = self.config.master_key_file or self.path("master.key")

    def path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    @property
    def database_url(self) -> str:
        return self.config.database or f"sqlite:///{self.path('records.db')}"

    def occupy(self) -> FileLock:
        """For the one server that may run here."""
        if not (lock := FileLock.try_take(self.path("serve.lock"))):
            hint = f"Use that one, at {self.url}, or give each its own KEYRUN_HOME."
            raise UsageError("conflict", f"a server is running in {self.folder} already", hint)
        return lock

    @property
    def has_had_a_server(self) -> bool:
        return os.path.exists(self.path("serve.lock"))

    def remember_config(self) -> None:
        """So that commands on this machine, and the next start, find the same database."""
        if self.config_path:
            write_atomically(self.path("config-path"), os.fsencode(os.path.abspath(self.config_path)))

    def remember_url(self, url: str) -> None:
        write_atomically(self.path("url"), url.encode())

    @property
    def url(self) -> str:
        """Where the server on this machine listened last."""
        return self._read("url") or f"http://{self.config.listen}"

    def server_id(self) -> str:
        if not self._read("id"):
            write_atomically(self.path("id"), f"s-{secrets.token_hex(5)}".encode())
        return self._read("id")

    def master_key(self, *, may_make: bool) -> bytes:
        if may_make and not os.path.exists(self.key_path):
            self.keep_master_key(secrets.token_bytes(_KEY_SIZE))
        return read_master_key(self.key_path)

    def keep_master_key(self, key: bytes) -> None:
        try:
            write_atomically(self.key_path, f"{key.hex()}\n".encode(), 0o600)
        except OSError as error:
            hint = "Create its folder for this user, or change master_key_file in keyrun.toml."
            raise UsageError("bad_master_key", f"cannot write {self.key_path}: {error.strerror}", hint) from None

    def _read(self, name: str) -> str:
        with suppress(FileNotFoundError), open(self.path(name), "rb") as stream:
            return os.fsdecode(stream.read())
        return ""


def read_master_key(path: str) -> bytes:
    with suppress(OSError, ValueError), open(path, encoding="utf-8-sig") as stream:
        if len(key := bytes.fromhex(stream.read())) == _KEY_SIZE:
            return key
    raise wrong_key(f"{path} does not hold a master key, which is 64 hexadecimal digits")


def wrong_key(message: str) -> UsageError:
    return UsageError("bad_master_key", message, "Copy master.key from the server that made these records.")
