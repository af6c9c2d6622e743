"""What the routes of one task work with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from keyrun.egress.addresses import PROXY, origin_of
from keyrun.egress.defaults import Defaults
from keyrun.egress.messages import Unavailable
from keyrun.egress.pins import Pins
from keyrun.egress.upstream import Upstream
from keyrun.egress.verifier import Verifier
from keyrun.store.downloads import Downloads


class Context(NamedTuple):
    upstream: Upstream
    verifier: Verifier
    downloads: Downloads
    pins: Pins
    defaults: Callable[[], Defaults]
    base: str = PROXY
    """Where pages say that their files are."""
    is_mirror: bool = False
    """For clients whose lockfiles are not known."""


def no_upstream(setting: str, client: str) -> Unavailable:
    problem = f"this machine sets no {setting}, and the task has no {client} to ask for the usual one"
    return Unavailable(f"{problem}; set it, or add that client to the task's toolchains")


@contextmanager
def reading(url: str) -> Iterator[None]:
    """Around the parsing of a page, which may be a captive portal's."""
    try:
        yield
    # html.parser refuses some markup with an AssertionError.
    except (AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Unavailable(f"{origin_of(url)} sent a page that is not what a registry sends") from None
