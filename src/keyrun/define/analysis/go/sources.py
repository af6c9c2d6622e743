"""What one Go package imports, embeds and reads."""

import re
from typing import NamedTuple

from keyrun.define.analysis import mentions
from keyrun.define.analysis.view import View, query

_TOKEN = re.compile(r"//[^\n]*|/\*.*?\*/|\"((?:[^\"\\\n]|\\.)*)\"|`([^`]*)`|(\w+)", re.DOTALL)
_EMBED = re.compile(r"^[ \t]*//go:embed[ \t]+(.*)", re.MULTILINE)
_EMBEDDED = re.compile(r'"([^"]*)"|`([^`]*)`|(\S+)')
_SEARCHED = re.compile(r"(?:\$\{SRCDIR\}/|-[IL] ?)(\.\.[^\s\"']*)")
_CONSTRAINT = re.compile(r"^//(?:go:build| ?\+build) ", re.MULTILINE)
_USES_GO = re.compile(r'Command(?:Context)?\((?:[\w.()]+, *)?"go"|"golang\.org/x/tools/go/packages"|"go/build"')
_USES_FOLDERS = re.compile(r"\.(?:Abs|Chdir|Dir|DirFS|Glob|ParseDir|ReadDir|Walk|WalkDir)\(|\.Dir\b *=")
_FINDS_ITSELF = re.compile(r"(?s)(?:os\.Getwd|runtime\.Caller)\(.*\.(?:Glob|ReadDir|Walk|WalkDir)\(")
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
    may_be_empty: bool
    """Build constraints may exclude every file."""
    is_command: bool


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
        walked = literals - named | ({"."} if _FINDS_ITSELF.search(text) else set())
    signs = (bool(pattern.search(text)) for pattern in (_CONSTRAINT, _USES_GO, _CLIMBS))
    return package, frozenset(imports), named, walked, mentions.programs(text), *signs


@query
def sources(view: View, folder: str, with_tests: bool) -> Sources:
    files = {
        path: _File(*scanned)
        for path, scanned in view.scanned(folder, (".go",), scan).items()
        if is_source(path) and (with_tests or not path.endswith("_test.go"))
    }
    portable = [file for path, file in files.items() if not file.constrained and not _PLATFORMS.search(path)]
    tests = (file for path, file in files.items() if path.endswith("_test.go"))
    # Other code is given the folders that it walks.
    literals = frozenset().union(*(file.literals for file in files.values()), *(file.walked for file in tests))
    return Sources(
        imports=frozenset().union(*(file.imports for file in files.values())),
        always_imported=frozenset().union(*(file.imports for file in portable)),
        literals=literals,
        programs=frozenset().union(*(file.programs for file in files.values())),
        uses_go=any(file.uses_go for file in files.values()),
        climbs=any(file.climbs for file in files.values()),
        may_be_empty=not portable,
        is_command=any(file.package == "main" for file in portable),
    )


def is_source(path: str) -> bool:
    return path.endswith(".go") and not path.rpartition("/")[2].startswith(("_", "."))
