"""One folder's pyproject.toml, setup.cfg and setup.py, in one form."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.formats import Table
from keyrun.define.analysis.python import poetry as python_poetry
from keyrun.define.analysis.python import setup
from keyrun.define.analysis.python.needs import Need, canonical, listed, listed_in, needs
from keyrun.define.analysis.python.setup import UNKNOWN
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import join

Needs = tuple[Need, ...]

ASIDE = re.compile(
    r"(?:.*-)?(?:bench\w*|build|ci|dist|docs?|documentation|fmt|format\w*|lint\w*|mypy|notebooks?|pre-commit|publish"
    r"|qa|quality|release|style|type\w*|typing)(?:-.*)?"
)
"""Names of groups, extras and requirements files that are not for tests."""


class Project(NamedTuple):
    folder: str
    name: str
    """Empty if it has none, or only running setup.py would tell."""
    needs: Needs
    extras: Mapping[str, Needs]
    groups: Mapping[str, Needs]
    default_groups: tuple[str, ...]
    is_computed: bool
    """Some of its requirements are known only once it is built."""
    requires_python: str
    classified_for: tuple[str, ...]


def pyproject(view: View, folder: str) -> Table:
    path = join(folder, "pyproject.toml")
    return view.parsed(path, formats.toml) if view.is_file(path) else {}


def table(document: Any, dotted: str) -> Table:
    """Empty if there is no table at that place."""
    for key in dotted.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


@query
def setup_arguments(view: View, folder: str) -> Table:
    found: Table = {}
    for name, parser in (("setup.cfg", setup.setup_cfg), ("setup.py", setup.setup_py)):
        found |= view.parsed(path, parser) if view.is_file(path := join(folder, name)) else {}
    return found


@query
def project(view: View, folder: str) -> Project:
    document, path = pyproject(view, folder), join(folder, "pyproject.toml")
    found = _from_setup(view, folder)
    with formats.reading(path):
        if poetry := table(document, "tool.poetry"):
            found = _with_poetry(found, poetry)
        if "project" in document:
            found = _with_standard(view, found, document)
        groups = dict(found.groups)
        written = {canonical(name): entries for name, entries in document.get("dependency-groups", {}).items()}
        for name in written:
            groups[name] = groups.get(name, ()) + needs(view, list(_group(written, name, ())), path)
        for legacy in (table(document, "tool.uv"), table(document, "tool.rye")):
            if "dev-dependencies" in legacy:
                groups["dev"] = groups.get("dev", ()) + needs(view, legacy["dev-dependencies"], path)
        for name, entries in table(document, "tool.pdm.dev-dependencies").items():
            groups[canonical(name)] = needs(view, entries, path)
        defaults = table(document, "tool.uv").get("default-groups", ["dev"])
        defaults = map(canonical, groups if defaults == "all" else defaults)
        return found._replace(groups=groups, default_groups=(*found.default_groups, *defaults))


def setup_needs(view: View, folder: str, value: Any) -> Needs:
    """`value` is such as that of install_requires."""
    if value == UNKNOWN:
        return ()
    if not isinstance(value, str):
        value = "\n".join(value)
    if value.strip().startswith("file:"):
        return _in_files(view, folder, [name.strip() for name in value.strip().removeprefix("file:").split(",")])
    source = "setup.cfg" if view.is_file(join(folder, "setup.cfg")) else "setup.py"
    return tuple(listed(view, value, join(folder, source), folder))


def _from_setup(view: View, folder: str) -> Project:
    arguments = setup_arguments(view, folder)
    known = {key: value for key, value in arguments.items() if value != UNKNOWN}
    with formats.reading(join(folder, "setup.py")):
        always = setup_needs(view, folder, known.get("install_requires") or ())
        extras: dict[str, Needs] = {}
        for key, value in known.get("extras_require", {}).items():
            name, _, marker = key.partition(":")
            found = tuple(each.only_if(marker) for each in setup_needs(view, folder, value))
            extras[canonical(name)] = extras.get(canonical(name), ()) + found
        always += extras.pop("", ())
        tests = setup_needs(view, folder, known.get("tests_require") or ())
        computed = UNKNOWN in (arguments.get("install_requires"), arguments.get("extras_require"))
        return Project(
            folder,
            canonical(known.get("name", "")),
            always,
            extras,
            {"tests": tests} if tests else {},
            (),
            computed or "**" in arguments or "pbr" in arguments,
            str(known.get("python_requires", "")),
            _classified(known),
        )


def _with_poetry(found: Project, poetry: Table) -> Project:
    main = list(python_poetry.declared(poetry.get("dependencies", {}), found.folder))
    tables = {canonical(name): group.get("dependencies", {}) for name, group in poetry.get("group", {}).items()}
    tables["dev"] = poetry.get("dev-dependencies", {}) | tables.get("dev", {})
    groups = {
        name: tuple(each for each, _ in python_poetry.declared(listed, found.folder)) for name, listed in tables.items()
    }
    return found._replace(
        name=canonical(poetry.get("name", "")),
        needs=tuple(each for each, is_optional in main if not is_optional),
        extras={
            canonical(extra): tuple(each for each, _ in main if each.name in map(canonical, names))
            for extra, names in poetry.get("extras", {}).items()
        },
        groups=groups,
        default_groups=tuple(
            canonical(name) for name, group in poetry.get("group", {}).items() if not group.get("optional")
        ),
        is_computed=False,
        requires_python=python_poetry.specifiers(poetry.get("dependencies", {}).get("python", "*")),
        classified_for=_classified(poetry),
    )


def _with_standard(view: View, found: Project, document: Table) -> Project:
    standard, path = document["project"], join(found.folder, "pyproject.toml")
    dynamic = {"dependencies", "optional-dependencies"}.intersection(standard.get("dynamic", ()))
    files = table(document, "tool.setuptools.dynamic")
    always, extras = found.needs, dict(found.extras)
    if "dependencies" in standard:
        # Poetry 2 keeps where a dependency comes from in its own table.
        places = {each.name: each for each in found.needs if each.url or each.path is not None}
        always = tuple(
            each._replace(url=place.url, path=place.path) if (place := places.get(each.name)) else each
            for each in needs(view, standard["dependencies"], path)
        )
    elif "dependencies" in files:
        always = _in_files(view, found.folder, files["dependencies"]["file"])
    for name, entries in standard.get("optional-dependencies", {}).items():
        extras[canonical(name)] = needs(view, entries, path)
    for name, entry in files.get("optional-dependencies", {}).items():
        extras[canonical(name)] = _in_files(view, found.folder, entry["file"])
    return found._replace(
        name=canonical(standard.get("name", "")),
        needs=always,
        extras=extras,
        is_computed=bool(dynamic - files.keys()) and not table(document, "tool.poetry.dependencies"),
        requires_python=found.requires_python or str(standard.get("requires-python", "")),
        classified_for=_classified(standard) or found.classified_for,
    )


def _in_files(view: View, folder: str, names: str | list[str]) -> Needs:
    paths = [resolve(folder, name) or name for name in ([names] if isinstance(names, str) else names)]
    return tuple(each for path in paths for each in listed_in(view, path, folder))


def _group(groups: Table, name: str, trail: tuple[str, ...]) -> Iterator[str]:
    for entry in () if name in trail else groups[name]:
        if isinstance(entry, str):
            yield entry
        elif (inner := canonical(entry["include-group"])) and not (name == "dev" and ASIDE.fullmatch(inner)):
            yield from _group(groups, inner, (*trail, name))


def _classified(metadata: Table) -> tuple[str, ...]:
    return tuple(re.findall(r"Python :: (3\.\d{1,9})", "\n".join(metadata.get("classifiers", ()))))
