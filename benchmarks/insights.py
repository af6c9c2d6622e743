"""Syncs 10,000 and 100,000 jobs from the tests' GitHub stand-in, reports on them, and prints time and memory.

.venv/bin/python -m benchmarks.insights
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.github import github
from tests.support.github_actions import DAY, Job, ago, failed
from tests.support.insights import SLUG, login, pytest_log
from tests.support.repo import KEYRUN, clean_env

SIZES = 10_000, 100_000
JOBS_IN_A_RUN = 20
MOST_MIB, MOST_RATIO = 200, 12
STEPS = tuple((f"Run a step with a name of the usual length, {n}", 12) for n in range(10))
COMMANDS = {
    "First sync and `status`": ("status",),
    "Second sync and `status`": ("status", "--refresh"),
    "`status --json`, with every job": ("status", "--json"),
    "`compare --json`": ("compare", "--json"),
}
# A child's peak memory starts at its parent's, so a small process starts it.
MEASURE = """
import os, subprocess, sys, time
began = time.monotonic()
_, status, used = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.monotonic() - began, used.ru_maxrss / 1024, file=sys.stderr)
sys.exit(bool(status))
"""


def fill(repo, jobs):
    """Over six days. One job in 50 fails, and one in four runs on one of eight own runners."""
    chance, runs = random.Random(1), jobs // JOBS_IN_A_RUN

    def job(number):
        where = {"runner": f"GitHub Actions {chance.randrange(10**9)}" if number % 4 else f"box-{chance.randrange(8)}"}
        where |= {"wait": chance.randrange(200), "seconds": chance.randrange(10, 600)}
        if chance.random() < 0.02:
            return failed(
                f"test ({number})", pytest_log(), steps=(*STEPS, ("Test", where["seconds"] - 120, "failure")), **where
            )
        return Job(f"test ({number})", steps=STEPS, **where)

    for number in range(runs):
        pull = number // 4 + 1 if number % 4 else None
        at = ago(6 * DAY - 6 * DAY * number // (runs + runs // 100))
        repo.run(*map(job, range(JOBS_IN_A_RUN)), at=at, pull=pull, branch=pull and f"work-{pull}")


def measure(jobs):
    with tempfile.TemporaryDirectory() as folder, github(Path(folder, "github")) as hub:
        fill(hub.with_actions(SLUG, files={"tests/test_app.py": ""}), jobs)
        options = {"env": clean_env(Path(folder)) | login(hub), "capture_output": True, "check": True}
        for arguments in COMMANDS.values():
            hub.requests.clear()
            command = [*KEYRUN, "runner", *arguments, "--repo", SLUG, "--days", "7"]
            done = subprocess.run([sys.executable, "-c", MEASURE, *command], **options)
            if "--json" in arguments:
                found = json.loads(done.stdout)
                counted = len(found["jobs"]) if "jobs" in found else sum(place["jobs"] for place in found["places"])
                assert counted == jobs, counted
            yield *map(float, done.stderr.split()[-2:]), sum(status != 304 for *_, status in hub.requests)


if __name__ == "__main__":
    small, large = (list(measure(jobs)) for jobs in SIZES)
    print("| | 10,000 jobs | 100,000 jobs | Ratio of times | Calls that count |\n|---|---|---|---|---|")
    for title, *sides in zip(COMMANDS, small, large, strict=True):
        cells = [f"{seconds:.1f} s, {memory:.0f} MiB" for seconds, memory, _ in sides]
        print(
            f"| {title} | {' | '.join(cells)} | {sides[1][0] / sides[0][0]:.1f} | {sides[0][2]:,} and {sides[1][2]:,} |"
        )
    if any(much[1] >= MOST_MIB or much[0] > MOST_RATIO * few[0] for few, much in zip(small, large, strict=True)):
        sys.exit(f"It took {MOST_MIB} MiB, or over {MOST_RATIO} times as long for ten times the jobs.")
