"""The files that a project's tests can reach, through its folder, its imports and the paths that its code names."""

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.inputs import found_upwards, upwards, without
from keyrun.define.analysis.python.choice import requirements_files
from keyrun.define.analysis.python.layout import DOCS, inner_projects, inner_samples, modules, providers
from keyrun.define.analysis.python.sources import Uses, merged, uses
from keyrun.define.analysis.python.suites import TEST_FOLDERS, Suite, own_testpaths, settings, suite
from keyrun.define.analysis.view import View, query
from keyrun.model.files import is_within, join

LOCKS = ("uv.lock", "poetry.lock", "pdm.lock", "Pipfile.lock", "pylock.toml")


class Reached(NamedTuple):
    paths: frozenset[str]
    siblings: frozenset[tuple[str, str]]
    """Other projects that it may import from, each with the name that is imported."""
    sure_siblings: frozenset[tuple[str, str]]
    """Those of them that are always imported, by a name that none of its own files has."""
    programs: frozenset[str]


@query
def own_suite(view: View, folder: str) -> Suite:
    return suite(view, folder, left_to_others(view, folder))


def left_to_others(view: View, folder: str) -> tuple[str, ...]:
    """Folders inside the project whose tests it does not run. Examples that `testpaths` takes in are its own."""
    return inner_projects(view, folder) + (() if own_testpaths(view, folder) else inner_samples(view, folder))


def imported_by_tests(view: View, folder: str) -> frozenset[str]:
    """Dotted names without which the tests cannot even be collected."""
    return used_by_tests(view, folder).always_imported


@query
def used_by_tests(view: View, folder: str) -> Uses:
    paths = [*own_suite(view, folder).files, *found_upwards(view, folder, "conftest.py")]
    paths += {above for path in paths for above in found_upwards(view, path, "conftest.py")}
    return merged(uses(view, path, folder) for path in set(paths))


@query
def imported_by_modules(view: View, folder: str) -> frozenset[str]:
    return merged(uses(view, path, folder) for path in modules(view, folder).values()).always_imported


@query
def reached(view: View, folder: str, with_tests: bool) -> Reached:
    documents = [*mentions.paperwork(view, folder, ()), *(join(folder, name) for name in DOCS)]
    unwanted = {*documents, *inner_projects(view, folder), *(join(folder, name) for name in LOCKS)}
    unwanted.update(requirements_files(view, folder))
    roots, pending = upwards(folder), list(modules(view, folder).values())
    if with_tests:
        found, configured = own_suite(view, folder), settings(view, folder)
        roots += configured.pythonpath
        pending += [*found_upwards(view, folder, "conftest.py", "__init__.py"), *(set(found.paths) - {folder})]
        pending += [path for path in documents if any(is_within(file, path) for file in found.files)]
        pending += [path for path in documents if view.is_file(join(path, "conftest.py"))]  # it may collect them
        named = [part for word in configured.words for part in (word, word.partition("=")[2]) if part.strip("./")]
        outside = mentions.mentioned(view, named, {folder, (configured.path or "").rpartition("/")[0]})
        pending += [path for path in outside if not view.is_folder(path) or path in documents]
        pending += [path for word in named for path in _module_files(view, roots, word.removeprefix("-p"))]
    else:
        unwanted.update(join(folder, name) for name in (*TEST_FOLDERS, "examples"))
    pending = [path for path in pending if not _is_only_a_container(view, folder, path)]
    pending += without(view, folder, unwanted)

    paths: set[str] = set()
    total = Uses()
    while fresh := {path for path in pending if paths.isdisjoint(upwards(path))}:
        fresh = {path for path in fresh if fresh.isdisjoint(upwards(path)[1:])}
        paths |= fresh
        now = merged(uses(view, path, folder) for path in fresh)
        heads = {name.partition(".")[0] for root in roots for name in view.children(root)}
        imports = (name for name in now.imports - total.imports if name.partition(".")[0] in heads)
        pending = [*now.paths, *(path for name in imports for path in _module_files(view, roots, name))]
        total = merged([total, now])
    if total.reads_documents or (with_tests and settings(view, folder).runs_doctests):
        paths.update(documents_of(view, folder))
    siblings = frozenset(_siblings(view, folder, total.imports))
    sure = set(_siblings(view, folder, total.always_imported))
    own = names_in(view, (path for path in paths if is_within(path, folder))) if sure else set()
    return Reached(frozenset(paths), siblings, frozenset(pair for pair in sure if pair[1] not in own), total.programs)


@query
def has_only_doctests(view: View, folder: str) -> bool:
    """For a project with no test files. pytest fails if it collects nothing."""
    configured = settings(view, folder)
    if not configured.runs_doctests:
        return False
    inner = inner_projects(view, folder)
    prompts = view.scanned_below(folder, (".py", ".md", ".rst", ".txt"), _has_prompt)
    own = (path for path, has_prompt in prompts.items() if has_prompt and not any(is_within(path, o) for o in inner))
    return any(own) or (not inner and (configured.path or "").rpartition("/")[0] == folder)


def _has_prompt(text: str) -> bool:
    return ">>> " in text


def documents_of(view: View, folder: str) -> list[str]:
    papers = (path for path in mentions.paperwork(view, folder, ()) if not path.rpartition("/")[2].startswith("."))
    return [*papers, *(join(folder, name) for name in DOCS)]


def names_in(view: View, paths: Iterable[str]) -> set[str]:
    """All that could be imported from there, with the right search path."""
    files = (file for path in paths for file in (view.files(path) or [path]) if file.endswith(".py"))
    return {part for file in files for part in file.removesuffix(".py").split("/")}


def _is_only_a_container(view: View, folder: str, path: str) -> bool:
    return any(is_within(inner, path) for inner in inner_projects(view, folder))


def _module_files(view: View, roots: Iterable[str], name: str) -> Iterator[str]:
    for folder in roots:
        for part in name.split("."):
            entries = view.children(folder)
            if f"{part}.py" in entries:
                yield join(folder, f"{part}.py")
            if part not in entries:
                break
            folder = join(folder, part)
            if "__init__.py" in view.children(view.followed(folder)):
                yield folder
                break


def _siblings(view: View, folder: str, imports: Iterable[str]) -> Iterator[tuple[str, str]]:
    offered = providers(view)
    heads = {name.partition(".")[0] for name in offered} - sys.stdlib_module_names
    for name in imports:
        if name.partition(".")[0] in heads:
            parts = name.split(".")
            for prefix in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
                if folder not in (found := offered.get(prefix, ())):
                    yield from ((other, prefix) for other in found)
