"""The cache for other tools."""

from keyrun.db.upgrade import run_script

revision = "5"
down_revision = "4"


def upgrade() -> None:
    run_script(
        """
        CREATE TABLE cache_writers (
            id TEXT PRIMARY KEY,
            hash TEXT NOT NULL UNIQUE,
            repository TEXT NOT NULL,
            token_class TEXT NOT NULL,
            scope TEXT NOT NULL,
            name TEXT NOT NULL,
            kind TEXT NOT NULL,
            made_by TEXT NOT NULL,
            parent TEXT,
            proof TEXT UNIQUE,
            created_at REAL NOT NULL,
            expires_at REAL,
            ended_at REAL,
            outcome TEXT
        );
        CREATE INDEX cache_writers_by_repository ON cache_writers (repository, created_at);
        CREATE INDEX cache_writers_by_parent ON cache_writers (parent);
        CREATE INDEX cache_writers_alive ON cache_writers (expires_at) WHERE ended_at IS NULL;
        CREATE TABLE cache_entries (
            space TEXT COLLATE BINARY NOT NULL,
            protocol TEXT COLLATE BINARY NOT NULL,
            key TEXT COLLATE BINARY NOT NULL,
            digest TEXT NOT NULL,
            size BIGINT NOT NULL,
            headers TEXT NOT NULL,
            writer TEXT NOT NULL,
            signature TEXT NOT NULL,
            created_at REAL NOT NULL,
            used_at REAL NOT NULL,
            PRIMARY KEY (space, protocol, key)
        );
        CREATE INDEX cache_entries_by_use ON cache_entries (space, used_at);
        CREATE INDEX cache_entries_by_digest ON cache_entries (digest);
        CREATE INDEX cache_entries_by_writer ON cache_entries (writer, size);
        CREATE TABLE cache_spaces (
            name TEXT COLLATE BINARY PRIMARY KEY,
            kind TEXT NOT NULL,
            repository TEXT NOT NULL,
            entries BIGINT NOT NULL,
            bytes BIGINT NOT NULL
        );
        CREATE INDEX cache_spaces_by_kind ON cache_spaces (kind, repository);
        CREATE TABLE cache_reads (
            writer TEXT NOT NULL,
            reader TEXT NOT NULL,
            reads BIGINT NOT NULL,
            first_at REAL NOT NULL,
            last_at REAL NOT NULL,
            PRIMARY KEY (writer, reader)
        );
        CREATE TABLE cache_restores (
            at REAL NOT NULL,
            reader TEXT NOT NULL,
            repository TEXT NOT NULL,
            protocol TEXT NOT NULL,
            key TEXT NOT NULL,
            tier TEXT NOT NULL,
            times BIGINT NOT NULL,
            bytes BIGINT NOT NULL,
            seconds REAL NOT NULL
        );
        CREATE INDEX cache_restores_by_time ON cache_restores (at);
        CREATE INDEX cache_restores_by_reader ON cache_restores (reader, at);
        CREATE TABLE cache_counts (
            day INTEGER NOT NULL,
            repository TEXT NOT NULL,
            protocol TEXT NOT NULL,
            tier TEXT NOT NULL,
            times BIGINT NOT NULL,
            bytes BIGINT NOT NULL,
            seconds REAL NOT NULL,
            PRIMARY KEY (day, repository, protocol, tier)
        );
        CREATE TABLE cache_purged (
            at REAL NOT NULL,
            repository TEXT NOT NULL,
            digest TEXT NOT NULL
        );
        CREATE INDEX cache_purged_by_time ON cache_purged (at, digest)
        """
    )
