"""Times keyrun beside Turborepo and moon, in one run, and prints the table of docs/performance.md.

    .venv/bin/python benchmarks/engine.py [--only plan,verdict,overhead,edit,scale]

It needs npm, unshare, and a quiet machine: processor time is read for the whole machine, so
that daemons and the kernel's own work count for whoever caused them.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keyrun

PEERS = ("turbo@2.11.14", "@moonrepo/cli@2.5.5")
GENERATOR = Path(__file__).resolve().parents[2] / "shared/bench/make_monorepo.py"
KEYRUN = str(Path(sys.executable).with_name("keyrun"))
OFFLINE = ("unshare", "--map-root-user", "--net")
ENV = {
    "DO_NOT_TRACK": "1",
    "TURBO_TELEMETRY_DISABLED": "1",
    "TURBO_NO_UPDATE_NOTIFIER": "1",
    "MOON_TELEMETRY": "false",
    "MOON_TOOLCHAIN_FORCE_GLOBALS": "true",
    "PROTO_OFFLINE": "1",
    "PROTO_TELEMETRY": "false",
    "GIT_AUTHOR_NAME": "Bench",
    "GIT_AUTHOR_EMAIL": "bench@example.invalid",
    "GIT_COMMITTER_NAME": "Bench",
    "GIT_COMMITTER_EMAIL": "bench@example.invalid",
}


# A process starts with its parent's peak, so a small parent has to do the measuring.
WITH_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    stdout: str

    @property
    def counts(self) -> dict[str, int]:
        return json.loads(self.stdout.splitlines()[0])["counts"]

    @property
    def peak_mib(self) -> float:
        return float(self.stdout.splitlines()[1])


def busy_seconds() -> float:
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def measure(folder: Path, *argv: object, **env: object) -> Cost:
    variables = os.environ | ENV | {name: str(value) for name, value in env.items()}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        cpu, wall = busy_seconds(), time.perf_counter()
        process = subprocess.Popen(list(map(str, argv)), cwd=folder, env=variables, stdout=out, stderr=err)
        process.wait()
        wall, cpu = time.perf_counter() - wall, busy_seconds() - cpu
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(f"{argv} failed:\n{out.read()[-2000:]}\n{err.read()[-2000:]}")
        return Cost(wall, cpu, out.read())


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"expected {wanted}, found {found}: the timings would not compare like with like")


def median(costs: list[Cost], field: str = "wall") -> float:
    return statistics.median(getattr(cost, field) for cost in costs)


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


class Bench:
    def __init__(self, work: Path, generator: Path, rounds: int) -> None:
        self.work = work
        self.generator = generator
        self.rounds = range(rounds)

    def repository(self, packages: int) -> Path:
        folder = self.work / f"repo-{packages}"
        if not folder.exists():
            measure(self.work, sys.executable, self.generator, "--packages", packages, "--out", folder)
        return folder

    def peer(self, name: str) -> tuple[object, ...]:
        """The native program, without its Node launcher."""
        folder = self.work / "peers"
        if not folder.exists():
            measure(self.work, "npm", "install", "--prefix", folder, *PEERS)
        pattern = {"turbo": "@turbo/*/bin/turbo", "moon": "@moonrepo/core-*/moon"}[name]
        return (*OFFLINE, next((folder / "node_modules").glob(pattern)))

    def keyrun(self, folder: Path, *args: object, home: str = "home", peak: bool = False) -> Cost:
        parent = (sys.executable, "-c", WITH_PEAK) if peak else ()
        return measure(folder, *parent, KEYRUN, *args, "--json", KEYRUN_HOME=self.work / home)

    @cached_property
    def turbo(self) -> tuple[object, ...]:
        """The command, with a full cache. That is filled through a stand-in for npm, and is not timed."""
        command = (*self.peer("turbo"), "run", "build", "test", f"--cache-dir={self.work / 'turbo-cache'}")
        shim = self.work / "shim/npm"
        shim.parent.mkdir(exist_ok=True)
        shim.write_text('#!/bin/sh\n[ "$1" = run ] && exec sh "$2.sh"\necho 11.0.0\n')
        shim.chmod(0o755)
        measure(self.repository(1000), *command, PATH=f"{shim.parent}:{os.environ['PATH']}")
        return (*command, "--concurrency=2", "--output-logs=errors-only")

    def mirror(self, packages: int) -> tuple[Path, Cost]:
        """A bare clone with every result stored, and what that first run cost."""
        folder = self.work / f"mirror-{packages}"
        if not folder.exists():
            measure(self.work, "git", "clone", "-q", "--mirror", self.repository(packages), folder)
        return folder, self.keyrun(folder, "run", "--rev", "main", home=f"home-{packages}", peak=True)

    @cached_property
    def large(self) -> tuple[Path, Cost]:
        return self.mirror(1000)

    def commit(self, packages: int, path: str, line: str) -> None:
        with open(self.repository(packages) / path, "a") as stream:
            stream.write(f"{line}\n")
        measure(self.repository(packages), "git", "add", path)
        measure(self.repository(packages), "git", "commit", "-qm", "Edit")

    def all_hit_plan(self, mirror: Path, packages: int) -> Cost:
        """Of a commit that keyrun has never seen."""
        self.commit(packages, "README.md", str(time.time()))
        measure(mirror, "git", "fetch", "-q")
        cost = self.keyrun(mirror, "plan", "--rev", "main", home=f"home-{packages}")
        expect(cost.counts["hit"], 2 * packages)
        return cost

    def plan(self) -> None:
        mirror, turbo = self.large[0], self.turbo
        ours, theirs = [], []
        for _ in self.rounds:
            ours.append(self.all_hit_plan(mirror, 1000))
            theirs.append(measure(self.repository(1000), *turbo, "--dry=json"))
            expect([task["cache"]["status"] for task in json.loads(theirs[-1].stdout)["tasks"]], ["HIT"] * 2000)
        self.compare("`plan --rev`, all hits, against `turbo run --dry=json`", ours, theirs)

    def verdict(self) -> None:
        mirror, turbo, clone = self.large[0], self.turbo, self.work / "clone"
        ours, theirs = [], []
        for _ in self.rounds:
            self.commit(1000, "README.md", str(time.time()))
            script = 'git fetch -q && exec "$0" run --rev main --json'
            ours.append(measure(mirror, "sh", "-c", script, KEYRUN, KEYRUN_HOME=self.work / "home-1000"))
            expect(ours[-1].counts["hit"], 2000)
            script = f'git clone -q --depth 1 "file://$0" {clone.name} && cd {clone.name} && exec "$@"'
            theirs.append(measure(self.work, "sh", "-c", script, self.repository(1000), *turbo))
            expect("2000 cached" in theirs[-1].stdout, True)
            shutil.rmtree(clone)
            os.sync()
        self.compare("New commit to all-hit verdict, against a shallow clone and `turbo run`", ours, theirs)

    def overhead(self) -> None:
        self.keyrun(self.work, "doctor")  # downloads are not overhead
        loop = "for s in build test; do for p in packages/*; do (cd $p && exec sh $s.sh); done; done"
        bare, ours, theirs = [], [], []
        for _ in self.rounds:
            name = f"cold-{time.time_ns()}"
            clones = [self.work / f"{name}-{who}" for who in ("bare", "keyrun", "moon")]
            for clone in clones:
                measure(self.work, "git", "clone", "-q", self.repository(100), clone)
            os.sync()
            bare.append(measure(clones[0], "sh", "-ec", loop))
            ours.append(self.keyrun(clones[1], "run", "--jobs", 2, home=name))
            expect(ours[-1].counts["ran"], 200)
            theirs.append(measure(clones[2], *self.peer("moon"), "run", ":build", ":test", "-c", 2))
            expect(len(list(clones[2].glob("packages/*/dist/out.txt"))), 100)
        own, peer = ((median(costs, "cpu") - median(bare, "cpu")) / 200 for costs in (ours, theirs))
        label = "Processor time added to each executed task, against moon with no sandbox"
        row(label, f"{own * 1000:.1f} ms", f"{peer * 1000:.1f} ms", f"{own / peer:.2f} of it")

    def edit(self) -> None:
        mirror, turbo = self.large[0], self.turbo
        self.commit(1000, "packages/p0000/src/f000.js", f"// {time.time()}")
        measure(mirror, "git", "fetch", "-q")
        ran = self.keyrun(mirror, "run", "--rev", "main", home="home-1000").counts["ran"]
        planned = json.loads(measure(self.repository(1000), *turbo, "--dry=json").stdout)["tasks"]
        misses = sum(task["cache"]["status"] != "HIT" for task in planned)
        row("Tasks re-run by a comment edit in the root package, against Turborepo", str(ran), str(misses), "")
        measure(self.repository(1000), "git", "revert", "--no-edit", "HEAD")

    def scale(self) -> None:
        sizes = {1000: self.large, 10_000: self.mirror(10_000)}
        firsts = {size: [cost] for size, (_, cost) in sizes.items()}
        plans: dict[int, list[Cost]] = {size: [] for size in sizes}
        peaks: dict[int, list[Cost]] = {size: [] for size in sizes}
        for size, (mirror, first) in sizes.items():
            expect(first.counts["ran"], 2 * size)  # fails if --work was used before
            # An edit to the definitions has them evaluated again, which is when a plan needs most memory.
            self.commit(size, ".keyrun/ci.star", f"# {time.time()}")
            measure(mirror, "git", "fetch", "-q")
            peaks[size].append(self.keyrun(mirror, "plan", "--rev", "main", home=f"home-{size}", peak=True))
        for _ in self.rounds:
            for size, (mirror, _) in sizes.items():
                plans[size].append(self.all_hit_plan(mirror, size))
        for label, costs, field, form in (
            ("All-hit plan, time", plans, "wall", "{:.2f} s"),
            ("Plan after an edit to the definitions, time", peaks, "wall", "{:.2f} s"),
            ("The same, peak memory", peaks, "peak_mib", "{:.0f} MiB"),
            ("First run, time", firsts, "wall", "{:.0f} s"),
            ("The same, peak memory", firsts, "peak_mib", "{:.0f} MiB"),
        ):
            large, small = (median(costs[size], field) for size in (10_000, 1000))
            row(
                f"{label}: 20,000 tasks against 2,000",
                form.format(large),
                form.format(small),
                f"{large / small:.1f} times",
            )

    def compare(self, label: str, ours: list[Cost], theirs: list[Cost]) -> None:
        own, peer = median(ours), median(theirs)
        row(label, f"{own:.2f} s", f"{peer:.2f} s", f"{peer / own:.1f} times faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="overhead,plan,verdict,scale,edit")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--generator", type=Path, default=GENERATOR, help="make_monorepo.py")
    parser.add_argument("--work", type=Path, help="a folder to keep repositories and caches in between calls")
    args = parser.parse_args()
    compileall.compile_dir(Path(keyrun.__file__).parent, quiet=1)  # as `pip install` does
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.work or Path(temporary)).resolve()
        work.mkdir(exist_ok=True)
        bench = Bench(work, args.generator.resolve(), args.rounds)
        row("", "keyrun", "Compared with", "Ratio")
        row(*["---"] * 4)
        for name in args.only.split(","):
            getattr(bench, name)()


if __name__ == "__main__":
    main()
