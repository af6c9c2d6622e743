"""A task's outputs and its log, as files to download."""

import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from keyrun.local.history import find_task, never_executed
from keyrun.local.logs import Lines, log_bytes
from keyrun.local.view import RunView
from keyrun.model.contract import FILE_TIME
from keyrun.model.errors import UsageError
from keyrun.model.files import EXECUTABLE, FOLDER, LINK, File
from keyrun.store.blobs import Blobs
from keyrun.store.trees import read_tree

FILES_PAGE = 200


class OutputFile(NamedTuple):
    path: str
    kind: Literal["file", "link"]
    size: int
    sha256: str


@dataclass(frozen=True)
class OutputFiles:
    total: int
    size: int
    files: list[OutputFile]


class Download(NamedTuple):
    name: str
    chunks: Iterable[bytes]


def list_outputs(view: RunView, task: str, offset: int = 0, limit: int = FILES_PAGE) -> OutputFiles:
    files = [file for file in _files(view, task) if file.mode != FOLDER]
    page = files[offset : offset + limit]
    listed = [OutputFile(f.path, "link" if f.mode == LINK else "file", f.size, f.content) for f in page]
    return OutputFiles(len(files), sum(file.size for file in files), listed)


def download_outputs(view: RunView, task: str, path: str | None = None) -> Download:
    """One file, or with no path all of them as a tar archive."""
    files, blobs = _files(view, task), view.session.store.blobs
    if path is None:
        return Download(f"{task}.tar", _archive(blobs, files))
    for file in files:
        if file.mode != FOLDER and file.path.encode(errors="backslashreplace").decode() == path:
            for _ in blobs.chunks(file.content):  # damage must be found before anything is sent
                pass
            return Download(path.rpartition("/")[2], blobs.chunks(file.content))
    raise UsageError("unknown_file", f'task "{task}" has no output "{path}"', "List its outputs first.")


def download_log(view: RunView, task: str) -> Download:
    if not view.courses.one(view.run, task) and (so_far := view.log_so_far(task)) is not None:
        return Download(f"{task}.log", [so_far])
    return Download(f"{task}.log", log_bytes(view.session, task, view.run.id, Lines())[1])


def _files(view: RunView, name: str) -> list[File]:
    task = find_task(view.session, name, view.run.id)[1]
    if task.outputs is None:
        raise never_executed(view.run, task, "outputs")
    view.check_may_read_outputs(task)
    return read_tree(view.session.store.blobs, task.outputs)


def _archive(blobs: Blobs, files: list[File]) -> Iterator[bytes]:
    """Damage breaks it off before its end, so that it cannot pass for whole."""
    for file in files:
        entry = tarfile.TarInfo(file.path)
        entry.mtime, entry.mode = FILE_TIME, 0o755 if file.mode in (FOLDER, EXECUTABLE) else 0o644
        if file.mode == FOLDER:
            entry.type = tarfile.DIRTYPE
        elif file.mode == LINK:
            entry.type, entry.linkname = tarfile.SYMTYPE, blobs.read(file.content).decode(errors="surrogateescape")
        else:
            entry.size = file.size
        yield entry.tobuf(encoding="utf-8")
        if entry.size:
            yield from blobs.chunks(file.content)
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)
