"""Taking what runner machines tell of their health."""

import time

from keyrun.auth.roles import Caller
from keyrun.ci.hub import Hub
from keyrun.ci.insights import on_github
from keyrun.forge.actions import source_of
from keyrun.insights import health_records
from keyrun.insights.health import Heartbeat, JobReport
from keyrun.model.errors import UsageError


def take_heartbeat(hub: Hub, key: Caller, heartbeat: Heartbeat) -> None:
    with hub.db.transaction():
        health_records.keep_heartbeat(hub.db, key.id, key.repositories, heartbeat, time.time())


def take_report(hub: Hub, key: Caller, report: JobReport) -> None:
    source = source_for(hub, key, report.repo)
    with hub.db.transaction():
        health_records.keep_report(hub.db, key.id, source, report, time.time())


def source_for(hub: Hub, key: Caller, slug: str) -> str:
    if repo := next((repo for repo in on_github(hub, key) if (repo.slug or "").lower() == slug.lower()), None):
        return source_of(repo.api_url or "", slug)
    message = f"the server does not watch {slug}, or the health key is for other repositories"
    raise UsageError(
        "unknown_repository", message, "Add it with `keyrun repo add NAME URL --insights-only --token-stdin`."
    )
