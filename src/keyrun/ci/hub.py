"""What every operation of a server starts from."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self

import sqlalchemy.exc

from keyrun.auth.secrets import Secrets
from keyrun.auth.vault import Vault
from keyrun.cache.server.downloads import Downloads
from keyrun.cache.server.front import Front
from keyrun.cache.server.oidc import Issuers
from keyrun.cache.server.site import Site
from keyrun.ci.config import Config
from keyrun.ci.home import Home, wrong_key
from keyrun.ci.wakes import Wakes
from keyrun.db.server import Database
from keyrun.db.upgrade import upgrade
from keyrun.forge.protocol import Forge
from keyrun.model.errors import MachineError
from keyrun.model.trust import Origin
from keyrun.signing.dsse import Signer
from keyrun.store.blobs import Blobs
from keyrun.store.served import ServedStore, open_blobs
from keyrun.store.store import Store


def open_database(home: Home, revision: str = "head") -> Database:
    with database_errors():
        db = Database(home.database_url)
        upgrade(db, revision)
    return db


@contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except sqlalchemy.exc.DBAPIError as error:
        raise database_failed(error) from None


def open_home_blobs(home: Home, staging: str, name: str = "blobs") -> Blobs:
    bucket = home.config.bucket
    return open_blobs(home.path(name), staging, bucket.model_dump(exclude_none=True) if bucket else None)


def database_failed(error: sqlalchemy.exc.DBAPIError) -> MachineError:
    message = f"the database failed: {str(error.orig).strip().splitlines()[0]}"
    return MachineError("database_unavailable", message, "Check `database` in keyrun.toml, and that it is up.")


class Hub:
    """Safe to share between threads."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.config: Config = home.config
        self.db = open_database(home)
        self.wakes = Wakes(self.db)
        self.url = self.config.public_url
        self.forges: dict[str, tuple[object, Forge]] = {}
        """By repository: what the client was made from, and the client."""
        self.seats = threading.Semaphore(2)
        """For runs that wait for their jobs in place. The rest of the planning threads stay free."""
        self.stopping = threading.Event()
        self.on_new_work: Callable[[], object] = lambda: None
        """Tells the workers that wait on this server. Those on others find out within a moment."""
        self._cleanup = ExitStack()
        self._cleanup.callback(self.db.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @cached_property
    def vault(self) -> Vault:
        with self.db.transaction():
            expected = self.setting("key_check")
            vault = Vault(self.home.master_key(may_make=expected is None))
            if expected not in (None, vault.derive("check")):
                raise wrong_key(f"{self.home.key_path} is not the key that these records were encrypted with")
            self.set_setting("key_check", vault.derive("check"))
        return vault

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets(self.db, self.vault)

    @cached_property
    def blobs(self) -> Blobs:
        return open_home_blobs(self.home, self.scratch)

    @cached_property
    def cache(self) -> Site:
        """Its blobs lie apart, so that neither its quotas nor a purge can take one that a result stands on."""
        blobs, settings = open_home_blobs(self.home, self.scratch, "cache"), self.config.cache
        signer = Signer(bytes.fromhex(self.vault.derive("cache entries")))
        return Site(self.db, blobs, self.scratch, settings.quotas, signer, settings.lease)

    @cached_property
    def downloads(self) -> Downloads:
        return Downloads(self.cache, self._own_store, self.config.cache.images)

    @cached_property
    def cache_front(self) -> Front:
        return Front(self.cache, self.downloads, bytes.fromhex(self.vault.derive("cache links")), self.url)

    @cached_property
    def issuers(self) -> Issuers:
        return Issuers(self.scratch)

    @property
    def scratch(self) -> str:
        return self._own_store.scratch

    @cached_property
    def _own_store(self) -> Store:
        store = self._cleanup.enter_context(Store(self.home.settings))
        store.clear_dead_sessions()
        return store

    def store(self, origin: Origin) -> ServedStore:
        return ServedStore(self.home.settings, origin, self.db, self.blobs)

    def setting(self, name: str) -> Any:
        return json.loads(self.db.value("SELECT value FROM settings WHERE name = ?", name) or "null")

    def set_setting(self, name: str, value: object) -> None:
        query = "INSERT INTO settings VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        self.db.execute(query, (name, json.dumps(value)))

    def queue_changed(self) -> None:
        """Inside the transaction that may have given a waiting worker something to do."""
        self.set_setting("queue_version", (self.setting("queue_version") or 0) + 1)
        self.db.after_commit(self.on_new_work)
