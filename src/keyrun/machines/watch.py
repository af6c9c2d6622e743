"""What the job-started hook leaves running. It and the hooks speak through files in its working folder."""

import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from keyrun.machines.key import require_key
from keyrun.machines.meter import SAMPLE_S, Meter, Reporter, Subject
from keyrun.machines.readings import this_host
from keyrun.model.errors import UsageError
from keyrun.model.observer import Observer
from keyrun.model.text import field_text


def watch(job: int, worker: int, observer: Observer) -> None:
    """Until the job-completed hook runs, or the runner's worker dies and it never will."""
    reporter = Reporter(require_key(), observer)
    meter, running, measuring = Meter(reporter), Path("running"), Path(f"measuring-{job}")
    meter.begin(_subject())
    measuring.touch()
    try:
        with suppress(FileNotFoundError):
            while running.read_text().strip() == str(job) and psutil.pid_exists(worker):
                meter.sample()
                time.sleep(SAMPLE_S)
        meter.send()
    finally:
        reporter.close()
        measuring.unlink(missing_ok=True)


def _subject() -> Subject:
    try:
        names = (field_text(os.environ[name]) for name in ("RUNNER_NAME", "GITHUB_REPOSITORY", "GITHUB_JOB"))
        (runner, repo, job), run, attempt = names, os.environ["GITHUB_RUN_ID"], os.environ["GITHUB_RUN_ATTEMPT"]
        return Subject(this_host(os.environ.get("KEYRUN_RUNNER_HOST")), runner, repo, int(run), int(attempt), job)
    except (KeyError, ValueError):
        raise UsageError("usage", "no runner has named a job", "Only the job-started hook runs this.") from None
