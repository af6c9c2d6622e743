"""Image references, and the files that the image rules need."""

import re
from importlib import resources
from typing import NamedTuple

from keyrun.define.analysis.inputs import FileSet, file_set, present
from keyrun.define.analysis.view import View, query
from keyrun.define.values import repository_path

_REFERENCE = re.compile(
    r"(?:(?P<host>localhost(?::\d{1,5})?|[\w-]+(?:\.[\w-]+)+(?::\d{1,5})?|[\w-]+:\d{1,5})/)?"
    r"(?P<path>[a-z0-9][a-z0-9._/-]*)(?P<tag>:\w[\w.-]{0,127})?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)


class Base(NamedTuple):
    written: str
    source: str
    """As skopeo is given it."""
    host: str
    """Empty for a short name, which is left to skopeo."""
    is_pinned: bool
    is_loopback: bool
    is_self_hosted: bool
    """A registry on a port of its own serves its own layers. Public ones redirect to hosts that no file names."""
    platform: str


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def base(view: View, written: str, platform: str = "") -> Base:
    match = _REFERENCE.fullmatch(written)
    if match is None:
        return Base(written, "", "", False, False, False, platform)
    host = match["host"] or ""
    name, colon, port = host.partition(":")
    is_loopback = name in ("localhost", "127.0.0.1")
    if is_loopback:  # Go's clients never use a proxy for either spelling, but do for this one
        host = f"Localhost{colon}{port}"
    # skopeo refuses a tag beside a digest.
    source = f"{host}{'/' * bool(host)}{match['path']}{match['digest'] or match['tag'] or ''}"
    return Base(written, source, host.lower(), bool(match["digest"]), is_loopback, bool(port), platform)


@query
def sources(view: View, written: tuple[str, ...]) -> FileSet:
    """Those that the tree lacks must come from a dependency."""
    found = (path and present(view, path) for path in map(repository_path, written))
    return file_set(view, (path for path in found if path is not None))


def program(view: View, name: str) -> FileSet:
    text = resources.files("keyrun.define.programs").joinpath(name).read_text(encoding="utf-8")
    return FileSet((), ((f".keyrun/programs/{name}", text),))
