"""Pushes and pull requests, which go on whatever happens to the site. Only the forge is asked how they stand."""

import itertools
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx

from tests.faults import oracle
from tests.support.github_site import OnGitHub, install_app

_PAUSE_S = 1.5
_MOST_WAITING = 4
"""Unjudged heads of one repository. A site that is mostly broken, on a busy machine, would only fall behind."""
_CONCLUSIONS = {"success": "passed", "failure": "failed", "error": "failed", "cancelled": "canceled"}


@dataclass
class Push:
    repo: str
    commit: str
    files: dict
    pull: int | None
    """None for main."""
    is_owed: bool = True
    """Not if its branch moved on before it was judged."""
    is_calm: bool = False
    """Pushed when no fault was in force, and all that was damaged had had its chance to be noticed."""
    is_tip: bool = True


class Source:
    """One repository. Main changes `l`, and is always good. A pull request changes `r` and `mood`."""

    def __init__(self, site, hub, folder, rng, app_secret):
        files = {"l": "l0", "r": "r0", "mood": "good"}
        own = {"README": uuid.uuid4().hex}  # the evidence is kept by commit, so no two repositories may share one
        self.on = OnGitHub(site, hub, folder, oracle.DEFINITIONS, files | own, app_secret=app_secret)
        self.name, self._rng, self._numbers = self.on.project.name, rng, itertools.count(1)
        self.main = Push(self.name, self.on.project.head, files, None)
        self.pushes, self.open = [self.main], {}

    def step(self):
        for branch, push in list(self.open.items()):
            if self.check_of(push) and not self.is_machines_fault(push):
                self._close(branch, push)
        if sum(not self.check_of(each) for each in (self.main, *self.open.values())) >= _MOST_WAITING:
            return
        if (choice := self._rng.random()) < 0.2:
            self.push_main(self._value("l"))
        elif choice < 0.35 and self.open:
            self._push_again(self._rng.choice(sorted(self.open)), {"r": self._value("r")})
        else:
            self.open_pull()

    def push_main(self, value):
        self._move_on(self.main)
        commit = self.on.project.push("main", {"l": value}, self._message(), start=self.main.commit)
        self.main = self._noted(Push(self.name, commit, self.main.files | {"l": value}, None))
        self._announce(self.on.announce_push, "main", commit)
        return self.main

    def open_pull(self):
        branch = f"{self._rng.choice(('agent', 'agent', 'work'))}/{next(self._numbers)}"
        is_bad = len(self.pushes) == 1 or self._rng.random() < 0.25
        files = {"r": self._value("r"), "mood": "bad" if is_bad else "good"}
        commit = self.on.project.push(branch, files, self._message(), start=self.main.commit)
        number = self.on.hub.open_pull(self.on.slug, branch)
        self.open[branch] = self._noted(Push(self.name, commit, self.main.files | files, number))
        self._announce(self.on.announce_pull, number)

    def push_calmly(self):
        """Whatever the machines failed is pushed again, as its author would. So is main. Returns the pushes."""
        before = len(self.pushes)
        self.push_main(self.main.files["l"])
        for branch, push in list(self.open.items()):
            self._push_again(branch, {}) if self.is_machines_fault(push) else self._close(branch, push)
        return self.pushes[before:]

    def check_of(self, push):
        """`passed`, `failed`, `canceled`, or None while it is awaited."""
        state, title = self._posted(push)
        return "canceled" if title.endswith("Canceled") else _CONCLUSIONS.get(state)

    def is_pending(self, push):
        return bool(self._posted(push)[1]) and not self.check_of(push)

    def ever_passed(self):
        """The commits on which the forge has at some time shown a pass, under any name."""
        repository = self.on.hub.repositories[self.on.slug]
        by_app = {run["head_sha"] for run in [*repository.check_runs.values()] if run["conclusion"] == "success"}
        return by_app | {commit for commit, status in repository.statuses if status["state"] == "success"}

    def is_machines_fault(self, push):
        return self.check_of(push) == "failed" and not self._posted(push)[1].endswith("test failed")

    def _posted(self, push):
        hub, name = self.on.hub, "keyrun/verdict" if push.pull else "keyrun/merged (push)"
        if run := hub.check_runs(self.on.slug, push.commit).get(name):
            return run["conclusion"], run["output"]["title"]
        status = hub.statuses(self.on.slug, push.commit).get(name, {})
        return status.get("state"), status.get("description", "")

    def _push_again(self, branch, files):
        old = self.open[branch]
        self._move_on(old)
        commit = self.on.project.push(branch, files, self._message(), start=old.commit)
        self.open[branch] = self._noted(Push(self.name, commit, old.files | files, old.pull))
        self._announce(self.on.announce_pull, old.pull, "synchronize")

    def _close(self, branch, push):
        self._move_on(self.open.pop(branch))
        self.on.hub.close_pull(self.on.slug, push.pull)
        self.on.project.git("push", "-q", "origin", f":{branch}")
        self._announce(self.on.announce_pull, push.pull, "closed")

    def _move_on(self, push):
        push.is_owed, push.is_tip = bool(self.check_of(push)), False

    def _value(self, prefix):
        """Often one that has been built before, so that there are hits, on blobs that may have been spoilt."""
        if self._rng.random() < 0.4:
            return self._rng.choice(self.pushes[-10:]).files[prefix]
        return f"{prefix}{next(self._numbers)}"

    def _message(self):
        return f"Change {len(self.pushes)}"

    def _noted(self, push):
        self.pushes.append(push)
        return push

    def _announce(self, announce, *about):
        """GitHub does not send a webhook twice."""
        with suppress(httpx.TransportError, AssertionError, ZeroDivisionError):
            announce(*about)


class Stream:
    """One repository gets check runs from an App, and the other statuses by a token."""

    def __init__(self, site, hub, folder, seed):
        secrets = (install_app(site, hub), None)
        self.sources = [Source(site, hub, folder, random.Random(f"{seed} {n}"), s) for n, s in enumerate(secrets)]

    @property
    def pushes(self):
        return [push for source in self.sources for push in source.pushes]

    @contextmanager
    def flowing(self):
        stop = threading.Event()

        def flow(source):
            while not stop.is_set():
                source.step()
                stop.wait(_PAUSE_S * len(self.sources))

        with ThreadPoolExecutor() as pool:
            flows = [pool.submit(flow, source) for source in self.sources]
            try:
                yield
            finally:
                stop.set()
            for each in flows:
                each.result()
