"""What a stored execution showed."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from keyrun.diagnose import sameness
from keyrun.diagnose.findings import Findings
from keyrun.diagnose.scan import MAX_LINE
from keyrun.diagnose.sources import Sources
from keyrun.execute.findings import sources_of, stored_findings
from keyrun.local.session import Session
from keyrun.model.errors import MachineError
from keyrun.model.results import Execution
from keyrun.plan.manifest import Manifest
from keyrun.store.blobs import BadBlob


def tries_of(session: Session, execution: Execution | None) -> list[Findings]:
    """Empty if they have been evicted."""

    def sources() -> Sources:
        with suppress(MachineError):
            manifest = Manifest.decode(session.store.blobs.read(execution.key if execution else ""))
            return sources_of(
                session.sources.expand(manifest.inputs), session.sources.contents, manifest.recipe.workdir
            )
        return Sources((), "", lambda _: b"")

    with suppress(BadBlob):
        if execution:
            return stored_findings(session.store.blobs, execution, sources)
    return []


def last_failure(session: Session, execution: Execution | None) -> Findings | None:
    return next((each for each in reversed(tries_of(session, execution)) if not each.passed), None)


def details_of(session: Session, execution: Execution) -> dict[str, Counter[str]]:
    def lines() -> Iterator[bytes]:
        rest = b""
        for chunk in session.store.blobs.chunks(execution.log):
            *whole, rest = (rest[:MAX_LINE] + chunk).split(b"\n")
            yield from whole
        yield rest

    with suppress(BadBlob):
        if failure := last_failure(session, execution):
            return sameness.details(failure, lines())
    return {}


def is_same_ending(one: Execution, other: Execution) -> bool:
    return (one.failure_kind, one.message) == (other.failure_kind, other.message)
