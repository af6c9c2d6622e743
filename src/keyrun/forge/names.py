"""The forges and CI systems that keyrun knows. Their files' names are enough, so no client is imported for this."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from keyrun.forge import kinds
from keyrun.forge.queues import systems


def _modules_in(folders: Iterable[str]) -> tuple[str, ...]:
    files = (name for folder in folders for name in os.listdir(folder))
    return tuple(sorted(name.removesuffix(".py") for name in files if name.endswith(".py") and name[0].isalpha()))


FORGES, SYSTEMS = _modules_in(kinds.__path__), _modules_in(systems.__path__)
SOURCES = (*FORGES, "git")

if TYPE_CHECKING:
    ForgeKind = str
    SourceKind = str
    System = str
else:  # so that requests are checked against them, and schemas list them
    ForgeKind, SourceKind, System = Literal[FORGES], Literal[SOURCES], Literal[SYSTEMS]
