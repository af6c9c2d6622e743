"""Finding a git repository and asking git about it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from functools import cached_property

from keyrun.model.errors import MachineError, UsageError
from keyrun.model.files import path_bytes, path_text
from keyrun.model.ids import GitId

# Replace refs make git answer with other bytes than an ID names.
_SETTINGS = {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
# Git sets these for hooks, where they would follow us into other repositories.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")

_COMMIT_FIRST = "This branch has no commit yet. Make one first."


class GitFailed(MachineError):
    def __init__(self, command: str, stderr: bytes) -> None:
        self.stderr = stderr.decode(errors="replace").strip()
        hint = "Mend what git reports, and try again."
        super().__init__("git_failed", f"git {command} failed: {self.stderr}", hint)


def git_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _LOCATIONS} | _SETTINGS


def run_git(
    args: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    stdin: bytes = b"",
    ok: Sequence[int] = (0,),
    timeout_s: float | None = None,
) -> bytes:
    try:
        done = subprocess.run(["git", *args], cwd=cwd, env=env, input=stdin, capture_output=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        raise GitFailed(args[0], b"it did not end in time") from None
    except FileNotFoundError:
        raise MachineError("no_git", "git is not installed", "Install git 2.34 or later.") from None
    if done.returncode not in ok:
        raise GitFailed(args[0], done.stderr)
    return done.stdout


def alternates(folders: Sequence[str]) -> str:
    """A value for GIT_ALTERNATE_OBJECT_DIRECTORIES, quoted because paths may hold colons."""
    return ":".join('"' + folder.replace("\\", "\\\\").replace('"', '\\"') + '"' for folder in folders)


class Repository:
    def __init__(self, folder: str) -> None:
        self.env = git_environment()
        query = ["rev-parse", "--is-inside-work-tree", "--absolute-git-dir", "--git-common-dir", "--show-cdup"]
        try:
            answer = os.fsdecode(run_git(query, folder, self.env)).split("\n")
        except GitFailed as error:
            said = error.stderr.removeprefix("fatal: ")
            hint = "Run keyrun inside a git repository, or name one with `keyrun -C DIR`."
            raise UsageError("not_a_repository", f"git cannot open {folder}: {said}", hint) from None
        folder = os.path.realpath(folder)
        self.git_dir = answer[1]
        self.common_dir = os.path.normpath(os.path.join(folder, answer[2]))
        self.worktree = os.path.normpath(os.path.join(folder, answer[3])) if answer[0] == "true" else None
        self.folder = self.worktree or self.git_dir

    def git(
        self, *args: str, env: Mapping[str, str] | None = None, stdin: bytes = b"", ok: Sequence[int] = (0,)
    ) -> bytes:
        return run_git(args, self.folder, {**self.env, **(env or {})}, stdin, ok)

    @cached_property
    def config(self) -> dict[str, str]:
        entries = os.fsdecode(self.git("config", "--list", "-z")).split("\0")
        return {entry.partition("\n")[0]: entry.partition("\n")[2] for entry in entries}

    def find_commit(self, rev: str) -> GitId | None:
        found = self.git("rev-parse", "-q", "--verify", "--end-of-options", f"{rev}^{{commit}}", ok=(0, 1, 128))
        commit = found.decode().strip()
        return GitId(commit) if commit.isalnum() else None

    def commit(self, rev: str) -> GitId:
        if commit := self.find_commit(rev):
            return commit
        hint = "Check the spelling, or fetch it. A shallow clone needs `git fetch --unshallow`."
        if rev.startswith("HEAD") and not self.find_commit("HEAD"):
            hint = _COMMIT_FIRST
        raise UsageError("unknown_revision", f'"{rev}" is not a commit in this repository', hint)

    def merge_base(self, base: str, commit: GitId | None) -> GitId:
        other = self.commit(base)
        if not commit:
            raise UsageError("no_merge_base", f'there is no commit to compare with "{base}"', _COMMIT_FIRST)
        if not (found := self.git("merge-base", other, commit, ok=(0, 1))):
            shallow = os.path.exists(os.path.join(self.common_dir, "shallow"))
            hint = "This clone is shallow: run `git fetch --unshallow`." if shallow else "Name a related commit."
            raise UsageError("no_merge_base", f'"{base}" shares no history with the planned commit', hint)
        return GitId(found.decode().strip())

    def ignored(self, paths: Sequence[str]) -> set[str]:
        """Those of the paths that the ignore rules cover, as a file or as a folder."""
        if self.worktree is None:
            return set()
        asked = b"".join(b"./%b\0./%b/\0" % (path_bytes(path), path_bytes(path)) for path in paths)
        answer = self.git("check-ignore", "--no-index", "-z", "--stdin", stdin=asked, ok=(0, 1, 128))
        return {path_text(path)[2:].rstrip("/") for path in answer.split(b"\0") if path}


def open_bare(folder: str, id_length: int) -> Repository:
    """It is made if it is not there. The caller keeps others from making it at the same time."""
    if not os.path.exists(os.path.join(folder, "objects", "pack")):
        os.makedirs(folder, exist_ok=True)
        hashing = f"--object-format={'sha1' if id_length == 40 else 'sha256'}"
        run_git(["init", "--quiet", "--bare", "--template=", hashing], folder, git_environment())
    return Repository(folder)
