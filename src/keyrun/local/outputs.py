"""`keyrun outputs`: a task's outputs, written where the user asks."""

import os
import stat
import time
from dataclasses import dataclass

from keyrun.local.history import find_task, never_executed
from keyrun.local.session import Session
from keyrun.model.errors import UsageError
from keyrun.model.files import FOLDER, is_within, path_bytes
from keyrun.model.ids import Digest
from keyrun.store.folders import remove_tree, walk, write_files
from keyrun.store.trees import read_tree


@dataclass(frozen=True)
class Outputs:
    run: str
    task: str
    to: str
    outputs: list[str]
    files: int
    size: int
    removed: list[str]
    """Files that were in a replaced folder, and that the task did not write."""


def write_outputs(session: Session, name: str, run_id: str | None, to: str) -> Outputs:
    run, task = find_task(session, name, run_id)
    if task.outputs is None:
        raise never_executed(run, task, "outputs")
    return place_outputs(session, run.id, task.task, task.outputs, to)


def place_outputs(session: Session, run_id: str, task: str, tree: Digest, to: str) -> Outputs:
    """Each output replaces what was at its path, and only once all of them have been checked."""
    blobs = session.store.blobs
    files = read_tree(blobs, tree)
    paths = {file.path for file in files}
    roots = sorted(path for path in paths if path.rpartition("/")[0] not in paths)
    to = os.path.realpath(os.path.join(session.folder, to))
    staging = os.path.join(to, f".keyrun-{os.urandom(4).hex()}")
    os.umask(0o022)
    try:
        os.makedirs(f"{staging}/new")
        write_files(f"{staging}/new", [(files, blobs.contents)], None)
        now = time.time()
        for path, _ in walk(f"{staging}/new"):  # or make would think them older than their sources
            os.utime(path, (now, now), follow_symlinks=False)
        names = [os.fsdecode(path_bytes(root)) for root in roots]
        for target in [_target(to, name) for name in names]:
            os.makedirs(os.path.dirname(target), exist_ok=True)
        replaced = [path for name in names if not os.path.islink(f"{to}/{name}") for path in _files_in(f"{to}/{name}")]
        for number, name in enumerate(names):
            if os.path.lexists(f"{to}/{name}"):
                os.rename(f"{to}/{name}", f"{staging}/{number}")
            os.rename(f"{staging}/new/{name}", f"{to}/{name}")
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UsageError("bad_destination", f"cannot write under {to}: {error}", "Name another folder.") from None
    finally:
        remove_tree(staging)
    removed = sorted(os.path.relpath(path, to) for path in replaced if not os.path.lexists(path))
    leaves = [file for file in files if file.mode != FOLDER]
    return Outputs(run_id, task, to, roots, len(leaves), sum(file.size for file in leaves), removed)


def _files_in(folder: str) -> list[str]:
    return [path for path, info in walk(folder) if not stat.S_ISDIR(info.st_mode)]


def _target(to: str, name: str) -> str:
    target = os.path.join(to, name)
    if not is_within(os.path.realpath(os.path.dirname(target)), to.rstrip("/")):
        message = f"{os.path.dirname(target)} is a link that leads out of {to}"
        raise UsageError("bad_destination", message, "Remove the link, or name another folder.")
    return target
