"""Declaring routes. Each names the right that it needs, and answers with an operation's value."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, reduce, wraps
from operator import or_
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints
from urllib.parse import urlsplit

import httpx
from fastapi import APIRouter, Depends, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model
from starlette.responses import Response

from keyrun.api.errors import as_ours, json_response
from keyrun.auth.roles import RIGHTS, Caller, Right
from keyrun.ci.hub import Hub
from keyrun.ci.runs import Which
from keyrun.model.plain import fields_of

F = TypeVar("F", bound=Callable[..., Any])
B = TypeVar("B", bound=BaseModel)

BYTES = "application/octet-stream"

_BEARER = HTTPBearer(auto_error=False)
_NO_CONTROLS = r"^[^\x00-\x1f\x7f]+$"


def _callable(url: str) -> str:
    """An address is stored now and taken apart later, when nobody is there to be told that it is wrong."""
    with suppress(ValueError, httpx.InvalidURL):
        parts = urlsplit(url)
        if (parts.hostname or "").encode("idna") and parts.port != 0 and httpx.URL(url).host:
            return url.rstrip("/")
    raise ValueError("its host or its port is not valid")


Text = Annotated[str, Field(min_length=1, max_length=250, pattern=_NO_CONTROLS)]
LongText = Annotated[str, Field(min_length=1, max_length=2000, pattern=_NO_CONTROLS)]
RepoName = Annotated[str, Field(max_length=100, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9_][A-Za-z0-9._-]*)?$")]
Url = Annotated[str, Field(max_length=2000, pattern=r"^https?://[!-~]+$"), AfterValidator(_callable)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
ObjectId = Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]
Number = Annotated[int, Field(ge=1, le=2**31 - 1)]
Offset = Annotated[int, Field(ge=0, le=2**31 - 1)]
Days = Annotated[int, Field(ge=1, le=365)]
Dollars = Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def checked(model: type[B], fields: Mapping[str, object]) -> B:
    """As a request's body would be, for a command that works without the server."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise as_ours(RequestValidationError([e | {"loc": ("body", *e["loc"])} for e in error.errors()])) from None


class DigestList(Body):
    digests: list[Sha256] = Field(max_length=900)


class ObjectList(Body):
    digests: list[ObjectId] = Field(max_length=10_000)


class ErrorDetail(BaseModel):
    code: str
    message: str
    hint: str
    path: str | None
    line: int | None
    source_line: str | None


class Error(BaseModel):
    error: ErrorDetail


_ERRORS: dict[int | str, Any] = {
    429: {
        "model": Error,
        "description": "Too many requests.",
        "headers": {"Retry-After": {"required": True, "description": "Seconds.", "schema": {"type": "integer"}}},
    },
    "4XX": {"model": Error, "description": "Refused. With 424, a forge or a git remote has failed."},
    "5XX": {"model": Error, "description": "The server has failed. With 503, it is its database or its bucket."},
}


async def _hub(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


async def _caller(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


async def _which(
    repo: Annotated[Text | None, Query(description="May be left out if the token sees only one.")] = None,
    pull_request: Annotated[
        Number | None, Query(description="Its newest version. Default: the default branch.")
    ] = None,
    run: Annotated[Text | None, Query(description="One run, in place of both.")] = None,
) -> Which:
    return Which(repo, pull_request, run)


async def _own_url(request: Request) -> str:
    return str(request.base_url).rstrip("/")


TheHub = Annotated[Hub, Depends(_hub)]
TheCaller = Annotated[Caller, Depends(_caller)]
About = Annotated[Which, Depends(_which)]
OwnUrl = Annotated[str, Depends(_own_url)]


class Routes:
    def __init__(self, tag: str, prefix: str = "/api/v1") -> None:
        self.router = APIRouter(prefix=prefix, tags=[tag])

    def __call__(
        self,
        route: str,
        right: Right | tuple[Right, ...] | None,
        *,
        is_public: bool = False,
        takes: str | None = None,
        gives: str | None = None,
        status: int = 200,
    ) -> Callable[[F], F]:
        """With no right, any token but a health key will do. Of several rights, one is enough.

        A public route checks for itself who is calling.
        `takes` and `gives` are the media types of bodies that the function reads or makes itself."""
        method, path = route.split()
        either = right if isinstance(right, tuple) else (right,) if right else ()

        async def require(caller: TheCaller) -> None:
            if either and not any(map(caller.may, either)):
                caller.require(either[0])

        def add(function: F) -> F:
            returned = get_type_hints(function)["return"]
            success = {"model": shape(returned)} if fields_of(returned) else {"content": {gives: {}}} if gives else {}
            roles = [role for role, rights in RIGHTS.items() if (rights & set(either) if either else role != "health")]
            extra: dict[str, Any] = {} if is_public else {"x-roles": roles}
            if takes:
                extra["requestBody"] = {"content": {takes: {}}}
            self.router.add_api_route(
                path, _answering(function), methods=[method], response_model=None, response_class=Response,
                status_code=status, responses={status: success, **_ERRORS}, openapi_extra=extra,
                dependencies=[] if is_public else [Depends(_BEARER), Depends(require)], operation_id=function.__name__,
            )  # fmt: skip
            return function

        return add


def _answering(function: Callable[..., Any]) -> Callable[..., Any]:
    def answer(value: object) -> Response:
        return value if isinstance(value, Response) else json_response(value)

    @wraps(function)
    async def awaited(**arguments: Any) -> Response:
        return answer(await function(**arguments))

    @wraps(function)
    def called(**arguments: Any) -> Response:
        return answer(function(**arguments))

    return awaited if inspect.iscoroutinefunction(function) else called


@cache
def shape(kind: Any) -> Any:
    """The type of `plain`'s JSON for a value: a named tuple is an object there, and not an array."""
    outer, inner = get_origin(kind), get_args(kind)
    if outer in (Union, UnionType):
        return reduce(or_, map(shape, inner))
    if outer in (list, Sequence) or (outer is tuple and inner[-1] is Ellipsis):
        return list[shape(inner[0])]  # type: ignore[misc]
    if fields := fields_of(kind):
        shaped: dict[str, Any] = {name: (shape(field), ...) for name, field in fields.items()}
        return create_model(
            kind.__name__, __config__=ConfigDict(allow_inf_nan=False), __module__=kind.__module__, **shaped
        )
    return getattr(kind, "__supertype__", kind)
