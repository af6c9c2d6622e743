"""Taking a finished task's outputs into the store. Nothing that the task left is trusted or followed."""

import os
import stat
from collections.abc import Callable, Sequence

from keyrun.model.contract import FILE_TIME
from keyrun.model.files import EXECUTABLE, FILE, FOLDER, LINK, File, parents, path_bytes, path_text
from keyrun.model.ids import Digest
from keyrun.sandbox.returns import Allowance, special_file
from keyrun.store.blobs import Blobs
from keyrun.store.trees import put_tree


def missing(workspace: str, roots: Sequence[str]) -> list[str]:
    base = os.fsencode(workspace) + b"/"
    return [root for root in roots if not _is_reachable(base, root)]


def was_read(workspace: str, path: str) -> bool:
    """Never on a file system mounted with noatime."""
    base = os.fsencode(workspace) + b"/"
    return _is_reachable(base, path) and os.lstat(base + path_bytes(path)).st_atime != FILE_TIME


def collect(blobs: Blobs, workspace: str, roots: Sequence[str], max_size: int, *, may_move: bool = False) -> Digest:
    """The roots must not be `missing`. Limits are checked before anything is stored."""
    base = os.fsencode(workspace) + b"/"
    found: list[tuple[bytes, int]] = []
    allowance = Allowance(max_size)
    pending = [path_bytes(root) for root in roots]
    while pending:
        path = pending.pop()
        allowance.admit_path(path, len(pending))
        info = _readable(base + path)
        found.append((path, info.st_mode))
        if stat.S_ISDIR(info.st_mode):
            pending += [path + b"/" + name for name in os.listdir(base + path)]
        elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            allowance.admit_bytes(info.st_size)
        else:
            raise special_file(path)
    put = blobs.take_file if may_move else blobs.put_file
    return put_tree(blobs, [_store(blobs, put, base, path, mode) for path, mode in found])


def _store(blobs: Blobs, put: Callable[[bytes], tuple[Digest, int]], base: bytes, path: bytes, mode: int) -> File:
    if stat.S_ISDIR(mode):
        return File(path_text(path), FOLDER, "")
    if stat.S_ISLNK(mode):
        target = os.readlink(base + path)
        return File(path_text(path), LINK, blobs.put(target), len(target))
    return File(path_text(path), EXECUTABLE if mode & stat.S_IXUSR else FILE, *put(base + path))


def _is_reachable(base: bytes, root: str) -> bool:
    try:
        folders = ["", *reversed(list(parents(root)))]
        if all(stat.S_ISDIR(_readable(base + path_bytes(folder)).st_mode) for folder in folders):
            return os.path.lexists(base + path_bytes(root))
    except FileNotFoundError:
        pass
    return False


def _readable(path: bytes) -> os.stat_result:
    """A task may have taken away our permission to read or move what it wrote."""
    info = os.lstat(path)
    needed = 0o700 if stat.S_ISDIR(info.st_mode) else 0o400 if stat.S_ISREG(info.st_mode) else 0
    if info.st_mode & needed != needed:
        os.chmod(path, stat.S_IMODE(info.st_mode) | needed)
    return info
