"""Which folders are Python projects, which of them form a workspace, and what each offers to import."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from keyrun.define.analysis import formats
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.python.manifests import pyproject, setup_arguments, table
from keyrun.define.analysis.python.suites import TEST_FILES, TEST_FOLDERS, expanded, settings
from keyrun.define.analysis.view import View, query, resolve
from keyrun.define.discovery.calls import Scope
from keyrun.model.errors import DefinitionError
from keyrun.model.files import FOLDER, is_within, join

DOCS = ("doc", "docs")
MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")

_SAMPLES = re.compile(r"(?:.*[-_])?(?:demos?|examples?|samples?|templates?)|docs?|docs_src|\..*|.*\{\{.*")
_NO_MODULES = {*TEST_FOLDERS, *DOCS, "conftest", "examples", "noxfile", "setup", "src"}


@query
def projects(view: View) -> tuple[str, ...]:
    """Outermost first. Tests that lie in no project make one of the folder that they are run from."""
    found: list[str] = []
    for folder in _with_manifests(view):
        outer = next((above for above in upwards(folder)[1:] if above in found), None)
        if _is_member(view, folder) or (not _is_aside(folder, outer) and _stands_alone(view, folder, outer)):
            found.append(folder)
    homes = {_home(view, path) for path in Scope(()).find(view, *TEST_FILES) if not _is_sample(path)}
    for folder in sorted(homes, key=len):
        if not any(above in found for above in upwards(folder)):
            found.append(folder)
    return tuple(sorted(found))


@query
def inner_projects(view: View, folder: str) -> tuple[str, ...]:
    inner = [other for other in projects(view) if other != folder and is_within(other, folder)]
    return tuple(other for other in inner if not any(above in inner for above in upwards(other)[1:]))


@query
def inner_samples(view: View, folder: str) -> tuple[str, ...]:
    """Examples with a manifest, whose tests need an environment of their own."""
    inside = (other for other in _with_manifests(view) if other != folder and is_within(other, folder))
    samples = (other for other in inside if _is_sample(join(other.removeprefix(folder).lstrip("/"), "file")))
    return tuple(other for other in samples if any(view.is_file(join(other, name)) for name in MANIFESTS))


@query
def members(view: View, root: str) -> tuple[str, ...]:
    """Of the uv workspace at that root, with the root. Empty if there is none."""
    tool = table(pyproject(view, root), "tool.uv")
    if "workspace" not in tool:
        return ()
    with formats.reading(join(root, "pyproject.toml")):
        listed, excluded = (
            {path for glob in tool["workspace"].get(key, ()) for path in expanded(view, resolve(root, glob) or root)}
            for key in ("members", "exclude")
        )
    kept = (folder for folder in listed if excluded.isdisjoint(upwards(folder)))
    return tuple(sorted({root, *(folder for folder in kept if view.is_file(join(folder, "pyproject.toml")))}))


@query
def workspace_root(view: View, folder: str) -> str:
    """The folder itself if it is in no workspace."""
    return next((above for above in upwards(folder) if folder in members(view, above)), folder)


@query
def import_roots(view: View, folder: str) -> tuple[str, ...]:
    """The folders from which the project's modules may be imported."""
    tools = table(pyproject(view, folder), "tool")
    with formats.reading(join(folder, "pyproject.toml")):
        written = [
            *table(tools, "setuptools.packages.find").get("where", ()),
            table(tools, "setuptools.package-dir").get(""),
            table(setup_arguments(view, folder), "package_dir").get(""),
            table(tools, "uv.build-backend").get("module-root"),
            table(tools, "maturin").get("python-source"),
            table(tools, "pdm.build").get("package-dir"),
            *(entry.get("from") for entry in table(tools, "poetry").get("packages", ())),
            *map(posixpath.dirname, table(tools, "hatch.build.targets.wheel").get("packages", ())),
        ]
        roots = [resolve(folder, place) for place in (".", "src", "lib", *written) if place]
    return tuple(dict.fromkeys(root for root in roots if root is not None and view.is_folder(root)))


@query
def modules(view: View, folder: str) -> Mapping[str, str]:
    """Paths by dotted name, of the outermost modules and packages. Namespaces are looked into."""
    inner, roots = inner_projects(view, folder), import_roots(view, folder)
    found = (pair for root in roots for pair in _modules_in(view, root, "", (*inner, *roots)))
    return {name: path for name, path in found if name.partition(".")[0] not in _NO_MODULES}


@query
def providers(view: View) -> Mapping[str, tuple[str, ...]]:
    """Projects by the dotted names of their `modules`."""
    found: dict[str, tuple[str, ...]] = {}
    for folder in projects(view):
        with suppress(DefinitionError):  # it is reported where the project is not excluded
            for name in modules(view, folder):
                found[name] = (*found.get(name, ()), folder)
    return found


def _modules_in(view: View, folder: str, prefix: str, skipped: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for name, mode in view.children(folder).items():
        path, (stem, _, suffix) = join(folder, name), name.partition(".")
        if not stem.isidentifier() or path in skipped:
            continue
        if suffix in ("py", "pyx") or view.mode(join(view.followed(path), "__init__.py")):
            yield prefix + stem, path
        elif mode == FOLDER and prefix.count(".") < 3:
            yield from _modules_in(view, path, f"{prefix}{name}.", skipped)


@query
def _with_manifests(view: View) -> tuple[str, ...]:
    paths = Scope(()).find(view, *MANIFESTS, "*requirements*.txt", "Pipfile")
    return tuple(dict.fromkeys(map(posixpath.dirname, paths)))


def _is_member(view: View, folder: str) -> bool:
    for above in upwards(folder)[1:]:
        with suppress(DefinitionError):
            if not _is_sample(join(above, "file")) and folder in members(view, above):
                return True
    return False


def _is_sample(path: str) -> bool:
    return any(map(_SAMPLES.fullmatch, path.split("/")[:-1]))


def _is_aside(folder: str, outer: str | None) -> bool:
    names = folder.removeprefix(outer or "").split("/")
    in_tests = any(name in TEST_FOLDERS for name in names) and (outer is not None or names[-1] in TEST_FOLDERS)
    return in_tests or names[-1] == "requirements" or _is_sample(join(folder, "file"))


def _stands_alone(view: View, folder: str, outer: str | None) -> bool:
    """False for a module named setup.py, and for the settings or requirements of a part of another project."""
    entries = view.children(folder)
    try:
        document = pyproject(view, folder)
        if "project" in document or "build-system" in document or {"poetry", "uv"} & table(document, "tool").keys():
            return True
        if "__init__.py" in entries and folder and (outer is not None or "requirements.txt" not in entries):
            return False
        if "setup.py" in entries and re.search(r"setuptools|distutils|skbuild", view.text(join(folder, "setup.py"))):
            return True
        is_configured = posixpath.dirname(settings(view, folder).path or "/") == folder
        return outer is None or is_configured or "requirements.txt" in entries
    except DefinitionError:
        return True


def _home(view: View, test_file: str) -> str:
    above = upwards(posixpath.dirname(test_file))
    with suppress(DefinitionError):
        if configuration := settings(view, above[0]).path:
            return posixpath.dirname(configuration)
    outermost = max((n + 1 for n, folder in enumerate(above) if posixpath.basename(folder) in TEST_FOLDERS), default=0)
    return next(folder for folder in above[outermost:] if not folder or not view.mode(join(folder, "__init__.py")))
