"""Other people's rule libraries: files of a git commit, fetched once into the cache folder."""

import os
import re
from contextlib import closing

from keyrun.define.values import Invalid
from keyrun.model.errors import MachineError
from keyrun.model.files import EXECUTABLE, FILE
from keyrun.model.ids import GitId, digest_of
from keyrun.plan.inputs import Selector
from keyrun.source.objects import Objects
from keyrun.source.repository import GitFailed, Repository, git_environment, run_git
from keyrun.store.folders import make_state_folder
from keyrun.store.locks import FileLock

_URL = re.compile(r"(?:(?:https?|ssh|file)://|\w[\w.-]*@\w[\w.-]*:)[^\s\0]+")
_REVISION = re.compile(r"\w[\w./+-]*")


def check_address(url: str, revision: str) -> None:
    """Neither may be something that git would take for an option, a helper program or a refspec."""
    if not _URL.fullmatch(url) or not _REVISION.fullmatch(revision):
        hint = 'Write load("@https://HOST/OWNER/REPO.git//FILE.star:TAG_OR_COMMIT", …).'
        raise Invalid(f'"{url}" at "{revision}" is not a git repository and a revision', hint, "missing_file")


class Libraries:
    def __init__(self, cache: str) -> None:
        self._cache = cache

    def resolve(self, url: str, revision: str) -> GitId:
        """Asks the remote what the tag or branch is now."""
        with self._turn(url):
            repository = self._clone_of(url)
            _fetch(repository, url, f"+{revision}:refs/keyrun/resolved")
            return repository.commit("refs/keyrun/resolved")

    def read(self, url: str, commit: GitId, path: str) -> bytes:
        with self._turn(url):
            repository = self._clone_of(url)
            if not repository.find_commit(commit):
                try:
                    _fetch(repository, url, f"+{commit}:refs/keyrun/{commit}")
                except MachineError:  # some servers give out only what a ref names
                    _fetch(repository, url, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            if repository.find_commit(commit) != commit:
                raise Invalid(
                    f"{url} has no commit {commit}", "Pin another with `keyrun lock --update`.", "missing_file"
                )
        with closing(Objects(repository, ())) as objects:
            node = Selector(objects, objects.tree_of(commit)).node(path)
            if node is None or node[0] not in (FILE, EXECUTABLE):
                raise Invalid(f'{url} has no file "{path}" at {commit[:12]}', "Check the path.", "missing_file")
            return objects.read(node[1])

    def _folder(self, url: str) -> str:
        return os.path.join(self._cache, "libraries", digest_of(url.encode())[:32])

    def _turn(self, url: str) -> FileLock:
        make_state_folder(self._cache)
        os.makedirs(self._folder(url), exist_ok=True)
        return FileLock.take(self._folder(url) + ".lock")

    def _clone_of(self, url: str) -> Repository:
        run_git(["init", "--quiet", "--bare", "--template="], self._folder(url), git_environment())
        return Repository(self._folder(url))


def _fetch(repository: Repository, url: str, *refspecs: str) -> None:
    try:
        repository.git("fetch", "--quiet", "--no-tags", "--no-auto-gc", "--", url, *refspecs)
    except GitFailed as error:
        if "couldn't find remote ref" in error.stderr:
            raise Invalid(f"{url}: {error.stderr.removeprefix('fatal: ')}", "Check the tag.", "missing_file") from None
        hint = "Check the address, the network and git's credentials."
        raise MachineError("library_unavailable", f"could not fetch {url}: {error.stderr}", hint) from None
