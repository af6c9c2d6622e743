"""The generated monorepo on the tests' stand-in for GitHub, watched by a real site."""

import json
import math
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from tests.support.github import github
from tests.support.site import Site

SLUG, NAME, PACKAGES = "octo/mono", "mono", 1000
CHECKS = """
check("pr", tasks = affected(tests()), required_on = ["main"])
check("merged", tasks = tasks(), post_merge = True)
"""
DEFAULTS = {"poll_git": "2s", "poll_forge": "30s", "poll_proposals": "15s", "lease": "20s"}
DEFAULTS |= {"await_pull_request": "10s"}
"""The product's own, where the tests' sites have others."""
LONGEST_WAIT_S = 1800


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(len(values) * share) - 1]


def seconds(value: float) -> str:
    return f"{value * 1000:,.0f} ms" if value < 1 else f"{value:.1f} s" if value < 100 else f"{value:.0f} s"


def spread(values: Sequence[float], tail: float = 0.99) -> str:
    return f"{seconds(percentile(values, 0.5))}, {seconds(percentile(values, tail))}"


def until(found, pause_s: float = 0.01):
    deadline = time.monotonic() + LONGEST_WAIT_S
    while not (value := found()):
        if time.monotonic() > deadline:
            sys.exit("something is stuck; with --work, the logs are kept")
        time.sleep(pause_s)
    return value


def source(package: int, name: str = "f000") -> str:
    return f"packages/p{package:04d}/src/{name}.js"


class Stage:
    """Commits are written straight into the forge's repository. A time starts when one has landed there."""

    def __init__(self, site: Site, forge, generated: Path) -> None:
        self.site, self.forge = site, forge
        self.remote = forge.new_repository(SLUG)
        self.repository = forge.repositories[SLUG]
        self.git = self.repository.git
        self.git("fetch", "-q", generated, "main:main")
        self.commit("main", {".keyrun/ci.star": self.read(".keyrun/ci.star") + CHECKS})
        self.needs = {
            int(file.parent.name[1:]): {int(name[1:]) for name in json.loads(file.read_text())["dependencies"]}
            for file in sorted(generated.glob("packages/*/package.json"))
        }
        self._posted, self._seen, self._reading = {}, 0, threading.Lock()
        added = site.api("POST", "/repos", body={"name": NAME, "url": f"{forge.url}/{SLUG}.git", "token": forge.token})
        self._secret = added["webhook_secret"]

    def above(self, packages: Iterable[int]) -> set[int]:
        """The packages that are built on any of these, however indirectly."""
        below, found = set(packages), set()
        for package, needs in self.needs.items():  # each needs only earlier ones
            if needs & below or needs & found:
                found.add(package)
        return found

    def read(self, path: str, rev: str = "main") -> str:
        return self.git("show", f"{rev}:{path}")

    def head(self, branch: str = "main") -> str:
        return self.git("rev-parse", f"refs/heads/{branch}").strip()

    def commit(self, branch: str, files: dict[str, str | None], start: str = "main") -> str:
        """None removes a file."""
        lines = [f"commit refs/heads/{branch}", "mark :1", f"committer A <a@example.invalid> {int(time.time())} +0000"]
        lines += ["data 4", "Edit", f"from refs/heads/{start}^0"]
        for path, text in files.items():
            lines += [f"D {path}"] if text is None else [f"M 100644 inline {path}", f"data {len(text)}", text]
        return self.git("fast-import", "--quiet", "--force", text="\n".join([*lines, "get-mark :1", ""])).strip()

    def announce(self, event: str, sender: str = "alice", **payload) -> None:
        origin = {"repository": {"full_name": SLUG}, "sender": {"login": sender, "type": "User"}}
        url = f"{self.site.url}/api/v1/hooks/repos/{NAME}"
        if (status := self.forge.deliver(url, self._secret, event, origin | payload)) != 200:
            sys.exit(f"a webhook was answered with {status}")

    def push(self, branch: str, files: dict[str, str | None], start: str = "main") -> tuple[str, float]:
        """Returns the commit, and when it landed."""
        commit, landed = self.commit(branch, files, start), time.time()
        self.announce("push", ref=f"refs/heads/{branch}", after=commit)
        return commit, landed

    def open_pull(self, branch: str, author: str) -> int:
        number = self.forge.open_pull(SLUG, branch, author=author)
        self.announce("pull_request", author, action="opened", pull_request={"number": number})
        return number

    def close_pull(self, number: int, branch: str, *, merges: bool) -> str | None:
        """Returns the merge. The branch is deleted."""
        merged = self.forge.squash(SLUG, number) if merges else self.forge.close_pull(SLUG, number)
        self.git("update-ref", "-d", f"refs/heads/{branch}")
        self.announce("pull_request", action="closed", pull_request={"number": number})
        if merged:
            self.announce("push", ref="refs/heads/main", after=merged)
        return merged

    def posted(self, commit: str, context: str, pause_s: float = 0.01) -> str:
        """Waits until the forge has been told more than that it is pending."""

        def state():
            with self._reading:
                new = self.repository.statuses[self._seen :]
                self._seen += len(new)
                self._posted |= {(sha, each["context"]): each["state"] for sha, each in new}
            return (found := self._posted.get((commit, context), "pending")) != "pending" and found

        return until(state, pause_s)

    def run_of(self, commit: str, is_reached, pause_s: float = 0.02, **among) -> dict:
        def found():
            listed = self.site.api("GET", "/runs", repo=NAME, limit=3, **among)["runs"]
            return next((run for run in listed if run["commit"] == commit and is_reached(run)), None)

        return until(found, pause_s)

    def ended(self, commit: str, pause_s: float = 0.1) -> dict:
        return self.run_of(commit, lambda run: run["status"] in ("PASSED", "FAILED"), pause_s)

    def run_of_main(self) -> str:
        return self.run_of(self.head(), lambda run: run["status"] == "PASSED", branch="main")["run"]

    def until_verified(self, commit: str, pause_s: float = 0.02) -> None:
        ref = self.remote / "refs/heads/main@verified"
        until(lambda: ref.exists() and ref.read_text().strip() == commit, pause_s)

    def output_digest(self, run: str, package: int) -> str:
        wanted = {"task": f"build:p{package:04d}", "path": f"packages/p{package:04d}/dist/out.txt"}
        answer = self.site.request("GET", f"/runs/{run}/task/download", params=wanted)
        return sha256(answer.raise_for_status().content).hexdigest()

    def rows(self, query: str, *values) -> list:
        with self.site.records() as db:
            return db.execute(query, values)

    def clone(self, rev: str, folder: Path) -> None:
        command = ["git", "clone", "-q", "--depth", "1", "--branch", rev, f"file://{self.remote}", folder]
        subprocess.run(command, check=True)


@contextmanager
def staged(folder: Path, generated: Path, tiers: Sequence[str], **scaled) -> Iterator[Stage]:
    """With a worker of two cpus for each of `tiers`, and none in a server."""
    folder.mkdir()
    site = Site(folder / "site", worker={"enabled": False}, **DEFAULTS, **scaled)
    site.tiers = ()
    with github(folder / "forge") as forge, site:
        for number, tier in enumerate(tiers):
            site.add_worker(tier, "--cpus", 2, server=number % len(site.servers))
        yield Stage(site, forge, generated)
