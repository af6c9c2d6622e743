"""The cache for other tools: its figures, and each writer."""

from starlette.responses import Response

from keyrun.api.routing import Days, Text, TheHub
from keyrun.ci import cache
from keyrun.console.visit import Pages, TheVisit

pages = Pages()

_LISTED = 50


@pages("GET /cache", "read")
def overview(visit: TheVisit, hub: TheHub, repo: Text | None = None, days: Days = 7) -> Response:
    stats = cache.stats(hub, visit.caller, repo, days)
    known = cache.repositories(hub, visit.caller)
    return visit.page("cache", stats=stats, repo=repo, repositories=sorted({*known, *filter(None, [repo])}))


@pages("GET /cache-writer", "read")
def writer(visit: TheVisit, hub: TheHub, writer: Text) -> Response:
    return visit.page("cache_writer", details=cache.writer_details(hub, visit.caller, writer, _LISTED))


@pages("POST /purge-cache-writer", "administer", "purge a writer")
def purge(visit: TheVisit, hub: TheHub, writer: Text) -> Response:
    cache.purge(hub, visit.caller, writer, dry_run=False)
    return visit.go_to("cache-writer", writer=writer)
