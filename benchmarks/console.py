"""Times the console's pages beside the API, in one run, and prints the tables of docs/performance.md.

.venv/bin/python -m benchmarks.console [--only run,log]
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.engine import GENERATOR, Bench, expect, row
from benchmarks.server import Server, git, serving

LOG_MIB = 100


def timed(server: Server, address: str) -> tuple[float, bytes]:
    started = time.perf_counter()
    body = server.http.get(address).raise_for_status().content
    return time.perf_counter() - started, body


def run_pages(bench: Bench, server: Server) -> None:
    clone, remote = bench.repository(1000), bench.work / "remote.git"
    git(bench.work, "clone", "-q", "--bare", clone, remote)
    server.add("large", remote)
    executed = server.verdict("large", git(clone, "rev-parse", "HEAD"), 0.5)
    bench.commit(1000, "README.md", "Edited")
    git(clone, "push", "-q", remote, "HEAD:refs/heads/main")
    reused = server.verdict("large", git(clone, "rev-parse", "HEAD"), 0.5)
    expect((executed["counts"]["ran"], reused["counts"]["hit"]), (2000, 2000))

    row("2,000 tasks", "Page", "JSON", "Ratio", "Page's size", "With its assets")
    row(*["---"] * 6)
    for label, run in (("All executed", executed["run"]), ("All hits", reused["run"])):
        pairs = [(timed(server, f"/runs/{run}"), timed(server, f"/api/v1/runs/{run}")) for _ in bench.rounds]
        page, data = (statistics.median(each[0] for each in side) for side in zip(*pairs, strict=True))
        (_, html), (_, body) = pairs[-1]
        expect((b"2,000 tasks" in html, len(json.loads(body)["tasks"])), (True, 2000))
        assets = sum(len(timed(server, f"/{name}")[1]) for name in set(re.findall(r"static/[^\"]+", html.decode())))
        sizes = (f"{size / 1024:.0f} KiB" for size in (len(html), len(html) + assets))
        row(label, f"{page * 1000:.0f} ms", f"{data * 1000:.0f} ms", f"{page / data:.1f}", *sizes)


def large_log(bench: Bench, server: Server) -> None:
    half = f"head -c {LOG_MIB // 2}M < <(yes 'step 12345 went well, as the one before it did')"
    script = f"{half}; printf '\\nFATAL: no widget\\n'; {half}; exit 1"
    folder = bench.work / "log"
    (folder / ".keyrun").mkdir(parents=True)
    (folder / ".keyrun/ci.star").write_text(
        f"task(name = 't', run = {json.dumps(script)})\ntask(name = 'warm', run = 'echo')\n"
    )
    for step in (("init", "-q", "-b", "main"), ("add", "-A"), ("commit", "-qm", "Start")):
        git(folder, *step)
    server.add("log", folder)
    run = server.verdict("log", git(folder, "rev-parse", "HEAD"), 0.5, status="FAILED")["run"]
    timed(server, f"/runs/{run}/task?task=warm")

    def counted(file: str, name: str) -> int:
        return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{server.pid}/{file}").read_text())[1])

    row(f"A log of {LOG_MIB} MiB", "Time", "Of the download's", "Sent", "Server read", "Its peak memory grew")
    row(*["---"] * 6)
    page, measured = f"/runs/{run}/task?task=t", []
    for label, address in (("First opening", page), ("Later", page), ("Download", f"/runs/{run}/log?task=t")):
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # the peak starts again from what is in use
        read, peak = counted("io", "rchar"), counted("status", "VmHWM")
        seconds, body = timed(server, address)
        expect(b"FATAL: no widget" in body.partition(b'id="log"' if address == page else b"\n")[2], True)
        sizes = len(body), counted("io", "rchar") - read, (counted("status", "VmHWM") - peak) * 1024
        measured.append((label, seconds, [f"{size / 2**20:.2f} MiB" for size in sizes]))
    for label, seconds, sizes in measured:
        row(label, f"{seconds * 1000:.0f} ms", f"{seconds / measured[-1][1]:.2f}", *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="run,log")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--generator", type=Path, default=GENERATOR, help="make_monorepo.py")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work), args.generator.resolve(), args.rounds)
        for name in args.only.split(","):
            with serving(Path(work) / f"server-{name}") as server:
                {"run": run_pages, "log": large_log}[name](bench, server)
            print()


if __name__ == "__main__":
    main()
