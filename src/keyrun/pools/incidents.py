"""Incidents: a job's runner has failed more than once."""

import logging
import time

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import own_url_for
from keyrun.ci.rows import new_id
from keyrun.ci.signed_posts import post
from keyrun.model.errors import MachineError, UsageError
from keyrun.model.times import timestamp
from keyrun.pools.rows import INCIDENTS, POOLS, Incident, Job
from keyrun.pools.values import IncidentInfo

_TRIED_FOR_S = 3600

_log = logging.getLogger(__name__)


def open_for(hub: Hub, job: Job, why: str) -> None:
    """While one is open for a pool and a repository, more failures only add to it, and alert nobody."""
    condition = "pool = ? AND repository = ? AND resolved_at IS NULL"
    if known := INCIDENTS.first(hub.db, condition, job.pool, job.repository):
        return INCIDENTS.update(hub.db, known.id, times=known.times + 1)
    message = f'the runner of "{job.name}" has failed again: {why}'
    INCIDENTS.insert(hub.db, incident := Incident(new_id("i"), job.pool, job.repository, job.id, message, time.time()))
    _log.warning(f"an incident is open: {message}", extra={"incident": incident.id, "pool": job.pool})
    return hub.wakes.wake("pool_alert", incident.id)


def alert(hub: Hub, incident_id: str) -> None:
    incident = INCIDENTS.find(hub.db, incident_id)
    pool = POOLS.find(hub.db, incident.pool) if incident else None
    if not (incident and pool and pool.alert_url) or time.time() > incident.opened_at + _TRIED_FOR_S:
        return
    url = job_page(hub, incident.repository, incident.job)
    # Chat services show `text` as markup, so it has nothing that a commit could have chosen.
    text = f"keyrun: runners of the pool {pool.name} keep failing for {incident.repository}. {url}"
    address = hub.vault.open(pool.alert_url, "pool alert", pool.name)
    if problem := post(address, json=info(incident)._asdict() | {"text": text, "url": url}):
        raise MachineError(
            "alert_unreachable", f"the alert of {pool.name} was not taken: {problem}", "Check its address."
        )


def resolve(hub: Hub, caller: Caller, incident_id: str) -> IncidentInfo:
    with hub.db.transaction():
        if not (incident := INCIDENTS.find(hub.db, incident_id)) or not caller.sees(incident.repository):
            raise UsageError("unknown_incident", f'there is no incident "{incident_id}"', "See `keyrun pool list`.")
        incident = incident._replace(resolved_at=incident.resolved_at or time.time())
        INCIDENTS.update(hub.db, incident.id, resolved_at=incident.resolved_at)
        hub.db.execute("UPDATE pool_jobs SET not_before = 0 WHERE state = 'queued' AND pool = ?", (incident.pool,))
        note(hub.db, caller, "pool.resolve", incident.id, incident.repository)
        hub.queue_changed()
    return info(incident)


def info(incident: Incident) -> IncidentInfo:
    resolved_at = timestamp(incident.resolved_at) if incident.resolved_at else None
    return IncidentInfo(*incident[:5], timestamp(incident.opened_at), incident.times, resolved_at)


def job_page(hub: Hub, repository: str, job: str) -> str:
    return f"{own_url_for(hub, repository)}/pool-jobs/{job}"
