"""Whether the server is well."""

from dataclasses import dataclass
from importlib.metadata import version

from fastapi import Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from keyrun.api.routing import Routes, TheCaller, TheHub
from keyrun.ci.values import Done

routes = Routes("health", prefix="")


@dataclass(frozen=True)
class Welcome:
    name: str
    version: str
    openapi: str


@routes("GET /", None, is_public=True)
def welcome() -> Welcome:
    return Welcome("keyrun", version("keyrun"), "/api/v1/openapi.json")


@routes("GET /healthz", None, is_public=True)
def health(hub: TheHub) -> Done:
    """503 if the database does not answer."""
    return Done(bool(hub.db.value("SELECT 1")))


@routes("GET /metrics", "monitor", gives="text/plain")
def metrics(request: Request, caller: TheCaller) -> Response:
    caller.require_every_repository("read the metrics")
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
