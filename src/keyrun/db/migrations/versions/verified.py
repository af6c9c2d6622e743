"""The verified branch, culprits, notices and deliveries."""

from keyrun.db.upgrade import run_script

revision = "8"
down_revision = "7"


def upgrade() -> None:
    run_script(
        """
        ALTER TABLE repositories ADD COLUMN automation TEXT NOT NULL DEFAULT '{}';
        ALTER TABLE changes ADD COLUMN compared_with TEXT;
        ALTER TABLE jobs ADD COLUMN avoids TEXT NOT NULL DEFAULT '';

        CREATE TABLE verified_branches (
            id TEXT PRIMARY KEY,
            repository TEXT NOT NULL,
            branch TEXT NOT NULL,
            head TEXT,
            pointer TEXT,
            change TEXT,
            moved_at REAL,
            is_reset INTEGER NOT NULL,
            stopped TEXT,
            error TEXT
        );
        CREATE TABLE breakages (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            repository TEXT NOT NULL,
            branch TEXT NOT NULL,
            task TEXT NOT NULL,
            tests TEXT NOT NULL,
            failure TEXT NOT NULL,
            run TEXT NOT NULL,
            good TEXT,
            bad TEXT NOT NULL,
            blocks INTEGER NOT NULL,
            search TEXT NOT NULL,
            opened_at REAL NOT NULL,
            state TEXT NOT NULL,
            why TEXT NOT NULL,
            culprit TEXT,
            closed_at REAL
        );
        CREATE INDEX breakages_by_task ON breakages (repository, branch, task);
        CREATE INDEX open_breakages ON breakages (repository, branch) WHERE closed_at IS NULL;
        CREATE TABLE culprits (
            id TEXT PRIMARY KEY,
            repository TEXT NOT NULL,
            branch TEXT NOT NULL,
            commit_id TEXT NOT NULL,
            subject TEXT NOT NULL,
            found_at REAL NOT NULL,
            state TEXT NOT NULL,
            why TEXT NOT NULL,
            author TEXT NOT NULL,
            pull TEXT,
            reverted_at REAL,
            revert_commit TEXT,
            revert TEXT,
            merged_as TEXT,
            reland TEXT,
            UNIQUE (repository, branch, commit_id)
        );

        CREATE TABLE cluster_members (
            cluster TEXT NOT NULL,
            change TEXT NOT NULL,
            repository TEXT NOT NULL,
            task TEXT NOT NULL,
            test TEXT,
            error TEXT NOT NULL,
            is_pre_existing INTEGER NOT NULL,
            PRIMARY KEY (change, cluster)
        );
        CREATE INDEX cluster_members_by_cluster ON cluster_members (repository, cluster);
        CREATE TABLE listeners (
            repository TEXT NOT NULL,
            name TEXT NOT NULL,
            agents TEXT NOT NULL,
            mention TEXT,
            url TEXT,
            secret TEXT,
            PRIMARY KEY (repository, name)
        );
        CREATE TABLE notices (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            repository TEXT NOT NULL,
            key TEXT NOT NULL,
            event TEXT NOT NULL,
            text TEXT NOT NULL,
            url TEXT NOT NULL,
            details TEXT NOT NULL,
            data TEXT,
            recipient TEXT,
            pull_request INTEGER,
            change TEXT,
            created_at REAL NOT NULL,
            UNIQUE (repository, key)
        );
        CREATE TABLE sendings (
            id TEXT PRIMARY KEY,
            notice TEXT NOT NULL,
            listener TEXT,
            mention TEXT,
            state TEXT NOT NULL,
            tries INTEGER NOT NULL,
            error TEXT
        );
        CREATE INDEX sendings_by_notice ON sendings (notice);

        CREATE TABLE environments (
            id TEXT PRIMARY KEY,
            repository TEXT NOT NULL,
            name TEXT NOT NULL,
            settings TEXT NOT NULL,
            place TEXT NOT NULL,
            registry_login TEXT,
            prometheus TEXT
        );
        CREATE TABLE deliveries (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            repository TEXT NOT NULL,
            name TEXT NOT NULL,
            environment TEXT NOT NULL,
            change TEXT NOT NULL,
            artifacts TEXT NOT NULL,
            requested_by TEXT,
            is_dry INTEGER NOT NULL,
            created_at REAL NOT NULL,
            step TEXT NOT NULL,
            status TEXT NOT NULL,
            why TEXT NOT NULL,
            is_conclusive INTEGER NOT NULL,
            runs TEXT NOT NULL,
            edits TEXT NOT NULL,
            events TEXT NOT NULL,
            approvals TEXT NOT NULL,
            canceled_by TEXT,
            troubled_since REAL,
            ended_at REAL
        );
        CREATE INDEX deliveries_by_name ON deliveries (repository, name, number)
        """
    )
