"""The lock file: channel, file and digest of every package, and the commit of every rule library."""

import json
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from keyrun.model.environment import CONDA_SUBDIRS, Package
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.ids import Digest, GitId

PATH = ".keyrun/lock"
VERSION = 1
ROOT = "(root)"
"""The request that stands for the base root."""

_PACKAGE = re.compile(r"(conda-forge) ([\w-]+/[\w.+!-]+-[\w.+!]+-[\w.+]+\.(?:conda|tar\.bz2)) ([0-9a-f]{64})")


class Lock(NamedTuple):
    platform: str
    pins: dict[tuple[str, str], tuple[Package, ...]]
    """By platform and request."""
    libraries: Mapping[tuple[str, str], GitId] = MappingProxyType({})
    """Commits, by git repository and tag or branch."""


def request_for(toolchains: Iterable[str]) -> str:
    return " ".join(sorted(toolchains))


def render(lock: Lock) -> str:
    pins = [
        {"platform": platform, "request": request, "packages": [" ".join(package) for package in packages]}
        for (platform, request), packages in sorted(lock.pins.items())
    ]
    document = {"version": VERSION, "platform": lock.platform, "pins": pins}
    libraries = [{"git": url, "rev": rev, "commit": commit} for (url, rev), commit in sorted(lock.libraries.items())]
    return json.dumps(document | ({"libraries": libraries} if libraries else {}), indent=2) + "\n"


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
    except (KeyError, TypeError, ValueError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        hint = "Restore it from git, or write it anew with `keyrun lock --update`."
        at = Location(PATH, getattr(error, "lineno", None))
        raise DefinitionError("bad_lock", f"the lock cannot be read: {problem}", hint, at) from None
    return Lock(document["platform"], pins, libraries)


def _commit(text: str) -> GitId:
    if not re.fullmatch(r"[0-9a-f]{40}", text):
        raise ValueError(f'"{text}" is not a commit')
    return GitId(text)


def _package(line: str) -> Package:
    if not (match := _PACKAGE.fullmatch(line)):
        raise ValueError(f'"{line}" is not "conda-forge SUBDIR/FILE SHA256"')
    return Package(match[1], match[2], Digest(match[3]))
