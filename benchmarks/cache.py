"""Measures the cache beside nginx and turborepo-remote-cache, in one run, and prints the table of docs/performance.md.

    .venv/bin/python -m benchmarks.cache --peer PATH [--only reads,memory,scale]

It needs nginx and wrk. PATH is the program of the npm package turborepo-remote-cache. Rates are per second of the
server's processor time, since wrk shares the machine. keyrun checks a token, and records each restore.
"""

import argparse
import os
import re
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.engine import KEYRUN, expect, row
from benchmarks.server import Server, serving

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SMALL_ENTRIES = 1000
NGINX = """daemon off; master_process off; pid {0}/nginx.pid; error_log {0}/nginx.log; events {{}}
http {{ access_log off; sendfile on; keepalive_requests 1000000000; client_max_body_size 0;
  client_body_temp_path {0}/t; proxy_temp_path {0}/t; fastcgi_temp_path {0}/t; uwsgi_temp_path {0}/t;
  scgi_temp_path {0}/t;
  server {{ listen 127.0.0.1:{1}; root {0}/files; dav_methods PUT; create_full_put_path on; }} }}"""
WRK = """request = function() return wrk.format("GET", string.format("{0}/%x?slug=team", math.random({1}, {2}))) end"""
THROUGH_GATEWAY = """
import hashlib, os, httpx, sys
url, http = os.environ["KEYRUN_CACHE_URL"] + "/cache/webdav/large", httpx.Client(timeout=600)
hasher, block = hashlib.sha256(), os.urandom(1 << 20)
if sys.argv[1] == "PUT":
    http.put(url, content=(hasher.update(block) or block for _ in range(5 << 10))).raise_for_status()
else:
    with http.stream("GET", url) as response:
        for chunk in response.raise_for_status().iter_raw():
            hasher.update(chunk)
print(hasher.hexdigest())
"""


class Target(NamedTuple):
    url: str
    token: str
    pid: int
    path: str = "/v8/artifacts"

    def put(self, number: int, data: bytes, http: httpx.Client) -> None:
        address, headers = f"{self.url}{self.path}/{number:x}?slug=team", {"authorization": f"Bearer {self.token}"}
        http.put(
            address, content=data, headers=headers | {"content-type": "application/octet-stream"}
        ).raise_for_status()
        expect(http.get(address, headers=headers).content == data, True)

    def rate(self, work: Path, first: int, last: int, connections: int) -> float:
        """Requests for each second of processor time."""
        (script := work / "wrk.lua").write_text(WRK.format(self.path, first, last))
        before = sum(psutil.Process(self.pid).cpu_times()[:2])
        command = ["wrk", "-t1", f"-c{connections}", "-d4s", "--timeout=9s", "-s", script]
        said = subprocess.check_output([*command, "-H", f"Authorization: Bearer {self.token}", self.url], text=True)
        time.sleep(1.2)  # keyrun's records of these reads count too
        expect(re.findall("Non-2xx.*|Socket errors.*", said), [])
        return int(re.findall(r"(\d+) requests in", said)[0]) / (sum(psutil.Process(self.pid).cpu_times()[:2]) - before)


def keyrun_target(server: Server, token_class: str = "protected") -> Target:
    token = server.call("POST", "/cache/tokens", json={"repo": "bench", "token_class": token_class})["token"]
    return Target(str(server.http.base_url).rstrip("/"), token, server.pid, "/cache/turbo/v8/artifacts")


@contextmanager
def peers(work: Path, program: str) -> Iterator[list[Target]]:
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    (work / "nginx.conf").write_text(NGINX.format(work, ports[0]))
    env = {"TURBO_TOKEN": "token", "HOST": "127.0.0.1", "PORT": str(ports[1]), "STORAGE_PATH": str(work / "peer")}
    env |= {"STORAGE_PATH_USE_TMP_FOLDER": "false", "LOG_LEVEL": "error", "NODE_ENV": "production"}
    with ExitStack() as stack:
        targets = []
        for port, command in zip(ports, (["nginx", "-c", work / "nginx.conf"], [program]), strict=True):
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | env, cwd=work))
            stack.callback(process.terminate)
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            targets.append(Target(f"http://127.0.0.1:{port}", "token", process.pid))
        yield targets


def reads(work: Path, server: Server, args: argparse.Namespace) -> None:
    with peers(work, args.peer) as others, httpx.Client(trust_env=False, timeout=60) as http:
        for target in (keyrun_target(server), *others):
            target.put(0, os.urandom(64 * MIB), http)
            for number in range(1, SMALL_ENTRIES + 1):
                target.put(number, os.urandom(4 * KIB), http)
        targets = keyrun_target(server, "pull-request"), *others
        for name, load, factor, unit in (
            ("4 KiB reads", (1, SMALL_ENTRIES, 32), 1, "requests"),
            ("64 MiB reads", (0, 0, 4), 64, "MiB"),
        ):
            rounds = [[target.rate(work, *load) * factor for target in targets] for _ in range(args.rounds)]
            own, nginx, peer = map(statistics.median, zip(*rounds, strict=True))
            row(name, f"{own:,.0f} {unit}", f"nginx: {nginx:,.0f}", f"{own / nginx:.0%}")
            row("", "", f"turborepo-remote-cache: {peer:,.0f}", f"{own / peer:.1f}×")


def memory(work: Path, server: Server, _: argparse.Namespace) -> None:
    target, digests, gateways = keyrun_target(server), set(), []
    before = peak(server.pid)
    for method in ("PUT", "GET"):
        env = {"KEYRUN_SERVER": target.url, "KEYRUN_CACHE_TOKEN": target.token, "KEYRUN_HOME": str(work / method)}
        command = [KEYRUN, "cache", "exec", "--", sys.executable, "-c", THROUGH_GATEWAY, method]
        with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True) as process:
            most = 0
            while process.poll() is None:
                most = max(most, peak(process.pid))
                time.sleep(0.02)
            digests.add(process.communicate()[0])
        expect((process.returncode, len(digests)), (0, 1))
        gateways.append(most)
    row("5 GiB in and out: the server's peak memory", f"{peak(server.pid)} MiB", f"before: {before} MiB", "")
    row("the gateway's", f"{max(gateways)} MiB", "", "")


def peak(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // KIB
    return 0


def scale(work: Path, server: Server, args: argparse.Namespace) -> None:
    """Each read is of a random entry. The records are copies of real ones under other keys, written directly."""
    with httpx.Client(trust_env=False) as http:
        writer = keyrun_target(server)
        for number in range(SMALL_ENTRIES):
            writer.put(number, os.urandom(4 * KIB), http)
    reader, rates, made = keyrun_target(server, "pull-request"), [], SMALL_ENTRIES
    for count in (100_000, 1_000_000):
        with closing(sqlite3.connect(work / "server-scale/server/records.db", timeout=60)) as db:
            real = db.execute("SELECT * FROM cache_entries ORDER BY created_at LIMIT ?", (SMALL_ENTRIES,)).fetchall()
            for start in range(made, count, 50_000):
                numbers = range(start, min(count, start + 50_000))
                rows = ((*real[0][:2], f"{n:x}", *real[n % len(real)][3:-1], time.time()) for n in numbers)
                with db:
                    db.executemany("INSERT INTO cache_entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        made = count
        rates.append(statistics.median(reader.rate(work, 0, count - 1, 32) for _ in range(args.rounds)))
    row(
        "4 KiB reads among a million entries",
        f"{rates[1]:,.0f} requests",
        f"among 100,000: {rates[0]:,.0f}",
        f"{rates[1] / rates[0]:.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", default="turborepo-remote-cache")
    parser.add_argument("--only", default="reads,memory,scale")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    row("", "keyrun", "Compared with", "Ratio")
    row(*["---"] * 4)
    for name in args.only.split(","):
        with tempfile.TemporaryDirectory() as work, serving(Path(work) / f"server-{name}") as server:
            {"reads": reads, "memory": memory, "scale": scale}[name](Path(work), server, args)


if __name__ == "__main__":
    main()
