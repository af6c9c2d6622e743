"""The console as an ASGI application: what a server's and a laptop's have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, NoReturn
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from keyrun.api.errors import as_ours, status_of
from keyrun.auth.roles import Caller, Right
from keyrun.console.cookies import Cookie
from keyrun.console.records import Records
from keyrun.console.visit import Visit
from keyrun.model.errors import KeyrunError, UsageError

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Section(NamedTuple):
    path: str
    title: str
    right: Right = "read"


class Console(ABC):
    sections: Sequence[Section]
    public_url: str | None = None
    is_served = False

    def __init__(self, *routers: APIRouter) -> None:
        self._app = FastAPI(openapi_url=None, redirect_slashes=False)
        for router in routers:
            self._app.include_router(router)
        for kind in (HTTPException, RequestValidationError, KeyrunError, Exception):
            self._app.add_exception_handler(kind, _pass_on)

    @abstractmethod
    def person(self, scope: Scope) -> Caller | None: ...

    @abstractmethod
    def records(self, caller: Caller) -> Records: ...

    @abstractmethod
    def ask_to_sign_in(self, visit: Visit) -> Response: ...

    def cookie(self, request: Request, purpose: str = "session") -> Cookie:
        is_secure = request.scope["scheme"] == "https" or (self.public_url or "").startswith("https:")
        return Cookie(request, purpose, is_secure=is_secure)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Errors are raised, for `refusal` to answer."""

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        # A form sends its empty fields too.
        scope["query_string"] = urlencode(parse_qsl(scope["query_string"].decode(errors="replace"))).encode()
        scope["console"] = self
        await self._app(scope, receive, with_headers)

    def refusal(self, scope: Scope, error: Exception) -> Response:
        visit = Visit(self, Request(scope))
        if isinstance(error, HTTPException):
            what = "there is no such page" if error.status_code in (404, 405) else error.detail
            ours, status = KeyrunError("usage", what, "Check the address."), error.status_code
        else:
            status = status_of(ours := as_ours(error))
        if isinstance(ours, UsageError) and ours.code == "unauthorized":
            response = self.ask_to_sign_in(visit)
        else:
            response = visit.page("refusal", error=ours, code=status)
        response.status_code = status
        response.headers.update(_HEADERS)
        return response


async def _pass_on(_: Request, error: Exception) -> NoReturn:
    raise error
