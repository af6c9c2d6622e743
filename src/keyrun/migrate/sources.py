"""A repository's workflows, and what is known about it without asking GitHub."""

import os
from collections.abc import Mapping

from keyrun.forge.clients import split_url
from keyrun.local.project import Project
from keyrun.migrate.values import Remark, remark
from keyrun.model.errors import Location, UsageError
from keyrun.source.repository import Repository
from keyrun.workflows import situations
from keyrun.workflows.document import MAX_BYTES
from keyrun.workflows.workflow import FOLDER, Workflows, is_workflow

_REMOTE_HEAD = "refs/remotes/origin/"


def on_disk(repository: Repository) -> dict[str, bytes]:
    """Byte for byte, whatever git would make of their line ends. GitHub follows no link, and nor does this."""
    if repository.worktree is None:
        raise UsageError("no_working_tree", "this repository has no working tree here", "Use a clone that has one.")
    folder, files = os.path.join(repository.worktree, FOLDER), {}
    for entry in os.scandir(folder) if os.path.isdir(folder) and os.path.realpath(folder) == folder else ():
        if entry.is_file(follow_symlinks=False) and is_workflow(path := f"{FOLDER}/{entry.name}"):
            with open(entry.path, "rb") as stream:
                files[path] = stream.read(MAX_BYTES + 1)
    return _some(files)


def in_tree(project: Project) -> dict[str, bytes]:
    nodes = {f"{FOLDER}/{name}": node for name, node in project.files().selector.children(FOLDER).items()}
    wanted = {path: git_id for path, (mode, git_id) in nodes.items() if is_workflow(path) and mode.startswith("100")}
    return _some({path: project.session.objects.read(git_id) for path, git_id in wanted.items()})


def problems_of(workflows: Workflows) -> list[Remark]:
    return [
        remark(error.at or Location(FOLDER), error.message.partition(" cannot be read: ")[2])
        for error in workflows.problems
    ]


def about(repository: Repository, branch: str | None) -> situations.Repository:
    address = split_url(repository.config.get("remote.origin.url", ""))
    return situations.Repository(
        address[1] if address else "owner/name", branch or _default_branch(repository), True, None
    )


def _default_branch(repository: Repository) -> str:
    def pointed_at(ref: str) -> str:
        return repository.git("symbolic-ref", "-q", ref, ok=(0, 1, 128)).decode(errors="replace").strip()

    usual = (name for name in ("main", "master") if repository.find_commit(f"refs/heads/{name}"))
    told = pointed_at(f"{_REMOTE_HEAD}HEAD").removeprefix(_REMOTE_HEAD)
    return told or next(usual, None) or pointed_at("HEAD").removeprefix("refs/heads/") or "main"


def _some(files: Mapping[str, bytes]) -> dict[str, bytes]:
    if not files:
        raise UsageError(
            "no_workflows", f"there is no workflow in {FOLDER}", "With nothing to move, try `keyrun init`."
        )
    return dict(files)
