"""The commits that the server makes, and offering them as pull requests. A repeat after a crash adds nothing."""

from collections.abc import Callable
from typing import NamedTuple

from keyrun.ci.forges import forge_of
from keyrun.ci.hub import Hub
from keyrun.ci.mirror import Mirror
from keyrun.ci.rows import Repo
from keyrun.forge.pulls import Pull
from keyrun.model.errors import UsageError
from keyrun.model.files import path_bytes
from keyrun.model.ids import GitId
from keyrun.source.repository import git_environment, run_git
from keyrun.source.snapshot import IDENTITY


class Proposal(NamedTuple):
    branch: str
    target: str
    title: str
    body: str


class Proposer:
    def __init__(self, hub: Hub, repo: Repo, *, is_patient: bool = False) -> None:
        self.mirror = Mirror(hub, repo, is_patient=is_patient)
        self.pulls = forge.pulls if (forge := forge_of(hub, repo)) else None
        self._url = repo.url

    def propose(self, proposal: Proposal, make: Callable[[GitId], GitId]) -> Pull | None:
        """`make` gives the commit on top of the target's head. A plain git remote gets only the branch."""
        if self.pulls and (known := self.pulls.from_branch(proposal.branch, proposal.target)):
            return known
        if proposal.branch not in (branches := self.mirror.fetch_branches()):
            self.mirror.push(make(self.head_of(proposal.target, branches)), proposal.branch, None)
        return self.pulls.open(*proposal) if self.pulls else None

    def head_of(self, branch: str, branches: dict[str, GitId]) -> GitId:
        if branch not in branches:
            raise UsageError("unknown_revision", f'{self._url} has no branch "{branch}"', "Name another.")
        return branches[branch]

    def commit(self, tree: str, parent: GitId, message: str, at: float) -> GitId:
        dates = {f"GIT_{role}_DATE": f"{int(at)} +0000" for role in ("AUTHOR", "COMMITTER")}
        command, env = ("commit-tree", "--no-gpg-sign", "-p", parent, tree), git_environment() | IDENTITY | dates
        return GitId(run_git(command, self.mirror.folder, env, message.encode(errors="replace")).decode().strip())

    def tree_of(self, commit: str) -> str:
        return self._id("rev-parse", f"{commit}^{{tree}}")

    def applied(self, before: str, after: str, onto: GitId) -> str:
        """The tree of `onto` with the change from one commit to the other. merge-tree takes a base only from 2.40."""

        def stand_in(commit: str, *parent: str) -> GitId:
            return GitId(self._id("commit-tree", "--no-gpg-sign", "-m", commit, *parent, f"{commit}^{{tree}}"))

        base = stand_in(before)
        return self.tree_of(self.mirror.merged(stand_in(after, "-p", base), stand_in(onto, "-p", base)))

    def read(self, commit: GitId, path: str) -> bytes | None:
        """None unless it is a plain file."""
        entry = self.mirror.git("--literal-pathspecs", "ls-tree", "-z", commit, "--", path).split()
        return self.mirror.git("cat-file", "blob", entry[2].decode()) if entry and entry[0].startswith(b"100") else None

    def with_file(self, tree: str, path: str, data: bytes) -> str:
        """For a file that the tree has. Its mode stays."""
        name, _, rest = path.partition("/")
        entries = self.mirror.git("ls-tree", "-z", tree).split(b"\0")[:-1]
        (old,) = (each for each in entries if each.partition(b"\t")[2] == path_bytes(name))
        old_id = old.split()[2]
        new_id = (
            self.with_file(old_id.decode(), rest, data)
            if rest
            else self._id("hash-object", "-w", "--stdin", stdin=data)
        )
        listing = (each.replace(old_id, new_id.encode(), 1) if each == old else each for each in entries)
        return self._id("mktree", "-z", "--missing", stdin=b"\0".join(listing) + b"\0")

    def _id(self, *args: str, stdin: bytes = b"") -> str:
        return self.mirror.git(*args, stdin=stdin).decode().strip()
