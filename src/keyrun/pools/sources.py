"""Each repository's CI system, and what is known of its health."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from keyrun.ci.forges import app_for, own_login
from keyrun.ci.hub import Hub
from keyrun.ci.rows import Repo
from keyrun.ci.sources import active_repo
from keyrun.forge.names import SYSTEMS
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import open_queue
from keyrun.forge.queues.protocol import Queue
from keyrun.pools.rows import POOLS, SOURCES, Pool, Source


class Connected(NamedTuple):
    repo: Repo
    source: Source
    queue: Queue


def connected(hub: Hub, repository: str) -> Connected | None:
    repo, source = active_repo(hub, repository), SOURCES.find(hub.db, repository)
    return Connected(repo, source, queue_of(hub, repo, source)) if repo and source else None


def require_connected(hub: Hub, repository: str) -> Connected:
    if found := connected(hub, repository):
        return found
    raise ForgeError("forge_refused", f"{repository} has been removed", "Add it again.")


def own_source(repo: Repo) -> Source | None:
    """The CI system of its own forge."""
    return (
        Source(repo.name, repo.forge, repo.api_url, repo.slug)
        if repo.forge in SYSTEMS and repo.api_url and repo.slug
        else None
    )


def queue_of(hub: Hub, repo: Repo, source: Source) -> Queue:
    if source.credential:
        return open_queue(*source[1:5], hub.vault.open(source.credential, "pool login", repo.name))
    login = own_login(hub, repo)
    if access := login[1] if login else app_for(hub, source.api_url):
        return open_queue(*source[1:5], access)
    raise ForgeError("forge_refused", f"keyrun has no credential for {repo.name}", "See `keyrun pool connect`.")


def pools_for(hub: Hub, repository: str) -> list[Pool]:
    return [pool for pool in POOLS.select(hub.db, "1 = 1 ORDER BY name") if repository in pool.settings.repositories]


@contextmanager
def pausing_on_failure(hub: Hub, repository: str) -> Iterator[None]:
    """No runner is started while its system cannot be asked what that runner has taken."""
    try:
        yield
    except ForgeError as error:
        if error.code != "job_unavailable":
            until = time.time() + (error.retry_after_s or 2 * hub.config.pools.poll)
            SOURCES.update(hub.db, repository, error=f"{error.message}. {error.hint}", paused_until=until)
        raise
