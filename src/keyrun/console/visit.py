"""One request for a page: who asks, what their form holds, and answering."""

import hmac
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, TypeVar
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, Depends
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from keyrun.api.errors import status_of
from keyrun.auth.roles import Caller, Forbidden, Person, Right
from keyrun.console.records import Records
from keyrun.console.rendering import render
from keyrun.model.errors import KeyrunError, UsageError

if TYPE_CHECKING:
    from keyrun.console.app import Console

F = TypeVar("F", bound=Callable[..., Response])
M = TypeVar("M", bound=BaseModel)

_SEE = "see this page"

Name = Annotated[str, Field(max_length=5000)]
"""Of something that exists, whatever characters it has."""


class Visit:
    def __init__(self, console: "Console", request: Request) -> None:
        self.console = console
        self.request = request
        self.who: Caller | None = request.scope.get("caller")
        self.path: str = request.scope["path"].removeprefix("/")
        self.form: dict[str, str] = {}
        self.error: KeyrunError | None = None
        """Why the form was not carried out."""
        # Every address is relative, so the console also works below a proxy's prefix.
        self.root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"

    @property
    def caller(self) -> Caller:
        if self.who is None:
            raise UsageError("unauthorized", "this needs you to sign in", "Sign in, and try again.")
        return self.who

    @cached_property
    def records(self) -> Records:
        return self.console.records(self.caller)

    @property
    def is_person(self) -> bool:
        return isinstance(self.who, Person)

    @cached_property
    def csrf(self) -> str:
        """Only a page of this session can know it."""
        return hmac.digest(self.console.cookie(self.request).value.encode(errors="replace"), b"csrf", "sha256").hex()

    def url(self, path: str, /, **query: object) -> str:
        given = {name: value for name, value in query.items() if value not in (None, "")}
        return self.root + path + (f"?{urlencode(given, errors='backslashreplace')}" if given else "")

    def here(self, **changes: object) -> str:
        return self.url(self.path, **{**self.request.query_params, **changes})

    def page(self, template: str, /, **values: object) -> Response:
        return HTMLResponse(render(template, visit=self, **values), status_of(self.error) if self.error else 200)

    def go_to(self, path: str, /, **query: object) -> Response:
        return RedirectResponse(self.url(path, **query), 303)

    def entered(self, model: type[M], lists: Sequence[str] = (), **given: object) -> M:
        """The form, checked as the API checks that body. A list has an item on each line."""
        typed = {name: text.strip() for name, text in self.form.items() if name in model.model_fields}
        fields: dict[str, Any] = {name: text for name, text in typed.items() if text}
        fields |= {
            name: list(filter(None, map(str.strip, typed[name].splitlines()))) for name in lists if name in typed
        }
        try:
            return model.model_validate(fields | given)
        except ValidationError as error:
            first = error.errors()[0]
            field, problem = str(first["loc"][0]).replace("_", " "), first["msg"].removeprefix("Value error, ")
            if first["type"] == "string_pattern_mismatch":
                problem = "it is not of the form that is asked for"
            raise UsageError("usage", f"{field}: {problem}", "Correct it, and send it again.") from None

    @contextmanager
    def keeping_the_form(self) -> Iterator[None]:
        """After a refusal, the page that is rendered next shows why, and what had been typed."""
        try:
            yield
        except KeyrunError as error:
            self.error = error

    def check_origin(self) -> None:
        headers = self.request.headers
        if site := headers.get("sec-fetch-site"):
            is_ours = site == "same-origin"
        else:  # browsers send that only over TLS and to loopback
            ours = headers.get("host"), urlsplit(self.console.public_url or "").netloc
            is_ours = "origin" not in headers or (headers["origin"].partition("://")[2] or "?") in ours
        if not is_ours:
            raise Forbidden("this form was sent from another site", "Open the page here, and send it from there.")


async def _visit(request: Request) -> Visit:
    visit = Visit(request.scope["console"], request)
    if request.method == "POST":
        visit.check_origin()
        async with request.form(max_files=0) as form:
            visit.form = {name: str(value) for name, value in form.items()}
    return visit


TheVisit = Annotated[Visit, Depends(_visit)]


class Pages:
    def __init__(self) -> None:
        self.router = APIRouter()

    def __call__(self, route: str, right: Right | None, what: str = _SEE) -> Callable[[F], F]:
        """With no right, nobody need be signed in. A token can read pages, but only a person can send a form."""
        method, path = route.split()

        async def admit(visit: TheVisit) -> None:
            if right is None:
                return
            visit.caller.require(right, what)
            if method == "POST":
                visit.caller.require_person("use the console's forms" if what == _SEE else what)
                if not hmac.compare_digest(visit.form.get("csrf", "").encode(), visit.csrf.encode()):
                    raise Forbidden("this form is from an earlier sign-in, or another site", "Go back, and reload it.")

        def add(function: F) -> F:
            methods = ["GET", "HEAD"] if method == "GET" and right else [method]
            self.router.add_api_route(
                path, function, methods=methods, response_model=None, dependencies=[Depends(admit)]
            )
            return function

        return add
