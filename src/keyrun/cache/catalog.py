"""What a file in `protocols` declares, and all that have been declared."""

import pkgutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from keyrun.cache import protocols
from keyrun.model.errors import KeyrunError
from keyrun.model.plain import plain_error

if TYPE_CHECKING:
    from keyrun.cache.calls import Call
    from keyrun.cache.core import Cache
    from keyrun.cache.gateway.wiring import Wire


def as_json(error: KeyrunError, status: int) -> object:
    return plain_error(error)


def as_text(error: KeyrunError, status: int) -> object:
    """For clients that show a body to their user only if it is text."""
    return f"{error.message}\n"


class Route(NamedTuple):
    prefix: str
    """/cache/NAME/, or /NAME/ for clients that cannot be given a path."""
    serve: Callable[["Call", "Cache", str], Awaitable[None]]
    """It gets the rest of the path."""
    refusal: Callable[[KeyrunError, int], object] = as_json
    """The body for an error and its status. Anything but a string is sent as JSON."""
    has_links: bool = False
    """Its answers hold the server's own address."""


class Protocol(NamedTuple):
    name: str
    """Stored with each entry."""
    routes: Sequence[Route] = ()
    tools: Sequence["Wire"] = ()
    """Each is named after a tool, and gives the variables that point it at a gateway."""
    wires_pools: bool = False
    """Those variables hold in a pool's sandbox too."""
    headers: str = ""
    """A pattern of the headers that may be kept with an entry."""
    named_by_content: tuple[str, ...] = ()
    """The folders whose keys are the SHA-256 of their bytes."""
    is_unchanging: bool = False
    """A key keeps its first bytes."""
    is_download: bool = False
    """Its entries come from an upstream, and no client writes them."""


@cache
def declared() -> Mapping[str, Protocol]:
    modules = (import_module(f"{protocols.__name__}.{each.name}") for each in pkgutil.iter_modules(protocols.__path__))
    return {protocol.name: protocol for module in modules for protocol in module.PROTOCOLS}


def protocol_named(name: str) -> Protocol:
    """An upload's pieces have a name, and nothing else."""
    return declared().get(name) or Protocol(name)


@cache
def build_protocols() -> tuple[str, ...]:
    return tuple(sorted(name for name, protocol in declared().items() if not protocol.is_download))


def build_tools() -> dict[str, "Wire"]:
    return dict(sorted({wire.__name__: wire for each in declared().values() for wire in each.tools}.items()))
