"""`keyrun repro`: a shell, or a command, in the sandbox that a task had."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from keyrun.execute.executor import Executor, Work
from keyrun.execute.terms import Terms
from keyrun.execute.workspace import CannotStart
from keyrun.local.history import execution_of, find_task, never_executed
from keyrun.local.lookup import Lookup
from keyrun.local.selection import Selected
from keyrun.local.session import Session
from keyrun.model.environment import Environment
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.ids import Key
from keyrun.model.results import Isolation
from keyrun.plan.manifest import Manifest
from keyrun.source.files import SourceFiles
from keyrun.toolchains import host


@dataclass(frozen=True)
class Repro:
    task: str
    key: Key
    exit_code: int


def repro(session: Session, name: str, run_id: str | None, command: Sequence[str], stdout: int) -> Repro:
    """A task that has never run is taken from the working tree."""
    has_run = run_id or session.store.history.latest_run_of(session.checkout, name)
    work, isolation = _as_it_ran(session, name, run_id) if has_run else (_as_it_would_run(session, name), None)
    return enter(session, session.sources, name, work, isolation, command, stdout)


def enter(
    session: Session,
    sources: SourceFiles,
    name: str,
    work: Work,
    had: Isolation | None,
    command: Sequence[str],
    stdout: int,
) -> Repro:
    """Code that was kept in a microVM stays in one, unless the user says otherwise."""
    root, terms = work.environment.root, Terms(isolation=session.store.settings.isolation or had)
    if root.kind == "host" and host.fingerprint(root.host_paths) != root.digest:
        session.observer.warning("this host's tools have changed since the task ran")
    extra_env = {}
    if not command:
        command = ("sh",) if root.kind == "oci" else ("bash", "--norc")
        extra_env = {"PS1": "repro:$PWD$ ", "TERM": os.environ.get("TERM", "xterm")}
        session.observer.entering(name, work.manifest.recipe.command)
    with closing(Executor(session.store, sources, session.new_objects, session.observer, session.cancel)) as executor:
        try:
            return Repro(name, work.manifest.key, executor.attach(work, command, extra_env, stdout, terms))
        except CannotStart as error:
            raise UsageError("cannot_start", f'task "{name}": {error}', "Mend the definitions.") from None


def _as_it_ran(session: Session, name: str, run_id: str | None) -> tuple[Work, Isolation]:
    run, task = find_task(session, name, run_id)
    execution = execution_of(session, task)
    if execution is None:
        raise never_executed(run, task, "sandbox")
    read = session.store.blobs.read
    work = Work(Manifest.decode(read(execution.key)), Environment.decode(read(execution.environment)), "build", None)
    return work, execution.isolation


def _as_it_would_run(session: Session, name: str) -> Work:
    selected = Selected(session, [name], None, None)
    project, outputs = selected.project, selected.follow_hits(Lookup(selected.project))[1]
    if name not in selected.tasks:
        hint = did_you_mean(name, selected.tasks, "Name one task.")
        raise UsageError("unknown_task", f'"{name}" is not a task', hint)
    task = selected.tasks[name]
    if absent := [dep for dep in task.deps if dep not in outputs]:
        message = f'task "{name}" needs the outputs of "{absent[0]}", which has no stored result'
        raise UsageError("no_sandbox", message, "Run the task first.")
    project.write_generated(task)
    manifest = project.manifest(task, [outputs[dep] for dep in task.deps])
    return Work(manifest, project.environment(task), task.kind, project.tree)
