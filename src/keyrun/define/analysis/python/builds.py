"""Installing a project of the repository as editable, which gives it its metadata, entry points and built files."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from keyrun.define.analysis import formats, mentions
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.inputs import FileSet, file_set, without
from keyrun.define.analysis.python.choice import requirements_files
from keyrun.define.analysis.python.files import LOCKS
from keyrun.define.analysis.python.layout import DOCS, inner_projects, modules, workspace_root
from keyrun.define.analysis.python.manifests import project, pyproject, setup_arguments, setup_needs, table
from keyrun.define.analysis.python.needs import needs
from keyrun.define.analysis.python.setup import UNKNOWN
from keyrun.define.analysis.python.sources import merged, uses
from keyrun.define.analysis.python.suites import TEST_FOLDERS
from keyrun.define.analysis.view import View, query
from keyrun.model.files import join

_POETRY = {"requires": ["poetry-core"], "build-backend": "poetry.core.masonry.api"}
_SETUPTOOLS = {"requires": ["setuptools"], "build-backend": "setuptools.build_meta"}
_ALSO_NEEDED = {
    **dict.fromkeys(("flit_core", "poetry", "poetry_dynamic_versioning", "setuptools", "uv_build"), ()),
    **dict.fromkeys(("hatchling", "pdm"), ("editables",)),
}
"""By the backends whose every need is known beforehand, so that they can run with no network."""
_BACKEND_TABLES = ("flit", "hatch", "maturin", "pdm", "poetry", "scikit-build", "setuptools", "setuptools_scm")
_NOT_FOR_WHEELS = ("envs", "group", "dev-dependencies", "sdist", "exclude", "scripts")
_IN_METADATA = re.compile(r"(?:AUTHORS|COPYING|LICEN[CS]E|NOTICE|README).*", re.IGNORECASE)
_COMPILES = re.compile(r"Extension\b|ext[-_]modules|cffi_modules|[Cc]ython|mypyc|scikit.build|meson|pybind11")


class Build(NamedTuple):
    folder: str
    inputs: FileSet
    backend: str
    requires: str | None
    """Lines of a requirements file. None if only the backend can tell."""
    is_editable: bool


@query
def is_installed(view: View, folder: str) -> bool:
    """False for an application that is only run from its folder."""
    document, entries = pyproject(view, folder), view.children(folder)
    poetry, uv = table(document, "tool.poetry"), table(document, "tool.uv")
    if poetry.get("package-mode") is False or uv.get("package") is False:
        return False
    has_module = project(view, folder).name.replace("-", "_") in map(str.lower, modules(view, folder))
    if poetry and "poetry" in str(_build_system(document).get("build-backend")):
        return has_module or "packages" in poetry
    if "setup.py" in entries and setup_arguments(view, folder):
        return True
    is_described = (
        "project" in document or "name" in setup_arguments(view, folder) or bool(table(document, "tool.flit"))
    )
    if "build-system" in document or uv.get("package") or "project" not in document:
        return is_described
    is_for_uv = view.is_file(join(workspace_root(view, folder), "uv.lock"))
    return not is_for_uv and ("src" in entries or has_module or bool(table(document, "tool.setuptools")))


@query
def compilers(view: View, folder: str) -> tuple[str, ...]:
    if not is_installed(view, folder):
        return ()
    document = pyproject(view, folder)
    texts = [view.text(path) for name in ("setup.py", "build.py") if view.is_file(path := join(folder, name))]
    said = " ".join([*texts, str(document.get("build-system")), *table(document, "tool.setuptools")])
    if re.search(r"maturin|setuptools.rust", said):
        return ("gcc", "rust")
    if not _COMPILES.search(said):
        return ()
    has_cpp = "c++" in said or any(path.endswith((".cc", ".cpp", ".cxx")) for path in view.files(folder))
    return ("gcc", "gxx") if has_cpp else ("gcc",)


@query
def build(view: View, folder: str) -> Build:
    document, path = pyproject(view, folder), join(folder, "pyproject.toml")
    system, generated = _build_system(document), {}
    if system is _POETRY:
        import tomli_w

        generated[path] = tomli_w.dumps(document | {"build-system": system})
    with formats.reading(path):
        backend = system.get("build-backend", "setuptools").partition(".")[0]
        wanted = list(needs(view, system.get("requires", ["setuptools"]), path))
        hooks = [*table(document, "tool.hatch.build.hooks").values()]
        hooks += table(document, "tool.hatch.build.targets.wheel.hooks").values()
        wanted += [each for hook in hooks for each in needs(view, hook.get("dependencies", []), path)]
        at_setup = setup_arguments(view, folder).get("setup_requires", ())
        wanted += setup_needs(view, folder, at_setup)
        is_known = backend in _ALSO_NEEDED and at_setup != UNKNOWN and "rust" not in compilers(view, folder)
        is_known &= not any(hook.get("require-runtime-dependencies") for hook in hooks)
    lines = sorted({*(each.line() for each in wanted), *_ALSO_NEEDED.get(backend, ())})
    inputs = file_set(view, _inputs(view, folder, document), generated)
    # meson-python's editable installs compile again on each import.
    return Build(folder, inputs, backend, "\n".join([*lines, ""]) if is_known else None, backend != "mesonpy")


def _build_system(document: Table) -> Table:
    system = table(document, "build-system")
    if table(document, "tool.poetry") and system.get("build-backend", "poetry.masonry.api") == "poetry.masonry.api":
        return _POETRY  # what Poetry itself uses then
    return system or _SETUPTOOLS


def _inputs(view: View, folder: str, document: Table) -> set[str]:
    aside = [path for path in mentions.paperwork(view, folder, ()) if not _IN_METADATA.match(path.rpartition("/")[2])]
    aside += [join(folder, name) for name in (*TEST_FOLDERS, *DOCS, *LOCKS, "examples")]
    paths = set(without(view, folder, {*aside, *inner_projects(view, folder)}))
    tables = [document.get("project"), *(table(document, f"tool.{name}") for name in _BACKEND_TABLES)]
    tables.append(table(document, "tool.uv.build-backend"))
    words = {mentions.fixed_part(word) for word in _strings(tables)}
    if view.is_file(path := join(folder, "setup.cfg")):
        words.update(
            word for line in re.findall(r"\bfile:(.*)", view.text(path)) for word in re.findall(r"[^\s,]+", line)
        )
    words -= {*TEST_FOLDERS, *DOCS} if not view.mode(join(folder, "tests/__init__.py")) else set(DOCS)
    paths.update(mentions.mentioned(view, [word for word in words if mentions.names_something(word)], [folder]))
    scripts = (join(folder, name) for name in view.children(folder) if name.endswith(".py") and name != "noxfile.py")
    used = merged(uses(view, script, folder) for script in scripts)
    paths.update(used.paths, aside if used.reads_documents else (), modules(view, folder).values())
    return paths | set(requirements_files(view, folder))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        yield from (word for item in value for word in _strings(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _NOT_FOR_WHEELS:
                yield from (key, *_strings(item)) if isinstance(item, str) else _strings(item)
