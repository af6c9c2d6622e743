"""The protocol of a pool's hosts."""

from typing import Annotated, Literal

from fastapi import Request
from pydantic import Field

from keyrun.admission.prices import Size
from keyrun.api.routes.workers import Claim, Instance, Seconds, awaited_claim
from keyrun.api.routing import Body, Routes, Sha256, Text, TheCaller, TheHub, shape
from keyrun.ci.values import Done
from keyrun.forge.runners import Release
from keyrun.model.plain import revive
from keyrun.model.results import Isolation
from keyrun.pools import admitting, claims, hosts, messages, secrets

routes = Routes("runner pools' hosts")

Line = Annotated[str, Field(max_length=1000)]


class HostEnrolment(Instance):
    name: Text
    identity: Text
    platform: Text
    cpus: int = Field(ge=1, le=65_536)
    memory: int = Field(ge=1, le=2**56)
    gpus: int = Field(ge=0, le=1024)


class HostCondition(Body):
    isolation: Isolation | None
    image: Sha256 | None
    nests: bool
    problem: Line | None


class HeldRunners(Instance):
    runners: list[Text] = Field(max_length=5000)
    condition: HostCondition
    is_draining: bool


class Processor(Body):
    processor: Literal["x64", "arm64"]


class Taken(Body):
    hint: str = Field(max_length=40, description="The run or job to look at first. It is not believed.")
    is_target: bool = False


class WantedSecret(Body):
    name: Text
    token: str = Field(max_length=20_000, description="The job's OIDC token.")


class RunnerNote(Body):
    phase: messages.Phase
    text: Line


class RunnerReport(shape(messages.Report)):  # type: ignore[misc]
    image: Sha256 | None
    ran_s: Seconds | None = None
    cache_s: Seconds
    upload_s: Seconds
    misses: int = Field(ge=0, le=2**56)
    restored_bytes: int = Field(ge=0, le=2**56)
    saved_bytes: int = Field(ge=0, le=2**56)


class RunnerEnding(Body):
    ending: messages.Ending
    why: Line
    report: RunnerReport
    notes: list[RunnerNote] = Field(max_length=messages.MAX_NOTES)


@routes("POST /pool-hosts", "host")
def enroll_host(hub: TheHub, caller: TheCaller, about: HostEnrolment) -> messages.Enrolled:
    size = Size(about.cpus, about.memory, about.gpus)
    return hosts.enroll(hub, caller, about.name, about.identity, about.platform, size, about.instance)


@routes("POST /pool-hosts/{host}/claim", "host")
async def claim_runner(request: Request, hub: TheHub, caller: TheCaller, host: Text, asked: Claim) -> messages.Claimed:
    """Waits up to `wait_s` for a runner to start."""
    nothing = messages.Claimed(None)
    return await awaited_claim(
        request, hub, asked.wait_s, lambda: claims.claim(hub, caller, host, asked.instance), nothing
    )


@routes("POST /pool-hosts/{host}/heartbeat", "host")
def host_heartbeat(hub: TheHub, caller: TheCaller, host: Text, held: HeldRunners) -> messages.Beat:
    condition = messages.Condition(**held.condition.model_dump())
    return hosts.heartbeat(hub, caller, host, held.instance, held.runners, condition, is_draining=held.is_draining)


@routes("POST /pool-runners/{runner}/program", "host")
def runner_program(hub: TheHub, caller: TheCaller, runner: Text, asked: Processor) -> Release:
    return admitting.program(hub, caller, runner, asked.processor)


@routes("POST /pool-runners/{runner}/registration", "host")
def register_runner(hub: TheHub, caller: TheCaller, runner: Text) -> messages.Registration:
    return admitting.register(hub, caller, runner)


@routes("POST /pool-runners/{runner}/admission", "host")
def admit_job(hub: TheHub, caller: TheCaller, runner: Text, taken: Taken) -> messages.Admission:
    return admitting.admit(hub, caller, runner, taken.hint, is_target=taken.is_target)


@routes("POST /pool-runners/{runner}/secret", "host")
def job_secret(hub: TheHub, caller: TheCaller, runner: Text, wanted: WantedSecret) -> messages.Secret:
    return secrets.secret_for(hub, caller, runner, wanted.name, wanted.token)


@routes("POST /pool-runners/{runner}/conclusion", "host")
def job_conclusion(hub: TheHub, caller: TheCaller, runner: Text) -> messages.Concluded:
    return admitting.conclusion(hub, caller, runner)


@routes("POST /pool-runners/{runner}/end", "host")
def end_runner(hub: TheHub, caller: TheCaller, runner: Text, said: RunnerEnding) -> Done:
    report, notes = (
        revive(messages.Report, said.report.model_dump()),
        [messages.Note(n.phase, n.text) for n in said.notes],
    )
    admitting.end(hub, caller, runner, said.ending, said.why, report, notes)
    return Done()
