"""The engine's tables at format version 4, and the server's own."""

from keyrun.db.schema import MIGRATIONS
from keyrun.db.upgrade import run_script

revision = "1"
down_revision = None

_SERVER = """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE servers (id TEXT PRIMARY KEY, seen_at REAL NOT NULL);
    CREATE TABLE wakes (
        kind TEXT NOT NULL,
        subject TEXT NOT NULL,
        calls BIGINT NOT NULL,
        failures INTEGER NOT NULL,
        priority INTEGER NOT NULL,
        workflow TEXT,
        PRIMARY KEY (kind, subject)
    );

    CREATE TABLE tokens (
        id TEXT PRIMARY KEY,
        hash TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        tier TEXT,
        repositories TEXT,
        session TEXT,
        campaign TEXT,
        created_at REAL NOT NULL,
        expires_at REAL,
        revoked_at REAL
    );
    CREATE TABLE sign_ins (
        id TEXT PRIMARY KEY,
        hash TEXT NOT NULL UNIQUE,
        is_link INTEGER NOT NULL,
        person TEXT NOT NULL,
        name TEXT NOT NULL,
        provider TEXT,
        role TEXT,
        claims TEXT NOT NULL,
        created_at REAL NOT NULL,
        expires_at REAL NOT NULL
    );
    CREATE TABLE secrets (
        repository TEXT NOT NULL,
        name TEXT NOT NULL,
        task TEXT NOT NULL,
        branch TEXT NOT NULL,
        lane TEXT NOT NULL,
        sealed TEXT NOT NULL,
        updated_at REAL NOT NULL,
        PRIMARY KEY (repository, name, task, branch, lane)
    );
    CREATE TABLE audit_log (
        number INTEGER PRIMARY KEY,
        at REAL NOT NULL,
        actor TEXT NOT NULL,
        action TEXT NOT NULL,
        repository TEXT,
        subject TEXT NOT NULL
    );

    CREATE TABLE repositories (
        name TEXT PRIMARY KEY,
        url TEXT NOT NULL,
        forge TEXT NOT NULL,
        api_url TEXT,
        slug TEXT,
        credential TEXT,
        hook_secret TEXT NOT NULL,
        default_branch TEXT,
        policy TEXT NOT NULL,
        is_active INTEGER NOT NULL,
        synced_at REAL,
        error TEXT,
        hits_rerun BIGINT NOT NULL,
        wrong_hits BIGINT NOT NULL
    );
    CREATE TABLE external_checks (
        repository TEXT NOT NULL,
        name TEXT NOT NULL,
        url TEXT NOT NULL,
        secret TEXT NOT NULL,
        is_required INTEGER NOT NULL,
        is_post_merge INTEGER NOT NULL,
        PRIMARY KEY (repository, name)
    );
    CREATE TABLE branches (
        repository TEXT NOT NULL, name TEXT NOT NULL, commit_id TEXT NOT NULL, PRIMARY KEY (repository, name)
    );
    -- What webhooks said: who pushed, and commits that a later push has covered.
    CREATE TABLE pushes (
        repository TEXT NOT NULL,
        commit_id TEXT NOT NULL,
        ref TEXT NOT NULL,
        sender TEXT NOT NULL,
        is_bot INTEGER NOT NULL,
        at REAL NOT NULL,
        PRIMARY KEY (repository, commit_id, ref, sender)
    );
    CREATE TABLE changes (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        repository TEXT NOT NULL,
        kind TEXT NOT NULL,
        ref TEXT NOT NULL,
        commit_id TEXT,
        branch TEXT NOT NULL,
        target TEXT,
        pull_request BIGINT,
        author TEXT NOT NULL,
        is_bot INTEGER NOT NULL,
        tier TEXT NOT NULL,
        scope TEXT NOT NULL,
        lane TEXT NOT NULL,
        accounts TEXT NOT NULL,
        is_current INTEGER NOT NULL,
        is_prepared INTEGER NOT NULL,
        tested TEXT,
        base TEXT,
        pack TEXT,
        required TEXT NOT NULL,
        definitions_changed TEXT NOT NULL,
        approved_by TEXT,
        created_at REAL NOT NULL
    );
    CREATE INDEX changes_by_ref ON changes (repository, ref, number);
    CREATE INDEX changes_by_commit ON changes (repository, commit_id);
    CREATE INDEX current_changes ON changes (repository, kind, branch) WHERE is_current = 1;

    ALTER TABLE runs ADD COLUMN repository TEXT;
    ALTER TABLE runs ADD COLUMN change TEXT;
    ALTER TABLE runs ADD COLUMN check_name TEXT;
    ALTER TABLE runs ADD COLUMN lane TEXT;
    ALTER TABLE runs ADD COLUMN accounts TEXT;
    ALTER TABLE runs ADD COLUMN request TEXT;
    ALTER TABLE runs ADD COLUMN is_planned INTEGER;
    ALTER TABLE runs ADD COLUMN host_tools TEXT;
    ALTER TABLE runs ADD COLUMN remaining BIGINT;
    ALTER TABLE runs ADD COLUMN held TEXT;
    ALTER TABLE runs ADD COLUMN error TEXT;
    ALTER TABLE runs ADD COLUMN notes TEXT;
    ALTER TABLE runs ADD COLUMN answer TEXT;
    CREATE INDEX runs_by_change ON runs (change);
    CREATE INDEX runs_by_repository ON runs (repository, number);
    CREATE INDEX runs_by_status ON runs (status);
    CREATE TABLE reports (
        repository TEXT NOT NULL,
        commit_id TEXT NOT NULL,
        context TEXT NOT NULL,
        digest TEXT NOT NULL,
        receipt TEXT,
        PRIMARY KEY (repository, commit_id, context)
    );

    CREATE TABLE jobs (
        id TEXT PRIMARY KEY,
        repository TEXT NOT NULL,
        tier TEXT NOT NULL,
        scope TEXT NOT NULL,
        key TEXT NOT NULL,
        task TEXT NOT NULL,
        change TEXT NOT NULL,
        state TEXT NOT NULL,
        is_joinable INTEGER NOT NULL,
        is_open INTEGER NOT NULL,
        platform TEXT NOT NULL,
        host TEXT,
        cpus INTEGER NOT NULL,
        memory BIGINT NOT NULL,
        gpus INTEGER NOT NULL,
        spec TEXT NOT NULL,
        longest_s REAL NOT NULL,
        attempts INTEGER NOT NULL,
        failed_on TEXT,
        failed_at REAL,
        execution TEXT,
        outcome TEXT,
        created_at REAL NOT NULL
    );
    CREATE INDEX jobs_by_key ON jobs (key) WHERE state != 'done';
    CREATE INDEX queued_jobs ON jobs (tier, platform, cpus, memory) WHERE state = 'queued';
    CREATE INDEX jobs_by_execution ON jobs (execution);
    CREATE TABLE job_manifests (job TEXT PRIMARY KEY, manifest TEXT NOT NULL);
    CREATE TABLE wants (
        number INTEGER PRIMARY KEY,
        run TEXT NOT NULL,
        task TEXT NOT NULL,
        key TEXT NOT NULL,
        purpose TEXT NOT NULL,
        job TEXT NOT NULL,
        reasons TEXT NOT NULL,
        rank REAL NOT NULL,
        estimate BIGINT NOT NULL,
        UNIQUE (run, task, key, purpose)
    );
    CREATE INDEX wants_in_order ON wants (run, rank, number);
    CREATE INDEX wants_by_job ON wants (job);
    CREATE TABLE leases (
        id TEXT PRIMARY KEY,
        job TEXT NOT NULL,
        worker TEXT NOT NULL,
        run TEXT NOT NULL,
        task TEXT NOT NULL,
        lane TEXT NOT NULL,
        accounts TEXT NOT NULL,
        size TEXT NOT NULL,
        vcpus INTEGER NOT NULL,
        estimate BIGINT NOT NULL,
        granted_at REAL NOT NULL,
        expires_at REAL NOT NULL,
        has_started INTEGER NOT NULL,
        ending TEXT,
        vcpu_seconds BIGINT NOT NULL,
        cost BIGINT NOT NULL
    );
    CREATE INDEX leases_by_run ON leases (run);
    CREATE UNIQUE INDEX live_leases ON leases (job) WHERE ending IS NULL;
    CREATE TABLE live_logs (
        lease TEXT NOT NULL, start BIGINT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (lease, start)
    );
    CREATE TABLE workers (
        id TEXT PRIMARY KEY,
        token TEXT NOT NULL,
        name TEXT NOT NULL,
        tier TEXT NOT NULL,
        keys TEXT NOT NULL,
        platform TEXT NOT NULL,
        host TEXT NOT NULL,
        cpus INTEGER NOT NULL,
        memory BIGINT NOT NULL,
        gpus INTEGER NOT NULL,
        runs_open INTEGER NOT NULL,
        instance TEXT NOT NULL,
        seen_at REAL NOT NULL,
        repositories TEXT,
        is_revoked INTEGER NOT NULL
    );
    CREATE INDEX executions_by_worker ON executions (worker);
    CREATE INDEX results_by_execution ON results (execution);

    -- Who has shown that they have a blob's bytes. Knowing a digest is no right to read it.
    CREATE TABLE blobs (
        digest TEXT NOT NULL,
        repository TEXT NOT NULL,
        tier TEXT NOT NULL,
        scope TEXT NOT NULL,
        size BIGINT NOT NULL,
        used_at REAL NOT NULL,
        PRIMARY KEY (digest, repository, tier, scope)
    ) WITHOUT ROWID;

    CREATE TABLE budgets (
        kind TEXT NOT NULL, name TEXT NOT NULL, period TEXT NOT NULL, cap BIGINT NOT NULL,
        PRIMARY KEY (kind, name, period)
    );
    CREATE TABLE spending (
        kind TEXT NOT NULL, name TEXT NOT NULL, day INTEGER NOT NULL, amount BIGINT NOT NULL,
        PRIMARY KEY (kind, name, day)
    )
"""


def upgrade() -> None:
    for script in (*MIGRATIONS[:4], _SERVER):
        run_script(script)
