"""The cache's tokens, figures and purges. Its protocols are not part of this API."""

from typing import Annotated, Literal

from fastapi import Query, Request
from pydantic import Field

from keyrun.api.routing import Body, Days, LongText, RepoName, Routes, Text, TheCaller, TheHub
from keyrun.cache import values
from keyrun.cache.calls import token_in
from keyrun.cache.rule import TokenClass
from keyrun.ci import cache, cache_sessions

routes = Routes("cache", prefix="/api/v1/cache")


class NewCacheToken(Body):
    repo: RepoName
    token_class: TokenClass
    scope: Text | None = Field(default=None, description="Pull-request tokens with one scope share an overlay.")
    name: Text | None = None
    job: Text | None = Field(default=None, description="Its shared entries wait until it is ended as finished.")
    for_jobs: bool = Field(default=False, description="It can only start sessions, each of which is a job.")
    expires_in_s: float | None = Field(default=None, gt=0, le=100 * 365 * 86_400)


class Ending(Body):
    outcome: Literal["finished", "failed", "revoked"]


class NewSession(Body):
    repo: RepoName | None = None
    remotes: list[LongText] = Field(default=[], max_length=20, description="As HOST/PATH, to tell the repository by.")
    token_class: TokenClass | None = None
    job: Text | None = None
    scope: Text | None = Field(default=None, description="Divides the overlay of an API token or a token for jobs.")
    replaces: Text | None = Field(default=None, description="The writer of this job's session that has lapsed.")


@routes("POST /tokens", "administer")
def create_cache_token(hub: TheHub, caller: TheCaller, new: NewCacheToken) -> values.CacheToken:
    return cache.create_token(hub, caller, **new.model_dump())


@routes("POST /sessions", None, is_public=True)
def open_cache_session(hub: TheHub, request: Request, new: NewSession) -> values.Session:
    """The bearer is a token of the API, a cache token, or a forge's OIDC token."""
    credential = token_in(request.headers.get("authorization", ""))
    return cache_sessions.open_session(
        hub, request.scope["caller"], credential, cache_sessions.Asked(**new.model_dump())
    )


@routes("GET /stats", "read")
def cache_stats(hub: TheHub, caller: TheCaller, repo: Text | None = None, days: Days = 7) -> values.Stats:
    return cache.stats(hub, caller, repo, days)


@routes("GET /writers/{writer}", "read")
def cache_writer(
    hub: TheHub, caller: TheCaller, writer: Text, limit: Annotated[int, Query(ge=1, le=10_000)] = 100
) -> values.WriterDetails:
    """Its newest entries, each with its signed statement; its newest restores; and who has read its entries."""
    return cache.writer_details(hub, caller, writer, limit)


@routes("POST /writers/{writer}/end", "administer")
def end_cache_token(hub: TheHub, caller: TheCaller, writer: Text, ending: Ending) -> values.WriterInfo:
    return cache.end_token(hub, caller, writer, ending.outcome)


@routes("POST /writers/{writer}/purge", "administer")
def purge_cache_writer(hub: TheHub, caller: TheCaller, writer: Text, dry_run: bool = False) -> values.Purge:
    return cache.purge(hub, caller, writer, dry_run=dry_run)
