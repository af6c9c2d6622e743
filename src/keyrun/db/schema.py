"""The schema. Each migration takes the records from one format version to the next."""

MIGRATIONS = (
    """
    -- Every execution, passed or not. `evicted` means that its blobs may be gone.
    CREATE TABLE executions (
        id TEXT PRIMARY KEY,
        key TEXT NOT NULL,
        verdict TEXT NOT NULL,
        failure_kind TEXT,
        message TEXT,
        exit_code INTEGER,
        attempts INTEGER NOT NULL,
        started_at REAL NOT NULL,
        duration_s REAL NOT NULL,
        cpu_s REAL NOT NULL,
        peak_memory BIGINT NOT NULL,
        limits_enforced TEXT NOT NULL,
        environment TEXT NOT NULL,
        log TEXT NOT NULL,
        outputs TEXT,
        reports TEXT,
        envelope TEXT,
        repository TEXT NOT NULL,
        tier TEXT NOT NULL,
        scope TEXT NOT NULL,
        recorded_at REAL NOT NULL,
        used_at REAL NOT NULL,
        evicted INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX executions_by_key ON executions (key, recorded_at);

    -- The passes that may be reused.
    CREATE TABLE results (
        key TEXT NOT NULL,
        repository TEXT NOT NULL,
        tier TEXT NOT NULL,
        scope TEXT NOT NULL,
        execution TEXT NOT NULL,
        outputs TEXT NOT NULL,
        flaky INTEGER NOT NULL,
        PRIMARY KEY (key, repository, tier, scope)
    ) WITHOUT ROWID;

    CREATE TABLE signers (key_id TEXT PRIMARY KEY, public_key TEXT NOT NULL, tier TEXT NOT NULL);

    CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        checkout TEXT NOT NULL,
        session TEXT NOT NULL,
        commit_id TEXT,
        tree TEXT NOT NULL,
        targets TEXT NOT NULL,
        status TEXT NOT NULL,
        counts TEXT,
        started_at REAL NOT NULL,
        duration_s REAL
    );
    CREATE INDEX runs_by_checkout ON runs (checkout, number);

    CREATE TABLE run_tasks (
        run INTEGER NOT NULL,
        task TEXT NOT NULL,
        kind TEXT NOT NULL,
        status TEXT NOT NULL,
        source TEXT,
        key TEXT,
        flaky INTEGER NOT NULL,
        reasons TEXT,
        verdict TEXT NOT NULL,
        failure_kind TEXT,
        message TEXT,
        execution TEXT,
        outputs TEXT,
        duration_s REAL,
        PRIMARY KEY (run, task)
    ) WITHOUT ROWID;

    -- Each task's latest pass or failure in a checkout: what the next miss is compared with.
    CREATE TABLE latest_tasks (
        checkout TEXT NOT NULL,
        task TEXT NOT NULL,
        key TEXT NOT NULL,
        failed INTEGER NOT NULL,
        duration_s REAL,
        PRIMARY KEY (checkout, task)
    ) WITHOUT ROWID;

    -- The first resolution of each set of toolchains, for repositories with no lock.
    CREATE TABLE resolutions (
        platform TEXT NOT NULL,
        request TEXT NOT NULL,
        packages TEXT NOT NULL,
        PRIMARY KEY (platform, request)
    );

    -- An estimate of the store's size, so that a run can tell cheaply whether to evict.
    CREATE TABLE usage (bytes BIGINT NOT NULL);
    """,
    """
    ALTER TABLE executions ADD COLUMN fetches TEXT;
    ALTER TABLE executions ADD COLUMN expires_at REAL;
    ALTER TABLE results ADD COLUMN expires_at REAL
    """,
    """
    ALTER TABLE executions ADD COLUMN findings TEXT;
    ALTER TABLE executions ADD COLUMN revoked TEXT;  -- why an audit took its result away
    ALTER TABLE run_tasks ADD COLUMN blame TEXT;

    -- A row with no test_id is a task as a whole. The recent_ counts fade with each run.
    CREATE TABLE tests (
        repository TEXT NOT NULL,
        task TEXT NOT NULL,
        test_id TEXT NOT NULL,
        shard TEXT NOT NULL,
        runs INTEGER NOT NULL,
        failures INTEGER NOT NULL,
        flakes INTEGER NOT NULL,
        duration_s REAL,
        recent_runs REAL NOT NULL,
        recent_failures REAL NOT NULL,
        recent_flakes REAL NOT NULL,
        seen_at REAL NOT NULL,
        PRIMARY KEY (repository, task, test_id)
    ) WITHOUT ROWID;
    CREATE INDEX whole_tasks ON tests (repository) WHERE test_id = ''
    """,
    """
    -- Each task's dependencies, by their digest. Most runs share theirs with the one before.
    CREATE TABLE graphs (id TEXT PRIMARY KEY, tasks TEXT NOT NULL);
    ALTER TABLE runs ADD COLUMN graph TEXT;
    ALTER TABLE runs ADD COLUMN planned_at REAL;
    CREATE INDEX misses ON run_tasks (run) WHERE reasons IS NOT NULL;

    -- Only a server fills these in.
    ALTER TABLE executions ADD COLUMN worker TEXT;
    ALTER TABLE executions ADD COLUMN leased_at REAL;
    ALTER TABLE executions ADD COLUMN cost BIGINT
    """,
    """
    -- What has been read from GitHub Actions. A source is HOST/OWNER/NAME, in lower case.
    CREATE TABLE actions_sources (source TEXT PRIMARY KEY, facts TEXT NOT NULL, progress TEXT NOT NULL);

    -- The pages of the list of runs whose runs are stored.
    CREATE TABLE actions_pages (
        source TEXT NOT NULL,
        query TEXT NOT NULL,
        etag TEXT NOT NULL,
        total INTEGER NOT NULL,
        seen_at REAL NOT NULL,
        PRIMARY KEY (source, query)
    );

    CREATE TABLE actions_runs (
        source TEXT NOT NULL,
        id BIGINT NOT NULL,
        attempt INTEGER NOT NULL,
        workflow TEXT NOT NULL,
        event TEXT NOT NULL,
        branch TEXT NOT NULL,
        commit_id TEXT NOT NULL,
        fork TEXT,
        pull_request INTEGER,
        target TEXT,
        conclusion TEXT,
        created_at REAL NOT NULL,
        updated_at REAL NOT NULL,
        pull_count INTEGER NOT NULL,
        is_draft INTEGER NOT NULL,
        version TEXT NOT NULL,
        jobs_version TEXT NOT NULL DEFAULT '',  -- that of the run whose jobs are stored
        PRIMARY KEY (source, id)
    );
    CREATE INDEX actions_runs_by_age ON actions_runs (source, created_at, id);

    CREATE TABLE actions_jobs (
        source TEXT NOT NULL,
        run BIGINT NOT NULL,
        id BIGINT NOT NULL,
        attempt INTEGER NOT NULL,
        name TEXT NOT NULL,
        status TEXT NOT NULL,
        conclusion TEXT,
        created_at REAL NOT NULL,
        started_at REAL NOT NULL,
        completed_at REAL,
        runner TEXT NOT NULL,
        runner_group TEXT NOT NULL,
        check_run BIGINT NOT NULL,
        last_attempt INTEGER NOT NULL,
        labels TEXT NOT NULL,
        steps TEXT NOT NULL,
        evidence TEXT,
        lacks_evidence INTEGER NOT NULL,
        PRIMARY KEY (source, run, id)
    );
    CREATE INDEX actions_jobs_to_examine ON actions_jobs (source) WHERE lacks_evidence = 1;

    CREATE TABLE actions_settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)
    """,
    """
    -- What runner machines have told a server, each with the ID of the health key that it used.
    CREATE TABLE machine_heartbeats (
        token TEXT NOT NULL,
        host TEXT NOT NULL,
        installation TEXT NOT NULL,
        heartbeat TEXT NOT NULL,
        seen_at REAL NOT NULL,
        swap_rate REAL,
        repositories TEXT NOT NULL,
        PRIMARY KEY (token, host, installation)
    );

    CREATE TABLE machine_reports (
        token TEXT NOT NULL,
        id TEXT NOT NULL,
        source TEXT NOT NULL,
        host TEXT NOT NULL,
        runner TEXT NOT NULL,
        run BIGINT NOT NULL,
        attempt INTEGER NOT NULL,
        job TEXT NOT NULL,
        started_at REAL NOT NULL,
        ended_at REAL NOT NULL,
        peak_memory BIGINT,
        memory_cap BIGINT,
        oom_kills BIGINT,
        swapped BIGINT NOT NULL,
        peak_load REAL NOT NULL,
        PRIMARY KEY (token, id)
    );
    CREATE INDEX machine_reports_by_age ON machine_reports (source, ended_at);
    CREATE INDEX machine_reports_by_key ON machine_reports (token, ended_at);
    CREATE INDEX machine_reports_with_kills ON machine_reports (source, run) WHERE oom_kills > 0
    """,
    """
    ALTER TABLE executions ADD COLUMN isolation TEXT NOT NULL DEFAULT 'namespaces';
    ALTER TABLE executions ADD COLUMN vm_image TEXT
    """,
)

FORMAT_VERSION = len(MIGRATIONS)
