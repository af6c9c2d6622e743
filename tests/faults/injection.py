"""The kinds of fault, and a seeded schedule of them. Each is in force while its context is open."""

import json
import os
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tests.faults.machines import TIERS

SERVERS, WORKERS = ("server-0", "server-1"), tuple(f"worker-{n}" for n in range(len(TIERS)))
SKEWS_S = (-3600, -300, -30, 30, 300, 3600)
FREE_BYTES = (0, 0, 16 << 10, 300 << 10, 1200 << 10)


class Kind(NamedTuple):
    action: str
    targets: tuple[str, ...]
    ways: tuple = (None,)
    weight: int = 3
    longest_s: float = 7
    """A lease lasts 5 s, so some faults outlast one."""


KINDS = {
    "kill a server": Kind("kill", SERVERS, weight=1),
    "kill a worker": Kind("kill", WORKERS),
    "kill the database": Kind("crash", ("database",), weight=1, longest_s=4),
    "drop a worker's connections": Kind("cut", WORKERS, ("drop",)),
    "hang a worker's connections": Kind("cut", WORKERS, ("hang",)),
    "lose a worker's answers": Kind("cut", WORKERS, ("mute",)),
    "fill a server's disk": Kind("fill", SERVERS, FREE_BYTES),
    "fill a worker's disk": Kind("fill", WORKERS, FREE_BYTES),
    "lose blobs": Kind("spoil", ("bucket", *SERVERS, *WORKERS), ("lose",), longest_s=0),
    "damage blobs": Kind("spoil", ("bucket", *SERVERS, *WORKERS), ("flip", "cut"), longest_s=0),
    "destroy every copy of blobs": Kind("spoil", ("everywhere",), ("lose", "flip", "cut"), longest_s=0),
    "skew a server's clock": Kind("skew", SERVERS, SKEWS_S, weight=2),
    "skew a worker's clock": Kind("skew", WORKERS, SKEWS_S),
    "forge errors": Kind("upset", ("forge",), ("refuse", "lose the answer"), weight=2, longest_s=4),
    "forge rate limit": Kind("upset", ("forge",), ("limit",), weight=1, longest_s=4),
    "forge hangs": Kind("upset", ("forge",), ("hang",), weight=1),
}


class Fault(NamedTuple):
    kind: str
    target: str
    way: object
    lasts_s: float
    gap_s: float
    """Until the next begins."""
    seed: int


def schedule(seed, count):
    """Every kind once, and then by weight."""
    rng, names = random.Random(seed), list(KINDS)
    drawn = rng.sample(names, len(names)) + rng.choices(names, [kind.weight for kind in KINDS.values()], k=count)
    return [
        Fault(
            name, rng.choice(kind.targets), rng.choice(kind.ways),
            round(rng.uniform(0.1, 1) * kind.longest_s, 1), round(rng.uniform(0, 2), 1), rng.getrandbits(32),
        )
        for name in drawn[:count]
        for kind in [KINDS[name]]
    ]  # fmt: skip


class Injector:
    def __init__(self, site, hub):
        self.injected = Counter()
        self.spoilt = set()
        """The digests that have been lost or damaged in the bucket. Any other copy can be fetched again."""
        self._site = site
        self._turns = defaultdict(threading.Lock)
        self._forge_trouble, self._forge_answers = None, threading.Event()
        self._forge_answers.set()
        self._true_answer, hub.answer = hub.answer, self._answer
        hub.posts_may_cross = True

    def inject(self, faults):
        """They overlap, but for two of one action on one target. Returns when all are over."""
        with ThreadPoolExecutor(32) as pool:
            begun = []
            for fault in faults:
                begun.append(pool.submit(self._hold, fault, self._turns[KINDS[fault.kind].action, fault.target]))
                time.sleep(fault.gap_s)
            for each in begun:
                each.result()

    def _hold(self, fault, turn):
        with turn, getattr(self, f"_{KINDS[fault.kind].action}")(fault):
            with (self._site.folder / "faults.log").open("a") as log:
                print(time.strftime("%H:%M:%S", time.gmtime()), *fault[:4], file=log)
            self.injected[fault.kind] += 1
            time.sleep(fault.lasts_s)

    def _kill(self, fault):
        return self._site.machines[fault.target].killed()

    def _cut(self, fault):
        return self._site.relays[fault.target].cut(fault.way)

    def _fill(self, fault):
        return self._site.machines[fault.target].full(fault.way)

    def _skew(self, fault):
        return self._site.machines[fault.target].clock.skewed(fault.way)

    @contextmanager
    def _crash(self, _):
        self._site.postgres.crash()
        try:
            yield
        finally:
            self._site.postgres.start()

    @contextmanager
    def _spoil(self, fault):
        """Of the newest, which are the likeliest to be read again."""
        site, rng = self._site, random.Random(fault.seed)
        disks = [each.disk for name, each in site.machines.items() if fault.target in (name, "everywhere")]
        files = [file for disk in disks for file in _blobs_on(disk)]
        in_bucket = fault.target in ("bucket", "everywhere")
        if in_bucket:
            ages = {each["path"]: each["last_modified"] for each in site.bucket.list("blobs").collect()}
        else:
            ages = {str(file): info.st_ctime for file, info in files}
        newest = sorted(ages, key=ages.get)[-40:]
        chosen = rng.sample(newest, min(len(newest), 6))
        names = set(map(os.path.basename, chosen))
        self.spoilt |= names if in_bucket else set()
        for path in chosen if in_bucket else ():
            with suppress(FileNotFoundError):
                if fault.way == "lose":
                    site.bucket.delete(path)
                else:
                    site.bucket.put(path, _damaged(bytes(site.bucket.get(path).bytes()), fault.way))
        for file, info in files:
            with suppress(OSError):  # it has gone, or the disk is full
                if file.name in names and fault.way == "lose":
                    file.unlink()
                elif file.name in names:
                    file.chmod(0o644)
                    with file.open("r+b") as stream:
                        data = _damaged(stream.read(), fault.way)
                        os.pwrite(stream.fileno(), data, 0)
                        stream.truncate(len(data))
                    os.utime(file, ns=(info.st_atime_ns, info.st_mtime_ns))  # rot leaves no trace
        yield

    @contextmanager
    def _upset(self, fault):
        self._forge_trouble = fault.way
        if fault.way == "hang":
            self._forge_answers.clear()
        try:
            yield
        finally:
            self._forge_trouble = None
            self._forge_answers.set()

    def _answer(self, *request):
        """For the API and for git alike. A request that hung is carried out later, even if its sender is gone."""
        self._forge_answers.wait()
        trouble = self._forge_trouble
        if trouble == "limit":
            said = json.dumps({"message": "You have exceeded a secondary rate limit."})
            return 403, said.encode(), {"retry-after": "2", "content-type": "application/json"}
        answer = None if trouble == "refuse" else self._true_answer(*request)
        return (502, b"Bad Gateway", {}) if trouble in ("refuse", "lose the answer") else answer


def _blobs_on(disk):
    """With a worker's git objects."""
    for pattern in ("server/blobs/*/*", "workers/*/blobs/*/*", "workers/*/git-objects/*/*"):
        with suppress(FileNotFoundError):
            for file in disk.glob(pattern):
                with suppress(FileNotFoundError):
                    yield file, file.stat()


def _damaged(data, way):
    middle = len(data) // 2
    return (
        data[:middle]
        if way == "cut" and data
        else data[:middle] + bytes([sum(data[middle:][:1]) ^ 1]) + data[middle + 1 :]
    )
