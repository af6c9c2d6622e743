"""The working tree as `git add -A` would see it, without changing the repository."""

import os
import re
import shutil
from contextlib import suppress

from keyrun.model.errors import UsageError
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


def snapshot(repository: Repository, scratch: str, new_objects: str) -> GitId:
    """Returns the tree's ID. Objects that the repository lacks are written to `new_objects`."""
    if repository.worktree is None:
        hint = "Name a commit, such as `--rev HEAD`."
        raise UsageError("no_working_tree", "this repository has no working tree here", hint)
    index = os.path.join(scratch, "index")
    os.makedirs(new_objects, exist_ok=True)
    with suppress(FileNotFoundError):
        # Git compares the index's time with its files' to notice edits made in the same second.
        # Taken before the copy, it can only be too early, which is safe.
        real_index = os.path.join(repository.git_dir, "index")
        written = os.stat(real_index).st_mtime_ns
        shutil.copyfile(real_index, index)
        os.utime(index, ns=(written, written))
    env = _config_env(repository) | {
        "GIT_INDEX_FILE": index,
        "GIT_OBJECT_DIRECTORY": new_objects,
        "GIT_ALTERNATE_OBJECT_DIRECTORIES": alternates([os.path.join(repository.common_dir, "objects")]),
    }
    _clear_hiding_bits(repository, env)
    repository.git("add", "--all", "--sparse", env=env)
    return GitId(repository.git("write-tree", "--missing-ok", env=env).decode().strip())


def _config_env(repository: Repository) -> dict[str, str]:
    first = int(repository.env.get("GIT_CONFIG_COUNT") or 0)
    env = {"GIT_CONFIG_COUNT": str(first + len(_CONFIG))}
    for number, (name, value) in enumerate(_CONFIG.items(), first):
        env |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
    return env


def _clear_hiding_bits(repository: Repository, env: dict[str, str]) -> None:
    listing = b"\0" + repository.git("ls-files", "-v", "-z", env=env)
    marked = re.findall(rb"\0([a-zS]) ([^\0]+)", listing)
    folder = os.fsencode(repository.folder)
    assumed = [path for tag, path in marked if tag.islower()]
    # A skipped file that is absent lies outside a sparse checkout, and stays as the index has it.
    skipped = [path for tag, path in marked if tag in b"sS" and os.path.lexists(os.path.join(folder, path))]
    for flag, paths in (("--no-assume-unchanged", assumed), ("--no-skip-worktree", skipped)):
        if paths:
            repository.git("update-index", flag, "-z", "--stdin", env=env, stdin=b"\0".join(paths) + b"\0")


def changed_submodules(repository: Repository) -> list[str]:
    """Those with uncommitted changes inside, which a snapshot cannot hold."""
    query = ("config", "--file", ".gitmodules", "-z", "--get-regexp", r"^submodule\..*\.path$")
    entries = os.fsdecode(repository.git(*query, ok=(0, 1, 128))).split("\0")[:-1]
    paths = (entry.partition("\n")[2] for entry in entries)
    return [
        path
        for path in paths
        if os.path.exists(os.path.join(repository.folder, path, ".git"))
        and repository.git("-C", path, "status", "--porcelain", ok=(0, 128))
    ]
