"""Writing, sealing and removing folders on this machine."""

import hashlib
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress

from keyrun.model.contract import FILE_TIME
from keyrun.model.files import EXECUTABLE, FOLDER, LINK, Contents, File, parents, path_bytes
from keyrun.model.ids import Digest

Owner = int | None
"""The user and group ID to give files, or None for our own."""

FIXED_TIMES = (FILE_TIME, FILE_TIME)


def write_files(root: str, parts: Iterable[tuple[Sequence[File], Contents]], owner: Owner) -> None:
    """Writes into a folder that has no links in it, with the same modes and times everywhere."""
    base = os.fsencode(root) + b"/"
    folders: set[str] = set()
    links: list[tuple[bytes, bytes]] = []

    def make(folder: str) -> None:
        if folder and folder not in folders:
            for missing in reversed([folder, *parents(folder)]):
                if missing not in folders:
                    folders.add(missing)
                    with suppress(FileExistsError):
                        os.mkdir(base + path_bytes(missing))

    for files, contents in parts:
        for file in files:
            make(file.path if file.mode == FOLDER else file.path.rpartition("/")[0])
        leaves = [file for file in files if file.mode != FOLDER]
        with closing(contents(leaves)) as sources:
            for chunks, file in zip(sources, leaves, strict=True):
                if file.mode == LINK:
                    links.append((b"".join(chunks), base + path_bytes(file.path)))
                else:
                    _write(base + path_bytes(file.path), chunks, file.mode == EXECUTABLE, owner)
    # Links come last, so that nothing is ever written through one.
    for target, path in links:
        os.symlink(target, path)
    for path in [path for _, path in links] + [base + path_bytes(folder) for folder in (*folders, "")]:
        settle(path, owner)


def settle(path: str | bytes, owner: Owner) -> None:
    if owner is not None:
        os.chown(path, owner, owner, follow_symlinks=False)
    os.utime(path, FIXED_TIMES, follow_symlinks=False)


def write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]


def _write(path: bytes, chunks: Iterable[bytes], executable: bool, owner: Owner) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if executable else 0o644)
    try:
        for chunk in chunks:
            write_all(fd, chunk)
        if owner is not None:
            os.fchown(fd, owner, owner)
        os.utime(fd, FIXED_TIMES)
    finally:
        os.close(fd)


def walk(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Everything below `root` in a fixed order, without following links or failing on what is unreadable."""
    pending = [root]
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            with suppress(FileNotFoundError, PermissionError):
                info = entry.stat(follow_symlinks=False)
                if stat.S_ISDIR(info.st_mode):
                    pending.append(entry.path)
                yield entry.path, info


def seal_of(root: str, *, linked: bool) -> tuple[Digest, int]:
    """A digest that any write below `root` changes, and the bytes there. It reads no content.

    Change times catch a write that hides its tracks, but move whenever a `linked` file gains a link.
    """
    hasher = hashlib.sha256()
    size = 0
    for path, info in walk(root):
        name, changed = path[len(root) :], info.st_mtime_ns if linked else info.st_ctime_ns
        hasher.update(ascii((name, info.st_mode, info.st_size, changed)).encode())
        size += info.st_blocks * 512
    return Digest(hasher.hexdigest()), size


def remove_tree(path: str) -> None:
    """Also removes what a task left without permissions, or nested past the recursion limit."""
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
    except (OSError, RecursionError):
        if os.path.isdir(path) and not os.path.islink(path):
            subprocess.run(["chmod", "-Rf", "u+rwx", "--", path], check=False)
            subprocess.run(["rm", "-rf", "--", path], stderr=subprocess.DEVNULL, check=False)


def write_atomically(path: str, data: bytes, mode: int = 0o644) -> None:
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as stream:
            stream.write(data)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def make_state_folder(path: str) -> None:
    """It is private, and if it lies in a working tree it does not become an input of the tasks."""
    os.makedirs(path, mode=0o700, exist_ok=True)
    if not os.listdir(path):
        write_atomically(os.path.join(path, ".gitignore"), b"*\n")
