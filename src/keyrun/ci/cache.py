"""The cache's operations, and who may carry out each."""

import time

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.cache import values
from keyrun.cache.rule import TokenClass
from keyrun.cache.server import reports, writers
from keyrun.cache.server.writers import WRITERS, Writer
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo
from keyrun.model.errors import UsageError

JOB_S = 6 * 3600
"""As long as GitHub lets a hosted job run."""


def create_token(
    hub: Hub,
    caller: Caller,
    repo: str,
    token_class: TokenClass,
    *,
    scope: str | None = None,
    name: str | None = None,
    job: str | None = None,
    for_jobs: bool = False,
    expires_in_s: float | None = None,
) -> values.CacheToken:
    """The repository need not have been added: a team may want only the cache."""
    if not caller.sees(repo):
        raise Forbidden("no token may reach further than its maker")
    if job and for_jobs:
        raise UsageError("usage", "a job's token cannot also start jobs", "Give --job or --for-jobs.")
    kind: values.WriterKind = "job" if job else "for-jobs" if for_jobs else "hand"
    lasts_s = expires_in_s or (JOB_S if job else None)
    ends = min((end for end in (caller.expires_at, lasts_s and time.time() + lasts_s) if end), default=None)
    with hub.db.transaction():
        token, writer = writers.create(
            hub.db,
            repo,
            token_class,
            kind,
            name=job or name or token_class,
            made_by=caller.label,
            expires_at=ends,
            scope=scope,
        )
        note(hub.db, caller, "cache.token", f"{writer.name} ({writer.id}): {token_class}", repo)
    return values.CacheToken(**vars(reports.info(hub.db, writer)), token=token)


def end_token(hub: Hub, caller: Caller, writer_id: str, outcome: values.State) -> values.WriterInfo:
    writer = _find(hub, caller, writer_id)
    if outcome != "revoked" and writer.kind != "job":
        raise UsageError("conflict", f"{writer.id} was not made with --job", "`keyrun cache revoke` ends any token.")
    ended = hub.cache.end(writer.id, outcome)
    if outcome == "finished" and ended.state != "finished":
        raise UsageError(
            "conflict", f"{writer.id} is {ended.state} already, so nothing was published", "Run the job again."
        )
    note(hub.db, caller, "cache.end", f"{writer.name} ({writer.id}): {ended.state}", writer.repository)
    return reports.info(hub.db, ended)


def purge(hub: Hub, caller: Caller, writer_id: str, *, dry_run: bool) -> values.Purge:
    writer = _find(hub, caller, writer_id)
    done = reports.purge(hub.cache, writer, is_dry=dry_run)
    if done.is_done:
        note(hub.db, caller, "cache.purge", f"{writer.name} ({writer.id}): {done.entries} entries", writer.repository)
    return done


def stats(hub: Hub, caller: Caller, repo: str | None, days: int) -> values.Stats:
    if repo and not caller.sees(repo):
        find_repo(hub, caller, repo)
    return reports.stats(hub.cache, [repo] if repo else caller.repositories, days, hub.downloads.upstreams())


def repositories(hub: Hub, caller: Caller) -> list[str]:
    return list(filter(caller.sees, hub.db.column("SELECT DISTINCT repository FROM cache_writers ORDER BY 1")))


def writer_details(hub: Hub, caller: Caller, writer_id: str, limit: int) -> values.WriterDetails:
    return reports.details(hub.cache, _find(hub, caller, writer_id), limit)


def _find(hub: Hub, caller: Caller, writer_id: str) -> Writer:
    if (writer := WRITERS.find(hub.db, writer_id)) and caller.sees(writer.repository):
        return writer
    raise UsageError("unknown_writer", f'there is no writer "{writer_id}"', "`keyrun cache stats` lists them.")
