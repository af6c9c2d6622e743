"""`keyrun init`: the discovered tasks, written down as Starlark."""

import os
import textwrap
from dataclasses import dataclass

from keyrun.define.discovery.script import script
from keyrun.local.project import Project
from keyrun.local.session import Session
from keyrun.model.errors import UsageError
from keyrun.store.folders import write_atomically

PATH = ".keyrun/ci.star"

_HEADER = """\
# Each rule finds its inputs from imports and manifests, so edit this file only when projects come or go.
# A rule also takes any field of task(); `inputs`, `deps` and `env` add to what it finds.
"""


@dataclass(frozen=True)
class Initialized:
    path: str
    written: bool
    text: str
    tasks: list[str]
    notes: list[str]


def init(session: Session, *, dry_run: bool) -> Initialized:
    project = Project.open(session, None)
    if project.has_files and not dry_run:
        hint = "`keyrun init --dry-run` prints what is discovered, to copy from."
        raise UsageError(
            "already_defined", f"{project.files().entry_files()[0]} exists, and init replaces nothing", hint
        )
    project = project.with_definitions_of(None)
    tasks, notes = list(project.definitions.tasks), list(project.definitions.notes)
    comments = "".join(
        textwrap.fill(note, 110, initial_indent="#\n# ", subsequent_indent="# ") + "\n" for note in notes
    )
    text = f"{_HEADER}{comments}\n{script(project.files().view, (), ()).text}"
    if not dry_run:
        path = os.path.join(session.repository.folder, PATH)
        if os.path.lexists(path) or session.repository.ignored([PATH]):
            raise UsageError("already_defined", f"git ignores {PATH}", "Take it out of the ignore rules.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_atomically(path, text.encode())
    return Initialized(PATH, not dry_run, text, tasks, notes)
