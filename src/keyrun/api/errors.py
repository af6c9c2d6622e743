"""keyrun's errors as HTTP answers, with the same body that `--json` prints."""

import json
import logging
from typing import Any, get_args

import sqlalchemy.exc
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from keyrun.ci.hub import database_failed
from keyrun.insights.placement.values import Refusal
from keyrun.model.errors import Canceled, DefinitionError, KeyrunError, MachineError, UsageError
from keyrun.model.plain import plain, plain_error

_STATUSES = {
    "unauthorized": 401,
    "forbidden": 403,
    "no_runs": 404,
    "conflict": 409,
    "lease_ended": 409,
    **dict.fromkeys(get_args(Refusal), 409),
    "evicted": 410,
    "damaged": 410,
    "too_large": 413,
    "too_many_requests": 429,
    "internal": 500,
    "database_unavailable": 503,
    "bucket_unavailable": 503,
}

_log = logging.getLogger(__name__)


def json_response(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(plain(value), check_circular=False), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        known = UsageError(
            "unknown_route" if error.status_code == 404 else "usage", error.detail, "See /api/v1/openapi.json."
        )
        return json_response(plain_error(known), error.status_code, dict(error.headers or {}))
    ours = as_ours(error)
    status = status_of(ours)
    return json_response(plain_error(ours), status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def status_of(error: KeyrunError) -> int:
    fallback = 422 if isinstance(error, DefinitionError) else 424 if isinstance(error, MachineError) else 400
    return _STATUSES.get(error.code, 404 if error.code.startswith("unknown_") and fallback == 400 else fallback)


def as_ours(error: Exception) -> KeyrunError:
    if isinstance(error, KeyrunError):
        return error
    if isinstance(error, RequestValidationError):
        first: Any = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:])) or first["loc"][0]
        return UsageError(
            "usage", f"{place}: {first['msg'].removeprefix('Value error, ')}", "Correct it, and ask again."
        )
    if isinstance(error, ClientDisconnect | Canceled):
        return UsageError("usage", "the request was broken off", "Send it again.")
    _log.error("a request failed", exc_info=error)
    if isinstance(error, sqlalchemy.exc.OperationalError):
        return MachineError(database_failed(error).code, "the server's database failed", "Try again.")
    return MachineError("internal", f"the server failed: {type(error).__name__}", "Its log has the details.")
