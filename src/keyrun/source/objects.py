"""Git objects by ID. Every one is hashed again, because git does not check what it reads."""

import hashlib
import re
import subprocess
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import IO

from keyrun.model.errors import MachineError
from keyrun.model.files import EXECUTABLE, FILE, FOLDER, LINK, SUBMODULE, Node, path_text
from keyrun.model.ids import GitId
from keyrun.source.repository import Repository, alternates

CHUNK = 1 << 20
BATCH = 60
"""This many IDs fit the smallest pipe, so asking never blocks while git waits to answer."""

_TREE_ENTRY = {size: re.compile(rb"([0-7]+) ([^\0]*)\0(.{%d})" % (size // 2), re.DOTALL) for size in (40, 64)}
_MODES = {mode.encode(): mode for mode in (FILE, EXECUTABLE, LINK, FOLDER, SUBMODULE)}


class UnreadableObject(MachineError, LookupError):
    def __init__(self, git_id: str, problem: str) -> None:
        hint = "Run `git fsck`, or clone again. A partial clone needs its remote to be reachable."
        super().__init__("git_object", f"git object {git_id} {problem}", hint)


class Objects:
    """Safe to share between threads."""

    def __init__(
        self, repository: Repository, extra_folders: Sequence[str], trees: dict[GitId, dict[str, Node]] | None = None
    ) -> None:
        """Readers of one repository may share `trees`."""
        self._repository = repository
        self._folders = list(extra_folders)
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._commits: set[GitId] = set()
        self._trees = {} if trees is None else trees

    def also_search(self, folders: Iterable[str]) -> None:
        with self._lock:
            if new := [folder for folder in folders if folder not in self._folders]:
                self._folders += new
                self.close()

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def read(self, git_id: GitId) -> bytes:
        (data,) = self.read_all([git_id])
        return data

    def read_all(self, ids: Sequence[GitId]) -> list[bytes]:
        with closing(self.stream(ids)) as objects:
            return [b"".join(chunks) for chunks in objects]

    def stream(self, ids: Sequence[GitId]) -> Generator[Iterable[bytes], None, None]:
        """Each object's chunks must be read to their end before the next object is taken."""
        with self._lock:
            try:
                for start in range(0, len(ids), BATCH):
                    batch = ids[start : start + BATCH]
                    answers = self._ask(batch)
                    for git_id in batch:
                        yield _checked(git_id, answers)
            except BaseException:
                self.close()  # it may be in the middle of an answer
                raise

    def tree_of(self, commit: GitId) -> GitId:
        self._commits.add(commit)
        return GitId(self.read(commit)[5 : 5 + len(commit)].decode())

    def entries(self, tree: GitId) -> Mapping[str, Node]:
        if tree not in self._trees:
            self.load_trees([tree])
        return self._trees[tree]

    def load_trees(self, trees: Iterable[GitId]) -> None:
        wanted = [tree for tree in dict.fromkeys(trees) if tree not in self._trees]
        for tree, body in zip(wanted, self.read_all(wanted), strict=True):
            self._trees[tree] = {
                path_text(name): (_MODES.get(mode) or _usual_mode(mode), raw.hex())
                for mode, name, raw in _TREE_ENTRY[len(tree)].findall(body)
            }

    def imagine_tree(self, entries: dict[str, Node], like: GitId) -> GitId:
        """An ID for a tree that git does not have. Only `entries` knows it."""
        tree = GitId(hashlib.sha256(ascii(sorted(entries.items())).encode()).hexdigest()[: len(like)])
        self._trees[tree] = entries
        return tree

    def structure_read(self) -> list[GitId]:
        """The commits and trees, as opposed to the files."""
        return [*self._commits, *self._trees]

    def git(self, *args: str, stdin: bytes = b"") -> bytes:
        """Runs a git command that sees the same objects."""
        return self._repository.git(*args, env=self._search_path(), stdin=stdin)

    def _search_path(self) -> dict[str, str]:
        return {"GIT_ALTERNATE_OBJECT_DIRECTORIES": alternates(self._folders)}

    def _ask(self, ids: Sequence[GitId]) -> IO[bytes]:
        if self._process is None:
            self._process = subprocess.Popen(
                ["git", "cat-file", "--batch"],
                cwd=self._repository.folder,
                env=self._repository.env | self._search_path(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is ours to handle
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # the missing answer is reported
            self._process.stdin.write("\n".join(ids).encode() + b"\n")
            self._process.stdin.flush()
        return self._process.stdout


def _checked(git_id: GitId, answers: IO[bytes]) -> Iterator[bytes]:
    header = answers.readline().split()
    if len(header) != 3:
        raise UnreadableObject(git_id, "is missing or damaged")
    hasher = (hashlib.sha1 if len(git_id) == 40 else hashlib.sha256)(b"%b %b\0" % (header[1], header[2]))
    left = int(header[2])
    while left and (chunk := answers.read(min(left, CHUNK))):
        left -= len(chunk)
        hasher.update(chunk)
        yield chunk
    answers.read(1)
    if hasher.hexdigest() != git_id:
        raise UnreadableObject(git_id, "does not hold the bytes that its ID names")


def _usual_mode(mode: bytes) -> str:
    """Old tools wrote modes such as 100664 and 040000."""
    bits = int(mode, 8)
    kinds = {0o040000: FOLDER, 0o120000: LINK, 0o160000: SUBMODULE}
    return kinds.get(bits & 0o170000, EXECUTABLE if bits & 0o100 else FILE)
