"""A task's files: its inputs, with its dependencies' outputs over them, and nothing else.

Small sets are copied. Large ones become cached layers under an overlay. Nothing is hard-linked:
gzip refuses a file with several links, and tar records equal files as links to each other.
"""

import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from keyrun.execute.git_repository import make_git_repository
from keyrun.model.files import FOLDER, Contents, File, parents, path_bytes
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.task import Recipe
from keyrun.model.units import GIB, MIB
from keyrun.sandbox.protocol import Sandbox, Workspace
from keyrun.store.disk import free_bytes
from keyrun.store.folders import Owner, remove_tree, write_files
from keyrun.store.sealed import SealedFolders

LAYER_FILES = 512
LAYER_BYTES = 32 * MIB
"""Below both, copying costs less than checking a layer and mounting an overlay."""

_MAX_INPUT_LAYERS = 16
_NAME_LENGTH = 32
_ROOM_TO_SPARE = 8 * GIB

Part = tuple[Sequence[File], Contents]


class CannotStart(Exception):
    """The definitions ask for a workspace that cannot exist. It says why."""


class WorkspaceBuilder:
    def __init__(self, layers: SealedFolders, owner: Owner) -> None:
        self._layers = layers
        self._owner = owner
        self._sweeper = ThreadPoolExecutor(1, "sweeper")

    def close(self) -> None:
        self._sweeper.shutdown()

    def build(
        self,
        sandbox: Sandbox,
        folder: str,
        recipe: Recipe,
        inputs: Part,
        deps: Sequence[Part],
        cleanup: ExitStack,
        added: Sequence[File] = (),
    ) -> Workspace:
        """`added` are further inputs. They are never in a layer, so their times show whether they were read."""
        files = Workspace(folder).files
        os.mkdir(folder)
        cleanup.callback(self._discard, folder, len(recipe.outputs) > 0)
        os.mkdir(files)
        if recipe.git:
            staged = f"{folder}/committed"
            os.mkdir(staged)
            write_files(staged, [inputs, (added, inputs[1])], None)
            make_git_repository(staged, f"{files}/.git", self._owner)
            remove_tree(staged)

        deps = _without_repeats(deps)
        from_deps = [file for listed, _ in deps for file in listed]
        visible = _uncovered(inputs[0], from_deps)
        room = self._max_layers(sandbox) - sum(_is_large(listed) for listed, _ in deps) if _is_large(visible) else 0
        parts = [*deps, *((group, inputs[1]) for group in _by_folder(visible, room))]
        copied: list[Part] = [(_uncovered(added, [*from_deps, *visible]), inputs[1])] if added else []
        layers: list[str] = []
        for listed, contents in parts:
            if _is_large(listed) and len(layers) < self._max_layers(sandbox):
                # Files under an output are copied, so that all of the outputs end up in `files`.
                written, listed = _split(listed, recipe.outputs + recipe.reports)
                copied.append((written, contents))
                layers.append(self._layer(listed, contents, cleanup))
            else:
                copied.append((listed, contents))
        way_in = {recipe.workdir, *parents(recipe.workdir)}
        for file in (file for listed, _ in parts for file in listed):
            if file.path in way_in and file.mode != FOLDER:
                raise CannotStart(f'workdir "{recipe.workdir}" leads through "{file.path}", which is not a folder')
        copied.append(([File(recipe.workdir, FOLDER, "")], inputs[1]))
        write_files(files, copied, self._owner)
        return Workspace(folder, list(dict.fromkeys(layers)))

    def _discard(self, folder: str, is_awaited: bool) -> None:
        """Deleting a large build takes seconds, which its dependents need not wait for."""
        if is_awaited and free_bytes(folder) > _ROOM_TO_SPARE:
            self._sweeper.submit(remove_tree, folder)
        else:
            remove_tree(folder)

    def _max_layers(self, sandbox: Sandbox) -> int:
        return sandbox.max_layers(len(os.fsencode(self._layers.folder)) + 1 + _NAME_LENGTH)

    def _layer(self, files: Sequence[File], contents: Contents, cleanup: ExitStack) -> str:
        name = digest_of(canonical_json([self._owner, sorted(files)]))[:_NAME_LENGTH]
        cleanup.enter_context(self._layers.pin(name))
        return self._layers.ensure(name, lambda folder: write_files(folder, [(files, contents)], self._owner))


def _is_large(files: Sequence[File]) -> bool:
    return len(files) >= LAYER_FILES or sum(file.size for file in files) >= LAYER_BYTES


def _by_folder(files: Sequence[File], room: int) -> list[Sequence[File]]:
    """Spreads many inputs over several layers, so that an edit rebuilds only one of them."""
    count = 1
    while 2 * count <= min(room, _MAX_INPUT_LAYERS) and len(files) >= 4 * count * LAYER_FILES:
        count *= 2
    if count == 1:
        return [files]
    groups: list[list[File]] = [[] for _ in range(count)]
    for file in files:
        groups[zlib.crc32(path_bytes(file.path.rpartition("/")[0])) % count].append(file)
    return list(groups)


def _split(files: Sequence[File], roots: tuple[str, ...]) -> tuple[list[File], list[File]]:
    prefixes = tuple(root + "/" for root in roots)
    inside = [file for file in files if (file.path + "/").startswith(prefixes)]
    return inside, [file for file in files if not (file.path + "/").startswith(prefixes)]


def _folders_of(files: Sequence[File]) -> set[str]:
    nearest = {file.path if file.mode == FOLDER else file.path.rpartition("/")[0] for file in files}
    return nearest.union(*map(parents, nearest))


def _without_repeats(deps: Sequence[Part]) -> Sequence[Part]:
    """No dependency wins over another, so their order is no part of the key."""
    if len(deps) < 2:
        return deps
    seen: dict[str, File] = {}
    distinct = []
    for files, contents in deps:
        for file in files:
            if seen.get(file.path, file) != file:
                raise _conflict(file.path)
        distinct.append(([file for file in files if file.path not in seen], contents))
        seen.update((file.path, file) for file in files)
    for folder in _folders_of(list(seen.values())):
        if folder in seen and seen[folder].mode != FOLDER:
            raise _conflict(folder)
    return distinct


def _conflict(path: str) -> CannotStart:
    return CannotStart(f'two dependencies wrote "{path}" differently; depend on one, or give each its own path')


def _uncovered(inputs: Sequence[File], outputs: Sequence[File]) -> Sequence[File]:
    if not outputs:
        return inputs
    leaves = {file.path for file in outputs if file.mode != FOLDER}
    taken = leaves | _folders_of(outputs)
    replaced = tuple(folder + "/" for folder in _folders_of(inputs) & leaves)
    return [file for file in inputs if file.path not in taken and not file.path.startswith(replaced)]
