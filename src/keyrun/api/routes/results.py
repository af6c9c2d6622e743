"""What became of tasks: explanations, failures, logs, outputs and provenance."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated

import anyio
from fastapi import Query
from starlette.responses import Response, StreamingResponse

from keyrun.api.routing import BYTES, About, DigestList, Number, ObjectList, Routes, Text, TheCaller, TheHub
from keyrun.ci import holdings, logs, provenance, questions, runs
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo
from keyrun.ci.values import OutputTree, Provenance, ServerFailures
from keyrun.local.explain import Explanation
from keyrun.local.failures import FailedLog
from keyrun.local.logs import PAGE_SIZE, Lines, LogPage
from keyrun.local.tests import Order, Tests
from keyrun.model.ids import Key
from keyrun.model.trust import Origin
from keyrun.remote.messages import Digests, LentResults, Sandboxed

routes = Routes("results")

_NEVER_A_PAGE = {"X-Content-Type-Options": "nosniff", "X-Accel-Buffering": "no"}
_FOLLOW_S = 0.25


@routes("GET /explanation", "read")
def explain(hub: TheHub, caller: TheCaller, which: About, task: Text) -> Explanation:
    return questions.explanation(hub, caller, which, task)


@routes("GET /failures", "read")
def failures(hub: TheHub, caller: TheCaller, which: About) -> ServerFailures:
    return questions.all_failures(hub, caller, which)


@routes("GET /log", "read")
def log_page(
    hub: TheHub,
    caller: TheCaller,
    which: About,
    task: Text,
    lines: Text = ":",
    size: Annotated[int, Query(ge=1, le=PAGE_SIZE)] = PAGE_SIZE,
) -> LogPage:
    return logs.page(hub, questions.run_with(hub, caller, which, task), task, Lines.parse(lines), size)


@routes("GET /log/failed", "read")
def failed_log(hub: TheHub, caller: TheCaller, which: About, task: Text) -> FailedLog:
    return questions.failed_log(hub, caller, which, task)


@routes("GET /log/raw", "read", gives=BYTES)
def raw_log(
    hub: TheHub, caller: TheCaller, which: About, task: Text, lines: Text = ":", follow: bool = False
) -> Response:
    """Byte for byte. With `follow`, it goes on until the task has ended."""
    run = questions.run_with(hub, caller, which, task)
    if follow and logs.is_to_come(hub, run, task):
        return StreamingResponse(_paced(hub, logs.followed(hub, run, task)), headers=_NEVER_A_PAGE, media_type=BYTES)
    return StreamingResponse(logs.so_far(hub, run, task, Lines.parse(lines)), headers=_NEVER_A_PAGE, media_type=BYTES)


async def _paced(hub: Hub, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    while (piece := await anyio.to_thread.run_sync(lambda: next(pieces, None))) is not None:
        if piece:
            yield piece
        else:
            await anyio.sleep(_FOLLOW_S)


@routes("GET /tests", "read")
def list_tests(
    hub: TheHub, caller: TheCaller, which: About, flaky: bool = False, sort: Order = "name", limit: Number | None = None
) -> Tests:
    return questions.tests_of(hub, caller, which, flaky=flaky, order=sort, limit=limit)


@routes("GET /provenance", "read")
def verify_provenance(hub: TheHub, caller: TheCaller, which: About, task: Text) -> Provenance:
    return provenance.provenance(hub, caller, which, task)


@routes("GET /outputs", "read")
def output_tree(hub: TheHub, caller: TheCaller, which: About, task: Text) -> OutputTree:
    """`tree` names a blob that lists the files, each of which is a blob."""
    return questions.output_tree(hub, caller, which, task)


@routes("POST /runs/{run}/blobs", "read", gives=BYTES)
def run_blobs(hub: TheHub, caller: TheCaller, run: Text, wanted: DigestList) -> Response:
    """Each is a line of `DIGEST SIZE`, and then its bytes. Those that the run could not read are left out."""
    return StreamingResponse(
        questions.blobs_of(hub, caller, runs.find_run(hub, caller, run), wanted.digests), media_type=BYTES
    )


@routes("POST /results/lookup", "read")
def look_up(hub: TheHub, caller: TheCaller, keys: DigestList, repo: Text | None = None) -> LentResults:
    """Protected and shared passes, by key."""
    return provenance.lend(hub, find_repo(hub, caller, repo), list(map(Key, keys.digests)))


@routes("POST /results/blobs", "read", gives=BYTES)
def result_blobs(hub: TheHub, caller: TheCaller, wanted: DigestList, repo: Text | None = None) -> Response:
    reader = Origin(find_repo(hub, caller, repo).name, "shared")
    return StreamingResponse(holdings.send(hub, holdings.readable(hub, reader, wanted.digests)), media_type=BYTES)


@routes("GET /sandbox", "run")
def sandbox(hub: TheHub, caller: TheCaller, which: About, task: Text) -> Sandboxed:
    """With the three routes below it, all that `keyrun repro` needs."""
    return questions.sandbox(hub, caller, which, task)[0]


@routes("GET /sandbox/objects", "run")
def sandbox_objects(hub: TheHub, caller: TheCaller, which: About, task: Text) -> Digests:
    return Digests(list(questions.sandbox(hub, caller, which, task)[1].objects))


@routes("POST /sandbox/pack", "run", gives=BYTES)
def sandbox_pack(hub: TheHub, caller: TheCaller, which: About, task: Text, wanted: ObjectList) -> Response:
    return Response(questions.sandbox(hub, caller, which, task)[1].pack(wanted.digests), media_type=BYTES)


@routes("POST /sandbox/blobs", "run", gives=BYTES)
def sandbox_blobs(hub: TheHub, caller: TheCaller, which: About, task: Text, wanted: DigestList) -> Response:
    return StreamingResponse(questions.sandbox(hub, caller, which, task)[1].blobs(wanted.digests), media_type=BYTES)
