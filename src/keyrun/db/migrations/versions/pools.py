"""Runner pools."""

from keyrun.db.upgrade import run_script

revision = "7"
down_revision = "6"


def upgrade() -> None:
    run_script(
        """
        ALTER TABLE tokens ADD COLUMN pool TEXT;

        CREATE TABLE pools (name TEXT PRIMARY KEY, settings TEXT NOT NULL, alert_url TEXT, turns TEXT NOT NULL);
        CREATE TABLE pool_sources (
            repository TEXT PRIMARY KEY,
            system TEXT NOT NULL,
            api_url TEXT NOT NULL,
            project TEXT NOT NULL,
            queue TEXT NOT NULL,
            credential TEXT,
            error TEXT,
            paused_until REAL NOT NULL,
            synced_at REAL
        );
        CREATE TABLE pool_hosts (
            id TEXT PRIMARY KEY,
            token TEXT NOT NULL,
            pool TEXT NOT NULL,
            name TEXT NOT NULL,
            platform TEXT NOT NULL,
            size TEXT NOT NULL,
            instance TEXT NOT NULL,
            seen_at REAL NOT NULL,
            condition TEXT NOT NULL
        );
        CREATE TABLE pool_runners (
            id TEXT PRIMARY KEY,
            name TEXT NOT NULL,
            host TEXT NOT NULL,
            pool TEXT NOT NULL,
            repository TEXT NOT NULL,
            label TEXT NOT NULL,
            size TEXT NOT NULL,
            created_at REAL NOT NULL,
            job TEXT,
            state TEXT NOT NULL,
            changed_at REAL NOT NULL,
            forge_id TEXT,
            is_registered INTEGER NOT NULL,
            has_taken INTEGER NOT NULL,
            has_displaced INTEGER NOT NULL,
            has_exited INTEGER NOT NULL,
            ending TEXT,
            why TEXT NOT NULL
        );
        CREATE INDEX live_pool_runners ON pool_runners (host) WHERE state != 'ended';
        CREATE INDEX registered_pool_runners ON pool_runners (repository) WHERE is_registered = 1;
        CREATE INDEX pool_runners_by_forge_id ON pool_runners (repository, forge_id);
        CREATE INDEX pool_runners_by_age ON pool_runners (pool, created_at);
        CREATE TABLE pool_jobs (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            repository TEXT NOT NULL,
            forge_id TEXT NOT NULL,
            run TEXT NOT NULL,
            name TEXT NOT NULL,
            workflow TEXT NOT NULL,
            ref TEXT NOT NULL,
            label TEXT NOT NULL,
            other_labels TEXT NOT NULL,
            cause TEXT NOT NULL,
            url TEXT NOT NULL,
            queued_at REAL NOT NULL,
            pool TEXT NOT NULL,
            size TEXT,
            lane TEXT NOT NULL,
            accounts TEXT NOT NULL,
            estimate BIGINT NOT NULL,
            state TEXT NOT NULL,
            why TEXT NOT NULL,
            hold TEXT NOT NULL,
            not_before REAL NOT NULL,
            failures INTEGER NOT NULL,
            debit BIGINT NOT NULL,
            debit_day INTEGER NOT NULL,
            granted_at REAL,
            started_at REAL,
            ended_at REAL,
            runner TEXT,
            token_class TEXT,
            writer TEXT,
            conclusion TEXT,
            concluded_at REAL,
            verdict TEXT,
            rerun TEXT,
            steps TEXT NOT NULL,
            report TEXT,
            UNIQUE (repository, forge_id)
        );
        CREATE INDEX pool_jobs_by_state ON pool_jobs (state, pool);
        CREATE INDEX pool_jobs_by_run ON pool_jobs (repository, run);
        CREATE INDEX pool_jobs_by_name ON pool_jobs (repository, workflow, name, ended_at);
        CREATE INDEX pool_jobs_by_age ON pool_jobs (pool, queued_at);
        CREATE INDEX open_pool_jobs ON pool_jobs (repository) WHERE conclusion IS NULL;
        CREATE INDEX due_pool_jobs ON pool_jobs (repository) WHERE rerun = 'due';
        CREATE INDEX held_pool_jobs ON pool_jobs (repository) WHERE hold != '';
        CREATE TABLE pool_events (
            number INTEGER PRIMARY KEY, job TEXT NOT NULL, at REAL NOT NULL, phase TEXT NOT NULL, text TEXT NOT NULL
        );
        CREATE INDEX pool_events_by_job ON pool_events (job);
        CREATE TABLE pool_incidents (
            id TEXT PRIMARY KEY,
            pool TEXT NOT NULL,
            repository TEXT NOT NULL,
            job TEXT NOT NULL,
            message TEXT NOT NULL,
            opened_at REAL NOT NULL,
            times INTEGER NOT NULL,
            resolved_at REAL
        );
        CREATE TABLE pool_marks (
            repository TEXT NOT NULL,
            commit_id TEXT NOT NULL,
            said TEXT NOT NULL,
            receipt TEXT,
            PRIMARY KEY (repository, commit_id)
        )
        """
    )
