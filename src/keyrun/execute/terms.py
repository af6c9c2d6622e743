"""What one execution is given besides its manifest, and who follows it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from keyrun.model.results import Isolation
from keyrun.model.trust import LOCAL, Origin
from keyrun.signing.dsse import Signer


def _ignore(_: object) -> None: ...


@dataclass(frozen=True)
class Terms:
    origin: Origin = LOCAL
    signer: Signer | None = None
    """In place of this machine's own."""
    is_mixed_host: bool = False
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    masked: Sequence[str] = field(default=(), repr=False)
    """Also those secrets that its dependencies' outputs may hold."""
    cancel: threading.Event | None = None
    """In place of the executor's own."""
    on_failing_test: Callable[[str], None] = _ignore
    on_log: Callable[[bytes], None] = _ignore
    on_command: Callable[[bool], None] = _ignore
    """Told when a command starts and when it ends, which is what is metered."""
    isolation: Isolation | None = None
    """In place of this machine's own choice."""
