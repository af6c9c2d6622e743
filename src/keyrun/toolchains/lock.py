"""The lock file: channel, file and digest of every package, the commit of every rule library, and shards' timings."""

import json
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from keyrun.model.environment import CONDA_SUBDIRS, GPU_KIND, Package
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.ids import Digest, GitId

PATH = ".keyrun/lock"
VERSION = 1
ROOT = "(root)"
"""The request that stands for the base root."""

_PACKAGE = re.compile(r"(conda-forge) ([\w-]+/[\w.+!-]+-[\w.+!]+-[\w.+]+\.(?:conda|tar\.bz2)) ([0-9a-f]{64})")


class Timings(NamedTuple):
    """Of a task with shards, in seconds: all of them together, and its slowest tests."""

    seconds: float
    tests: dict[str, float]


class Lock(NamedTuple):
    platform: str
    pins: dict[tuple[str, str], tuple[Package, ...]]
    """By platform and request."""
    libraries: Mapping[tuple[str, str], GitId] = MappingProxyType({})
    """Commits, by git repository and tag or branch."""
    timings: Mapping[str, Timings] = MappingProxyType({})
    gpu: str = ""
    """The model and driver of the GPUs that tasks get."""


def request_for(toolchains: Iterable[str]) -> str:
    return " ".join(sorted(toolchains))


def render(lock: Lock) -> str:
    pins = [
        {"platform": platform, "request": request, "packages": [" ".join(package) for package in packages]}
        for (platform, request), packages in sorted(lock.pins.items())
    ]
    document = {"version": VERSION, "platform": lock.platform, "pins": pins}
    libraries = [{"git": url, "rev": rev, "commit": commit} for (url, rev), commit in sorted(lock.libraries.items())]
    timings = {task: pinned._asdict() for task, pinned in sorted(lock.timings.items())}
    optional = {"libraries": libraries, "timings": timings, "gpu": lock.gpu}
    return json.dumps(document | {name: value for name, value in optional.items() if value}, indent=2) + "\n"


def parse(data: bytes) -> Lock:
    try:
        document = json.loads(data.decode("utf-8-sig"))
        if document["version"] > VERSION:
            message = f"the lock has version {document['version']}, and this keyrun reads version {VERSION}"
            raise DefinitionError("lock_too_new", message, "Upgrade keyrun.", Location(PATH))
        if document["platform"] not in CONDA_SUBDIRS:
            raise ValueError(f"the platform must be one of {', '.join(CONDA_SUBDIRS)}")
        pins = {(pin["platform"], pin["request"]): tuple(map(_package, pin["packages"])) for pin in document["pins"]}
        libraries = {(pin["git"], pin["rev"]): _commit(pin["commit"]) for pin in document.get("libraries", ())}
        timings = {task: _timings(**pinned) for task, pinned in dict(document.get("timings", {})).items()}
        if (gpu := document.get("gpu", "")) != "" and not re.fullmatch(GPU_KIND, gpu):
            raise ValueError('gpu must be a model and a driver, such as "NVIDIA L4, 580.65.06"')
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        hint = "Restore it from git, or write it anew with `keyrun lock --update`."
        at = Location(PATH, getattr(error, "lineno", None))
        raise DefinitionError("bad_lock", f"the lock cannot be read: {problem}", hint, at) from None
    return Lock(document["platform"], pins, libraries, timings, gpu)


def _timings(seconds: float, tests: dict[str, float]) -> Timings:
    if not all(0 <= each < 1e9 for each in (seconds, *dict(tests).values())):
        raise ValueError("a timing is not a number of seconds")
    return Timings(seconds, dict(tests))


def _commit(text: str) -> GitId:
    if not re.fullmatch(r"[0-9a-f]{40}", text):
        raise ValueError(f'"{text}" is not a commit')
    return GitId(text)


def _package(line: str) -> Package:
    if not (match := _PACKAGE.fullmatch(line)):
        raise ValueError(f'"{line}" is not "conda-forge SUBDIR/FILE SHA256"')
    return Package(match[1], match[2], Digest(match[3]))
