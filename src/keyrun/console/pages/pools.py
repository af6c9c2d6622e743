"""Runner pools, and their jobs."""

from starlette.responses import Response

from keyrun.api.routing import Offset, Text, TheHub
from keyrun.console.visit import Pages, TheVisit
from keyrun.pools import incidents, job_records, overview
from keyrun.pools.values import JobStatus

pages = Pages()

_LISTED = 50


@pages("GET /pools", "read")
def pools(visit: TheVisit, hub: TheHub) -> Response:
    return visit.page("pools", found=overview.list_pools(hub, visit.caller))


@pages("GET /pool-jobs", "read")
def jobs(
    visit: TheVisit,
    hub: TheHub,
    repo: Text | None = None,
    pool: Text | None = None,
    status: JobStatus | None = None,
    offset: Offset = 0,
) -> Response:
    found = job_records.list_jobs(hub, visit.caller, job_records.Filter(repo, pool, status), offset, _LISTED)
    return visit.page("pool_jobs", found=found, pool=pool, status=status, offset=offset, size=_LISTED)


@pages("GET /pool-jobs/{job}", "read")
def job(visit: TheVisit, hub: TheHub, job: Text) -> Response:
    return visit.page("pool_job", job=job_records.show_job(hub, visit.caller, job))


@pages("POST /resolve-incident", "administer", "resolve an incident")
def resolve(visit: TheVisit, hub: TheHub, incident: Text) -> Response:
    incidents.resolve(hub, visit.caller, incident)
    return visit.go_to("pools")
