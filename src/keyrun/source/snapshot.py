"""The working tree as `git add -A` would see it, and likewise inside submodules, without changing the repository."""

import os
import re
import shutil
from contextlib import suppress

from keyrun.model.contract import FILE_TIME
from keyrun.model.errors import UsageError
from keyrun.model.files import SUBMODULE
from keyrun.model.ids import GitId
from keyrun.source.repository import Repository, alternates

# Whatever would let git skip a changed file, run a hook or write beside the real index.
_CONFIG = {
    "core.checkStat": "default",
    "core.fsmonitor": "false",
    "core.hooksPath": os.devnull,
    "core.ignoreStat": "false",
    "core.looseCompression": "1",
    "core.safecrlf": "false",
    "core.splitIndex": "false",
    "core.trustctime": "true",
    "core.untrackedCache": "false",
    "core.bigFileThreshold": "512g",  # larger files would be packed, and only loose objects are kept
}
IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "keyrun"), ("EMAIL", "keyrun@localhost"), ("DATE", f"{FILE_TIME} +0000"))
}
_HIDDEN = re.compile(rb"\0([a-zS]) [^\t]+\t([^\0]+)")
_SUBMODULE = re.compile(rb" 160000 [0-9a-f]+ 0\t([^\0]+)")


def snapshot(repository: Repository, scratch: str, new_objects: str) -> GitId:
    """Returns the tree's ID. Objects that the repository lacks are written to `new_objects`."""
    if repository.worktree is None:
        hint = "Use a clone that has one. For `run` and `plan`, a commit will do: `--rev HEAD`."
        raise UsageError("no_working_tree", "this repository has no working tree here", hint)
    os.makedirs(new_objects, exist_ok=True)
    return _Snapshot(repository, scratch, new_objects).write_tree()


class _Snapshot:
    def __init__(self, repository: Repository, scratch: str, new_objects: str) -> None:
        self._repository = repository
        self._places = scratch, new_objects
        index = os.path.join(scratch, f"index-{os.urandom(4).hex()}")
        with suppress(FileNotFoundError):
            # Git compares the index's time with its files' to notice edits made in the same second.
            # Taken before the copy, it can only be too early, which is safe.
            real_index = os.path.join(repository.git_dir, "index")
            written = os.stat(real_index).st_mtime_ns
            shutil.copyfile(real_index, index)
            os.utime(index, ns=(written, written))
        first = int(repository.env.get("GIT_CONFIG_COUNT") or 0)
        self._env = IDENTITY | {
            "GIT_INDEX_FILE": index,
            "GIT_OBJECT_DIRECTORY": new_objects,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": alternates([os.path.join(repository.common_dir, "objects")]),
            "GIT_CONFIG_COUNT": str(first + len(_CONFIG)),
        }
        for number, (name, value) in enumerate(_CONFIG.items(), first):
            self._env |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}

    def write_tree(self) -> GitId:
        self._git("add", "--all", "--sparse")
        listing = b"\0" + self._git("ls-files", "-v", "--stage", "-z")
        if self._clear_hiding_bits(_HIDDEN.findall(listing)):
            self._git("add", "--all", "--sparse")
        for path in map(os.fsdecode, _SUBMODULE.findall(listing)):
            folder = os.path.join(self._repository.folder, path)
            if os.path.exists(os.path.join(folder, ".git")) and (inner := Repository(folder)).worktree == folder:
                commit = _Snapshot(inner, *self._places).write_commit()
                self._git("update-index", "--cacheinfo", SUBMODULE, commit, path)
        return GitId(self._git("write-tree", "--missing-ok").decode().strip())

    def write_commit(self) -> str:
        """For a submodule: its own commit if nothing in it has changed, else one made of its files."""
        tree = self.write_tree()
        head, head_tree = self._git("rev-parse", "HEAD", "HEAD^{tree}").decode().split()
        if tree == head_tree:
            return head
        return self._git("commit-tree", "--no-gpg-sign", "-m", "Uncommitted changes", tree).decode().strip()

    def _clear_hiding_bits(self, marked: list[tuple[bytes, bytes]]) -> bool:
        assumed = [path for tag, path in marked if tag.islower()]
        skipped = [path for tag, path in marked if tag in b"sS"]
        if skipped and self._repository.config.get("core.sparsecheckout") == "true":
            # What is absent lies outside the sparse checkout, and stays as the index has it.
            folder = os.fsencode(self._repository.folder)
            skipped = [path for path in skipped if os.path.lexists(os.path.join(folder, path))]
        for flag, paths in (("--no-assume-unchanged", assumed), ("--no-skip-worktree", skipped)):
            if paths:
                self._git("update-index", flag, "-z", "--stdin", stdin=b"\0".join(paths) + b"\0")
        return bool(assumed or skipped)

    def _git(self, *args: str, stdin: bytes = b"") -> bytes:
        return self._repository.git(*args, env=self._env, stdin=stdin)
