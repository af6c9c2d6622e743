"""This server's bare copy of a repository. It is a cache: any server can make it again."""

import os
import re
import subprocess
import time
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from keyrun.ci.forges import git_login
from keyrun.ci.hub import Hub
from keyrun.ci.rows import Change, Repo
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.ids import GitId, digest_of
from keyrun.model.units import format_size
from keyrun.source.repository import GitFailed, Repository, git_environment, open_bare, run_git
from keyrun.source.snapshot import IDENTITY
from keyrun.store.blobs import BadBlob
from keyrun.store.locks import FileLock

_WAITING_S, _LISTING_S, _PUSHING_S, _FETCHING_S = 1, 60, 600, 3600
_STALE_LOCK_S = 10
"""A killed server's git may live on, and holds a lock for a moment."""
_MAX_BRANCH_NAME = 250
_COMMITS_READ = 500
_MOST_PATHS, _MOST_PATH_BYTES = 200_000, 16 << 20
_SETTINGS = {"http.lowSpeedLimit": "1", "http.lowSpeedTime": "60", "gc.auto": "0", "maintenance.auto": "false"}


class Fetching(MachineError):
    retry_after_s = 2

    def __init__(self, name: str) -> None:
        super().__init__("fetching", f"{name} is still being fetched", "It will be tried again.")


class Heads(NamedTuple):
    branches: dict[str, GitId]
    default: str | None


class Authorship(NamedTuple):
    """Of the commits that a change adds, the newest first."""

    names: list[str]
    session: str | None
    campaign: str | None


class Mirror:
    def __init__(self, hub: Hub, repo: Repo, *, is_patient: bool = True) -> None:
        """Background work is not patient: one slow remote must not take every thread."""
        self._is_patient = is_patient
        self._hub = hub
        self._repo = repo
        self.folder = hub.home.path(f"mirrors/{digest_of(f'{repo.name} {repo.url}'.encode())[:32]}.git")
        os.makedirs(os.path.dirname(self.folder), exist_ok=True)

    def remote_heads(self) -> Heads:
        listing = self._remote(
            "ls-remote", "--symref", "--", self._repo.url, "HEAD", "refs/heads/*", timeout_s=_LISTING_S
        )
        branches, named = _branches(listing), re.match(rb"ref: refs/heads/(\S+)\tHEAD", listing)
        # A new bare repository's HEAD often names a branch that nobody pushes.
        guesses = [_name(named[1]) if named else "", "main", "master", *(branches if len(branches) == 1 else ())]
        return Heads(branches, next((name for name in guesses if name in branches), None))

    def fetch_branches(self) -> dict[str, GitId]:
        with self._turn():
            if not self._exists:
                if not (branches := self.remote_heads().branches):
                    return {}
                open_bare(self.folder, len(next(iter(branches.values()))))
            self._fetch("--prune", "--", self._repo.url, "+refs/heads/*:refs/heads/*")
            return _branches(self.git("for-each-ref", "--format=%(objectname)%09%(refname)", "refs/heads"))

    def fetch_tags(self) -> None:
        with self._turn():
            self._fetch("--prune", "--", self._repo.url, "+refs/tags/*:refs/tags/*")

    def fetch_commit(self, commit: GitId, ref: str) -> None:
        """Forges move a pull request's ref a moment after they announce it, so this may have to be tried again."""
        if not self.has(commit):
            with self._turn():
                self._fetch("--", self._repo.url, ref)
            if not self.has(commit):
                with self._turn():
                    self._fetch("--", self._repo.url, commit)

    def fetch_submodule(self, path: str, commit: GitId) -> None:
        """Only from addresses that an admin has listed. A commit's own .gitmodules could name anything."""
        for url in self._repo.policy.submodules:
            if not self.has(commit):
                kept = f"refs/submodules/{digest_of(url.encode())[:16]}"
                with self._turn():
                    self._fetch("--", url, f"+refs/heads/*:{kept}/heads/*", f"+refs/tags/*:{kept}/tags/*")
        if not self.has(commit):
            message = f'the submodule "{path}" is an input, and the server has no source for its commit {commit[:12]}'
            hint = "Push that commit, and have an admin list its address with `keyrun repo set --submodule`."
            raise MachineError("submodule_missing", message, hint)

    def has(self, *commits: GitId | None) -> bool:
        asked = "".join(f"{commit}\n" for commit in commits if commit).encode()
        return self._exists and b" missing" not in self.git("cat-file", "--batch-check", stdin=asked)

    def ensure(self, change: Change) -> None:
        if self.has(change.tested, change.base):
            return
        self.fetch_branches()
        if change.pack:
            try:
                self.unpack(self._hub.blobs.read(change.pack))
            except BadBlob:
                if not (change.is_reported and change.commit_id):  # an upload has no other source
                    raise
                self.fetch_commit(change.commit_id, change.ref)
                if change.kind == "pull_request" and change.base:
                    self.merged(change.commit_id, change.base)
        if not self.has(change.tested, change.base):
            message = f"{self._repo.name} no longer has the commit {change.tested}"
            raise MachineError("commit_gone", message, "Push it again.")

    def unpack(self, pack: bytes) -> None:
        self.git("unpack-objects", "-q", stdin=pack)

    def pack(self, commit: GitId, beyond: GitId | None) -> bytes:
        wanted = f"{commit}\n" + (f"^{beyond}\n" if beyond else "")
        return self.git("pack-objects", "--stdout", "--revs", "-q", stdin=wanted.encode())

    def pack_of(self, ids: Iterable[str]) -> bytes:
        return self.git("pack-objects", "--stdout", "-q", "--window=0", stdin="".join(f"{i}\n" for i in ids).encode())

    def merge_base(self, one: GitId, other: GitId) -> GitId | None:
        return GitId(self.git("merge-base", one, other, ok=(0, 1)).decode().strip()) or None

    def merged(self, head: GitId, target: GitId) -> GitId:
        """The same commit on every server."""
        if (common := self.merge_base(head, target)) == target:
            return head
        if common is None:
            raise UsageError("merge_conflict", "it shares no history with its target", "Rebase it onto the target.")
        merge = ("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", target, head)
        try:
            tree = self.git(*merge).partition(b"\0")[0]
        except GitFailed:
            listed = ", ".join(map(_name, filter(None, self.git(*merge, ok=(1,)).split(b"\0")[1:11])))
            message = f"it conflicts with its target in {listed or 'its folders'}"
            raise UsageError("merge_conflict", message, "Merge or rebase, and push.") from None
        parents = ("-p", target, "-p", head)
        return GitId(self.git("commit-tree", "--no-gpg-sign", "-m", "Merge", *parents, tree.decode()).decode().strip())

    def authorship(self, commit: GitId, beyond: GitId | None) -> Authorship:
        trailers = "".join(f"%x00%(trailers:key=Keyrun-{name},valueonly,unfold)" for name in ("Session", "Campaign"))
        options = f"--max-count={_COMMITS_READ}", f"--format=%an%x00%ae%x00%cn%x00%ce{trailers}%x00"
        fields = [each.strip() for each in _name(self.git("log", *options, commit, *_but(beyond), "--")).split("\0")]
        names = [name for position, name in enumerate(fields) if position % 6 < 4 and name]
        session, campaign = (next((v.split("\n")[-1][:200] for v in fields[n::6] if v), None) for n in (4, 5))
        return Authorship(list(dict.fromkeys(names)), session, campaign)

    def first_parents(self, commit: GitId, beyond: GitId | None) -> list[GitId]:
        """The oldest first."""
        listed = self.git("rev-list", "--first-parent", "--reverse", f"-{_COMMITS_READ}", commit, *_but(beyond), "--")
        return list(map(GitId, listed.decode().split()))

    def differing(self, one: GitId, other: GitId) -> list[bytes]:
        return self.git("diff-tree", "-r", "-z", "--name-only", "--no-renames", one, other).split(b"\0")[:-1]

    def refuse_if_huge(self, commit: GitId, base: GitId) -> None:
        """A dozen trees that name each other can hold a billion paths. Unlike a diff, a listing can be cut short."""
        listing = ("ls-tree", "-r", "-t", "-z", "--name-only")
        known, env = self.git(*listing, base), git_environment()
        room = len(known) + _MOST_PATH_BYTES
        with subprocess.Popen(["git", *listing, commit], cwd=self.folder, env=env, stdout=subprocess.PIPE) as git:
            assert git.stdout
            paths = git.stdout.read(room)
            if len(paths) == room or paths.count(b"\0") > known.count(b"\0") + _MOST_PATHS:
                git.kill()
                most = f"{_MOST_PATHS:,} files and folders, or {format_size(_MOST_PATH_BYTES)} of their paths"
                hint = "Split it, or have a member push it to a branch."
                raise UsageError("limit", f"a fork may add at most {most}", hint)
        if git.returncode:
            raise GitFailed("ls-tree", b"the server's log has its message")

    def is_ancestor(self, earlier: GitId, later: GitId) -> bool:
        """A commit that has never been fetched is none of a branch that has."""
        return earlier == later or (self.has(earlier) and self.merge_base(earlier, later) == earlier)

    def push(self, commit: GitId | None, branch: str, expected: GitId | None) -> None:
        """It fails unless the branch is at `expected`, or with None does not exist. With no commit, it is deleted."""
        ref = f"refs/heads/{branch}"
        lease = f"--force-with-lease={ref}:{expected or ''}"
        self._remote("push", "--quiet", lease, "--", self._repo.url, f"{commit or ''}:{ref}", timeout_s=_PUSHING_S)

    def tidy(self) -> None:
        if self._exists:
            with self._turn():
                self.git("-c", "gc.autoDetach=false", "gc", "--auto", "--quiet")

    @property
    def repository(self) -> Repository:
        return opened(self.folder)

    def git(self, *args: str, stdin: bytes = b"", ok: tuple[int, ...] = (0,)) -> bytes:
        return run_git(args, self.folder, git_environment() | IDENTITY, stdin, ok)

    @property
    def _exists(self) -> bool:
        return os.path.exists(f"{self.folder}/objects/pack")

    def _turn(self) -> FileLock:
        if self._is_patient:
            return FileLock.take(self.folder + ".lock")
        deadline = time.monotonic() + _WAITING_S
        while not (lock := FileLock.try_take(self.folder + ".lock")):
            if time.monotonic() > deadline:
                raise Fetching(self._repo.name)
            time.sleep(0.01)
        return lock

    def _fetch(self, *args: str) -> None:
        quiet = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc")
        try:
            self._remote("fetch", *quiet, *args, timeout_s=_FETCHING_S)
        except GitFailed:
            self._clear_stale_locks()
            raise

    def _clear_stale_locks(self) -> None:
        """A git that was killed leaves them, and no later one moves those refs. The caller has the mirror's turn."""
        folder = Path(self.folder)
        for lock in (*folder.glob("packed-refs.*"), *folder.glob("refs/**/*.lock")):
            with suppress(FileNotFoundError):
                if abs(time.time() - lock.stat().st_mtime) > _STALE_LOCK_S:
                    lock.unlink()

    def _remote(self, *args: str, timeout_s: float) -> bytes:
        return run_git(args, self.folder if self._exists else "/", self.remote_environment(), timeout_s=timeout_s)

    def remote_environment(self) -> dict[str, str]:
        """The credential is in no file and on no command line, and goes only to the repository's own host."""
        settings, env = dict(_SETTINGS), git_environment()
        if login := git_login(self._hub, self._repo):
            header = f"Authorization: Basic {b64encode(':'.join(login).encode()).decode()}"
            site = "/".join(self._repo.url.split("/")[:3])
            settings |= {f"http.{site}/.extraHeader": header, "http.followRedirects": "false"}
        env = {"GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh", "SSH_ASKPASS_REQUIRE": "force"} | env
        first = int(env.get("GIT_CONFIG_COUNT") or 0)
        for number, (name, value) in enumerate(settings.items(), first):
            env |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
        return env | {"GIT_CONFIG_COUNT": str(first + len(settings)), "SSH_ASKPASS": "false"}


@lru_cache(256)
def opened(folder: str) -> Repository:
    """Git is asked once where a mirror's parts are."""
    if (repository := Repository(folder)).git_dir != os.path.realpath(folder):  # one around it, until it is made
        raise Fetching("the repository")
    return repository


def _but(commit: GitId | None) -> list[str]:
    return [f"^{commit}"] if commit else []


def _branches(listing: bytes) -> dict[str, GitId]:
    found = re.findall(rb"(?m)^([0-9a-f]+)\trefs/heads/(.{1,%d})$" % _MAX_BRANCH_NAME, listing)
    return {_name(name): GitId(commit.decode()) for commit, name in found}


def _name(text: bytes) -> str:
    return text.decode(errors="backslashreplace")
