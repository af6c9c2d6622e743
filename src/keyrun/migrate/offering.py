"""Offering changed files as a pull request, from a person's own clone. Its branches, index and files stay."""

import os
import re
from collections.abc import Mapping
from contextlib import closing

from keyrun.forge.github_login import Login
from keyrun.forge.kinds.github import GitHubPulls
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.migrate.values import Offered
from keyrun.model.errors import UsageError
from keyrun.model.ids import canonical_json, digest_of

_REMOTE = "origin"


class Offer:
    """The change is made from the target as the remote has it, so that nothing else comes along."""

    def __init__(self, session: Session, slug: str | None, target: str | None) -> None:
        self._session, self._git, self._login = session, session.repository.git, Login()
        if not (address := session.repository.config.get(f"remote.{_REMOTE}.url")):
            raise UsageError(
                "unknown_repository", f"this clone has no remote {_REMOTE}", "Add it, or leave out --pull-request."
            )
        self._slug, self._token = self._login.required_slug(slug, [address]), self._login.token()
        named = (
            None if target else re.match(rb"ref: refs/heads/(\S+)", self._git("ls-remote", "--symref", _REMOTE, "HEAD"))
        )
        self.target = target or (named[1].decode(errors="replace") if named else "main")
        tracking = f"refs/remotes/{_REMOTE}/{self.target}"
        self._git("fetch", "--quiet", "--no-tags", "--", _REMOTE, f"+refs/heads/{self.target}:{tracking}")
        self._base = session.repository.commit(tracking)
        self.project = Project.at(session, self._base)

    def open(self, name: str, files: Mapping[str, bytes], title: str, body: str) -> Offered:
        """The branch is named by the files, so asking again finds the same pull request."""
        contents = canonical_json({path: digest_of(data) for path, data in files.items()})
        branch = f"keyrun-migrate/{name}-{digest_of(contents)[:8]}"
        with closing(self._login.open(self._token)) as api:
            pulls = GitHubPulls(api, self._slug)
            if not (pull := pulls.from_branch(branch, self.target)) or pull.state != "open":
                if not self._git("ls-remote", "--", _REMOTE, f"refs/heads/{branch}"):
                    self._git("push", "--quiet", "--", _REMOTE, f"{self._commit(files, title)}:refs/heads/{branch}")
                pull = pulls.open(branch, self.target, title, body)
        return Offered(pull.number, pull.url, branch)

    def _commit(self, files: Mapping[str, bytes], message: str) -> str:
        index = {"GIT_INDEX_FILE": os.path.join(self._session.store.scratch, "offered-index")}
        self._git("read-tree", self._base, env=index)
        for path, data in files.items():
            blob = self._git("hash-object", "-w", "--no-filters", "--stdin", stdin=data).decode().strip()
            mode = node[0] if (node := self.project.files().selector.node(path)) else "100644"
            self._git("update-index", "--add", "--cacheinfo", mode, blob, path, env=index)
        tree = self._git("write-tree", env=index).decode().strip()
        return self._git("commit-tree", "-p", self._base, "-m", message, tree).decode().strip()
