"""What a Python project asks to have installed, and the requirements files that list it."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from keyrun.define.analysis import formats
from keyrun.define.analysis.view import View, query, resolve
from keyrun.model.contract import WORKSPACE

_ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".zip")
_FILE_URL = re.compile(r"^(?:file:/*\$\{PROJECT_ROOT\}|\{root:uri\}|\{toxinidir\}|\{tox_root\}|file:(?://)?(?=\.))/?")
_PLACE = re.compile(r"(?:([\w.-]+)\s*(?:\[(.*?)\])?\s*@\s*)?(.*?)(?:#egg=([\w.-]+))?(?:\[(.*)\])?(?:\s*;\s*(.*))?")
_OPTION = re.compile(r"(-[a-z]|--[a-z-]+)[\s=]*(.*)")
_SHORT = {"--requirement": "-r", "--constraint": "-c", "--editable": "-e", "--find-links": "-f"}


class Need(NamedTuple):
    name: str
    """Canonical. Empty for an option, and for a path or address alone."""
    extras: tuple[str, ...] = ()
    versions: str = ""
    marker: str = ""
    url: str = ""
    options: str = ""
    path: str | None = None
    """In the repository: a project's folder, or what `url` or `options` names."""
    is_constraint: bool = False

    @property
    def is_project(self) -> bool:
        return self.path is not None and not self.url and not self.options

    def line(self) -> str:
        """As a requirements file has it."""
        named = self.name + (f"[{','.join(self.extras)}]" if self.extras and self.name else "")
        wanted = f"{named} @ {self.url}" if self.name and self.url else self.url or named + self.versions
        return " ".join(filter(None, [wanted, self.marker and f"; {self.marker}", self.options]))

    def only_if(self, marker: str) -> "Need":
        return self._replace(marker=both(self.marker, marker))

    def at(self, folder: str, relative: str) -> "Need":
        """The same, taken from a path."""
        path = resolve(folder, relative or ".")
        if path is None:
            return self._replace(url=f"file:{relative}")
        return self._replace(path=path, url=file_url(path) if path.endswith(_ARCHIVES) else "")


def canonical(name: str) -> str:
    return canonicalize_name(name)


def both(marker: str, other: str) -> str:
    return f"({marker}) and ({other})" if marker and other and marker != other else marker or other


def file_url(path: str) -> str:
    return f"file://{WORKSPACE}/{quote(path)}"


def need(text: str, folder: str) -> Need:
    """Paths are read from the folder. Raises ValueError."""
    text = text.strip().removeprefix("-e ").strip()
    match = _PLACE.fullmatch(text)
    place = match[3] if match else ""
    is_url = "://" in place or place.startswith("file:")
    is_path = place.startswith((".", "/", "{")) or "/" in place or place.endswith(_ARCHIVES)
    if match and (is_url or is_path):
        extras = tuple(sorted(canonical(extra) for extra in re.findall(r"[\w.-]+", match[2] or match[5] or "")))
        found = Need(canonical(match[1] or match[4] or ""), extras, marker=match[6] or "")
        if is_url and not _FILE_URL.match(place):
            return found._replace(url=place)
        return found.at(folder, unquote(_FILE_URL.sub("", place)))
    try:
        parsed = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f'"{text}" is not a requirement') from None
    extras = tuple(sorted(map(canonical, parsed.extras)))
    return Need(canonical(parsed.name), extras, str(parsed.specifier), str(parsed.marker or ""), parsed.url or "")


def needs(view: View, texts: object, path: str) -> tuple[Need, ...]:
    """From a list in the manifest at that path."""
    if not isinstance(texts, list | tuple):
        raise formats.broken(path, f"{texts!r} is not a list of requirements")
    found = []
    for text in texts:
        try:
            found.append(need(text, posixpath.dirname(path)))
        except ValueError as error:
            before, is_there, _ = view.text(path).partition(text)
            raise formats.broken(path, str(error), before.count("\n") + 1 if is_there else None) from None
    return tuple(found)


@query
def listed_in(view: View, path: str, folder: str) -> tuple[Need, ...]:
    """A requirements file with all that it includes, as pip reads it when started in the folder."""
    return tuple(listed(view, view.text(path), path, folder, (path,)))


def listed(view: View, text: str, path: str, folder: str, trail: tuple[str, ...] = ()) -> Iterator[Need]:
    here = posixpath.dirname(path)
    for number, line in _logical_lines(text):
        match = _OPTION.fullmatch(line)
        option, value = (_SHORT.get(match[1], match[1]), match[2].strip("'\"")) if match else ("", line)
        local = None if "://" in value else resolve(here, _FILE_URL.sub("", value))
        if option in ("-r", "-c") and "://" not in value:
            if local is None or not view.is_file(local):
                raise formats.broken(path, f'there is no file "{value}"', number if trail else None)
            if local not in trail:
                inner = listed(view, view.text(local), local, folder, (*trail, local))
                yield from (each._replace(is_constraint=each.is_constraint or option == "-c") for each in inner)
        elif option == "-f" and local is not None:
            yield Need("", options=f"--find-links {file_url(local)}", path=local)
        elif option not in ("", "-e"):
            yield Need("", options=line)
        else:
            wanted, *options = re.split(r"(?<!\s)\s+(?=--[a-z])", value if option else line)
            try:
                found = need(wanted if not option or re.search(r"[/@]|^\.", wanted) else f"./{wanted}", folder)
            except ValueError as error:
                raise formats.broken(path, str(error), number if trail else None) from None
            yield found if found.is_project else found._replace(options=" ".join(options))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    pending = ""
    for number, line in enumerate([*text.split("\n"), ""], 1):
        pending += re.sub(r"(?:^|\s)#.*", "", line).rstrip()
        if pending.endswith("\\"):
            pending = pending[:-1]
        elif pending:
            yield number, pending.strip()
            pending = ""
