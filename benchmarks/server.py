"""Times a server beside keyrun on one machine, in one run, and prints the table of docs/performance.md.

    .venv/bin/python benchmarks/server.py [--only verdict,queue]

The server has its default settings, but for a limit on requests that lets this script ask often.
"""

import argparse
import hmac
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from engine import GENERATOR, KEYRUN, Bench, expect, measure, median, row


class Server:
    def __init__(self, http: httpx.Client, pid: int) -> None:
        self.http = http
        self.pid = pid

    def call(self, method: str, path: str, **body: Any) -> Any:
        return self.http.request(method, f"/api/v1{path}", **body).raise_for_status().json()

    def add(self, name: str, remote: Path) -> Callable[[], object]:
        """Returns what a forge does after a push."""
        added = self.call("POST", "/repos", json={"name": name, "url": str(remote)})
        push = {"repository": {"full_name": "o/r"}, "sender": {"login": "a"}, "ref": "refs/heads/x", "after": "0" * 40}
        body = json.dumps(push).encode()
        signature = "sha256=" + hmac.new(added["webhook_secret"].encode(), body, "sha256").hexdigest()
        headers = {"X-GitHub-Event": "push", "X-Hub-Signature-256": signature}
        return lambda: self.http.post(added["webhook_url"], content=body, headers=headers).raise_for_status()

    def verdict(self, name: str, commit: str, pause_s: float = 0.02, limit: int = 1, status: str = "PASSED") -> Any:
        while True:
            for run in self.call("GET", "/runs", params={"repo": name, "limit": limit})["runs"]:
                if run["commit"] == commit and run["status"] in ("PASSED", "FAILED"):
                    expect(run["status"], status)
                    return run
            time.sleep(pause_s)


@contextmanager
def serving(home: Path) -> Iterator[Server]:
    home.mkdir(exist_ok=True)
    (home / "keyrun.toml").write_text('[requests]\nper_token = "1000/second"\n')
    token = measure(home, KEYRUN, "token", "create", "--role", "owner", KEYRUN_HOME=home).stdout.strip()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, env = [KEYRUN, "serve", "--listen", address], os.environ | {"KEYRUN_HOME": str(home)}
    options = {"headers": {"Authorization": f"Bearer {token}"}, "trust_env": False, "timeout": 300}
    with (
        open(home / "log", "ab") as log,
        subprocess.Popen(command, env=env, stderr=log) as process,
        httpx.Client(base_url=f"http://{address}", **options) as http,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    http.get("/healthz")
                    break
                time.sleep(0.1)
            yield Server(http, process.pid)
        finally:
            process.terminate()


def git(folder: Path, *args: object) -> str:
    return measure(folder, "git", *args).stdout.strip()


def compare(label: str, served: float, local: float) -> None:
    row(label, f"{served:.2f} s", f"{local:.2f} s", f"{served / local:.1f}")


def verdict(bench: Bench, server: Server) -> None:
    clone, remote = bench.repository(1000), bench.work / "remote.git"
    mirror, first = bench.large
    git(bench.work, "clone", "-q", "--bare", clone, remote)
    started = time.perf_counter()
    notify = server.add("large", remote)
    expect(server.verdict("large", git(clone, "rev-parse", "HEAD"), 0.5)["counts"], first.counts)
    compare("First run: 2,000 tasks executed", time.perf_counter() - started, first.wall)

    for label, branch, announce in (
        ("Push to verdict on main, 2,000 hits", "main", notify),
        ("The same on another branch", "work", notify),
        ("The same on main with no webhook", "main", lambda: None),
    ):
        served, local = [], []
        for number in bench.rounds:
            bench.commit(1000, "README.md", f"{label} {number}")
            head = git(clone, "rev-parse", "HEAD")
            time.sleep(1)
            started = time.perf_counter()
            git(clone, "push", "-q", remote, f"HEAD:refs/heads/{branch}")
            announce()
            counts = server.verdict("large", head)["counts"]
            served.append(time.perf_counter() - started)
            git(mirror, "fetch", "-q")
            local.append(bench.keyrun(mirror, "run", "--rev", head, home="home-1000"))
            expect((counts["hit"], local[-1].counts["hit"]), (2000, 2000))
        compare(label, statistics.median(served), median(local))


def queue(bench: Bench, server: Server) -> None:
    clone, remote = bench.work / "small", bench.work / "small.git"
    (clone / ".keyrun").mkdir(parents=True)
    (clone / ".keyrun/ci.star").write_text('task(name = "t", run = "sleep $(head -1 x)", inputs = ["x"])\n')
    (clone / "x").write_text("0\n")
    for step in (
        ("init", "-q", "-b", "main"),
        ("add", "-A"),
        ("commit", "-qm", "Start"),
        ("clone", "-q", "--bare", ".", remote),
    ):
        git(clone, *step)
    notify, start = server.add("small", remote), git(clone, "rev-parse", "HEAD")
    server.verdict("small", start)

    def branches(contents: dict[str, str]) -> None:
        script = "".join(
            f"commit refs/heads/{name}\ncommitter A <a@example.invalid> 1 +0000\ndata 1\nx\nfrom {start}\n"
            f"M 100644 inline x\ndata {len(text)}\n{text}\n"
            for name, text in contents.items()
        )
        subprocess.run(["git", "fast-import", "--quiet"], cwd=remote, input=script.encode(), check=True)
        notify()

    def persons_wait(label: str) -> float:
        waits = []
        for number in bench.rounds:
            started = time.perf_counter()
            branches({f"{label}-{number}": f"0\n{label}{number}"})
            server.verdict("small", git(remote, "rev-parse", f"{label}-{number}"), 0.05, limit=30)
            waits.append(time.perf_counter() - started)
        return statistics.median(waits)

    idle, started = persons_wait("idle"), time.perf_counter()
    branches({f"agent/{number}": f"2\n{number}" for number in range(1100)})
    while next(lane for lane in server.call("GET", "/workers")["lanes"] if lane["lane"] == "agents")["waiting"] < 1000:
        time.sleep(1)
    row(
        "Fetching and planning 1,000 agents' branches that arrive at once",
        f"{time.perf_counter() - started:.0f} s",
        "",
        "",
    )
    compare("A person's push to verdict behind them, against an idle server", persons_wait("busy"), idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="verdict,queue")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--generator", type=Path, default=GENERATOR, help="make_monorepo.py")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work), args.generator.resolve(), args.rounds)
        row("", "Server", "Compared with", "Ratio")
        row(*["---"] * 4)
        for name in args.only.split(","):
            with serving(Path(work) / f"server-{name}") as server:
                {"verdict": verdict, "queue": queue}[name](bench, server)


if __name__ == "__main__":
    main()
