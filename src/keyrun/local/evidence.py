"""What a stored execution showed."""

from contextlib import suppress

from keyrun.diagnose.findings import Findings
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


def is_same_ending(one: Execution, other: Execution) -> bool:
    return (one.failure_kind, one.message) == (other.failure_kind, other.message)
