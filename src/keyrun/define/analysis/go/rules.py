"""What @keyrun//go:v1 asks: the inputs of Go packages, from their imports."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.go import modules as go_modules
from keyrun.define.analysis.go.modules import BuildList, build_list, module_of
from keyrun.define.analysis.go.sources import has_tests, is_source, sources
from keyrun.define.analysis.inputs import FileSet, file_set, found_upwards, present, upwards, without
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.errors import DefinitionError
from keyrun.model.files import FOLDER, SUBMODULE, is_within, join


class Setup(NamedTuple):
    root: str
    member: str
    """The same for every module of a workspace."""
    has_downloads: bool
    toolchains: tuple[str, ...]


class Packages(NamedTuple):
    module: str
    inputs: FileSet
    needs_downloads: bool
    may_be_empty: bool
    may_use_cache: bool
    """Go's cache does not notice a change to what assembly includes, unless that is a header in its folder."""


@query
def setup(view: View, folder: str) -> Setup:
    modules = build_list(view, _module(view, folder))
    everything = [sources(view, package, True) for member in modules.members for package in packages_in(view, member)]
    replaced = (package for module in modules.local.values() for package in packages_in(view, module))
    uses_cgo = any(found.wants_compiler for found in (*everything, *(sources(view, each, False) for each in replaced)))
    # Whether a downloaded module uses cgo cannot be seen from here, and without a compiler it may build a stub.
    has_c = modules.has_downloads or modules.vendor or uses_cgo
    has_cpp = has_c and any(path.endswith((".cc", ".cpp", ".cxx")) for path in view.files(modules.root))
    programs = sorted({program for found in everything for program in found.programs})
    compilers = ["gcc"] * bool(has_c) + ["gxx"] * bool(has_cpp)
    toolchains = (f"go@{go_modules.go_version(view, modules)}", *compilers, *programs)
    return Setup(modules.root, modules.members[0], modules.has_downloads, toolchains)


def manifests(view: View, module: str) -> FileSet:
    return file_set(view, build_list(view, module).manifests)


@query
def packages(view: View, workdir: str, patterns: tuple[str, ...], with_tests: bool, has_deps: bool) -> Packages:
    """`patterns` are as the go command takes them in `workdir`. A dependency may write code that imports anything."""
    module = _module(view, workdir, workspace_too=True)
    modules = build_list(view, module)
    named = [folder for pattern in patterns for folder in _matching(view, modules, workdir, pattern)]
    with_tests = with_tests and (has_deps or any(has_tests(view, folder) for folder in named))
    used = [(folder, with_tests) for folder in named]
    seen, external = set(named), has_deps
    for folder, tests_too in used:
        imported, imports_external = _imported(view, module, folder, tests_too)
        external |= imports_external
        used += [(other, False) for other in imported - seen]
        seen |= imported
    paths = {path for folder, tests_too in used for path in _files(view, folder, tests_too)}
    may_be_empty = any(sources(view, folder, with_tests).may_be_empty for folder in named)
    included = ((folder, path) for folder in seen for path in _assembled(view, folder))
    may_use_cache = all(path.rpartition("/")[0] == folder and path.endswith((".h", ".s")) for folder, path in included)

    if with_tests:  # code that a test calls runs in the test's folder
        leaving = mentions.climbing(text for package in used[len(named) :] for text in sources(view, *package).literals)
        paths.update(mentions.mentioned(view, leaving, named))
    if climbers := [package for package in used if sources(view, *package).climbs]:
        for folder, tests_too in {*used[: len(named)], *climbers}:
            paths.update(mentions.mentioned(view, sources(view, folder, tests_too).literals, upwards(folder)))
        if any(sources(view, folder, with_tests).tests_list for folder in named):
            paths.add(module)
    if any(sources(view, *package).uses_go or view.mode(package[0]) == SUBMODULE for package in used):
        paths.update(modules.local.values())
    manifest_places = {*upwards(join(module, "go.mod")), *upwards(join(module, "vendor/modules.txt"))}
    sees_manifest = not paths.isdisjoint(manifest_places)
    in_module = not modules.is_workspace and all(module_of(view, folder) == module for folder in seen)
    if in_module and not external and not sees_manifest:
        alone = {join(module, "go.mod"): go_modules.without_requirements(view, module)}
        return Packages(module, file_set(view, paths, alone), False, may_be_empty, may_use_cache)
    paths.update(modules.manifests, filter(None, [modules.vendor]))
    return Packages(module, file_set(view, paths), modules.has_downloads, may_be_empty, may_use_cache)


@query
def outside_imports(view: View, module: str) -> FileSet:
    """The manifests, and a test that imports all that the code takes from the standard library and other people."""
    module = _module(view, module)
    modules = build_list(view, module)
    found = [sources(view, package, True) for member in modules.members for package in packages_in(view, member)]
    names = {name for each in found for name in each.always_imported if _local(view, modules, name) is None}
    imports = "".join(f'import _ "{name}"\n' for name in sorted(names - {"C"}) if "internal" not in name.split("/"))
    test = {join(module, "_keyrun/warm_test.go"): f"package warm\n{imports}"}
    return file_set(view, [*modules.manifests, *filter(None, [modules.vendor])], test)


def command_name(view: View, workdir: str, package: str) -> str:
    module = _module(view, workdir, workspace_too=True)
    folder = next(iter(_matching(view, build_list(view, module), workdir, package)))
    return (folder or go_modules.first(go_modules.read(view, module), "module")).rpartition("/")[2]


@query
def packages_in(view: View, folder: str) -> tuple[str, ...]:
    """As `FOLDER/...` gives them."""
    entries = view.children(folder)
    found = [folder] if any(is_source(name) and mode != FOLDER for name, mode in entries.items()) else []
    for name, mode in entries.items():
        below = join(folder, name)
        if mode != FOLDER or name.startswith(("_", ".")) or name in ("testdata", "node_modules"):
            continue
        if not view.mode(f"{below}/go.mod") and not go_modules.is_ignored(view, below):
            # A package may be called vendor. Only those below it are other people's.
            found += (
                [below] * any(map(is_source, view.children(below))) if name == "vendor" else packages_in(view, below)
            )
    return tuple(found)


def _module(view: View, folder: str, workspace_too: bool = False) -> str:
    module = module_of(view, resolve("", folder) or "")
    for work in found_upwards(view, resolve("", folder) or "", "go.work")[:1] if workspace_too else ():
        root = work.rpartition("/")[0]
        members = (resolve(root, words[0]) for words in go_modules.read(view, root, "go.work").get("use", ()))
        module = next(filter(None, members), None) if module is None else module
    if module is None:
        hint = 'Give the module\'s folder as workdir, such as workdir = "services/api".'
        raise DefinitionError("missing_file", f'there is no go.mod in "{folder or "."}" or above it', hint)
    return module


def _matching(view: View, modules: BuildList, workdir: str, pattern: str) -> Iterable[str]:
    stem = pattern.removesuffix("/...")
    is_folder = stem.partition("/")[0] in (".", "..")
    folder = resolve(workdir, stem) if is_folder else _local(view, modules, stem)
    found = () if folder is None else packages_in(view, folder)
    if stem == pattern:
        found = (folder,) if folder is not None and any(map(is_source, view.children(folder))) else ()
    elif not is_folder:  # an import path takes in the modules below it
        inner = (root for name, root in modules.local.items() if name != stem and is_within(name, stem))
        found += tuple(package for root in inner for package in packages_in(view, root))
    if not found:
        hint = 'Write folders from workdir, such as "./api" or "./api/...".'
        raise DefinitionError("missing_input", f'"{pattern}" matches no Go package', hint)
    return found


@query
def _imported(view: View, module: str, folder: str, with_tests: bool) -> tuple[frozenset[str], bool]:
    """The packages in the tree that this one imports, and whether it imports any that is downloaded."""
    modules = build_list(view, module)
    places = {name: _local(view, modules, name) for name in sources(view, folder, with_tests).imports}
    external = any(place is None and "." in name.partition("/")[0] for name, place in places.items())
    return frozenset(place for place in places.values() if place is not None), external


def _local(view: View, modules: BuildList, name: str) -> str | None:
    prefix = name
    while prefix:
        if (root := modules.local.get(prefix)) is not None:
            folder = view.followed(resolve(root, f".{name[len(prefix) :]}") or "")
            if (found := present(view, folder)) is not None and module_of(view, folder) == root:
                return found
        prefix = prefix.rpartition("/")[0]
    return None


@query
def _files(view: View, folder: str, with_tests: bool) -> tuple[str, ...]:
    found, module = sources(view, folder, with_tests), module_of(view, folder) or ""
    paths = set(mentions.mentioned(view, found.literals, [folder]))
    paths.update(mentions.mentioned(view, [literal for literal in found.literals if "/" in literal], [module]))
    if "C" in found.imports:  # C can include any file, from any other
        paths = {path if view.is_folder(path) else path.rpartition("/")[0] for path in paths} | {module}
    paths.update(_assembled(view, folder))
    unwanted = {*mentions.paperwork(view, folder, found.literals), *_not_its_own(view, folder, with_tests)}
    return tuple(sorted(paths.union(without(view, folder, unwanted))))


@query
def _assembled(view: View, folder: str) -> frozenset[str]:
    """What the package's assembly includes."""
    if not any(name.endswith(".s") for name in view.children(folder)):
        return frozenset()
    included = frozenset().union(*view.scanned(folder, (".s", ".h"), mentions.path_literals).values())
    return frozenset(mentions.mentioned(view, included, [folder]))


def _not_its_own(view: View, folder: str, with_tests: bool) -> Iterator[str]:
    yield from (join(folder, name) for name in ("go.mod", "go.sum", "go.work", "go.work.sum", "vendor"))
    if with_tests:
        yield from (package for package in packages_in(view, folder) if package != folder)
        yield from (join(folder, name) for name in view.children(folder) if view.mode(join(folder, f"{name}/go.mod")))
    else:
        entries = view.children(folder).items()
        yield from (join(folder, name) for name, mode in entries if mode == FOLDER or name.endswith("_test.go"))
