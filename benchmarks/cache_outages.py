"""Times each real client's build through a gateway whose server fails, and prints the table of docs/performance.md.

    .venv/bin/python -m tests.support.clients && .venv/bin/python -m benchmarks.cache_outages [CLIENT...]

Each figure is the time added to a cold build with a working server, in the same run. It fails past 10 seconds.
"""

import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.support.cache import FAULTS, Cached, failing
from tests.support.clients import CLIENTS
from tests.support.clients.packages import Project
from tests.support.mirrored import mirroring
from tests.support.repo import KEYRUN
from tests.support.services import free_port

MOST_S = 10
NAMES = (*CLIENTS, "bazel-grpc", "npm", "pnpm", "pip", "uv", "go")


def builder(name, repo):
    prefix = [*KEYRUN, "cache", "exec", *["--bazel-grpc"] * name.endswith("-grpc"), "--"]
    if client := CLIENTS.get(name.removesuffix("-grpc")):
        return partial(client(repo.folder / "client").build, prefix)
    project = Project(repo, name)
    return partial(project.run, project.lock, prefix)


@contextmanager
def server_that(fault, site, from_the_start):
    if fault == "refuses" and from_the_start:
        yield f"http://127.0.0.1:{free_port()}"
    else:
        with failing(site.url, fault, fails_sessions=from_the_start) as link:
            yield link.url


def measure(name, site, folder):
    build, repo = builder(name, Cached(site, folder)), Cached(site, folder)

    def seconds(repo, node, server=None):
        env = repo.env(repo.token("protected", for_jobs=True), node, server)
        del env["KEYRUN_CACHE_DEADLINE"]
        started = time.monotonic()
        build(env)
        return time.monotonic() - started

    seconds(repo, "first")  # which gives the server entries to damage
    cold, added = seconds(Cached(site, folder), "cold"), []
    for fault in FAULTS:
        times = []
        for from_the_start in (True, False):
            with server_that(fault, site, from_the_start) as url:
                times.append(seconds(repo, f"{fault}-{from_the_start}", url))
        added.append(max(times) - cold)
    return cold, added


def main():
    print("| Client | Cold build | Refused | 500 | Hangs | Damaged bytes |\n|---|---|---|---|---|---|")
    worst = 0
    with tempfile.TemporaryDirectory() as work, mirroring(Path(work)) as site:
        for name in sys.argv[1:] or NAMES:
            (folder := Path(work) / name).mkdir()
            cold, added = measure(name, site, folder)
            print(f"| {name} | {cold:.1f} s | {' | '.join(f'{each:+.1f} s' for each in added)} |", flush=True)
            worst = max(worst, *added)
    return worst > MOST_S


if __name__ == "__main__":
    sys.exit(main())
