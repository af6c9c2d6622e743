"""The queue and the workers."""

from starlette.responses import Response

from keyrun.api.routing import TheHub
from keyrun.ci.access import list_workers
from keyrun.ci.queue import show_queue
from keyrun.console.visit import Pages, TheVisit

pages = Pages()


@pages("GET /queue", "read")
def queue(visit: TheVisit, hub: TheHub) -> Response:
    return visit.page("queue", lanes=show_queue(hub, visit.caller).lanes)


@pages("GET /workers", "read")
def workers(visit: TheVisit, hub: TheHub) -> Response:
    return visit.page("workers", workers=list_workers(hub, visit.caller).workers)
