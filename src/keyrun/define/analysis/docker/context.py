"""The files of a build context that a source takes, by Docker's rules for wildcards and .dockerignore."""

import posixpath
import re
from typing import NamedTuple

from keyrun.define.analysis.formats import broken
from keyrun.define.analysis.inputs import present, upwards, without
from keyrun.define.analysis.view import View, query
from keyrun.define.tree import FOLDER_NAME
from keyrun.model.files import SUBMODULE, is_within, join, parents

_TOKEN = re.compile(r"\*\*/?|\\.|\[\^?(?:\\.|[^\]\\])+\]|.", re.DOTALL)
_IN_CLASS = re.compile(r"\\.|[\[&|~]|(?<=-)(?<!\\-)-")
_WILDCARD = re.compile(r"[*?\[\\]")

Rules = tuple[tuple[re.Pattern[str], bool], ...]
"""Each pattern, and whether it ignores what it matches."""


class Taken(NamedTuple):
    paths: tuple[str, ...]
    stand_ins: tuple[str, ...]
    """Ignored files that must exist, though empty, since Docker copies the folders that hold nothing else."""


def ignore_file(view: View, file: str, context: str) -> str | None:
    names = [".dockerignore", ".containerignore"][:: -1 if "Containerfile" in posixpath.basename(file) else 1]
    return next(filter(view.is_file, [file + names[0], file + names[1], *(join(context, n) for n in names)]), None)


def ignore_rules(text: str, path: str) -> Rules:
    rules = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.startswith("#"):
            written = line.strip().removeprefix("!").strip()
            if not written or (pattern := _compiled(posixpath.normpath(written).lstrip("/"))) is None:
                raise broken(path, f'"{line.strip()[:100]}" is not a pattern', number)
            rules.append((pattern, not line.strip().startswith("!")))
    return tuple(rules)


def is_ignored(rules: Rules, path: str) -> bool:
    """The last pattern that matches the path, or a folder above it, decides."""
    candidates = [path, *parents(path)]
    return next((ignores for pattern, ignores in reversed(rules) if any(map(pattern.fullmatch, candidates))), False)


def has_wildcard(source: str) -> bool:
    return bool(_WILDCARD.search(source))


@query
def taken(view: View, context: str, ignore: str | None, source: str) -> Taken:
    rules = view.parsed(ignore, ignore_rules) if ignore else ()
    start = len(context) + bool(context)
    paths: list[str] = []
    stand_ins: dict[str, str] = {}
    for root in _matches(view, context, posixpath.normpath(f"/{source}").lstrip("/")):
        modes = (view.files(root) if view.is_folder(root) else {root: view.mode(root)}) if rules else {}
        ignored = {path for path in modes if is_ignored(rules, path[start:]) and not is_within(path, FOLDER_NAME)}
        if not all(ignores for _, ignores in rules):  # an exception may reach into a submodule
            ignored = {path for path in ignored if modes[path] != SUBMODULE}
        filled = {folder for path in modes.keys() - ignored for folder in upwards(path)}
        for path in sorted(ignored):
            folders = (folder for folder in parents(path) if is_within(folder, root) and folder not in filled)
            if empty := next((f for f in folders if f != context and not is_ignored(rules, f[start:])), None):
                stand_ins.setdefault(empty, path)
        if root not in ignored:
            paths += without(view, root, ignored)
    return Taken(tuple(paths), tuple(stand_ins.values()))


def _matches(view: View, context: str, source: str) -> list[str]:
    whole = join(context, source) if source else context
    found = [path] if (path := present(view, whole) if whole else "") is not None else []
    # In a source, `**` within a name is a plain `*`, and with --parents it crosses folders.
    if has_wildcard(source) and (pattern := _compiled(source, anywhere=True)):
        fixed = posixpath.dirname(_WILDCARD.split(source)[0])
        folder = join(context, fixed) if fixed else context
        below = {above for path in view.files(folder) for above in upwards(path) if is_within(above, folder)}
        start = len(context) + bool(context)
        found += sorted(path for path in below - {context} if pattern.fullmatch(path[start:]))
        # What lies behind a link or in a submodule cannot be listed here, so all of it is taken.
        depth = join(context, source).count("/")
        found += sorted(path for path in view.files(folder) if path.count("/") < depth and present(view, f"{path}/_"))
    return [path for path in found if not is_within(path, FOLDER_NAME)]


def _compiled(pattern: str, *, anywhere: bool = False) -> re.Pattern[str] | None:
    parts = []
    for token in _TOKEN.finditer(pattern):
        if token[0] in ("[", "\\"):
            return None
        if token[0].startswith("**"):
            is_open = token.end() == len(pattern) or (token[0] == "**" and (anywhere or not token.start()))
            parts.append(".*" if is_open else "(?:.*/)?")
        elif token[0].startswith("["):
            parts.append(f"[{_IN_CLASS.sub(lambda match: re.escape(match[0][-1]), token[0][1:-1])}]")
        else:
            parts.append({"*": "[^/]*", "?": "[^/]"}.get(token[0]) or re.escape(token[0][-1]))
    try:
        return re.compile("".join(parts), re.DOTALL)
    except re.error:
        return None
