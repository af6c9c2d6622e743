"""Naming the inputs that a failed task forgot, by diagnostic runs. Nothing that those produce is stored."""

import json
import time
from typing import NamedTuple

from keyrun.diagnose import undeclared
from keyrun.diagnose.findings import Findings
from keyrun.execute.executor import Work
from keyrun.execute.search import Search
from keyrun.local.project import Project
from keyrun.model.errors import KeyrunError
from keyrun.model.files import parents
from keyrun.model.ids import canonical_json, digest_of
from keyrun.model.results import Execution
from keyrun.model.task import Task, unsharded
from keyrun.model.units import MIB
from keyrun.plan.inputs import is_glob
from keyrun.plan.manifest import Manifest

QUICK_S = 5
"""A task that failed sooner is always tried. A slower one only if its errors speak of something missing."""
MAX_TASKS = 10
MAX_FILES = 5000
MAX_SIZE = 128 * MIB
_TIME_FACTOR, _LEAST_S, _MOST_S = 3, 20, 300
_LEAST_IN_GUESTS_S = 120
"""Each trial needs a guest of its own."""
"""Each task may take that many times its own duration, within these bounds. The last also bounds a whole run."""
_MAX_REPORTED = 200


class Forgotten(NamedTuple):
    paths: list[str]
    line_to_add: str
    hint: str


class Finder:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._session = project.session
        self._trials = project.session.open_trials()
        self._tasks_left = MAX_TASKS
        self._deadline = time.monotonic() + _MOST_S

    def close(self) -> None:
        self._trials.close()

    def find(self, task: Task, execution: Execution, failure: Findings) -> Forgotten | None:
        if task.recipe.level not in ("sealed", "reproducible") or execution.failure_kind in (
            "TIMEOUT",
            "OUT_OF_MEMORY",
        ):
            return None
        if execution.exit_code == 0 and execution.failure_kind != "MISSING_OUTPUT":  # the host refused its outputs
            return None
        if execution.duration_s > QUICK_S and not undeclared.speaks_of_lack(failure):
            return None
        store = self._session.store
        memo = digest_of(
            canonical_json(["forgotten", execution.key, store.results.origin, self._project.tree, failure.first_error])
        )
        if known := store.recall(memo):
            paths, patterns = json.loads(known)
        else:
            try:
                paths, patterns = self._search(task, execution, failure)
            except (KeyrunError, OSError) as error:
                self._session.observer.warning(f'"{task.name}" could not be tried with more inputs: {error}')
                return None
            if self._tasks_left >= 0 and time.monotonic() < self._deadline:  # else others used up its share
                store.remember(memo, canonical_json([paths, patterns]))
        return _with_advice(self._project, task, paths, patterns) if paths else None

    def _search(self, task: Task, execution: Execution, failure: Findings) -> tuple[list[str], list[str]]:
        session, project = self._session, self._project
        manifest = Manifest.decode(session.store.blobs.read(execution.key))
        outside = {file.path: file for file in project.files_outside(manifest.inputs, task.recipe.outputs)}
        self._tasks_left -= bool(outside)
        if not outside or self._tasks_left < 0 or time.monotonic() >= self._deadline:
            return [], []
        named = undeclared.named_in(failure, outside)
        nearest = [outside[path] for path in _nearest_first(list(outside), named, manifest)[:MAX_FILES]]
        spare = sorted(session.sources.fitting(nearest, project.tree, MAX_SIZE))
        least_s = _LEAST_IN_GUESTS_S if execution.vm_image else _LEAST_S
        allowance = min(self._deadline - time.monotonic(), max(least_s, _TIME_FACTOR * execution.duration_s))
        session.observer.checking(task.name, "trying it with the files that it does not declare")
        search = Search(failure, spare, sorted(set(named) & {file.path for file in spare}), allowance)
        work = Work(manifest, project.environment(task), task.kind, project.tree)
        needed = self._trials.search(task, work, search) if spare else []
        return (needed, undeclared.as_patterns(needed, outside)) if len(needed) <= _MAX_REPORTED else ([], [])


def _nearest_first(paths: list[str], named: list[str], manifest: Manifest) -> list[str]:
    homes = {folder for path in (*manifest.inputs, f"{manifest.recipe.workdir}/") for folder in parents(path)}
    is_named = set(named)

    def distance(path: str) -> tuple[bool, int, int, str]:
        shared = next((folder.count("/") + 1 for folder in parents(path) if folder in homes), 0)
        return path not in is_named, path.count("/") - 2 * shared, -shared, path

    return sorted(paths, key=distance)


def _with_advice(project: Project, task: Task, paths: list[str], patterns: list[str]) -> Forgotten:
    def spelled(path: str) -> str:
        quoted = json.dumps(path, ensure_ascii=False)
        return f"literal({quoted})" if is_glob(path) or path.startswith("!") else quoted

    listed = ", ".join(map(spelled, patterns))
    line = f"override({json.dumps(unsharded(task.name), ensure_ascii=False)}, extra_inputs = [{listed}])"
    if task.name not in project.definitions.tasks:
        return Forgotten(paths, f"{listed},", "Add this to its inputs, where it is emitted.")
    if project.excluded(task.inputs, paths):
        return Forgotten(paths, line, f'A pattern with "!" in its inputs, at {task.at}, has to be narrowed first.')
    if not project.has_files:
        return Forgotten(paths, line, "Create .keyrun/ci.star with the line discover(), and this one below it.")
    if task.at.line and not task.inputs.found:
        return Forgotten(paths, line, f"Add {listed} to its inputs at {task.at}, or this line to that file.")
    return Forgotten(paths, line, f"Add this line to {project.files().entry_files()[0]}.")
