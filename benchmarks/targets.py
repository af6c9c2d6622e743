"""Measures keyrun's targets through a real server and workers, and prints the tables of docs/performance.md.

    .venv/bin/python -m benchmarks.targets [--only pushes,failures,merges,hits,load]

It needs what `scripts/test` installs, npm, and a quiet machine.
"""

import argparse
import os
import random
import re
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import load, wrong_hits
from benchmarks.engine import GENERATOR, Bench, expect, measure, row
from benchmarks.stage import PACKAGES, Stage, percentile, seconds, source, spread, staged

LAST_LAYER = range(876, PACKAGES)
ON_MAIN, ON_A_BRANCH, VERDICT = "keyrun/merged (push)", "keyrun/pr (push)", "keyrun/verdict"
PEER_EVERY = 10
"""A clone and Turborepo take too long for every push."""
PROBE = 'began=${EPOCHREALTIME:?}; cat src/* >/dev/null; echo "probe $began ${EPOCHREALTIME:?}"\n'


class Targets:
    def __init__(self, bench: Bench, stage: Stage, seed: int) -> None:
        self.bench, self.stage, self.random = bench, stage, random.Random(seed)
        self.site = stage.site
        self._broken: set[int] = set()

    def first_run(self) -> None:
        started, head = time.time(), self.stage.head()
        expect(self.stage.ended(head, 0.5)["counts"]["ran"], 2 * PACKAGES)
        served, local = time.time() - started, self.bench.large[1].wall
        row(
            "First run: 2,000 tasks executed",
            seconds(served),
            f"`keyrun run`: {seconds(local)}",
            f"{served / local:.1f}",
        )
        self.stage.until_verified(head)

    def pushes(self) -> None:
        self._all_hits()
        self._one_miss()

    def _all_hits(self) -> None:
        ours, theirs = [], []
        for number in self.bench.rounds:
            commit, landed = self.stage.push("main", {"README.md": f"{number} {time.time()}\n"})
            expect(self.stage.posted(commit, ON_MAIN), "success")
            ours.append(time.time() - landed)
            expect(self.stage.ended(commit)["counts"]["hit"], 2 * PACKAGES)
            self.stage.until_verified(commit)
            if number % PEER_EVERY == 0:
                cost = self._turborepo("main")
                expect("2000 cached" in cost.stdout, True)
                theirs.append(cost.wall)
        self._beside("Verdict when every task is a hit, p50 and p99", ours, theirs)

    def _one_miss(self) -> None:
        planned, running, readable, theirs = [], [], [], []
        for number in self.bench.rounds:
            script, branch = f"packages/p{self.random.choice(LAST_LAYER):04d}/build.sh", f"probe-{number}"
            commit, landed = self.stage.push(branch, {script: f"{PROBE}{self.stage.read(script)}# {time.time()}\n"})
            run = self.stage.run_of(commit, lambda run: run["counts"])["run"]
            planned.append(time.time() - landed)
            expect(self.stage.posted(commit, ON_A_BRANCH), "success")
            ((task, queued_at),) = self.stage.rows(
                "SELECT jobs.task, created_at FROM jobs JOIN leases ON job = jobs.id WHERE run = ?", run
            )
            log = self.site.request("GET", "/log/raw", params={"run": run, "task": task}).text
            began, has_read = map(float, re.search(r"probe (\S+) (\S+)", log).groups())
            running.append(began - queued_at)
            readable.append(has_read - began)
            if number % PEER_EVERY == 0:
                theirs.append(self._turborepo(branch, "--dry=json").wall)
            self.stage.git("update-ref", "-d", f"refs/heads/{branch}")
        self._beside("Plan ready after a push, p50 and p99", planned, theirs)
        row("Task running, from a warm worker, p50 and p99", spread(running), "", "")
        row("Inputs readable inside the task, p50 and p99", spread(readable), "", "")

    def _turborepo(self, branch: str, *options: str):
        clone = self.bench.work / "clone"
        script = f'git clone -q --depth 1 --branch {branch} "file://$0" clone && cd clone && exec "$@"'
        cost = measure(self.bench.work, "sh", "-c", script, self.stage.remote, *self.bench.turbo, *options)
        shutil.rmtree(clone)
        os.sync()
        return cost

    def _beside(self, label: str, ours: list[float], theirs: list[float]) -> None:
        own, peer = statistics.median(ours[::PEER_EVERY]), statistics.median(theirs)
        row(label, spread(ours), f"A clone and Turborepo: {seconds(peer)}", f"{peer / own:.0f} times faster")

    def failures(self) -> None:
        """Each push changes one package's output, so that all above it runs again, and breaks one test."""
        rounds = range(len(self.bench.rounds) // 5)
        own = [self._failure(package := self.random.randrange(1, PACKAGES), "FAIL_TEST", package) for _ in rounds]
        for whose, times in (("the edited package's", own), ("a dependent's", [self._snapshot() for _ in rounds])):
            reported, in_name_order = zip(*times, strict=True)
            shares = ", ".join(f"{percentile(reported, at) / percentile(in_name_order, at):.2f}" for at in (0.5, 0.9))
            label = f"First failing test reported, when it is {whose}, p50 and p90"
            row(label, spread(reported, 0.9), f"In name order: {spread(in_name_order, 0.9)}", shares)

    def _snapshot(self) -> tuple[float, float]:
        """A test that pins its package's output has never failed, so nothing points to it."""
        edited = self.random.choice([each for each in range(1, PACKAGES) if self.stage.above([each]) - self._broken])
        dependent = self.random.choice(sorted(self.stage.above([edited]) - self._broken))
        run, script = self.stage.run_of_main(), f"packages/p{dependent:04d}/test.sh"
        original, digest = self.stage.read(script), self.stage.output_digest(run, dependent)
        pinned = f"{original}sha256sum dist/out.txt | grep {digest}\n"
        self.stage.until_verified(self.stage.push("main", {script: pinned})[0])
        times = self._failure(edited, "x =", dependent)
        self.stage.until_verified(self.stage.push("main", {script: original})[0])
        return times

    def _failure(self, edited: int, text: str, broken: int) -> tuple[float, float]:
        """When it was reported, and when it would have been in name order."""
        self._broken.add(broken)
        branch, failing = f"failure-{time.time_ns()}", f"test:p{broken:04d}"
        commit, landed = self.stage.push(branch, {source(edited): f"{text} {time.time()}\n"})
        expect(self.stage.posted(commit, ON_A_BRANCH), "failure")
        reported, run = time.time() - landed, self.stage.ended(commit)["run"]
        query = """SELECT task, recorded_at, status FROM run_tasks JOIN executions ON executions.id = execution
                   WHERE run = (SELECT number FROM runs WHERE id = ?) AND source = 'ran'"""
        rows = self.stage.rows(query, run)
        expect([task for task, _, status in rows if status == "FAILED"], [failing])
        self.stage.git("update-ref", "-d", f"refs/heads/{branch}")
        # In name order it would have ended when as many tasks had, and been reported as much later.
        ended = {task: at for task, at, _ in rows}
        its_turn = sorted(ended.values())[sorted(ended).index(failing)]
        return reported, reported + its_turn - ended[failing]

    def merges(self) -> None:
        beyond = []
        for number in range(len(self.bench.rounds) // 10):
            merged, landed = self._land(f"merge-{number}", "alice", self.random.randrange(750, PACKAGES))
            self.stage.until_verified(merged)
            took, run = time.time() - landed, self.stage.ended(merged)["run"]
            spans = self.site.api("GET", f"/runs/{run}/overview")["spans"]
            beyond.append(took - sum(span["duration_s"] for span in spans if span["critical"]))
        row("Merge to `main@verified`, beyond the critical path, p50 and most", spread(beyond, 1), "", "")

        ((before,),) = self.stage.rows("SELECT count(*) FROM runs")
        packages = self.random.choices(range(750, PACKAGES), k=len(self.bench.rounds) // 2)
        with ThreadPoolExecutor(4) as team:
            by = [("alice", "") if number % 10 == 0 else ("robot", "agent/") for number in range(len(packages))]
            names = [f"{prefix}change-{number}" for number, (_, prefix) in enumerate(by)]
            list(team.map(self._land, names, (author for author, _ in by), packages))
        self.stage.until_verified(self.stage.head())
        ((after,),) = self.stage.rows("SELECT count(*) FROM runs")
        row("CI runs per merged pull request", f"{(after - before) / len(packages):.2f}", "", "")

    def _land(self, branch: str, author: str, package: int) -> tuple[str, float]:
        commit, _ = self.stage.push(branch, {source(package, branch.replace("/", "-")): f"x = {time.time()};\n"})
        time.sleep(1)  # as between `git push` and `gh pr create`
        number = self.stage.open_pull(branch, author)
        expect(self.stage.posted(commit, VERDICT), "success")
        landed = time.time()
        return self.stage.close_pull(number, branch, merges=True), landed

    def hits(self) -> None:
        wrong_hits.measure(self.stage, self.bench.work / "plain", self.random, 100 * len(self.bench.rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="pushes,failures,merges,hits,load")
    parser.add_argument("--rounds", type=int, default=100, help="pushes of each kind; the other counts follow from it")
    parser.add_argument("--pulls", type=int, default=1000, help="agents' pull requests in the load")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--generator", type=Path, default=GENERATOR, help="make_monorepo.py")
    parser.add_argument("--work", type=Path, help="a new folder, in which the servers' logs and records are kept")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.work or Path(temporary)).resolve()
        work.mkdir(exist_ok=True)
        bench = Bench(work, args.generator.resolve(), args.rounds)
        if parts := [part for part in args.only.split(",") if part != "load"]:
            row("", "keyrun", "Compared with", "Ratio")
            row(*["---"] * 4)
            bench.large, bench.turbo  # noqa: B018  # prepared before any server shares the machine
            with staged(work / "targets", bench.repository(PACKAGES), ("protected", "shared")) as stage:
                targets = Targets(bench, stage, args.seed)
                for part in ("first_run", *parts):
                    getattr(targets, part)()
        if "load" in args.only.split(","):
            load.measure(work / "load", bench.repository(PACKAGES), args.pulls, args.seed)


if __name__ == "__main__":
    main()
