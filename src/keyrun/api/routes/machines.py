"""The only routes that a health key may call."""

from typing import Annotated

from pydantic import Field

from keyrun.api.routing import Body, Number, Routes, Text, TheCaller, TheHub
from keyrun.ci import machines
from keyrun.ci.values import Done
from keyrun.insights.health import MAX_RUNNERS, HealthKey, Heartbeat, JobReport, Platform
from keyrun.model.plain import revive

routes = Routes("machines")

Count = Annotated[int, Field(ge=0, lt=2**53)]
Load = Annotated[float, Field(ge=0, le=10**6)]
_LONGEST_JOB_S = 6 * 24 * 3600


class SentUse(Body):
    cores: Annotated[int, Field(ge=0, le=10**5)]
    load: Load
    memory_total: Count
    memory_available: Count
    swap_total: Count
    swap_used: Count
    swapped: Count
    disk_total: Count
    disk_free: Count


class SentRunner(Body):
    name: Text
    repo: Text | None = None
    memory_used: Count | None = None
    memory_cap: Count | None = None
    oom_kills: Count | None = None


class SentHeartbeat(Body):
    host: Text
    platform: Platform
    boot: Text
    installation: Text
    use: SentUse
    runners: list[SentRunner] = Field(max_length=MAX_RUNNERS)


class SentReport(Body):
    id: Text
    host: Text
    runner: Text
    repo: Text
    run: Count
    attempt: Number
    job: Text
    seconds: Annotated[float, Field(ge=0, le=_LONGEST_JOB_S)]
    peak_memory: Count | None
    memory_cap: Count | None
    oom_kills: Count | None
    swapped: Count
    peak_load: Load


@routes("GET /health/key", "report")
def health_key(hub: TheHub, caller: TheCaller, repo: Text | None = None) -> HealthKey:
    """Shows that a key is for health reports alone, and with `repo` as OWNER/NAME, that it may report on that."""
    if repo:
        machines.source_for(hub, caller, repo)
    return HealthKey(caller.id, caller.name)


@routes("POST /health/heartbeat", "report")
def machine_heartbeat(hub: TheHub, caller: TheCaller, sent: SentHeartbeat) -> Done:
    """Sizes are in bytes."""
    machines.take_heartbeat(hub, caller, revive(Heartbeat, sent.model_dump()))
    return Done()


@routes("POST /health/job", "report")
def job_report(hub: TheHub, caller: TheCaller, sent: SentReport) -> Done:
    """It replaces an earlier one with the same ID."""
    machines.take_report(hub, caller, revive(JobReport, sent.model_dump()))
    return Done()
