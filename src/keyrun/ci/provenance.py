"""`keyrun provenance verify`, and lending results to laptops."""

import json
from collections.abc import Sequence
from contextlib import suppress

from keyrun.auth.roles import Caller
from keyrun.ci.hub import Hub
from keyrun.ci.questions import about, run_with
from keyrun.ci.rows import WORKERS, Repo, Worker
from keyrun.ci.runs import Which
from keyrun.ci.values import Provenance
from keyrun.local.history import execution_of, find_task, never_executed
from keyrun.model.ids import Key
from keyrun.model.trust import Origin
from keyrun.remote.messages import Lent, LentResults
from keyrun.signing.dsse import verify
from keyrun.signing.statement import attests
from keyrun.store.blobs import BadBlob
from keyrun.store.results import Results


def provenance(hub: Hub, caller: Caller, which: Which, name: str) -> Provenance:
    run = run_with(hub, caller, which, name)
    with about(hub, run) as session:
        record, task = find_task(session, name, run.id)
        execution = execution_of(session, task)
    if execution is None:
        raise never_executed(record, task, "provenance")
    origin, worker, revoked = made_by(hub, execution.id)
    key, envelope, signed = worker.keys[origin.tier], b"null", None
    with suppress(BadBlob, ValueError):
        envelope = hub.blobs.read(execution.envelope or "")
        signed = verify(envelope, bytes.fromhex(key))
    problems = [] if signed and attests(signed, execution, origin) else ["its signature does not hold for its record"]
    problems += ["it was signed for another key"] * (execution.key != task.key)
    problems += [f"it has been revoked: {revoked}"] * bool(revoked)
    return Provenance(run.id, name, not problems, problems, origin.tier, worker.name, key, json.loads(envelope), signed)


def made_by(hub: Hub, execution: str) -> tuple[Origin, Worker, str | None]:
    """With why it was revoked, if it was."""
    query = "SELECT repository, tier, scope, worker, revoked FROM executions WHERE id = ?"
    ((*origin, worker, revoked),) = hub.db.execute(query, (execution,))
    return Origin(*origin), WORKERS.get(hub.db, worker), revoked


def lend(hub: Hub, repo: Repo, keys: Sequence[Key]) -> LentResults:
    results, lent = Results(hub.db, hub.blobs, Origin(repo.name, "shared")), []
    for result in results.look_up(keys).values():
        if execution := results.execution(result.execution):
            origin, worker, _ = made_by(hub, execution.id)
            lent.append(Lent(execution, origin, result.flaky, worker.keys[origin.tier]))
    return LentResults(lent)
