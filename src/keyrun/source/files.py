"""The files behind a selection, through submodules, partial clones and Git LFS."""

import glob
import hashlib
import itertools
import os
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property

from keyrun.model.errors import MachineError, UsageError
from keyrun.model.files import FOLDER, LINK, SUBMODULE, File, Selection, join
from keyrun.model.ids import GitId
from keyrun.source.objects import CHUNK, Objects, UnreadableObject
from keyrun.source.repository import Repository

_LFS_POINTER = re.compile(
    rb"version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\r?\n"
    rb"size \d+\s*\Z"
)
_POINTER_SIZES = range(120, 1024)

LargeFiles = Callable[[str, bytes], Iterable[bytes]]
"""From a Git LFS digest and its pointer to the checked content, for a machine that has no clone."""


class SourceFiles:
    """Safe to share between threads."""

    def __init__(self, repository: Repository, objects: Objects, fetch_large: LargeFiles | None = None) -> None:
        self._fetch_large = fetch_large
        self._repository = repository
        self._objects = objects
        self._git_dirs = [repository.common_dir]
        self._fetching = threading.Lock()
        self._absent: dict[GitId, set[str]] = {}

    def expand(self, selection: Selection) -> list[File]:
        files = []
        level = list(selection.items())
        while level:
            folders = []
            for path, (mode, git_id) in level:
                if mode == SUBMODULE:
                    folders.append((path, self._submodule_tree(path, git_id)))
                elif mode == FOLDER:
                    folders.append((path, git_id))
                else:
                    files.append(File(path, mode, git_id))
            self._objects.load_trees(tree for _, tree in folders)
            level = [
                (join(path, name), node) for path, tree in folders for name, node in self._objects.entries(tree).items()
            ]
        for file in files:
            if not {"", ".", "..", ".git"}.isdisjoint(file.path.split("/")):
                hint = "Git itself would not check this tree out. Remove the entry."
                raise UsageError("bad_path", f'the tree holds the path "{file.path}"', hint)
        return files

    def contents(self, files: Sequence[File]) -> Generator[Iterable[bytes], None, None]:
        with closing(self._objects.stream([GitId(file.content) for file in files])) as blobs:
            for chunks, file in zip(blobs, files, strict=True):
                yield chunks if file.mode == LINK else self._past_lfs(file.path, iter(chunks))

    def fitting(self, files: Sequence[File], root: GitId, room: int) -> list[File]:
        """As many of them as fit in so many bytes, the first by preference. What only Git LFS has is left out."""
        self.prefetch(files, root)
        taken = []
        for file in self._sized(files):
            if file.size <= room:
                room -= file.size
                taken.append(file)
        pointers = self._pointers(taken)
        return [file for file in taken if file not in pointers]

    def large_files(self, files: Sequence[File]) -> dict[str, bytes]:
        """The Git LFS pointers among them, by the digests that they name."""
        return {found[1].decode(): found[0] for found in self._pointers(self._sized(files)).values()}

    def _sized(self, files: Sequence[File]) -> list[File]:
        asked = "".join(f"{file.content}\n" for file in files).encode()
        sizes = self._objects.git("cat-file", "--batch-check=%(objectsize)", stdin=asked).split(b"\n")
        return [file._replace(size=int(size)) for file, size in zip(files, sizes, strict=False) if size.isdigit()]

    def _pointers(self, files: Sequence[File]) -> dict[File, re.Match[bytes]]:
        small = [file for file in files if file.size in _POINTER_SIZES]
        texts = self._objects.read_all([GitId(file.content) for file in small])
        return {file: found for file, text in zip(small, texts, strict=True) if (found := _LFS_POINTER.match(text))}

    def prefetch(self, files: Sequence[File], root: GitId) -> None:
        """In a partial clone, git would otherwise make one round trip for each absent file."""
        if self._promisor is None:
            return
        with self._fetching:
            if root not in self._absent:
                listing = ("rev-list", "--objects", "--missing=print", "--quiet", root)
                self._absent[root] = set(self._objects.git(*listing).decode().replace("?", "").split())
            if wanted := self._absent[root].intersection(file.content for file in files):
                self._repository.git(
                    *("-c", "fetch.negotiationAlgorithm=noop", "-c", "maintenance.auto=false", "fetch"),
                    *("--no-tags", "--no-write-fetch-head", "--recurse-submodules=no", "--filter=blob:none"),
                    *("--stdin", "--", self._promisor),
                    stdin="\n".join(wanted).encode(),
                    ok=(0, 1, 128),  # reading the file reports the failure
                )
                self._absent[root] -= wanted

    @cached_property
    def _promisor(self) -> str | None:
        config = self._repository.config
        remotes = (re.fullmatch(r"remote\.(.+)\.promisor", name) for name in config if config[name] == "true")
        return next((found[1] for found in remotes if found), config.get("extensions.partialclone"))

    def _submodule_tree(self, path: str, commit: GitId) -> GitId:
        found = [os.path.join(self._repository.folder, path, ".git")]
        for git_dir in (self._repository.git_dir, self._repository.common_dir):
            found += _module_folders(os.path.join(git_dir, "modules"))
        found = [folder for folder in found if os.path.isdir(folder)]
        self._git_dirs += [folder for folder in found if folder not in self._git_dirs]
        self._objects.also_search(os.path.join(folder, "objects") for folder in found)
        try:
            return self._objects.tree_of(commit)
        except UnreadableObject:
            raise MachineError(
                "submodule_missing",
                f'the submodule "{path}" is an input, and its commit {commit[:12]} has not been fetched',
                f'Run `git submodule update --init --recursive`, or add "!{path}" to the inputs.',
            ) from None

    def _past_lfs(self, path: str, chunks: Iterator[bytes]) -> Iterable[bytes]:
        # The bytes alone decide, not .gitattributes, which may be no part of the key.
        first = next(chunks, b"")
        if len(first) < 1024 and (pointer := _LFS_POINTER.match(first)):
            next(chunks, None)  # has the pointer's hash checked
            digest = pointer[1].decode()
            return self._fetch_large(digest, first) if self._fetch_large else self._lfs_object(path, digest)
        return itertools.chain((first,), chunks)

    def _lfs_object(self, path: str, digest: str) -> Iterator[bytes]:
        storage = self._repository.config.get("lfs.storage", "lfs")
        places = (os.path.join(d, storage, "objects", digest[:2], digest[2:4], digest) for d in self._git_dirs)
        hasher = hashlib.sha256()
        found = next(filter(os.path.isfile, places), None)
        if found:
            with open(found, "rb") as stream:
                while chunk := stream.read(CHUNK):
                    hasher.update(chunk)
                    yield chunk
        if not found or hasher.hexdigest() != digest:
            raise MachineError(
                "lfs_missing",
                f'"{path}" is stored in Git LFS, and its content is missing or damaged here',
                "Run `git lfs fetch`, or leave the file out of the inputs.",
            )


def _module_folders(modules: str) -> Iterator[str]:
    """Submodules' git folders. Their names may hold slashes, and they may have modules of their own."""
    for folder in glob.glob(os.path.join(glob.escape(modules), "*", ""), include_hidden=True):
        if os.path.isfile(os.path.join(folder, "HEAD")):
            yield folder
            folder = os.path.join(folder, "modules")
        yield from _module_folders(folder)
