"""Which dependency groups, extras and requirements files a project's tests need."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from keyrun.define.analysis import formats
from keyrun.define.analysis.python import setup
from keyrun.define.analysis.python.manifests import ASIDE, Needs, project, pyproject, table
from keyrun.define.analysis.python.needs import Need, canonical, listed, listed_in, need
from keyrun.define.analysis.python.suites import TEST_FOLDERS
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.errors import DefinitionError, did_you_mean
from keyrun.model.files import join

TEST_NAMES = ("test", "tests", "testing", "unit-test", "unit-tests", "unittest", "pytest", "dev-test", "test-dev")

_DEV_NAMES = ("dev", "devel", "develop", "development", "local", "ci")
_MAIN_NAMES = ("", "base", "common", "main")
_TOOLS = re.compile(
    r"(?:flake8|mkdocs|mkdocstrings|myst|pre-commit|pylint|sphinx|sphinxcontrib|tox|types)(?:-.*)?|.*-(?:stubs|themes?)"
    r"|autoflake|autopep8|bandit|basedpyright|black|bump2?version|codespell|commitizen|deptry|furo|hatch|ipdb|ipykernel"
    r"|ipython|isort|jupyter(?:lab)?|mypy|nox|pdm|pdoc3?|pip-tools|poetry|prek|pycodestyle|pydocstyle"
    r"|pyflakes|pyrefly|pyright|pyupgrade|ruff|towncrier|twine|ty|yapf|zizmor"
)


class Choice(NamedTuple):
    groups: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    needs: Needs = ()
    """All that the groups and files hold, and more."""


def by_hand(view: View, folder: str, groups: Iterable[str], extras: Iterable[str], files: Iterable[str]) -> Choice:
    found, groups, extras = project(view, folder), tuple(map(canonical, groups)), tuple(map(canonical, extras))
    for what, names, known in (("group", groups, found.groups), ("extra", extras, found.extras)):
        for name in names:
            if name not in known and not (what == "extra" and found.is_computed):
                hint = did_you_mean(name, known, f"It has: {', '.join(known) or 'none'}.")
                raise DefinitionError("bad_value", f'the project in "{folder or "."}" has no {what} "{name}"', hint)
    paths = tuple(resolve("", path) or path for path in files)
    in_files = (each for path in paths for each in listed_in(view, path, folder))
    return Choice(groups, extras, paths, (*(each for name in groups for each in found.groups[name]), *in_files))


@query
def for_tests(view: View, folder: str, is_locked: bool) -> Choice:
    found = project(view, folder)
    told = _tox(view, folder, is_locked)
    groups = [name for name in found.groups if name in TEST_NAMES or name in told.groups]
    extras = [name for name in found.extras if name in TEST_NAMES or name in told.extras]
    by_name = {} if is_locked else requirements_files(view, folder)
    files = [path for path, name in by_name.items() if name in TEST_NAMES]
    needs = [*told.needs, *(each for name in groups for each in found.groups[name])]
    if found.is_computed:
        extras = list(dict.fromkeys([*extras, *told.extras, *TEST_NAMES[:3]]))
    is_clear = bool(needs or files or any(name in found.extras for name in extras))

    general = [name for name in found.default_groups if found.groups.get(name) and not ASIDE.fullmatch(name)]
    mixed = [each for name in general for each in found.groups[name]]
    if not is_clear:
        mixed += [each for name in _DEV_NAMES[:4] for each in found.extras.get(name, ())]
        mixed += [
            each for path, name in by_name.items() if name in _DEV_NAMES for each in listed_in(view, path, folder)
        ]
    # Beside a manifest that lists the dependencies, requirements.txt is often for the docs or for deployment.
    if not (found.needs and is_clear):
        files += [path for path, name in by_name.items() if name in _MAIN_NAMES]
    needs += [each for path in files for each in listed_in(view, path, folder)]
    needs += [_without_asides(each, found.name) for each in mixed if not _TOOLS.fullmatch(each.name)]
    return Choice(tuple(dict.fromkeys(groups + general)), tuple(extras), tuple(files), tuple(needs))


@query
def requirements_files(view: View, folder: str) -> dict[str, str]:
    """By path: what the name says it is for, such as "test"."""
    found = {}
    for inner in ("", "requirements", *TEST_FOLDERS):
        for name in view.children(place := join(folder, inner) if inner else folder):
            if name.endswith(".txt") and ("requirements" in name or inner == "requirements"):
                purpose = canonical(name.removesuffix(".txt").replace("requirements", "")).strip("-")
                found[join(place, name)] = purpose or ("test" if inner in TEST_FOLDERS else "")
    return {path: purpose for path, purpose in found.items() if view.is_file(path)}


def _without_asides(wanted: Need, own_name: str) -> Need:
    extras = tuple(extra for extra in wanted.extras if not ASIDE.fullmatch(extra))
    return wanted._replace(extras=extras) if wanted.name == own_name or wanted.is_project else wanted


def _tox(view: View, folder: str, is_locked: bool) -> Choice:
    """What the default environments of tox and Hatch are told to install."""
    document, path = pyproject(view, folder), join(folder, "tox.ini")
    tox = table(document, "tool.tox.env_run_base")
    if view.is_file(other := join(folder, "tox.toml")):
        tox = table(view.parsed(other, formats.toml), "env_run_base")
    if view.is_file(path):
        tox = view.parsed(path, setup.ini).get("testenv", tox)
    environments = table(document, "tool.hatch.envs")
    hatch = next((table(environments, name) for name in ("hatch-test", "test", "default") if name in environments), {})
    lines = _plain(tox.get("deps"), hatch.get("dependencies"), hatch.get("extra-dependencies"))
    needs = [each for line in lines for each in _tolerantly(view, line, path) if not _TOOLS.fullmatch(each.name)]
    groups, extras = (
        tuple(canonical(word) for line in _plain(*values) for word in re.findall(r"[\w.-]+", line))
        for values in ([tox.get("dependency_groups")], [tox.get("extras"), hatch.get("features")])
    )
    return Choice(groups, extras, (), tuple(Need(n.name, n.extras) if is_locked and n.name else n for n in needs))


def _plain(*values: object) -> Iterator[str]:
    """Lines that hold for every environment."""
    for value in values:
        for line in value if isinstance(value, list) else str(value or "").split("\n"):
            if isinstance(line, str):
                line = re.sub(r"\{(?:toxinidir|tox_root)\}/?", "./", line)
                if not re.match(r"[\w!{},.-]+\s*:(?!//)", line) and "{" not in line.replace("{root:uri}", ""):
                    yield line


def _tolerantly(view: View, line: str, path: str) -> list[Need]:
    """tox has more ways to write a line than are known here."""
    try:
        return list(listed(view, line, path, posixpath.dirname(path)))
    except DefinitionError:
        return []


def packages(texts: Iterable[str], folder: str) -> Needs:
    try:
        return tuple(need(text, folder) for text in texts)
    except ValueError as error:
        raise DefinitionError("bad_value", str(error), 'Write packages such as "ruff==0.9.1".') from None
