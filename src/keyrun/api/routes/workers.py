"""The workers' protocol."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

import anyio
from fastapi import Query, Request
from pydantic import Field
from starlette.responses import Response, StreamingResponse

from keyrun.admission.prices import Size
from keyrun.api.routing import BYTES, Body, DigestList, ObjectList, Routes, Sha256, Text, TheCaller, TheHub, shape
from keyrun.ci import accepting, claims, holdings, leases, supplies, workers
from keyrun.ci.hub import Hub
from keyrun.ci.values import Done
from keyrun.model.environment import ANY_GPU, GPU_KIND
from keyrun.model.plain import revive
from keyrun.model.results import Execution, Isolation
from keyrun.model.trust import Origin
from keyrun.remote.messages import Claimed, Digests, Enrolled, Heartbeat, Started, VmState

T = TypeVar("T")

routes = Routes("workers")

_LOOK_S, _ASK_S = 0.25, 2
"""How often a waiting claim looks for another server's change to the queue, and how often it tries regardless."""

Seconds = Annotated[float, Field(ge=0, le=1e9)]
Moment = Annotated[float, Field(ge=0, le=1e11)]


class Instance(Body):
    instance: Text


class Enrolment(Instance):
    name: Text
    platform: Text
    host: Text
    cpus: int = Field(ge=1, le=65_536)
    memory: int = Field(ge=1, le=2**56)
    gpus: int = Field(ge=0, le=1024)
    runs_open: bool | None = None
    isolation: Isolation = "namespaces"
    gpu: str = Field(default="", pattern=f"^(|{ANY_GPU}|{GPU_KIND})$")
    passes_gpus: bool = False
    is_canary: bool = False
    keys: dict[Literal["untrusted", "shared", "protected"], Sha256]


class Claim(Instance):
    wait_s: float = Field(default=0, ge=0, le=60)


class Booting(Body):
    image: Sha256 | None
    accelerator: Literal["kvm", "tcg"] | None
    nests: bool
    problem: str | None = Field(max_length=1000)


class Held(Body):
    leases: list[Text] = Field(max_length=5000)
    vm: Booting | None = None
    bad_images: list[Sha256] = Field(default=[], max_length=100)


class Executed(shape(Execution)):  # type: ignore[misc]
    """What is stored or shown as a date has bounds, since a worker can sign anything."""

    id: Text
    exit_code: int | None = Field(ge=-(2**31), lt=2**31)
    attempts: int = Field(ge=0, lt=2**31)
    started_at: Moment
    duration_s: Seconds
    cpu_s: Seconds
    peak_memory: int = Field(ge=0, le=2**56)
    expires_at: Moment | None
    isolation: Isolation = "namespaces"
    vm_image: Sha256 | None = None


class Result(Body):
    execution: Executed
    seconds: Seconds


class Found(Body):
    found: list[str] = Field(max_length=5000)
    seconds: Seconds


class Failure(Body):
    why: str = Field(max_length=2000)
    is_passing: bool
    lacks_blob: bool


@routes("POST /workers", "work")
def enroll(hub: TheHub, caller: TheCaller, about: Enrolment) -> Enrolled:
    size = Size(about.cpus, about.memory, about.gpus)
    offers = about.isolation, about.gpu, about.passes_gpus, about.is_canary
    machine = workers.Machine(about.name, about.platform, about.host, size, about.runs_open, about.instance, *offers)
    return workers.enroll(hub, caller, machine, {str(tier): key for tier, key in about.keys.items()})


@routes("POST /workers/{worker}/claim", "work")
async def claim(request: Request, hub: TheHub, caller: TheCaller, worker: Text, asked: Claim) -> Claimed:
    """Waits up to `wait_s` for a task."""
    return await awaited_claim(
        request, hub, asked.wait_s, lambda: claims.claim(hub, caller, worker, asked.instance), Claimed(None)
    )


async def awaited_claim(request: Request, hub: Hub, wait_s: float, claim: Callable[[], T], nothing: T) -> T:
    deadline, seen, asked_at = time.monotonic() + wait_s, None, 0.0
    while not await request.is_disconnected():
        news: asyncio.Event = request.app.state.news
        version = await anyio.to_thread.run_sync(hub.setting, "queue_version")
        if version != seen or time.monotonic() - asked_at > _ASK_S:
            seen, asked_at = version, time.monotonic()
            if (claimed := await anyio.to_thread.run_sync(claim)) != nothing:
                return claimed
        if time.monotonic() >= deadline or hub.stopping.is_set():
            break
        with suppress(TimeoutError):
            await asyncio.wait_for(news.wait(), _LOOK_S)
    return nothing


@routes("POST /workers/{worker}/heartbeat", "work")
def heartbeat(hub: TheHub, caller: TheCaller, worker: Text, held: Held) -> Heartbeat:
    known, state = workers.worker_of(hub, caller, worker), VmState(**held.vm.model_dump()) if held.vm else None
    stop = leases.heartbeat(hub, known, held.leases).stop
    return Heartbeat(stop, workers.note_vm_state(hub, known, state, held.bad_images))


@routes("POST /workers/{worker}/drain", "work")
def drain(hub: TheHub, caller: TheCaller, worker: Text, which: Instance) -> Done:
    workers.drain(hub, workers.worker_of(hub, caller, worker), which.instance)
    return Done()


@routes("GET /leases/{lease}/objects", "work")
def lease_objects(hub: TheHub, caller: TheCaller, lease: Text) -> Digests:
    return Digests(list(supplies.of_lease(hub, caller, lease).objects))


@routes("POST /leases/{lease}/pack", "work", gives=BYTES)
def lease_pack(hub: TheHub, caller: TheCaller, lease: Text, wanted: ObjectList) -> Response:
    return Response(supplies.of_lease(hub, caller, lease).pack(wanted.digests), media_type=BYTES)


@routes("POST /leases/{lease}/blobs", "work", gives=BYTES)
def lease_blobs(hub: TheHub, caller: TheCaller, lease: Text, wanted: DigestList) -> Response:
    return StreamingResponse(supplies.of_lease(hub, caller, lease).blobs(wanted.digests), media_type=BYTES)


@routes("POST /leases/{lease}/start", "work")
def start(hub: TheHub, caller: TheCaller, lease: Text) -> Started:
    return leases.start(hub, caller, lease)


@routes("POST /leases/{lease}/log", "work", takes=BYTES)
async def add_log(
    request: Request, hub: TheHub, caller: TheCaller, lease: Text, offset: Annotated[int, Query(ge=0)]
) -> Done:
    await anyio.to_thread.run_sync(leases.add_log, hub, caller, lease, offset, await request.body())
    return Done()


@routes("POST /leases/{lease}/missing", "work")
def missing_blobs(hub: TheHub, caller: TheCaller, lease: Text, offered: DigestList) -> Digests:
    return Digests(holdings.missing(hub, leases.held(hub, caller, lease)[1].origin, offered.digests))


@routes("PUT /leases/{lease}/upload", "work", takes=BYTES)
async def upload(request: Request, hub: TheHub, caller: TheCaller, lease: Text) -> Done:
    """Each blob is a line of `DIGEST SIZE`, and then its bytes."""
    _, job = await anyio.to_thread.run_sync(leases.held, hub, caller, lease)
    return await receive_blobs(request, hub, job.origin)


async def receive_blobs(request: Request, hub: Hub, origin: Origin) -> Done:
    with tempfile.TemporaryFile(dir=hub.scratch) as spool:
        async for chunk in request.stream():
            spool.write(chunk)
        spool.seek(0)
        await anyio.to_thread.run_sync(holdings.receive, hub, origin, spool)
    return Done()


@routes("POST /leases/{lease}/result", "work")
def report_result(hub: TheHub, caller: TheCaller, lease: Text, result: Result) -> Done:
    accepting.accept(hub, caller, lease, revive(Execution, result.model_dump()["execution"]), result.seconds)
    return Done()


@routes("POST /leases/{lease}/search", "work")
def report_search(hub: TheHub, caller: TheCaller, lease: Text, result: Found) -> Done:
    accepting.accept_search(hub, caller, lease, result.found, result.seconds)
    return Done()


@routes("POST /leases/{lease}/failure", "work")
def report_failure(hub: TheHub, caller: TheCaller, lease: Text, failure: Failure) -> Done:
    accepting.accept_failure(
        hub, caller, lease, failure.why, is_passing=failure.is_passing, lacks_blob=failure.lacks_blob
    )
    return Done()
