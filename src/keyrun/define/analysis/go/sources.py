"""What one Go package imports, embeds and reads."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.view import View, query
from keyrun.model.files import LINK, join

_TOKEN = re.compile(r"//[^\n]*|/\*.*?\*/|\"((?:[^\"\\\n]|\\.)*)\"|`([^`]*)`|(\w+)", re.DOTALL)
_EMBED = re.compile(r"^[ \t]*//go:embed[ \t]+(.*)", re.MULTILINE)
_EMBEDDED = re.compile(r'"([^"]*)"|`([^`]*)`|(\S+)')
_SEARCHED = re.compile(r"(?:\$\{SRCDIR\}/|-[IL] ?)(\.\.[^\s\"']*)")
_CONSTRAINT = re.compile(r"^//(?:go:build| ?\+build)[ \t]", re.MULTILINE)
_ASKS_FOR_CGO = re.compile(r"^//(?:go:build| ?\+build)[ \t].*\bcgo\b", re.MULTILINE)
_MAIN = re.compile(r"\bfunc\s+main\s*\(")
_GLOBS_BELOW = re.compile(r'Glob\((?:\w+\.Join\()?"[^"/*]*\*[^"/]*(?:/|", *[\w"])')
_USES_GO = re.compile(r'Command(?:Context)?\((?:[\w.()]+, *)?"go"|"golang\.org/x/tools/go/packages"|"go/build"')
_USES_FOLDERS = re.compile(r"\.(?:Abs|Chdir|Dir|DirFS|Glob|ParseDir|ReadDir|Walk|WalkDir)\(|\.Dir\b *=")
_FINDS_ITSELF = re.compile(r"(?s)(?:os\.Getwd|runtime\.Caller)\(.*\.(?:Glob|ReadDir|Walk|WalkDir)\(")
_OPENS_HERE = re.compile(r'(?:\.(?:Abs|DirFS|ParseDir|ReadDir|Walk|WalkDir)\((?:\w+, *)?|[^=!]= *)"\./?"')
_LISTS_UNNAMED = re.compile(r'\.(?:DirFS|ReadDir|Walk|WalkDir)\([^"\n]*$', re.MULTILINE)
_CLIMBS = re.compile(r'(?s)(?:os\.Getwd|runtime\.Caller)\(.{0,600}?(?:path\.Dir\(|"\.\.|"go\.mod")')
_PLATFORMS = re.compile(
    r"_(?:aix|android|darwin|dragonfly|freebsd|illumos|ios|js|linux|netbsd|openbsd|plan9|solaris|wasip1|windows|zos"
    r"|386|amd64|arm|arm64|loong64|mips\w*|ppc64\w*|riscv64|s390x|wasm)(?:_test)?\.go$"
)


class _File(NamedTuple):
    package: str
    imports: frozenset[str]
    literals: frozenset[str]
    walked: frozenset[str]
    programs: frozenset[str]
    constrained: bool
    uses_go: bool
    climbs: bool
    asks_for_cgo: bool
    has_main: bool
    lists_unnamed: bool


class Sources(NamedTuple):
    """Of a package's own files, or of those together with its tests."""

    imports: frozenset[str]
    always_imported: frozenset[str]
    """On every platform."""
    literals: frozenset[str]
    programs: frozenset[str]
    uses_go: bool
    """It runs the go command, which may look at any package."""
    climbs: bool
    """It works out a folder above its own, such as the module's root."""
    tests_list: bool
    """Its tests list a folder that no string beside the call names."""
    may_be_empty: bool
    """Build constraints may exclude every file."""
    is_command: bool
    wants_compiler: bool
    """Without a C compiler, go would leave files out."""


def scan(text: str) -> tuple[object, ...]:
    package = previous = ""
    imports: set[str] = set()
    for quoted, raw, word in (match.groups() for match in _TOKEN.finditer(text)):
        if word in ("func", "type", "var", "const"):
            break
        package = word if previous == "package" and word else package
        previous = word or previous
        imports.update(filter(None, (quoted, raw)))
    embedded = (
        "".join(parts).removeprefix("all:") for line in _EMBED.findall(text) for parts in _EMBEDDED.findall(line)
    )
    literals = mentions.path_literals(text) - imports | set(_SEARCHED.findall(text))
    literals |= {mentions.fixed_part(pattern) or mentions.EVERYTHING for pattern in embedded}
    named = frozenset(filter(mentions.names_something, literals))
    walked: frozenset[str] = frozenset()
    if _USES_FOLDERS.search(text):  # a lone "." or ".." is far more often compared with than opened
        is_listed = any(pattern.search(text) for pattern in (_FINDS_ITSELF, _GLOBS_BELOW, _OPENS_HERE))
        walked = literals - named | ({mentions.EVERYTHING} if is_listed else set())
    signs = (
        bool(pattern.search(text)) for pattern in (_CONSTRAINT, _USES_GO, _CLIMBS, _ASKS_FOR_CGO, _MAIN, _LISTS_UNNAMED)
    )
    return package, frozenset(imports), named, walked, mentions.programs(text), *signs


@query
def sources(view: View, folder: str, with_tests: bool) -> Sources:
    files = {
        path: file
        for path, file in _scanned(view, folder)
        if is_source(path) and (with_tests or not path.endswith("_test.go"))
    }
    portable = [file for path, file in files.items() if not file.constrained and not _PLATFORMS.search(path)]
    tests = [file for path, file in files.items() if path.endswith("_test.go")]
    # Other code is given the folders that it walks.
    literals = frozenset().union(*(file.literals for file in files.values()), *(file.walked for file in tests))
    return Sources(
        imports=frozenset().union(*(file.imports for file in files.values())),
        always_imported=frozenset().union(*(file.imports for file in portable)),
        literals=literals,
        programs=frozenset().union(*(file.programs for file in files.values())),
        uses_go=any(file.uses_go for file in files.values()),
        climbs=any(file.climbs for file in files.values()),
        tests_list=any(file.lists_unnamed for file in tests),
        may_be_empty=not portable,
        is_command=any(file.package == "main" and file.has_main for file in portable),
        wants_compiler=any("C" in file.imports or file.asks_for_cgo for file in files.values()),
    )


def _scanned(view: View, folder: str) -> Iterator[tuple[str, _File]]:
    yield from ((path, _File(*found)) for path, found in view.scanned(folder, (".go",), scan).items())
    for link in (join(folder, name) for name, mode in view.children(folder).items() if mode == LINK):
        target = view.followed(link)
        if is_source(link) and (found := view.scanned(posixpath.dirname(target), (".go",), scan).get(target)):
            yield link, _File(*found)


def has_tests(view: View, folder: str) -> bool:
    return any(is_source(name) and name.endswith("_test.go") for name in view.children(folder))


def is_source(path: str) -> bool:
    return path.endswith(".go") and not path.rpartition("/")[2].startswith(("_", "."))
