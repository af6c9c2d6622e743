"""Tools' configuration files. Those that are code are never run, so they are read by their usual spellings."""

import json
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from keyrun.define.analysis import formats, mentions
from keyrun.define.analysis.inputs import upwards
from keyrun.define.analysis.js import sources
from keyrun.define.analysis.js.workspace import MANIFEST, strings_in
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.files import join

Alias = tuple[str, str]
"""A specifier and a path. Each may hold one `*`."""

TYPESCRIPT = re.compile(r"[tj]sconfig(?:[.-].*)?\.json")
_ALIASING = re.compile(r"\.?(?:vitest|vite|jest|babel|webpack|rollup)(?:\..*|rc.*)|package\.json")
_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`)"""
_COMMENTS = re.compile(rf"({_STRING})|(?<![\\:])//[^\n]*|(?<!\\)/\*.*?\*/", re.DOTALL)
_JSON_EXTRAS = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[}\]])')
_TOKEN = re.compile(rf"{_STRING}|[\[\]{{}}(),]")
_PAIR = re.compile(
    rf"""(?:find\s*:\s*({_STRING}|/\S+/)\s*,\s*replacement|({_STRING}|(?<![\w$])[\w$]+))\s*:\s*+"""
    rf"""[\w.(\s,]*?({_STRING}(?:\s*,\s*{_STRING}(?!\s*:))*)"""
)
_LOADING = r"presets?|plugins|extends|require|transform|\w*[sS]etup\w*|\w*[eE]nvironment|reporters?|\w*Serializers"
_IN_MANIFEST = ("jest", "babel", "mocha", "ava", "nyc", "c8", "tap", "postcss", "tsup", "vitest")


class Config(NamedTuple):
    imports: frozenset[str]
    words: frozenset[str]
    presets: frozenset[str]
    """Packages that it has its tool load."""
    literals: frozenset[str]
    """Without those that only choose tests, measure coverage or are the target of one of `aliases`."""
    aliases: tuple[Alias, ...]
    includes: tuple[str, ...]
    """Patterns of tests. An empty one stands for a value that is not spelled out."""
    excludes: tuple[str, ...]
    uses_browser: bool
    lists_projects: bool
    """Whether it may have its tool load the configurations in other folders."""


def config(text: str, path: str) -> Config:
    if posixpath.basename(path) == MANIFEST:
        data = formats.json_object(text, path)
        text = json.dumps({name: data[name] for name in _IN_MANIFEST if name in data})
    text = _COMMENTS.sub(lambda match: match[1] or "", text).replace("<rootDir>/", "./")
    words = words_in(text)
    imports = sources.Source._make(sources.scan(text)).imports
    _, text = _cut(text, "coverage|collectCoverageFrom|coveragePathIgnorePatterns|optimizeDeps|optimizer")
    includes, text = _cut(text, "include|includeSource|testMatch|testRegex")
    excludes, text = _cut(text, "exclude|testPathIgnorePatterns|modulePathIgnorePatterns")
    tables, text = _cut(text, "alias|moduleNameMapper")
    projects = _cut(text, "projects|workspace")[0] + re.findall(r"\bprojects(?=\s*[,}])", text)
    aliases = []
    for table in tables:
        for match in _PAIR.finditer(table):
            if alias := _alias(posixpath.dirname(path), match[1] or match[2], match[3]):
                aliases.append(alias)
                table = table.replace(match[0], "")
        text += table
    if not path.endswith((*sources.CODE, ".json")):  # YAML and the like need no quotes
        text += "\n" + " ".join(f'"{word}";' for word in re.findall(r"[\w./@*-]+", text))
    return Config(
        imports,
        words,
        frozenset(sources.package_name(name) for value in _cut(text, _LOADING)[0] for name in _listed(value)),
        mentions.path_literals(text) - imports,
        tuple(aliases),
        tuple(glob for value in includes for glob in _listed(value)),
        tuple(glob for value in excludes for glob in _listed(value) if glob),
        any(re.search(r"enabled\s*:\s*true", value) for value in _cut(text, "browser")[0]),
        bool(re.search(r"\.(?:workspace|projects)\.", path)) or any(map(_names_folders, projects)),
    )


def words_in(text: str) -> frozenset[str]:
    return frozenset(map(sources.package_name, re.findall(r"[@\w][\w./@-]*", text)))


def json_with_comments(text: str, path: str) -> formats.Table:
    text = _JSON_EXTRAS.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    return formats.json_object(_LAST_COMMA.sub(lambda match: match[1] or "", text).strip(" ") or "{}", path)


class TypeScript(NamedTuple):
    extends: tuple[str, ...]
    """As written."""
    references: tuple[str, ...]
    aliases: tuple[Alias, ...]
    includes: tuple[str, ...]
    out: tuple[str, ...]
    names: tuple[str, ...]


def typescript(text: str, path: str) -> TypeScript:
    data, folder = json_with_comments(text.rstrip(), path), posixpath.dirname(path)

    def paths(*values: object) -> tuple[str, ...]:
        found = (resolve(folder, mentions.fixed_part(text)) for text in strings_in(list(values)))
        return tuple(path for path in found if path is not None)

    with formats.reading(path):
        options = data.get("compilerOptions") or {}
        base = options.get("baseUrl")
        table = (options.get("paths") or {}) | ({} if base is None else {"": ["*"]})
        aliases = [
            (name or "*", target)
            for name, targets in table.items()
            for written in strings_in(targets)
            if (target := resolve(folder, posixpath.join(base or "", written))) is not None
        ]
        return TypeScript(
            tuple(strings_in(data.get("extends"))),
            paths([reference["path"] for reference in data.get("references") or []]),
            tuple(aliases),
            paths(
                data.get("include", data.get("files", ".")),
                data.get("files"),
                options.get("typeRoots"),
                options.get("rootDirs"),
            ),
            paths(options.get("outDir"), options.get("declarationDir")),
            tuple(strings_in([options.get("jsxImportSource"), options.get("plugins")])),
        )


def extended(view: View, path: str) -> list[str]:
    """The tsconfig file, and all in the tree that it extends by a path."""
    chain = [path]
    for each in chain:
        for written in view.parsed(each, typescript).extends:
            base = resolve(posixpath.dirname(each), written) if written.startswith(".") else None
            files = (file for file in (base, f"{base}.json") if base and file and view.is_file(file))
            chain += [file for file in files if file not in chain]
    return chain


@query
def aliases(view: View, folder: str) -> tuple[Alias, ...]:
    """All that any tool may apply to the package in that folder."""
    found: list[Alias] = []
    for path in (join(above, name) for above in upwards(folder) for name in view.children(above)):
        name = posixpath.basename(path)
        if TYPESCRIPT.fullmatch(name) and view.is_file(path):
            found += [alias for each in extended(view, path) for alias in view.parsed(each, typescript).aliases]
        elif _ALIASING.fullmatch(name) and view.is_file(path):
            found += view.parsed(path, config).aliases
    return tuple(dict.fromkeys(found))


def alias_targets(table: tuple[Alias, ...], specifier: str) -> Iterator[str]:
    for name, target in table:
        start, star, end = name.partition("*")
        if star and specifier.startswith(start) and specifier.endswith(end):
            yield posixpath.normpath(target.replace("*", specifier[len(start) : len(specifier) - len(end)]))
        elif f"{specifier}/".startswith(f"{name.rstrip('/')}/"):
            yield posixpath.normpath(f"{target}/{specifier[len(name) :]}").lstrip("/")


def is_aliasing(path: str) -> bool:
    """Whether `aliases` reads the file."""
    return bool(_ALIASING.fullmatch(posixpath.basename(path)))


def _alias(folder: str, key: str, strings: str) -> Alias | None:
    name = re.sub(r"\(\.[*+]\??\)", "*", key.strip("\"'`/")).lstrip("^").rstrip("$").replace("\\", "")
    written = "/".join(string[1:-1] for string in re.findall(_STRING, strings)).replace("$1", "*").lstrip("/")
    target = resolve(folder, written)
    is_plain = re.fullmatch(r"[\w@~#$./-]*+\*?[\w./-]*", name) and "$" not in written and name != "replacement"
    return (name, target) if is_plain and target is not None else None


def _cut(text: str, keys: str) -> tuple[list[str], str]:
    """The values of those keys, and the text without them."""
    values, kept, position = [], [], 0
    for key in re.finditer(rf"""(?<![\w-])(?:{keys})["']?\s*:\s*""", text):
        if key.start() < position:
            continue
        depth, end = 0, len(text)
        for token in _TOKEN.finditer(text, key.end()):
            depth += (token[0] in "[{(") - (token[0] in "]})")
            if depth < 0 or (depth == 0 and token[0] == ","):
                end = token.start()
                break
        values.append(text[key.end() : end])
        kept.append(text[position : key.start()])
        position = end
    return values, "".join([*kept, text[position:]])


def _names_folders(projects: str) -> bool:
    """False for a list of projects that are all spelled out in place."""
    rest, count = re.sub(_STRING, "''", projects), 1
    while count:
        rest, count = re.subn(r"\{[^{}]*\}", "", rest)
    return bool(rest.strip("[], \t\n") or re.search(r"""\broot|extends["']?\s*:\s*["'`]""", projects))


def _listed(value: str) -> list[str]:
    rest = re.sub(rf"{_STRING}|\.\.\.(?:configDefaults\.|default)\w+", "", value).strip("[], \t\n")
    return [string[1:-1].removeprefix("./") for string in re.findall(_STRING, value)] + [""] * bool(rest)
