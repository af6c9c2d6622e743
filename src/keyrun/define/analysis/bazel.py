"""A Bazel workspace: its inputs, its version of Bazel, and where its downloads come from."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from keyrun.define.analysis.formats import broken
from keyrun.define.analysis.inputs import FileSet, file_set, present, without
from keyrun.define.analysis.versions import pinned_version
from keyrun.define.analysis.view import View, query, resolve
from keyrun.define.tree import FOLDER_NAME
from keyrun.define.values import Invalid, repository_path
from keyrun.model.files import FILE, is_within, join

MARKERS = ("MODULE.bazel", "WORKSPACE", "WORKSPACE.bazel")

_MAJORS = range(4, 10)
"""Those that conda-forge has."""
_VERSION = re.compile(r"(\d{1,9})(?:\.(\d{1,9}))?(?:\.(\d{1,9}))?(?:\.[x*]|rc\d+|-pre.*)?")
_BUILD_FILES = ("BUILD", "BUILD.bazel")
_LOADED = (*_BUILD_FILES, *MARKERS, ".bzl", "WORKSPACE.bzlmod", "source.json", "MODULE.bazel.lock")
_SOURCES = (
    *(".c", ".cc", ".cpp", ".cxx", ".go", ".h", ".hpp", ".java", ".js", ".jsx", ".kt", ".md", ".proto", ".py", ".rs"),
    *(".scala", ".sh", ".ts", ".tsx"),
)
_TOKEN = re.compile(r"""#.*|"{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3}|"((?:\\.|[^"\\\n])*)"|'((?:\\.|[^'\\\n])*)'""")
_TEST = re.compile(r"^(?:\[?|\[\s+)\w*_test(?:s|_suite)?\((?:.*\)\]?\s*$|(?s:.*?)^[^\S\n]*\))", re.MULTILINE)
_HOST = re.compile(r"(?:https?|ssh|git)://(?:[^/@\s]*@)?([^/\s]+)|git@([^:\s]+):")
_PLAIN_HOST = re.compile(r"[a-z0-9-]+(?:\.[a-z0-9-]+)*(?::\d{1,5})?")
_TOOLS = {
    "gxx": re.compile(r"\b(?:cc|go|proto|rust)_(?:binary|library|test)\("),
    "python": re.compile(r"\bpy_(?:binary|test)\("),
    "git": re.compile(r"\b(?:git_override|(?:new_)?git_repository)\("),
}
_OWN_FETCHER = re.compile(r"\brepository_rule\(|\.(?:execute|readdir)\(|ctx\.read\(")
_RC_LINE = re.compile(r"\s*(import|try-import|common|always|build|test)(?:\s+|$)([^#]*)")


class Workspace(NamedTuple):
    marker: str
    inputs: FileSet
    toolchains: tuple[str, ...]
    """Empty if conda-forge has no such Bazel."""
    version: str
    downloads: str
    """Where from: "nowhere", "named" hosts alone, or "unknown" ones too."""
    hosts: tuple[str, ...]
    can_vendor: bool
    lock_is_off: bool


class Scan(NamedTuple):
    hosts: frozenset[str]
    outside: frozenset[str]
    file_names: frozenset[str]
    tools: frozenset[str]
    has_tests: bool
    may_read_sources: bool
    """While it fetches."""


@query
def workspace(view: View, written: str) -> Workspace:
    folder = repository_path(written)
    marker = next((name for name in MARKERS if view.is_file(join(folder, name))), None)
    if marker is None:
        raise Invalid(f'"{written}" holds no MODULE.bazel or WORKSPACE', "Set workdir to the workspace's folder.")
    scans = _scans(view, folder)
    rc_files: list[str] = []
    words = [word.strip("\"'") for word in _rc_words(view, folder, join(folder, ".bazelrc"), rc_files)]
    registries = _values(words, "--registry")
    hosts = {host for scan in scans.values() for host in scan.hosts} | {h for url in registries for h in _hosts(url)}
    is_module = marker == "MODULE.bazel" and "--noenable_bzlmod" not in words
    vendored = (resolve(folder, path.removeprefix("%workspace%/")) for path in _values(words, "--vendor_dir"))
    if any(path and view.is_folder(path) for path in vendored):
        downloads = "nowhere"
    elif not is_module or not registries or not all(map(_is_known_registry, registries)):
        downloads = "unknown"  # Bazel's own registry, and whatever its modules name
    else:
        # A server on a port of its own holds what it serves. Public ones redirect to hosts that no file names.
        downloads = "nowhere" if not hosts else "named" if all(":" in host for host in hosts) else "unknown"

    climbing = {path for scan in scans.values() for path in scan.outside}
    climbing |= {word.partition("%workspace%/")[2] or word.rpartition("=")[2] for word in words if "../" in word}
    outside = (present(view, path) if (path := resolve(folder, up)) else path for up in climbing)
    version = pinned_version(view, folder, (".bazelversion",), ("bazel",)) or ""
    numbers = [int(part) for part in match.groups() if part] if (match := _VERSION.fullmatch(version)) else []
    choices = "||".join(".".join(map(str, numbers[:kept])) for kept in range(len(numbers), 0, -1))
    is_newest = version in ("", "latest")
    tools = sorted({tool for scan in scans.values() for tool in scan.tools})
    is_supplied = is_newest or (numbers and numbers[0] in _MAJORS)
    return Workspace(
        marker,
        file_set(view, [folder, *rc_files, *(path for path in outside if path is not None)]),
        ("bazel" if is_newest else f"bazel@{choices}", *tools) if is_supplied else (),
        version,
        downloads,
        tuple(sorted(filter(_PLAIN_HOST.fullmatch, hosts))),
        is_module and (is_newest or numbers >= [7, 4]),
        _values(words, "--lockfile_mode")[-1:] == ["off"],
    )


@query
def fetch_inputs(view: View, written: str) -> FileSet:
    """With empty source files: globs find them, and an edit fetches nothing. Those that a rule names stay whole."""
    folder = repository_path(written)
    scans = _scans(view, folder).items()
    if any(scan.may_read_sources for _, scan in scans):  # what it made of an empty file would be vendored
        return workspace(view, written).inputs
    named = {name for path, scan in scans if posixpath.basename(path) not in _BUILD_FILES for name in scan.file_names}
    files = (path for path, mode in view.files(folder).items() if mode == FILE and not is_within(path, FOLDER_NAME))
    emptied = {path: "" for path in files if path.endswith(_SOURCES) and posixpath.basename(path) not in named}
    whole = (path for path in workspace(view, written).inputs.paths if path not in emptied)
    return FileSet(
        tuple(sorted(p for path in whole for p in without(view, path, emptied))), tuple(sorted(emptied.items()))
    )


@query
def has_tests(view: View, folder: str) -> bool:
    """Of its own: `//...` does not enter another workspace or an ignored folder."""
    ignored = view.text(path).split("\n") if view.is_file(path := join(folder, ".bazelignore")) else []
    apart = {join(folder, line.strip().rstrip("/")) for line in ignored if line.strip()}
    scans = _scans(view, folder)
    apart |= {posixpath.dirname(path) for path in scans if posixpath.basename(path) in MARKERS} - {folder}
    tested = (path for path, scan in scans.items() if scan.has_tests and posixpath.basename(path) in _BUILD_FILES)
    return any(not any(is_within(path, other) for other in apart) for path in tested)


def scan(text: str) -> tuple[Any, ...]:
    strings = [match[1] or match[2] or "" for match in _TOKEN.finditer(text)]
    code = _TOKEN.sub(lambda match: '"manual"' if match[0][1:-1] == "manual" else '""' * (match[0][0] != "#"), text)
    names = (re.split(r"[/:]", string)[-1] for string in strings if string.endswith(_SOURCES))
    return (
        frozenset(host for string in strings for host in _hosts(string)),
        frozenset(string for string in strings if string == ".." or string.startswith("../")),
        frozenset(names),
        frozenset(tool for tool, pattern in _TOOLS.items() if pattern.search(code)),
        any('"manual"' not in call for call in _TEST.findall(code)),
        bool(_OWN_FETCHER.search(code)),
    )


@query
def _scans(view: View, folder: str) -> dict[str, Scan]:
    scans = {path: Scan(*found) for path, found in view.scanned_below(folder, _LOADED, scan).items()}
    # Only the workspace's own files give paths from its root, and a BUILD file downloads nothing.
    for path, found in scans.items():
        above, name = posixpath.split(path)
        outside = found.outside if above == folder else frozenset()
        scans[path] = found._replace(outside=outside, hosts=frozenset() if name in _BUILD_FILES else found.hosts)
    return scans


def _hosts(text: str) -> list[str]:
    return [(match[1] or match[2]).lower()] if (match := _HOST.match(text)) else []


def _is_known_registry(url: str) -> bool:
    return bool(_hosts(url)) or url.startswith(("file://%workspace%", "file:///%workspace%"))


def _values(words: list[str], flag: str) -> list[str]:
    pairs = ((word.partition("="), after) for word, after in zip(words, [*words[1:], ""], strict=False))
    return [value.strip("\"'") if equals else after for (name, equals, value), after in pairs if name == flag]


def _rc_words(view: View, folder: str, path: str, read: list[str]) -> Iterator[str]:
    """The options that apply without --config. Adds the files to `read`."""
    if path in read or not view.is_file(path):
        return
    read.append(path)
    earlier = ""
    for number, line in enumerate(view.text(path).split("\n"), 1):
        if line.endswith("\\"):
            earlier += line[:-1]
            continue
        match, earlier = _RC_LINE.match(earlier + line), ""
        if not match:
            continue
        words = match[2].split()
        if not match[1].endswith("import"):
            yield from words
        elif not words:
            raise broken(path, f"{match[1]} names no file", number)
        elif imported := resolve(folder, words[0].strip("\"'").removeprefix("%workspace%/")):
            yield from _rc_words(view, folder, imported, read)
