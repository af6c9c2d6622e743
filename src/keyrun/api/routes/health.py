"""Whether the server is well."""

from fastapi import Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from keyrun.api.routing import Routes, TheCaller, TheHub
from keyrun.ci.values import Done

routes = Routes("health", prefix="")


@routes("GET /healthz", None, is_public=True)
def health(hub: TheHub) -> Done:
    """503 if the database does not answer."""
    return Done(bool(hub.db.value("SELECT 1")))


@routes("GET /metrics", "monitor", gives="text/plain")
def metrics(request: Request, caller: TheCaller) -> Response:
    caller.require_every_repository("read the metrics")
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
