"""One tree of the repository, with its definitions and the keys that follow from them."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Self

from keyrun.define.tree import FOLDER_NAME, DefinitionsTree
from keyrun.local.session import Session
from keyrun.local.stamps import stamped
from keyrun.model.environment import Environment
from keyrun.model.errors import DefinitionError, Location
from keyrun.model.files import FOLDER, SUBMODULE, File, Selection, join, parents
from keyrun.model.ids import Digest, Fingerprint, GitId, Key
from keyrun.model.task import Definitions, Needs, Patterns, Task
from keyrun.plan import manifest
from keyrun.plan.inputs import Selector, folders_read
from keyrun.plan.manifest import EnvironmentId, Manifest
from keyrun.store.loose import write_git_blob
from keyrun.toolchains import lock
from keyrun.toolchains.resolve import Resolver

if TYPE_CHECKING:
    from keyrun.define.labels import Pinner
    from keyrun.diagnose.quarantine import Quarantine

QUARANTINE = f"{FOLDER_NAME}/quarantine"

_MAX_WARNINGS = 10
_NO_FILE = "this tree has no .keyrun/*.star file"


class Project:
    def __init__(self, session: Session, tree: GitId, commit: GitId | None, pin: "Pinner | None" = None) -> None:
        """`pin` gives rule libraries' commits in place of the lock."""
        self.session = session
        self.tree = tree
        self.commit = commit
        """None for the working tree."""
        self._selector = Selector(session.objects, tree)
        self._pin = pin
        self._files = self.files()
        self._environments: dict[Needs, tuple[Environment, EnvironmentId]] = {}
        self._selections: dict[Patterns, tuple[Selection, list[str]]] = {}
        self._own: dict[str, bytes] = {}

    @classmethod
    def open(cls, session: Session, rev: str | None) -> Self:
        if rev is not None:
            return cls.at(session, session.repository.commit(rev))
        from keyrun.source.snapshot import snapshot

        return cls(session, snapshot(session.repository, session.store.scratch, session.new_objects), None)

    @classmethod
    def at(cls, session: Session, commit: GitId) -> Self:
        return cls(session, session.objects.tree_of(commit), commit)

    @cached_property
    def definitions(self) -> Definitions:
        try:
            if not self.has_files:
                self._refuse_ignored_files()
            definitions = self.session.loader.load(self._files)
        except DefinitionError as error:
            raise self.with_source(error) from None
        if not definitions.tasks and not self.has_files:
            causes = definitions.notes[:-1]  # the last only says that there is no test
            message = "\n".join([f"{_NO_FILE}, and no test or other task was discovered in it", *causes])
            hint = 'Create .keyrun/ci.star, such as: task(name = "test", run = "./test.sh", inputs = ["."])'
            raise DefinitionError("no_definitions", message, hint)
        return definitions._replace(tasks=self.stamped(definitions.tasks))

    def stamped(self, tasks: dict[str, Task]) -> dict[str, Task]:
        return stamped(tasks, self.session, self.tree, self.commit)

    @property
    def has_files(self) -> bool:
        """Whether its tasks are written down, and not all discovered."""
        return bool(self._files.entry_files())

    def with_definitions_of(self, other: "Project | None") -> "Project":
        """This tree with the other's .keyrun folder, or with none. It can be planned, and not run."""
        entries = {name: node for name, node in self._selector.children("").items() if name != FOLDER_NAME}
        if node := other and other._selector.node(FOLDER_NAME):
            entries[FOLDER_NAME] = node
        return Project(self.session, self.session.objects.imagine_tree(entries, self.tree), self.commit or self.tree)

    def files(self, emitted: tuple[str, bytes] | None = None) -> DefinitionsTree:
        return DefinitionsTree(self._selector, self.session.surroundings, emitted, self._pin)

    @cached_property
    def lock(self) -> lock.Lock | None:
        node = self._selector.node(lock.PATH)
        try:
            return lock.parse(self.session.objects.read(node[1])) if node else None
        except DefinitionError as error:
            raise self.with_source(error) from None

    @property
    def has_quarantine(self) -> bool:
        return self._selector.node(QUARANTINE) is not None

    @cached_property
    def quarantine(self) -> "Quarantine":
        from keyrun.define.values import Invalid
        from keyrun.diagnose.quarantine import Quarantine

        try:
            return Quarantine(self.files().read_text(QUARANTINE) if self.has_quarantine else "", QUARANTINE)
        except Invalid as error:
            raise DefinitionError(error.code, error.message, error.hint, Location(QUARANTINE)) from None

    def files_outside(self, inputs: Selection, outputs: Sequence[str]) -> list[File]:
        """What a task could have and does not. A committed output would only hide that it is not written."""
        files, level = [], [("", self.tree)]
        while level:
            self.session.objects.load_trees(tree for _, tree in level)
            folders, level = [(folder, tree) for folder, tree in level if folder not in inputs], []
            for folder, tree in folders:
                for name, (mode, git_id) in self.session.objects.entries(tree).items():
                    path = join(folder, name)
                    if (
                        path in inputs
                        or path in outputs
                        or path == FOLDER_NAME
                        or name in ("", ".", "..", ".git")
                        or "/" in name
                    ):
                        continue
                    if mode == FOLDER:
                        level.append((path, git_id))
                    elif mode != SUBMODULE:
                        files.append(File(path, mode, git_id))
        return files

    def excluded(self, patterns: Patterns, paths: Sequence[str]) -> bool:
        """Whether a pattern with ! would keep one of them out."""
        return len(self._selector.select(Patterns(tuple(paths), excludes=patterns.excludes))[0]) < len(paths)

    def with_source(self, error: DefinitionError) -> DefinitionError:
        if error.at and error.near:
            error.at = Location(error.at.path, self._files.line_with(error.at.path, error.near))
        if error.at and error.at.line:
            error.source_line = self._files.source_line(error.at.path, error.at.line)
        return error

    def prepare(self, tasks: Iterable[Task], resolver: Resolver) -> None:
        """Resolves all that the tasks' keys need, apart from their dependencies' outputs."""
        tasks = [task for task in tasks if task.name not in self._own]
        self._load_folders({folder for task in tasks for folder in folders_read(task.inputs)})
        for task in tasks:
            if task.inputs not in self._selections:
                self._selections[task.inputs] = self._selector.select(task.inputs)
            if task.needs not in self._environments:
                try:
                    environment = resolver.environment(task, self.lock)
                except DefinitionError as error:
                    raise self.with_source(error) from None
                self._environments[task.needs] = environment, manifest.identify(environment)
            self._own[task.name] = self.session.encode_own(self.manifest(task, ()))

    def check_inputs(self, tasks: Iterable[Task]) -> None:
        """No input may match nothing in silence. The tasks must have been prepared."""
        unmatched: dict[str, Task] = {}
        for task in tasks:
            for pattern in self._selections[task.inputs][1]:
                if pattern in task.inputs.paths:
                    raise self._missing_input(task, pattern)
                unmatched.setdefault(pattern, task)
        ignored = self.session.repository.ignored(list(unmatched)) if unmatched else set()
        for pattern, task in unmatched.items():
            if pattern in ignored:
                raise self._missing_input(task, pattern)
        for pattern, task in list(unmatched.items())[:_MAX_WARNINGS]:
            self.session.observer.warning(f'{task.at}: task "{task.name}": "{pattern}" matches no file')

    def environment(self, task: Task) -> Environment:
        return self._environments[task.needs][0]

    def manifest(self, task: Task, dep_outputs: Iterable[Digest]) -> Manifest:
        inputs, identity = self._selections[task.inputs][0], self._environments[task.needs][1]
        if task.recipe.gpus:
            identity = identity._replace(gpu=(self.lock and self.lock.gpu) or self.session.gpu_kind(identity.platform))
        return Manifest(task.recipe, identity, inputs, manifest.sorted_deps(dep_outputs))

    def key(self, task: Task, outputs: Mapping[str, Digest]) -> Key:
        return manifest.key_of(self._own[task.name], [outputs[dep] for dep in task.deps])

    def fingerprints(self, tasks: Mapping[str, Task]) -> dict[str, Fingerprint]:
        found: dict[str, Fingerprint] = {}
        for name, task in tasks.items():
            found[name] = manifest.fingerprint_of(self._own[name], [found[dep] for dep in task.deps])
        return found

    def write_generated(self, task: Task) -> None:
        """Makes its generated inputs git objects, as uncommitted files are, so that the manifest alone finds them."""
        for _, text in task.inputs.generated:
            write_git_blob(self.session.new_objects, text, len(self.tree))

    def _refuse_ignored_files(self) -> None:
        """Discovered tasks must not run in place of those that the user wrote."""
        if self.commit is None and (written := glob.glob(".keyrun/*.star", root_dir=self.session.repository.folder)):
            raise DefinitionError("no_definitions", _NO_FILE, f"Git ignores {written[0]}. Add it with `git add -f`.")

    def _load_folders(self, folders: set[str]) -> None:
        """One request to git for each depth, rather than one for each folder."""
        by_depth: dict[int, list[str]] = {}
        for folder in folders.union(*map(parents, folders)):
            by_depth.setdefault(folder.count("/"), []).append(folder)
        for depth in sorted(by_depth):
            nodes = map(self._selector.node, by_depth[depth])
            self.session.objects.load_trees([node[1] for node in nodes if node and node[0] == FOLDER])

    def _missing_input(self, task: Task, pattern: str) -> DefinitionError:
        if self._selector.node(pattern):
            problem, hint = ("is excluded by a pattern with !", "Exclusions always win, so narrow that pattern.")
        elif self.session.repository.ignored([pattern]):
            problem = "is ignored by git, so it cannot be an input"
            hint = "Commit it with `git add -f`, or make it an output of a task in deps."
        else:
            problem, hint = "matches no file", self._files.suggest(pattern)
        tasks = self.definitions.tasks
        if any(pattern in tasks[dep].recipe.outputs for dep in task.deps if dep in tasks):
            hint = "Take it out of inputs: a dependency's outputs are there without being listed."
        message = f'task "{task.name}": the input "{pattern}" {problem}'
        return self.with_source(DefinitionError("missing_input", message, hint, task.at))
