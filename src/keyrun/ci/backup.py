"""Backup and restore: one tar file of rows and blobs, which fits either database and either kind of blob store."""

import io
import json
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import IO, Any

import sqlalchemy

from keyrun.auth.vault import Vault
from keyrun.ci.home import Home, read_master_key, wrong_key
from keyrun.ci.hub import Hub, open_database, open_home_blobs
from keyrun.ci.values import Backup
from keyrun.db.protocol import marks
from keyrun.db.server import Database
from keyrun.db.upgrade import upgrade
from keyrun.model.errors import UsageError
from keyrun.model.ids import Digest
from keyrun.store.blobs import BadBlob
from keyrun.store.store import Store

TABLES = (
    *("executions", "results", "signers", "runs", "run_tasks", "latest_tasks", "resolutions", "tests", "settings"),
    *("wakes", "tokens", "secrets", "audit_log", "repositories", "external_checks", "branches", "pushes", "changes"),
    *("reports", "jobs", "job_manifests", "wants", "leases", "workers", "blobs", "budgets", "spending"),
    *("graphs", "sign_ins", "actions_sources", "actions_pages", "actions_runs", "actions_jobs", "actions_settings"),
    *("machine_heartbeats", "machine_reports"),
    *("placements", "cache_writers", "cache_reads", "cache_restores", "cache_counts", "cache_purged"),
    "vm_images",
    *(
        "pools",
        "pool_sources",
        "pool_hosts",
        "pool_runners",
        "pool_jobs",
        "pool_events",
        "pool_incidents",
        "pool_marks",
    ),
    *("verified_branches", "breakages", "culprits", "cluster_members", "listeners", "notices", "sendings"),
    *("environments", "deliveries", "shadows", "shadow_notes", "run_totals"),
)
"""All but what lasts only as long as a process, and the cache's entries, which builds make again."""

_ABOUT, _END = "keyrun-backup.json", "end"


def back_up(hub: Hub, path: str) -> Backup:
    """The server may go on running."""
    db, rows, blobs = hub.db, 0, 0
    if not any(db.value(f"SELECT 1 FROM {table} LIMIT 1") for table in ("repositories", "runs", "tokens")):
        hint = "Run it on the server's machine, with the server's KEYRUN_HOME."
        raise UsageError("no_records", f"the server in {hub.home.folder} has no records", hint)
    folder = os.path.dirname(path)
    try:
        partial_file = tempfile.NamedTemporaryFile(dir=folder, prefix=".keyrun-", delete=False)  # noqa: SIM115
    except OSError as error:
        raise UsageError(
            "bad_destination", f"cannot write in {folder}: {error.strerror}", "Name another file."
        ) from None
    try:
        with partial_file, tarfile.open(fileobj=partial_file, mode="w") as archive:
            with db.snapshot():
                about = {"revision": _revision(db), "key_check": hub.setting("key_check")}
                _add(archive, _ABOUT, io.BytesIO(json.dumps(about).encode()))
                for table in TABLES:
                    with tempfile.TemporaryFile(dir=folder) as spool:
                        for line in _lines(db, table):
                            spool.write(json.dumps(line).encode() + b"\n")
                            rows += isinstance(line, tuple)
                        _add(archive, f"tables/{table}", spool)
                digests = db.column("SELECT DISTINCT digest FROM blobs")
            for digest in filter(hub.blobs.is_sound, digests):
                with suppress(FileNotFoundError), open(hub.blobs.path(digest), "rb") as stream:
                    _add(archive, f"blobs/{digest}", stream)
                    blobs += 1
            _add(archive, _END, io.BytesIO())
            partial_file.flush()
            os.fsync(partial_file.fileno())
        os.replace(partial_file.name, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial_file.name)
    return Backup(path, rows, blobs, hub.home.key_path)


def restore(home: Home, path: str, key_file: str | None) -> Backup:
    """Into records that hold nothing. They are filled in one transaction, after every blob has arrived."""
    try:
        with tarfile.open(path) as archive:
            members = {member.name: member for member in archive}
            archive.getmember(_END)
            about = json.load(_opened(archive, _ABOUT))
            if about["key_check"] and not key_file and not os.path.exists(home.key_path):
                raise wrong_key("this backup needs its server's master key; name that file with --master-key")
            key = read_master_key(key_file or home.key_path) if about["key_check"] else None
            if key and Vault(key).derive("check") != about["key_check"]:
                raise wrong_key(f"{key_file or home.key_path} is not the key of this backup")
            with closing(open_database(home, about["revision"])) as db, Store(home.settings) as store:
                if not _is_unused(db, about["revision"]):
                    hint = "Restore into a new KEYRUN_HOME and database."
                    raise UsageError("conflict", "this server's database has been used already", hint)
                blobs, digests = (
                    open_home_blobs(home, store.scratch),
                    [n[6:] for n in members if n.startswith("blobs/")],
                )
                for digest in digests:
                    blobs.put_chunks(
                        iter(partial(_opened(archive, members[f"blobs/{digest}"]).read, 1 << 20), b""), Digest(digest)
                    )
                if key and not os.path.exists(home.key_path):
                    home.keep_master_key(key)
                with db.transaction():
                    rows = sum(
                        _load(db, t, _opened(archive, f"tables/{t}")) for t in TABLES if f"tables/{t}" in members
                    )
                    upgrade(db)
    except (tarfile.TarError, KeyError, ValueError, EOFError, BadBlob, FileNotFoundError, IsADirectoryError) as error:
        raise UsageError("bad_backup", f"{path} is not a whole keyrun backup: {error}", "Name another.") from None
    return Backup(path, rows, len(digests), home.key_path)


def _revision(db: Database) -> str:
    return str(db.value("SELECT version_num FROM alembic_version"))


def _is_unused(db: Database, revision: str) -> bool:
    """An earlier release had fewer tables. In a later schema, its rows would miss their migrations."""
    with db.snapshot():
        tables = set(TABLES).intersection(sqlalchemy.inspect(db.connection).get_table_names())
    return _revision(db) == revision and not any(db.value(f"SELECT 1 FROM {table} LIMIT 1") for table in tables)


def _lines(db: Database, table: str) -> Iterator[Any]:
    """A list of the columns, and then a tuple for each row."""
    result = db.connection.exec_driver_sql(f"SELECT * FROM {table}")
    yield list(result.keys())
    yield from map(tuple, result)


def _load(db: Database, table: str, lines: IO[bytes]) -> int:
    columns, count = json.loads(lines.readline()), 0
    if not {column["name"] for column in sqlalchemy.inspect(db.connection).get_columns(table)} >= set(columns):
        raise ValueError(f"its table {table} has unknown columns")
    while batch := list(map(json.loads, islice(lines, 5000))):
        db.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({marks(columns)})", batch)
        count += len(batch)
    if "number" in columns and not db.is_sqlite:
        db.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'number'), max(number)) FROM {table}")
    return count


def _add(archive: tarfile.TarFile, name: str, stream: IO[bytes]) -> None:
    info = tarfile.TarInfo(name)
    info.size = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    archive.addfile(info, stream)


def _opened(archive: tarfile.TarFile, name: str | tarfile.TarInfo) -> IO[bytes]:
    if (stream := archive.extractfile(name)) is None:
        raise KeyError(name)
    return stream
