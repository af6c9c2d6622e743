"""Runner pools, their jobs and their incidents."""

from typing import Annotated, Any

from fastapi import Query
from pydantic import AfterValidator, Field

from keyrun.admission.lanes import Lane
from keyrun.api.routes.admin import Credential, Patterns
from keyrun.api.routing import Body, Number, Offset, RepoName, Routes, Text, TheCaller, TheHub, Url
from keyrun.egress.addresses import LISTED_HOST
from keyrun.forge.queues.protocol import System
from keyrun.model.results import Isolation
from keyrun.model.units import GIB, TIB
from keyrun.pools import incidents, job_records, managing, overview, values
from keyrun.pools.labels import Machine, check_size_name

routes = Routes("runner pools")

PoolName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}$")]
Vcpus = Annotated[int, Field(ge=0, le=1_000_000)]


class NewSize(Body):
    name: Annotated[str, Field(max_length=40), AfterValidator(check_size_name)]
    cpus: int = Field(ge=1, le=255)
    memory: int = Field(ge=GIB // 4, le=4 * TIB)
    gpus: int = Field(default=0, ge=0, le=64)
    kvm: bool = False


class LaneChanges(Body):
    floor: Vcpus = 1
    cap: Vcpus | None = None


class PoolChanges(Body):
    """What is left out stays as it is. A list replaces the old one."""

    repositories: Annotated[list[RepoName], Field(max_length=1000)] | None = None
    sizes: Annotated[list[NewSize], Field(min_length=1, max_length=50)] | None = None
    isolation: Isolation | None = None
    is_trusted: bool | None = None
    allowed_hosts: (
        Annotated[list[Annotated[str, Field(max_length=260, pattern=rf"^(\*|{LISTED_HOST})$")]], Field(max_length=1000)]
        | None
    ) = None
    lanes: dict[Lane, LaneChanges] | None = None
    agent_accounts: Patterns | None = None
    agent_branches: Patterns | None = None
    spares: Annotated[int, Field(ge=0, le=1000)] | None = None
    overcommit: Annotated[float, Field(ge=0.1, le=16)] | None = None
    overflow: Annotated[str, Field(pattern=r"^[a-z0-9_-]{0,40}$", description="Empty for none.")] | None = None
    overflow_after_s: Annotated[float, Field(ge=0, le=86_400)] | None = None
    timeout_s: Annotated[float, Field(ge=1, le=5 * 86_400)] | None = None
    warm_disk: Annotated[int, Field(ge=0, le=4 * TIB)] | None = None
    reports: Patterns | None = None
    env: (
        Annotated[
            list[Annotated[str, Field(max_length=4000, pattern=r"^[A-Za-z_][A-Za-z0-9_]*=[^\x00]*$")]],
            Field(max_length=100),
        ]
        | None
    ) = None
    alert_url: Url | Annotated[str, Field(max_length=0)] | None = None

    def changes(self) -> dict[str, Any]:
        given = {name: value for name, value in self.model_dump(exclude_unset=True).items() if value is not None}
        return given | ({"sizes": [Machine(**each.model_dump()) for each in self.sizes]} if self.sizes else {})


class NewPool(PoolChanges):
    name: PoolName


class NewSource(Body):
    system: System | None = None
    url: Url | None = None
    project: Annotated[str, Field(max_length=250, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./-]*$")] | None = None
    queue: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,60}$")] | None = None
    token: Credential | None = None


@routes("GET /pools", "read")
def list_pools(hub: TheHub, caller: TheCaller) -> values.Pools:
    return overview.list_pools(hub, caller)


@routes("POST /pools", "administer")
def create_pool(hub: TheHub, caller: TheCaller, new: NewPool) -> values.PoolInfo:
    return managing.create(
        hub, caller, new.name, {name: value for name, value in new.changes().items() if name != "name"}
    )


@routes("GET /pools/{pool}", "read")
def show_pool(hub: TheHub, caller: TheCaller, pool: Text) -> values.PoolInfo:
    return overview.show(hub, caller, pool)


@routes("PATCH /pools/{pool}", "administer")
def set_pool(hub: TheHub, caller: TheCaller, pool: Text, changes: PoolChanges) -> values.PoolInfo:
    return managing.configure(hub, caller, pool, changes.changes())


@routes("DELETE /pools/{pool}", "administer")
def remove_pool(hub: TheHub, caller: TheCaller, pool: Text) -> values.PoolInfo:
    return managing.remove(hub, caller, pool)


@routes("GET /pools/{pool}/load", "read")
def pool_load(hub: TheHub, caller: TheCaller, pool: Text, days: Annotated[int, Query(ge=0, le=30)] = 1) -> values.Load:
    """Its policy, hosts and recorded jobs, for `keyrun pool simulate`."""
    return overview.load(hub, caller, pool, days)


@routes("PUT /pool-sources", "administer")
def connect_repository(hub: TheHub, caller: TheCaller, repo: Text, new: NewSource) -> values.SourceInfo:
    """Says which CI system runs a repository's jobs, or gives pools a token of their own for it."""
    return managing.connect(hub, caller, repo, **new.model_dump())


@routes("GET /pool-jobs", "read")
def list_pool_jobs(
    hub: TheHub,
    caller: TheCaller,
    repo: Text | None = None,
    pool: Text | None = None,
    status: values.JobStatus | None = None,
    pull_request: Number | None = None,
    run: Text | None = None,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> values.PoolJobs:
    return job_records.list_jobs(hub, caller, job_records.Filter(repo, pool, status, pull_request, run), offset, limit)


@routes("GET /pool-jobs/{job}", "read")
def show_pool_job(hub: TheHub, caller: TheCaller, job: Text) -> values.PoolJob:
    return job_records.show_job(hub, caller, job)


@routes("POST /pool-incidents/{incident}/resolve", "administer")
def resolve_incident(hub: TheHub, caller: TheCaller, incident: Text) -> values.IncidentInfo:
    return incidents.resolve(hub, caller, incident)
