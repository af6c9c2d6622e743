"""What a file in `kinds` declares."""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import NamedTuple

from keyrun.forge import kinds, webhooks
from keyrun.forge.github_app import App
from keyrun.forge.http import Connection
from keyrun.forge.names import FORGES, ForgeKind
from keyrun.forge.protocol import Event, Forge


class Webhooks(NamedTuple):
    """The defaults read GitHub's form, which a plain git remote's may have too."""

    is_signed: Callable[[str, bytes, Mapping[str, str]], bool] = webhooks.is_signed
    parse: Callable[[bytes, Mapping[str, str]], Event | None] = webhooks.parse


class Kind(NamedTuple):
    title: str
    api_url_of: Callable[[str], str]
    """From the address of its pages."""
    open: Callable[[str, str, str], Forge]
    """From the API's address, OWNER/NAME and a token."""
    is_at: Callable[[Connection], bool]
    """Asks a site, with no credential. The first in the alphabet to say yes is taken."""
    is_hosted: Callable[[str], bool] = lambda host: False
    """Whether a host's name is enough to tell."""
    open_as_app: Callable[[str, str, App], Forge] | None = None
    merge_queue: re.Pattern[str] | None = None
    """The names of its merge queue's branches, with the groups `target` and `number`."""
    webhooks: Webhooks = Webhooks()


def kind_named(name: ForgeKind) -> Kind:
    kind: Kind = import_module(f"{kinds.__name__}.{name}").KIND
    return kind


def declared() -> dict[ForgeKind, Kind]:
    return {name: kind_named(name) for name in FORGES}
