"""`emits`: tasks that another task's output defines, and the bounds that they are held to."""

from collections.abc import Mapping

from keyrun.define.limits import MAX_EMIT_DEPTH, MAX_EMITTED_TASKS, MAX_FILE_SIZE
from keyrun.define.shards import with_every_shard
from keyrun.local.project import Project
from keyrun.model.errors import DefinitionError, MachineError
from keyrun.model.files import EXECUTABLE, FILE
from keyrun.model.ids import Digest
from keyrun.model.task import REACH, Task
from keyrun.model.units import format_size
from keyrun.plan import graph
from keyrun.store.trees import read_tree


class Emitted:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.tasks = dict(project.definitions.tasks)
        """All that are known so far, in dependency order."""
        self._visible: dict[str, tuple[Mapping[str, Task], int]] = {}
        """For an emitted task: the tasks that it can name, and how many emitters it descends from."""
        self._read: dict[str, tuple[str, list[str]]] = {}

    def read(self, emitter: Task, outputs: Digest) -> list[str]:
        """Returns the names of the tasks that the emitter's outputs define."""
        blobs, path = self._project.session.store.blobs, emitter.recipe.emits
        file = next((file for file in read_tree(blobs, outputs) if file.path == path), None)
        if file is None or file.mode not in (FILE, EXECUTABLE):
            raise _refusal(emitter, f'"{path}" is not a plain file', "Have it write one file of Starlark.")
        if file.size > MAX_FILE_SIZE:
            raise _refusal(emitter, f"more than {format_size(MAX_FILE_SIZE)}", "Use loops and functions.", "limit")
        if emitter.name not in self._read:
            self._read[emitter.name] = file.content, self._evaluate(emitter, blobs.read(file.content))
        content, names = self._read[emitter.name]
        if content != file.content:
            message = f'"{emitter.name}" had to run twice, and emitted other tasks the second time'
            raise MachineError("emitted_changed", message, "Run again.")
        return names

    def _evaluate(self, emitter: Task, source: bytes) -> list[str]:
        project = self._project
        files = project.files(emitted=(emitter.recipe.emits, source))
        visible, depth = self._visible.get(emitter.name, (project.definitions.tasks, 0))
        try:
            declared, _, notes, _ = project.session.loader.load(files)
            declared = project.stamped(declared)
            declared = {
                name: task for name, task in with_every_shard({**visible, **declared}).items() if name in declared
            }
            new = {name: task for name, task in declared.items() if not self._is_repeat(task)}
            visible = graph.in_dependency_order({**visible, **declared})
            for task in declared.values():
                self._check(task, emitter, visible, depth + 1)
        except DefinitionError as error:
            error.message = f'in what "{emitter.name}" emits: {error.message}'
            error.source_line = files.source_line(*error.at) if error.at else None
            raise
        if len(self.tasks) + len(new) - len(project.definitions.tasks) > MAX_EMITTED_TASKS:
            problem = f"tasks that bring this run past {MAX_EMITTED_TASKS:,} emitted tasks"
            raise _refusal(emitter, problem, "Emit fewer, larger tasks.", "limit")
        for note in notes:
            project.session.observer.warning(note)
        self.tasks |= {name: task for name, task in visible.items() if name in new}
        self._visible |= dict.fromkeys(new, (visible, depth + 1))
        return list(declared)

    def _is_repeat(self, task: Task) -> bool:
        """Such as the download task of a rule that the repository's own files use too."""
        known = self.tasks.get(task.name) or self._project.definitions.checks.get(task.name)
        if known is not None and known._replace(at=task.at) != task:
            message = f'"{task.name}" is defined twice, first at {known.at}'
            raise DefinitionError("duplicate_name", message, "Give every task and check its own name.", task.at)
        return known is not None

    def _check(self, task: Task, emitter: Task, visible: Mapping[str, Task], depth: int) -> None:
        own, limit = task.recipe, emitter.recipe
        problem = None
        if REACH[own.level] > REACH[limit.level]:
            problem = f"is {own.level}, and its emitter only {limit.level}"
        elif secrets := sorted(set(own.secrets) - set(limit.secrets)):
            problem = f"has the secret {secrets[0]}, which its emitter does not"
        elif limit.level != "open" and (hosts := sorted(set(own.hosts) - set(limit.hosts))):
            problem = f"lists the host {hosts[0]}, which its emitter does not"
        elif limit.level != "open" and (dep := self._open_dependency(task, emitter, visible)):
            problem = f'would start the open task "{dep}", and its emitter is only {limit.level}'
        if problem:
            hint = "An emitted task cannot reach further than its emitter. Lower the one, or raise the other."
            raise DefinitionError("bad_emit", f'task "{task.name}" {problem}', hint, task.at)
        if own.emits and depth >= MAX_EMIT_DEPTH:
            message = f'task "{task.name}" would emit tasks more than {MAX_EMIT_DEPTH} emitters deep'
            raise DefinitionError("limit", message, "Emit them from a task higher up.", task.at)

    def _open_dependency(self, task: Task, emitter: Task, visible: Mapping[str, Task]) -> str | None:
        static = self._project.definitions.tasks
        if not (outside := [dep for dep in task.deps if dep in static and dep != emitter.name]):
            return None
        opened = [name for name, dep in graph.with_dependencies(static, outside).items() if dep.recipe.level == "open"]
        return next((name for name in opened if name not in graph.with_dependencies(visible, [emitter.name])), None)


def _refusal(emitter: Task, problem: str, hint: str, code: str = "bad_emit") -> DefinitionError:
    return DefinitionError(code, f'task "{emitter.name}" emits {problem}', hint, emitter.at)
