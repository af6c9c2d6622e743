"""`keyrun box`: a shell, or a command, on a microVM image's own root."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from keyrun.execute.sandboxes import Sandboxes
from keyrun.execute.workspace import Part, WorkspaceBuilder
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model import contract
from keyrun.model.errors import KeyrunError
from keyrun.model.files import FOLDER
from keyrun.model.task import Recipe
from keyrun.plan.scheduler import Capacity
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.protocol import Job
from keyrun.sandbox.vm.order import IMAGE_ROOT


@dataclass(frozen=True)
class Box:
    image: str
    exit_code: int


def box(session: Session, command: Sequence[str], size: Capacity, stdout: int, *, network: bool, is_empty: bool) -> Box:
    """It starts with a copy of the working tree, and nothing comes back."""
    env = {**contract.ENV, "PATH": contract.SYSTEM_PATH, "TERM": os.environ.get("TERM", "xterm"), "PS1": "box:$PWD$ "}
    del env["CI"]
    argv = tuple(command) or ("bash", "--norc")
    recipe = Recipe(argv, (), "", "sealed", 0, *size, 0, (), (), (), False)
    with ExitStack() as cleanup:
        sandboxes = cleanup.enter_context(closing(Sandboxes(session.store, session.observer, session.cancel)))
        sandbox = sandboxes.open("microvm")
        workspaces = cleanup.enter_context(closing(WorkspaceBuilder(session.store.layers, sandbox_owner())))
        files = (not is_empty and _working_tree(session)) or ((), session.store.blobs.contents)
        workspace = workspaces.build(sandbox, f"{session.store.scratch}/box", recipe, files, (), cleanup)
        job = Job(argv, env, "", workspace, IMAGE_ROOT, None, (), network, 0, size.memory, cpus=size.cpus)
        assert sandboxes.pool.image
        return Box(sandboxes.pool.image.digest, sandbox.attach(job, stdout))


def _working_tree(session: Session) -> Part | None:
    try:
        _ = session.repository
    except KeyrunError as error:
        if error.code != "not_a_repository":
            raise
        return None
    tree = Project.open(session, None).tree
    files = session.sources.expand({"": (FOLDER, tree)})
    session.sources.prefetch(files, tree)
    return files, session.sources.contents
