"""What one source file imports and names."""

import re
from typing import NamedTuple

from keyrun.define.analysis import mentions

CODE = (".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts")
SUFFIXES = (*CODE, ".vue", ".svelte", ".astro", ".mdx", ".html", ".css", ".scss", ".less", ".sh")

TEST_NAME = re.compile(r"[^/]*[.-](?:test|spec|test-d|bench)\.[cm]?[jt]sx?(?:\.snap)?|(?:test|spec)\.[cm]?[jt]sx?")
TEST_FOLDERS = ("test", "tests", "spec", "e2e")
"""Only directly in a package: `src/test` may well be part of what it offers."""
_MARKED_FOLDERS = ("__tests__", "__test__", "__snapshots__", "__benchmarks__")

_IMPORT = re.compile(
    r"""(?=[dfimru@<])(?:\bfrom|\bimport|@use|@forward|<reference\s+(?:path|types)\s*="""
    r"""|\b(?:import|(?:require|meta)\.resolve|require|requireActual|importActual|(?:do|un)?[mM]ock)\s*(?:<[^()]*(?:\([^()]*\))?>)?\("""
    r"""(?:\s*/\*.*?\*/)?)\s*(["'`])([^"'`\s]{1,200})\1"""
)
# Only comments that start a line: elsewhere, telling one from a string or a regular expression takes a parser.
_COMMENT = re.compile(r"^[ \t]*(?://(?!/ *<)|\*[ \t])(?!.*(?:\*/|import\(|@import|-environment)).*", re.MULTILINE)
_NAME = re.compile(r"""(?:["'`]|-environment +|node_modules/(?:\.bin/)?)((?:@[\w.-]+/)?[a-z0-9][\w.-]*)(?=["'`/\s])""")
_SPAWNS = re.compile(r"""["'](?:node:)?(?:child_process|execa|tinyexec|cross-spawn|nano-spawn|shelljs|zx)["']""")
_LOCATES = re.compile(r"__dirname|__filename|import\.meta\.(?:url|dirname|filename)|process\.cwd")
_NO_PATH = re.compile(r"[<>=;:|]|^\s|\s$")
_READS_VERSION = re.compile(r"npm_package_|read-?pkg|read-package|pkg-types|pkg-up|package-up")


class Source(NamedTuple):
    imports: frozenset[str]
    names: frozenset[str]
    """Every string that could be a package's name."""
    literals: frozenset[str]
    programs: frozenset[str]
    spawns: bool


def scan(text: str) -> tuple[object, ...]:
    code = _COMMENT.sub("", text)
    imports = {match[2].partition("?")[0] for match in _IMPORT.finditer(code) if not _is_quoted(match)}
    literals = set(mentions.path_literals(re.sub(r"""\bfrom\s*["'][^"'\n]*["']""", "", code)))
    literals = {literal for literal in literals - imports if not _NO_PATH.search(literal)}
    if not _LOCATES.search(code):
        literals = set(filter(mentions.names_something, literals))
    if _READS_VERSION.search(code):
        literals.add("package.json")
    spelled = frozenset(mentions.fixed_part(name) for name in imports) - {""}
    return (
        spelled,
        frozenset(_NAME.findall(code)),
        frozenset(literals),
        mentions.programs(code),
        bool(_SPAWNS.search(code)),
    )


def _is_quoted(match: re.Match[str]) -> bool:
    """Whether it lies in a string that starts its line, as in a message that shows how to import something."""
    before = match.string[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2].lstrip()
    before = re.sub(r"\\.", "", before)
    return before[:1] in ("'", '"', "`") and before.count(before[0]) == 1 and "${" not in before


def test_part(inner: str) -> str | None:
    """Of a path within a package: the file or folder that makes it part of the tests."""
    names = inner.split("/")
    if names[0] in TEST_FOLDERS:
        return names[0]
    marked = next((n for n, name in enumerate(names) if name in _MARKED_FOLDERS), None)
    if marked is not None:
        return "/".join(names[: marked + 1])
    return inner if TEST_NAME.fullmatch(names[-1]) else None


def package_name(specifier: str) -> str:
    return "/".join(specifier.split("/")[: 2 if specifier.startswith("@") else 1])
