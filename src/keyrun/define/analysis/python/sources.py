"""What Python source files import and name. Patterns do the reading, so any version's syntax will do."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.view import View, query
from keyrun.model.files import FOLDER, is_within, join

SUFFIXES = (".py", ".pyi", ".pyx")

_IMPORT = re.compile(
    r"(^|[ \t:;>])(?:from[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^)]*\)|(?:\\\n|[^\n#;])*)"
    r"|import[ \t]+((?:\\\n|[\w., \t])+))",
    re.MULTILINE,
)
_DOTTED = re.compile(r"""["']([A-Za-z_]\w*(?>(?:\.\w+)+)|[A-Za-z_]\w*(?=:\w|\.\{))[:.{}\w]*["']""")
_LOADED = re.compile(
    r"""(?:import_module|importorskip|__import__|find_spec|run_module)\(\s*(["'][\w.]+)|["']-m["'],\s*(["'][\w.]+)"""
    r"""|(?:pytest_plugins|INSTALLED_APPS)\s*\+?=\s*([\[(][^\])]*|["'][\w.]+)"""
)
_KNOWS_ITS_PLACE = re.compile(r"__file__|\.root(?:dir|path)\b")
_WALKS = re.compile(r"\b(?:r?glob|iglob|walk|iterdir|listdir|scandir)\(")
_CLIMB = re.compile(r"(?:\.parent\b)*\.parents\[(\d{1,9})\]|(?:\.parent\b)+|(?:(?:os\.path\.)?dirname\(\s*)+")
_PLAIN_TEST = re.compile(r"^(?:(?:async )?def test|class Test\w*(?:\((?![^)]*(?:Test|Case))[^)]*\))?:)", re.MULTILINE)
_TEST_CASE = re.compile(r"^class \w+\((?>.*?Test)(?>.*?\):)[\s\S]*?def test", re.MULTILINE)
_ANY_TEST = re.compile(
    r"def test|^class \w+\(|^[^\S\n]*test\w* = |import \*|load_tests|scenarios\(|import .*\b[tT]est", re.M
)


class Scan(NamedTuple):
    imports: frozenset[str]
    """Dotted names, also from strings and from code that may never run."""
    always_imported: frozenset[str]
    literals: Mapping[str, list[str]]
    """Paths that its strings could spell, by their first part. Few of those are the name of anything."""
    programs: frozenset[str]
    knows_its_place: bool
    walks_from: int
    """How many folders up from the file it may start to list files."""
    has_tests: bool
    has_test_cases: bool
    has_plain_tests: bool
    """Those that unittest would not find."""


class Uses(NamedTuple):
    imports: frozenset[str] = frozenset()
    always_imported: frozenset[str] = frozenset()
    paths: frozenset[str] = frozenset()
    programs: frozenset[str] = frozenset()
    reads_documents: bool = False


def scan(text: str) -> tuple[object, ...]:
    text = text.replace("\r\n", "\n")
    imports = set(_DOTTED.findall(text))
    always: set[str] = set()
    for before, module, members, modules in _IMPORT.findall(text):
        listed = re.sub(r"#.*", "", members or modules).split(",")
        names = [word[0] for item in listed if (word := re.search(r"[\w.]+", item))]
        if not module.startswith("."):
            names = [module, *(f"{module}.{name}" for name in names)] if module else names
            imports.update(names)
            always.update(() if before else names)
    for groups in _LOADED.findall(text):
        imports.update(re.findall(r"""["'](\w[\w.]*)""", "".join(groups)))
    literals: dict[str, list[str]] = {}
    for literal in sorted(mentions.path_literals(text.replace("`", " "))):  # here backticks only mark up prose
        literals.setdefault(literal.removeprefix("./").partition("/")[0], []).append(literal)
    knows_its_place = bool(_KNOWS_ITS_PLACE.search(text))
    climbs = _CLIMB.finditer(text) if knows_its_place and _WALKS.search(text) else ()
    steps = (len(re.findall(r"\.parent|dirname", climb[0])) + int(climb[1] or 0) for climb in climbs)
    return (
        *(frozenset(imports), frozenset(always), literals, mentions.programs(text)),
        *(
            knows_its_place,
            max(steps, default=0),
        ),
        *(bool(pattern.search(text)) for pattern in (_ANY_TEST, _TEST_CASE, _PLAIN_TEST)),
    )


def scans(view: View, folder: str) -> dict[str, Scan]:
    """By path, for the files directly in the folder."""
    return {path: Scan(*found) for path, found in view.scanned(folder, SUFFIXES, scan).items()}


def merged(all_uses: Iterable[Uses]) -> Uses:
    imports, always, paths, programs, documents = zip(Uses(), *all_uses, strict=True)
    none: frozenset[str] = frozenset()
    return Uses(none.union(*imports), none.union(*always), none.union(*paths), none.union(*programs), any(documents))


@query
def uses(view: View, path: str, project: str) -> Uses:
    """Of a file, or of all below a folder, when it runs for that project."""
    path = view.followed(path)
    if not view.is_folder(path):
        return _uses_here(view, path.rpartition("/")[0], path, project) if path.endswith(SUFFIXES) else Uses()
    inner = [uses(view, join(path, name), project) for name, mode in view.children(path).items() if mode == FOLDER]
    return merged([_uses_here(view, path, None, project), *inner])


@query
def _uses_here(view: View, folder: str, only: str | None, project: str) -> Uses:
    scanned = view.scanned(folder, SUFFIXES, scan)
    files = [Scan(*found) for path, found in scanned.items() if only in (None, path)]
    return merged(_uses_of(view, found, folder, project) for found in files)


def _uses_of(view: View, found: Scan, folder: str, project: str) -> Uses:
    above = upwards(folder)
    bases = {*(above if found.knows_its_place else [folder]), project}
    paths: set[str] = set()
    for base in {*bases, ""}:
        firsts = {"..", *(found.literals.keys() & view.children(base).keys())}
        named = (each for first in firsts for each in found.literals.get(first, ()) if mentions.names_something(each))
        paths.update(mentions.mentioned(view, [each for each in named if base in bases or "/" in each], [base]))
    if found.knows_its_place:
        climbs = [each for each in found.literals.get("..", ()) if not mentions.names_something(each)]
        starts = set(mentions.mentioned(view, climbs, [folder]))
        starts.add(above[min(max(found.walks_from, 1), len(above)) - 1])
        paths.update(start for start in starts if not is_within(start, project) and start != folder)
    return Uses(found.imports, found.always_imported, frozenset(paths), found.programs, "*.md" in found.literals)
