"""A day's pull requests, as fast as PostgreSQL, MinIO, two servers and four workers take them."""

import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import history
from benchmarks.engine import busy_seconds, expect, row
from benchmarks.stage import Stage, seconds, source, spread, staged
from tests.support.services import minio, postgres

TIERS = ("protected", "shared", "shared", "shared")
IN_FLIGHT = 24
MIB = 2**20


class Pull(NamedTuple):
    author: str
    branch: str
    package: int
    pushes: list[str]
    """What its one new file holds after each."""
    merges: bool

    @property
    def lane(self) -> str:
        return "agents" if self.branch.startswith("agent/") else "people"


def pulls(of_agents: int, chance: random.Random) -> list[Pull]:
    """One in ten fails and is mended, one in five changes an output, and one in three is merged."""
    made = []
    for number in range(of_agents * 11 // 10):
        author, prefix = ("alice", "") if number % 11 == 10 else (f"robot-{number % 8}", "agent/")
        text = f"x = {number};\n" if chance.random() < 0.2 else f"// {number}\n"
        pushes = [f"// FAIL_TEST {number}\n", text] if chance.random() < 0.1 else [text]
        made.append(
            Pull(author, f"{prefix}pull-{number}", chance.randrange(750, 1000), pushes, chance.random() < 1 / 3)
        )
    return made


class Replay:
    def __init__(self, stage: Stage, pulls: list[Pull]) -> None:
        self.stage, self.pulls = stage, pulls
        self.verdict_s: dict[str, list[float]] = defaultdict(list)
        self.sizes: list[tuple[int, list[float]]] = []
        self._done, self._counting = 0, threading.Lock()

    def run(self) -> None:
        self._note_sizes()
        with ThreadPoolExecutor(IN_FLIGHT) as authors:
            list(authors.map(self._see_through, self.pulls))
        self.stage.until_verified(self.stage.head(), 0.2)

    def _see_through(self, pull: Pull) -> None:
        stage, number = self.stage, None
        for text in pull.pushes:
            start = pull.branch if number else "main"
            commit, landed = stage.push(pull.branch, {source(pull.package, pull.branch.split("/")[-1]): text}, start)
            if number:
                stage.announce("pull_request", pull.author, action="synchronize", pull_request={"number": number})
            number = number or stage.open_pull(pull.branch, pull.author)
            expect(stage.posted(commit, "keyrun/verdict", 0.1), "failure" if "FAIL_TEST" in text else "success")
            self.verdict_s[pull.lane].append(time.time() - landed)
        stage.close_pull(number, pull.branch, merges=pull.merges)
        with self._counting:
            self._done += 1
            if self._done in (len(self.pulls) * quarter // 4 for quarter in (1, 2, 3, 4)):
                self._note_sizes()

    def _note_sizes(self) -> None:
        site = self.stage.site
        largest = [max(_resident(each) for each in group) for group in (site.servers, site.workers)]
        ((database,),) = self.stage.rows("SELECT pg_database_size(current_database())")
        self.sizes.append((self._done, [size / MIB for size in (*largest, database)]))


def _resident(each) -> int:
    return psutil.Process(each.process.pid).memory_info().rss


def _processor_seconds(stage: Stage, database: psutil.Process) -> dict[str, float]:
    """With those of the children, such as git and the sandboxes."""

    def of(processes) -> float:
        whole = [each for process in processes for each in (process, *process.children(recursive=True))]
        return sum(sum(times[:4]) for each in whole if (times := _times(each)))

    servers, workers = (
        [psutil.Process(e.process.pid) for e in group] for group in (stage.site.servers, stage.site.workers)
    )
    return {
        "the servers": of(servers),
        "their Python alone": sum(sum(server.cpu_times()[:2]) for server in servers),
        "the workers": of(workers),
        "PostgreSQL": of([database]),
        "the whole machine": busy_seconds(),
    }


def _times(process: psutil.Process):
    try:
        return process.cpu_times()
    except psutil.NoSuchProcess:
        return None


def _report(replay: Replay, began: float, took: float, used: dict[str, float]) -> None:
    stage, count = replay.stage, len(replay.pulls)
    ((runs,),) = stage.rows("SELECT count(*) FROM runs WHERE started_at > ?", began)
    query = "SELECT lane, granted_at - created_at FROM leases JOIN jobs ON jobs.id = job WHERE created_at > ?"
    waits = stage.rows(query, began)
    merged = sum(pull.merges for pull in replay.pulls)
    print(f"\n{count:,} pull requests in {seconds(took)}, or {count / took * 3600:,.0f} an hour:", end=" ")
    print(f"{runs:,} runs, {len(waits):,} executions and {merged} merges.")
    print("Processor time for each:", ", ".join(f"{who} {spent / count:.2f} s" for who, spent in used.items()), "\n")
    row("Lane", "Executions", "Wait for a worker, p50 and p95", "Push to verdict, p50 and p95")
    row(*["---"] * 4)
    for lane in ("main", "people", "agents"):
        own, verdicts = [wait for each, wait in waits if each == lane], replay.verdict_s[lane]
        row(lane, f"{len(own):,}", spread(own, 0.95), spread(verdicts, 0.95) if verdicts else "")
    print()
    row("Pull requests", "The larger server", "The largest worker", "The database")
    row(*["---"] * 4)
    for done, sizes in replay.sizes:
        row(f"{done:,}", *(f"{size:,.0f} MiB" for size in sizes))


def measure(folder: Path, generated: Path, of_agents: int, seed: int) -> None:
    folder.mkdir()
    with postgres(folder / "postgres", tuning=()) as server, minio(folder / "minio") as bucket:
        database = psutil.Process(int((folder / "postgres/data/postmaster.pid").read_text().split()[0]))
        with staged(folder / "stage", generated, TIERS, database=server.new_database(), minio=bucket) as stage:
            stage.until_verified(stage.head(), 0.5)
            replay = Replay(stage, pulls(of_agents, random.Random(seed)))
            began, before = time.time(), _processor_seconds(stage, database)
            replay.run()
            took, after = time.time() - began, _processor_seconds(stage, database)
            _report(replay, began, took, {who: after[who] - before[who] for who in after})
            history.measure(stage)
