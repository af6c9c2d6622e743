"""Trees: sorted listings of files, kept as blobs. A tree's digest stands for all of its bytes."""

import json
from collections.abc import Iterable

from keyrun.model.files import FOLDER, File
from keyrun.model.ids import Digest, canonical_json, digest_of
from keyrun.store.blobs import Blobs

EMPTY_TREE = digest_of(b"[]")


def put_tree(blobs: Blobs, files: Iterable[File]) -> Digest:
    listing = canonical_json(sorted(files))
    return EMPTY_TREE if listing == b"[]" else blobs.put(listing)


def read_tree(blobs: Blobs, tree: Digest) -> list[File]:
    return [] if tree == EMPTY_TREE else [File(*entry) for entry in json.loads(blobs.read(tree).decode())]


def check_tree(blobs: Blobs, tree: Digest) -> None:
    """Raises BadBlob unless every file is in the store and untouched."""
    for file in read_tree(blobs, tree):
        if file.mode != FOLDER:
            blobs.check(file.content, file.size)


def differing_files(blobs: Blobs, one: Digest, other: Digest) -> list[str]:
    return sorted({file.path for file in set(read_tree(blobs, one)) ^ set(read_tree(blobs, other))})


def contents_of(blobs: Blobs, trees: Iterable[Digest]) -> set[Digest]:
    """The blobs that the trees list."""
    return {Digest(file.content) for tree in trees for file in read_tree(blobs, tree) if file.mode != FOLDER}
