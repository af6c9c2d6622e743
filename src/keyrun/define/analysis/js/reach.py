"""All that one run of a script can reach: files, members, and other people's packages."""

import itertools
import posixpath
from collections.abc import Iterator, Set
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.js import config, sources, tests
from keyrun.define.analysis.js import tools as js_tools
from keyrun.define.analysis.js.parts import (
    ALIASED,
    BUILT,
    CONFIG,
    FOR_INSTALLING,
    PATH,
    REFERENCED,
    SOURCES,
    TESTS,
    TSCONFIG,
    Part,
    folders_by_name,
)
from keyrun.define.analysis.js.reader import Reader, facts
from keyrun.define.analysis.js.scripts import preparation, script
from keyrun.define.analysis.js.workspace import MANIFEST, package, packages, root_of, workspace
from keyrun.define.analysis.view import View, query
from keyrun.model.files import FOLDER, is_within, join

Wanted = frozenset[tuple[str, str]]
"""Dependencies, each with the folder of the package that it is installed for."""

_SHIPPED = ("README", "LICEN", "NOTICE")


class Job(NamedTuple):
    kind: str
    """test, build or lint."""
    folder: str
    script: str
    only: str | None = None
    """The package whose tests to run, of all that the script would."""
    args: tuple[str, ...] = ()


class Reach(NamedTuple):
    paths: frozenset[str]
    members: frozenset[str]
    """Packages whose code is among the paths."""
    built: frozenset[str]
    """Packages that may be used as their builds leave them."""
    wanted: Wanted | None
    """None for every dependency."""
    words: frozenset[str]
    """Of the tools and dependencies that it names."""
    programs: frozenset[str]
    spawns: bool


@query
def reach(view: View, job: Job) -> Reach:
    return _Walk(view, job).reach()


@query
def configs(view: View, folder: str, tools: frozenset[str]) -> tuple[Part, ...]:
    """What tools may find directly in a folder on their way up."""
    found = []
    unwanted = {*mentions.paperwork(view, folder, ()), *(join(folder, name) for name in FOR_INSTALLING)}
    for name, mode in view.children(folder).items():
        path, tool = join(folder, name), js_tools.configured_tool(name)
        if name == MANIFEST:
            found.append((CONFIG, path))
        elif path in unwanted or (tool and tool not in tools) or sources.TEST_NAME.fullmatch(name):
            continue
        elif mode == FOLDER:
            found += [(PATH, path)] * bool(name == "__mocks__" or tool)
        elif config.TYPESCRIPT.fullmatch(name):
            found.append((TSCONFIG, path))
        else:
            is_read = view.is_file(path) and js_tools.names_other_files(name)
            found.append((CONFIG if is_read else PATH, path))
    return tuple(found)


@query
def _started_by(view: View, root: str, job: Job) -> tuple[frozenset[Part], frozenset[str]]:
    """The files and the words that the script's text names."""
    words = [word for command in script(view, job.folder, job.script).commands for word in command] + list(job.args)
    words = [part for word in words for part in word.split("=") if part]
    reader = Reader(view, root, PATH, join(job.folder, MANIFEST))
    reader.mention({mentions.fixed_part(word) for word in words} - {""}, [job.folder])
    after = {word for flag, word in itertools.pairwise(words) if flag in ("-c", "--config")}
    named = {posixpath.normpath(join(job.folder, word)) for word in after}
    uses = {
        (CONFIG, path) if path in named and view.is_file(path) else (kind, path) for kind, path in reader.facts().uses
    }
    uses.update((CONFIG, path) for path in named if view.is_file(path))
    text = script(view, job.folder, job.script).text
    names = (
        {sources.package_name(word) for word in words} | config.words_in(text) | config.words_in(text.replace("/", " "))
    )
    return frozenset(uses), frozenset(names)


class _Walk:
    def __init__(self, view: View, job: Job) -> None:
        self._view, self._job = view, job
        self._space = workspace(view, root_of(view, job.folder))
        self._own = job.folder if job.only is None else job.only
        self._script = script(view, job.folder, job.script)
        self._compiles_references = any(not {"-b", "--build"}.isdisjoint(each) for each in self._script.commands)
        started = {posixpath.basename(command[0]) for command in self._script.commands if job.kind == "test"}
        self._lints = job.kind == "lint" or not started.isdisjoint(js_tools.READS_FOLDERS)
        self._checks_types = not started.isdisjoint(js_tools.CHECKS_TYPES)
        self._seen: set[Part] = set()
        self._paths: set[str] = set()
        self._names: set[str] = set()
        self._imported: set[str] = set()
        self._programs: set[str] = set()
        self._spawns = False

    def reach(self) -> Reach:
        view, job, space = self._view, self._job, self._space
        uses, words = _started_by(view, space.root, job)
        self._names |= words
        self._names.update(line.split()[0] for line in preparation(view, job.folder).generators)
        if self._checks_types:  # also those of other tools' configurations
            typed = (name for name in view.children(self._own) if name.endswith((".ts", ".mts", ".cts")))
            self._names.update(filter(None, map(js_tools.configured_tool, typed)))
        self._follow(list(uses))
        while True:  # sources may name a tool, and its configuration further sources
            tools = js_tools.TOOLS if self._lints else js_tools.tools_named(self._names)
            parts = [*self._own_parts(), *self._configuration(tools)]
            if not self._follow(parts) and not self._follow(self._not_aliased_after_all()):
                break
        members = frozenset(path for kind, path in self._seen if kind in (SOURCES, ALIASED))
        if job.kind == "lint" and not any(command[0] in ("node", "tsx") for command in self._script.commands):
            self._programs.clear()  # it only reads the code that starts them
        return Reach(
            frozenset(self._paths),
            members,
            frozenset(path for kind, path in self._seen if kind == BUILT),
            None if self._lints else frozenset(self._wanted(members, tools)),
            frozenset(self._names),
            frozenset(self._programs | js_tools.programs_among(self._script.commands)),
            self._spawns,
        )

    def _own_parts(self) -> Iterator[Part]:
        view, space, own = self._view, self._space, self._own
        is_whole = self._job.only is None
        for folder in (each for each in space.folders if each == own or (is_whole and is_within(each, own))):
            if folder == own and not is_whole and own == space.root:
                yield TESTS, folder  # scripts and documents at the root count only if those tests use them
                continue
            yield SOURCES, folder
            if self._job.kind != "build" or not self._names.isdisjoint(js_tools.READS_TESTS):
                yield TESTS, folder
            yield from ((SOURCES, member) for member in self._members_named(package(view, folder).develops_with))
            if folder != own:
                yield BUILT, folder
        if self._lints:
            self._paths.add(own)
        elif self._job.kind == "build":
            self._paths.update(join(own, name) for name in view.children(own) if name.upper().startswith(_SHIPPED))

    def _configuration(self, tools: frozenset[str]) -> Iterator[Part]:
        view, space = self._view, self._space
        is_whole = self._job.only is None
        own = [folder for folder in space.folders if folder == self._own or (is_whole and is_within(folder, self._own))]
        for folder in {above for each in own for above in upwards(each) if is_within(above, space.root)}:
            yield from configs(view, folder, tools)
        if not is_whole and tests.lists_projects(view, space.root, self._job.script):  # it loads them all
            for folder in space.members:
                parts = configs(view, folder, tools)
                if any(js_tools.RUNNER_CONFIG.fullmatch(posixpath.basename(path)) for _, path in parts):
                    yield from (part for part in parts if part[0] != PATH)

    def _follow(self, pending: list[Part]) -> bool:
        """Says whether any part was new."""
        view, before = self._view, len(self._seen)
        while pending:
            if (part := pending.pop()) in self._seen:
                continue
            self._seen.add(part)
            kind, path = part
            if kind == REFERENCED and self._compiles_references:
                pending.append((TESTS, path))
            if kind in (BUILT, ALIASED, REFERENCED):
                continue
            found = facts(view, self._space.root, kind, path)
            pending += found.uses
            self._paths.update(found.paths)
            self._names |= found.names
            self._imported |= found.imported
            self._programs |= found.programs
            self._spawns |= found.spawns
            if kind == SOURCES and view.is_file(join(path, MANIFEST)):
                pending += [(PATH, local) for local in package(view, path).local if local not in self._space.members]
                needed = self._members_named(package(view, path).needs)
                pending += [(used, member) for member in needed for used in (SOURCES, BUILT)]
        return len(self._seen) > before

    def _not_aliased_after_all(self) -> list[Part]:
        """Aliases in a tsconfig file may serve the type checker alone."""
        applies = self._job.kind == "test" and not self._names.isdisjoint(js_tools.ALIASING)
        return [(SOURCES, path) for kind, path in self._seen if kind == ALIASED and not applies]

    def _members_named(self, names: Set[str]) -> list[str]:
        by_name = folders_by_name(self._view, self._space.root)
        return [folder for name in names for folder in by_name.get(name, ())]

    def _wanted(self, members: Set[str], tools: frozenset[str]) -> Iterator[tuple[str, str]]:
        space = self._space
        listed = packages(self._view, space.root)
        commands = {posixpath.basename(command[0]) for command in self._script.commands} - js_tools.BUILT_IN
        names = self._names.union(*(js_tools.PACKAGES_BY_COMMAND.get(command, ()) for command in commands))
        folders = {
            space.root,
            *members,
            *(space.owner(path) for kind, path in self._seen if kind == CONFIG and not path.endswith(MANIFEST)),
        } & listed.keys()
        declared = frozenset().union(*(listed[folder].needs | listed[folder].develops_with for folder in folders))
        # No lockfile says which package a program comes from.
        is_unsure = self._spawns or any(
            declared.isdisjoint([each, *js_tools.PACKAGES_BY_COMMAND.get(each, ())]) for each in commands
        )
        reads_types = commands != {"vitest"} or "typecheck" in names
        for folder in folders:
            is_shared = folder == space.root and bool(space.members)
            for name in listed[folder].develops_with | listed[folder].needs:
                if name in names or name in listed[folder].needs:
                    yield folder, name
                elif is_unsure or not is_shared:
                    yield from [(folder, name)] * (not js_tools.is_idle_linter(name, tools))
                elif js_tools.loads_by_convention(name, tools, commands, reads_types):
                    yield folder, name
        if space.manager == "npm":  # it hoists, so an import can succeed that no manifest allows
            yield from ((space.root, name) for name in self._imported)
            typed = (name.lstrip("@").replace("/", "__") for name in self._imported | {"node"} if reads_types)
            yield from ((space.root, f"@types/{name}") for name in typed)
