"""`git = True`: the inputs as a repository of one commit, whose ID depends on nothing else."""

import os

from keyrun.model.contract import FILE_TIME
from keyrun.source.repository import run_git
from keyrun.store.folders import Owner, settle, walk

_CONFIG = """[core]
\trepositoryformatversion = 0
\tfilemode = true
\tbare = false
\tlogAllRefUpdates = false
\tcheckStat = minimal
\ttrustctime = false
[user]
\tname = keyrun
\temail = keyrun@localhost
[gc]
\tauto = 0
[maintenance]
\tauto = false
"""
# The inputs are already as git stores them, and must not be converted a second time.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding\n"


def make_git_repository(files: str, git_dir: str, owner: Owner) -> None:
    for folder in ("objects", "refs", "info"):
        os.makedirs(f"{git_dir}/{folder}")
    for name, text in {"HEAD": "ref: refs/heads/main\n", "config": _CONFIG, "info/attributes": _ATTRIBUTES}.items():
        with open(f"{git_dir}/{name}", "w") as stream:
            stream.write(text)
    env = {
        "PATH": os.environ.get("PATH", os.defpath),
        "GIT_DIR": git_dir,
        "GIT_WORK_TREE": files,
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_AUTHOR_DATE": f"{FILE_TIME} +0000",
        "GIT_COMMITTER_DATE": f"{FILE_TIME} +0000",
    }
    run_git(["add", "--all", "--force"], files, env)
    run_git(["commit", "--quiet", "--allow-empty", "--message=Inputs"], files, env)
    for path in [git_dir, *(path for path, _ in walk(git_dir))]:
        settle(path, owner)
