"""How a service or a hook starts this very keyrun."""

import os
import sys

import keyrun

COMMAND = (sys.executable, "-P", "-m", "keyrun")

_PACKAGES = os.path.dirname(os.path.dirname(os.path.abspath(keyrun.__file__)))


def folders() -> list[str]:
    """All that it is loaded from, with the links on the way."""
    found, program = {sys.prefix, sys.base_prefix, _PACKAGES}, sys.executable
    while os.path.islink(program):
        program = os.path.normpath(os.path.join(os.path.dirname(program), os.readlink(program)))
        found.add(os.path.dirname(os.path.dirname(program)))
    return sorted(folder for folder in found if not any(folder.startswith(f"{other}/") for other in found))


def search_path() -> str | None:
    """Another user's Python would not look into `pip install --user`'s folder."""
    return _PACKAGES if sys.prefix == sys.base_prefix and not _PACKAGES.startswith(f"{sys.prefix}/") else None
