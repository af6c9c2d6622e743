"""Which other parts of a workspace one part uses."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping

from keyrun.define.analysis import mentions
from keyrun.define.analysis.inputs import without
from keyrun.define.analysis.js import config, digests, sources, tools
from keyrun.define.analysis.js.builds import build_script, unbuilt
from keyrun.define.analysis.js.parts import (
    ALIASED,
    BUILT,
    BUILT_FOLDERS,
    CONFIG,
    PATH,
    REFERENCED,
    SOURCES,
    TESTS,
    TSCONFIG,
    Facts,
    Part,
    dependency_names,
    folders_by_name,
    layout,
    outside,
)
from keyrun.define.analysis.js.sources import Source, test_part
from keyrun.define.analysis.js.workspace import MANIFEST, package, relative, workspace
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import FOLDER, is_within, join


@query
def facts(view: View, root: str, kind: str, path: str) -> Facts:
    return Reader(view, root, kind, path).read()


class Reader:
    def __init__(self, view: View, root: str, kind: str, path: str) -> None:
        self._view, self._kind, self._path = view, kind, path
        self._space = workspace(view, root)
        self._home = self._space.owner(path)
        self._uses: set[Part] = set()
        self._names: set[str] = set()
        self._imported: set[str] = set()
        self._programs: set[str] = set()
        self._spawns = False

    def read(self) -> Facts:
        view, path = self._view, self._path
        paths: Iterable[str] = [path]
        if self._kind in (SOURCES, TESTS):
            paths = self._package()
        elif self._kind == TSCONFIG:
            self._typescript()
        elif self._kind == CONFIG:
            self._config()
            paths = [] if posixpath.basename(path) == MANIFEST else paths
        elif (target := view.followed(path)) != path:
            self._take(target)
        else:
            self._sources(digests.of_path(view, self._space.root, path))
        return self.facts(paths)

    def facts(self, paths: Iterable[str] = ()) -> Facts:
        names = (dependency_names(self._view, self._space.root) | tools.SIGNS) & (self._names | self._imported)
        found = frozenset(self._uses), names, frozenset(self._imported), frozenset(self._programs)
        return Facts(tuple(sorted(paths)), *found, self._spawns)

    def mention(self, literals: Iterable[str], bases: Iterable[str]) -> None:
        literals = frozenset(literals)
        for base in dict.fromkeys(bases):
            for path in set(mentions.mentioned(self._view, literals, [base])):
                self._take(path)
            # What is not there may lack its suffix, or be written by a build.
            for literal in literals:
                if literal.startswith(("./", "../")) and sources.package_name(literal.lstrip("./")):
                    self._import_path(resolve(base, literal), is_sure=False)
        if "*.md" in literals and self._kind != SOURCES:
            self._uses.update((PATH, path) for path in mentions.paperwork(self._view, self._home, ()))

    def _package(self) -> Iterable[str]:
        view, folder = self._view, self._path
        tests, others = layout(view, self._space.root, folder)
        self._sources(digests.of_package(view, self._space.root, self._kind, folder))
        if self._kind == TESTS:
            self._uses -= {(PATH, path) for kind, path in self._uses if not outside([path], tests)}
            return tests
        for path in (join(folder, name) for name in view.children(folder) if config.TYPESCRIPT.fullmatch(name)):
            self._uses.add((TSCONFIG, path))
            if view.is_file(path):
                self._compiled_with(path)
        for written in package(view, folder).entry_points if view.is_file(join(folder, MANIFEST)) else ():
            offered = resolve(folder, mentions.fixed_part(written))
            if offered is not None and not outside([offered], tests):  # such as helpers for other packages' tests
                self._uses.update((PATH, file) for file in self._modules(offered))
        return without(view, folder, {*tests, *others})

    def _sources(self, by_folder: Mapping[str, Source]) -> None:
        bare: set[str] = set()
        literals: set[str] = set()
        for folder, found in by_folder.items():
            for specifier in found.imports:
                if specifier.startswith("."):
                    self._import_path(resolve(folder, specifier))
                else:
                    bare.add(specifier)
            self.mention(found.literals, [folder])
            literals |= found.literals
            self._names |= found.names
            self._programs |= found.programs
            self._spawns |= found.spawns
        for specifier in bare:
            self._import_name(specifier)
        # Tests start in their package or at the root. A library's plain words are seldom paths from there.
        literals = {text for text in literals if self._kind != SOURCES or "." in text or "/" in text}
        self.mention(filter(mentions.names_something, literals), [self._home])
        if self._kind != SOURCES:
            self.mention(filter(mentions.names_something, literals - mentions.climbing(literals)), [self._space.root])
            if any(literal.lstrip("./").partition("/")[0] in BUILT_FOLDERS for literal in literals):
                self._uses.add((BUILT, self._home))

    def _config(self) -> None:
        folder, found = posixpath.dirname(self._path), self._view.parsed(self._path, config.config)
        self._names |= found.words
        for specifier in found.imports:
            if specifier.startswith("."):
                self._import_path(resolve(folder, specifier))
            else:
                self._import_name(specifier)
        for member, name in self._space.members.items():  # a preset or a plugin may be a member
            if name in found.presets:
                self._uses.update([(SOURCES, member), (BUILT, member)])
        self.mention(found.literals, [folder, self._home])
        for _, target in () if config.is_aliasing(self._path) else found.aliases:
            self._import_path(mentions.fixed_part(target).rstrip("/"), is_sure=False)

    def _typescript(self) -> None:
        view = self._view
        for path in config.extended(view, self._path) if view.is_file(self._path) else ():
            found = view.parsed(path, config.typescript)
            self._uses.add((TSCONFIG, path))
            self._names.update(map(sources.package_name, found.names))
            for name in (name for name in found.extends if not name.startswith(".")):
                self._import_name(name)
            for target in found.references:
                self._uses.add((TSCONFIG, join(target, "tsconfig.json") if view.is_folder(target) else target))
            for target in found.includes:
                if self._space.owner(target) == self._space.root:
                    files = (file for file in (target, *view.files(target)) if file.endswith(".d.ts"))
                    self._uses.update((PATH, file) for file in files if self._space.owner(file) == self._space.root)

    def _compiled_with(self, path: str) -> None:
        """What a package's own tsconfig file takes from outside it. The root's references tend to list every member."""
        found = self._view.parsed(path, config.typescript)
        references = () if self._home == self._space.root else found.references
        for owner in {self._space.owner(target) for target in references} - {self._home, self._space.root}:
            self._uses.update((kind, owner) for kind in (SOURCES, BUILT, REFERENCED))
        for target in found.includes:
            if not is_within(target, self._home):
                self._take(target)

    def _import_name(self, specifier: str) -> None:
        name, members = sources.package_name(specifier), self._space.members
        view, named = self._view, folders_by_name(self._view, self._space.root).get(name, ())
        targets = set(config.alias_targets(config.aliases(view, self._home), specifier))
        for folder in named:
            inside = {path for path in targets if is_within(path, folder) and path != folder and view.is_folder(path)}
            if inside and specifier == name and unbuilt(view, folder) and not build_script(view, folder):
                self._uses.update([(ALIASED, folder), (BUILT, folder), *((PATH, path) for path in inside)])
                targets -= inside
                continue
            self._uses.update([(SOURCES, folder), (BUILT, folder)])
            self._import_path(resolve(folder, f".{specifier[len(name) :]}"))
        for target in targets:
            self._import_path(target, is_sure=False)
        if not named and not specifier.startswith(("node:", "/", "#")):
            self._imported.add(name)
        # An alias that is computed tends to keep the folder's name.
        if "/" in specifier and (named or name not in dependency_names(self._view, self._space.root)):
            steps = specifier.split("/")[1:3]
            self._uses.update((SOURCES, folder) for folder in members if posixpath.basename(folder) in steps)

    def _import_path(self, path: str | None, is_sure: bool = True) -> None:
        if path is None or self._holds(path):
            return
        owner = self._space.owner(path)
        files = list(self._modules(path))
        first = relative(path, owner).partition("/")[0]
        is_absent = not files and is_within(path, owner) and not self._view.mode(join(owner, first))
        if is_absent and (is_sure or first in BUILT_FOLDERS):
            self._uses.add((BUILT, owner))
        if path == owner and is_sure:
            self._uses.update([(SOURCES, owner), (BUILT, owner)])
        elif is_sure and owner != self._space.root and self._kind != CONFIG:
            self._uses.add((SOURCES, owner))
        for file in files:
            if file != owner:
                self._take(file, is_import=True)
            elif owner != self._space.root and self._kind != CONFIG:
                self._uses.add((SOURCES, owner))

    def _modules(self, path: str) -> Iterator[str]:
        """TypeScript's files are imported with no suffix, or with that of what they compile to."""
        folder, _, name = path.rpartition("/")
        stem = name.rpartition(".")[0] if name.endswith(sources.CODE) else name
        entries = self._view.children(folder)
        endings = ("", *sources.CODE, ".json", ".d.ts", ".vue", ".css", ".scss")
        return (join(folder, file) for file in {name, *(stem + ending for ending in endings)} if file in entries)

    def _take(self, path: str, is_import: bool = False) -> None:
        if self._holds(path):
            return
        space = self._space
        owner = space.owner(path)
        inside = [folder for folder in space.folders if is_within(folder, path)]
        if inside and self._kind == CONFIG:
            return  # every package's manifest is there for a configuration to list
        inner = relative(path, owner) if is_within(path, owner) else None
        if inside:
            self._uses.update((kind, folder) for folder in inside for kind in (SOURCES, TESTS))
            self._uses.add((PATH, path))
        elif self._kind == CONFIG and is_import and self._view.mode(path) != FOLDER and path.endswith(sources.CODE):
            self._uses.add((CONFIG, path))
        elif inner is None or (owner == space.root and (space.members or self._home != owner)):
            if not (self._kind == SOURCES and self._home == owner and self._is_source(owner, path)):
                self._uses.add((PATH, path))
        else:
            if posixpath.basename(path) != MANIFEST:
                self._uses.add((SOURCES, owner))
            if not self._is_source(owner, path):
                self._uses.add((PATH, path))

    def _holds(self, path: str) -> bool:
        return self._kind == PATH and is_within(path, self._path) and self._view.is_folder(self._path)

    def _is_source(self, owner: str, path: str) -> bool:
        others = layout(self._view, self._space.root, owner)[1]
        return is_within(path, owner) and not test_part(relative(path, owner)) and bool(outside([path], others))
