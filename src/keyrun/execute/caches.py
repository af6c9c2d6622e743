"""Compilers' caches in a task: mounting them, keeping them sound, and taking in what it added.

Every input has the same time, so whatever a tool remembers about a file by its time and size must not be shared.
"""

import hashlib
import os
import posixpath
import re
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress

from keyrun.execute.workspace import Part
from keyrun.model import contract
from keyrun.model.files import EXECUTABLE, FILE, File, path_text
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.task import Cache
from keyrun.model.trust import LOCAL, Origin
from keyrun.plan.manifest import Manifest
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.protocol import Mount, Sandbox
from keyrun.store.caches import ENTRY_TIME, CacheCopy
from keyrun.store.folders import settle, walk
from keyrun.store.store import Store

_VARIABLES: dict[Cache, str] = {"go-build": "GOCACHE", "sccache": "SCCACHE_DIR", "ccache": "CCACHE_DIR"}
# Everything else there is a lock, a counter or a half-written file.
_ENTRIES: dict[Cache, re.Pattern[str]] = {
    "go-build": re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}-[ad]"),
    "sccache": re.compile(r"(preprocessor/)?([0-9a-f]/){2,3}[0-9a-f]{64}"),
    "ccache": re.compile(r"([0-9a-f]/){2,4}[0-9a-z]{28,}([MRW]|_[0-9a-f]{2})?"),
}
_GO_INDEX = b"go index v"
_END_OF_TIME_NS = 2**63 - 1
_C_FILES = (".h", ".hh", ".hpp", ".hxx", ".inc", ".inl", ".c", ".cc", ".cpp", ".cxx")
_INCLUDED = re.compile(rb"""(?:include(?:_next)?|import|embed|incbin)[ \t]*\\?["<]([^"<>\\\n]+)|-include[ =]?(\S+)""")


class TaskCaches:
    def __init__(
        self,
        store: Store,
        sandbox: Sandbox,
        manifest: Manifest,
        folder: str,
        cleanup: ExitStack,
        origin: Origin = LOCAL,
        *,
        wanted: bool = True,
        is_apart: bool = False,
    ) -> None:
        """`is_apart` keeps what a stranger's code may have added from the tasks that run on the host's kernel."""
        self._may_add = origin.tier in ("local", "protected") and not origin.scope
        self.mounts: list[Mount] = []
        self._used: dict[Cache, tuple[CacheCopy, str]] = {}
        owner = sandbox_owner()
        sharers = [manifest.contract, owner, manifest.environment[:3], *filter(None, [origin.repository, is_apart])]
        tools = digest_of(canonical_json(sharers))[:32]
        for cache in manifest.recipe.caches if wanted else ():
            copy = CacheCopy(store, f"{cache}-{tools}", owner)
            cleanup.enter_context(copy.pin())
            own = make_owned(f"{folder}/{cache}")
            has_overlays = sandbox.max_layers(len(os.fsencode(copy.folder))) > 0
            if not has_overlays:
                copy.copy_to(own)
            if cache == "go-build":
                _prime_go(own)
            self.mounts.append(Mount(_place(cache), own, copy.folder if has_overlays else None, is_kept=self._may_add))
            self._used[cache] = copy, own

    def env(self, declared: Mapping[str, str], parts: Sequence[Part]) -> dict[str, str]:
        """What to put over the task's own variables."""
        env = {_VARIABLES[cache]: _place(cache) for cache in self._used}
        if "ccache" in self._used:
            env["CCACHE_COMPILERCHECK"] = "content"
        env = {name: declared.get(name, value) for name, value in env.items()}
        if "go-build" in self._used:
            # Go's index of a folder's imports goes by its files' times and sizes.
            env["GODEBUG"] = ",".join(filter(None, (declared.get("GODEBUG"), "goindex=0")))
            # Go hashes cgo's flags, but not what it includes from outside the package.
            if c_files := sorted(file[:3] for file in _seen_by_c(parts)):
                flag = f"-DKEYRUN_C_FILES={digest_of(canonical_json(c_files))[:32]}"
                env["CGO_CPPFLAGS"] = f"{declared.get('CGO_CPPFLAGS', '')} {flag}".lstrip()
        return env

    def keep_new_entries(self) -> None:
        """Called when the task's processes are gone. An entry that cannot be kept costs only time."""
        for cache, (copy, own) in self._used.items() if self._may_add else ():
            # Go's outputs go first, since its actions name them.
            for entry in sorted(_written(own, _ENTRIES[cache]), key=lambda entry: entry.endswith("-a")):
                with suppress(OSError):
                    if cache != "go-build" or _is_shareable_for_go(copy, own, entry):
                        copy.adopt(own, entry)


def _place(cache: Cache) -> str:
    return f"{contract.OWN_FILES}/{cache}"


def _seen_by_c(parts: Sequence[Part]) -> list[File]:
    """C and C++ files, and files with any other ending whose names these or cgo's comments include."""
    unread = [([file for file in files if file.mode in (FILE, EXECUTABLE)], contents) for files, contents in parts]
    names: set[str] = set()

    def is_seen(file: File) -> bool:
        return file.path.endswith(_C_FILES) or posixpath.basename(file.path) in names

    known = -1
    while known < len(names):
        known = len(names)
        for files, contents in unread:
            # Downloaded modules are large, and Go's cache tells their versions apart.
            sources = [file for file in files if "@v" not in file.path and (is_seen(file) or file.path.endswith(".go"))]
            if not sources:
                continue
            files[:] = set(files).difference(sources)
            with closing(contents(sources)) as texts:
                for file, chunks in zip(sources, texts, strict=True):
                    text = b"".join(chunks)
                    if not file.path.endswith(".go") or b'"C"' in text:
                        found = (path_text(quoted or flag) for quoted, flag in _INCLUDED.findall(text))
                        names.update(map(posixpath.basename, found))
    return [file for files, _ in parts for file in files if file.content and is_seen(file)]


def _prime_go(folder: str) -> None:
    """Go then neither walks the cache to trim it, nor replays a test's result, which it keys by file times."""
    for name, value in {"trim.txt": int(time.time()), "testexpire.txt": _END_OF_TIME_NS}.items():
        with open(f"{folder}/{name}", "w") as stream:
            stream.write(f"{value}\n")
        settle(f"{folder}/{name}", sandbox_owner())


def _written(folder: str, pattern: re.Pattern[str]) -> Iterator[str]:
    for path, info in walk(folder):
        entry = path[len(folder) + 1 :]
        if stat.S_ISREG(info.st_mode) and info.st_mtime != ENTRY_TIME and pattern.fullmatch(entry):
            yield entry


def _is_shareable_for_go(copy: CacheCopy, folder: str, entry: str) -> bool:
    with open(f"{folder}/{entry}", "rb") as stream:
        start = stream.read(256)
        if entry.endswith("-a"):
            action = re.fullmatch(rb"v1 [0-9a-f]{64} ([0-9a-f]{64}) +\d+ +\d+\n", start)
            return bool(action and copy.has(f"{action[1][:2].decode()}/{action[1].decode()}-d"))
        stream.seek(0)
        return not start.startswith(_GO_INDEX) and hashlib.file_digest(stream, "sha256").hexdigest() == entry[3:-2]
