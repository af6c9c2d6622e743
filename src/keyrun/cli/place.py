"""Whether a command is about this machine or a server, and asking the server."""

import os
import sys
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from keyrun.cli.output import show, write
from keyrun.cli.progress import progress_for
from keyrun.model.plain import revive

if TYPE_CHECKING:
    from keyrun.ci.hub import Hub
    from keyrun.local.session import Session
    from keyrun.remote.client import Client

T = TypeVar("T")
Which = dict[str, Any]
"""The query that names runs on a server."""

repo_option = click.option("--repo", metavar="NAME", help="This repository on the server.")
pull_option = click.option(
    "--pull-request", type=click.IntRange(1), metavar="N", help="This pull request, on the server."
)
_remote_option = click.option("--remote", is_flag=True, help="On the server that KEYRUN_SERVER names.")


class Place(NamedTuple):
    repo: str | None = None
    pull_request: int | None = None
    remote: bool = False
    run: str | None = None

    @property
    def is_server(self) -> bool:
        return bool(self.repo or self.pull_request or self.remote)

    def of_run(self, run_id: str | None, *, otherwise_here: bool = False) -> "Place":
        """With no word on the place, a question goes to where that run, or this checkout's latest, was."""
        if self.is_server or not os.environ.get("KEYRUN_SERVER"):
            return self._replace(run=run_id)
        from keyrun.client.preflight import run_on_server
        from keyrun.local.session import in_session
        from keyrun.model.observer import Observer

        is_there, run = in_session(_folder(), Observer(), lambda session: run_on_server(session, run_id))
        return Place(remote=is_there and bool(run or not otherwise_here), run=run)

    def name(self, client: "Client") -> str:
        from keyrun.remote.naming import repository_name

        return repository_name(client, _folder(), self.repo)

    def which(self, client: "Client") -> Which:
        return {"run": self.run} if self.run else {"repo": self.name(client), "pull_request": self.pull_request}


def place_options(command: Callable[..., T]) -> Callable[..., T]:
    @wraps(command)
    def placed(*, repo: str | None, pull_request: int | None, remote: bool, **rest: Any) -> T:
        return command(place=Place(repo, pull_request, remote), **rest)

    return repo_option(pull_option(_remote_option(placed)))


def connect() -> "closing[Client]":
    from keyrun.remote.client import Client

    return closing(Client.from_environment())


def route(kind: str, name: str) -> str:
    """Of one thing that the user has named, in any bytes."""
    from urllib.parse import quote

    return f"/{kind}/{quote(os.fsencode(name), '')}"


def ask(kind: type[T], call: Callable[["Client"], Any], as_json: bool, render: Callable[[T], str]) -> T:
    with connect() as client:
        value = revive(kind, call(client))
    show(value, as_json, render)
    return value


def here_or_there(
    kind: type[T],
    here: Callable[["Hub"], T],
    there: Callable[["Client"], Any],
    as_json: bool,
    render: Callable[[T], str],
) -> None:
    if os.environ.get("KEYRUN_TOKEN") and os.environ.get("KEYRUN_SERVER"):
        ask(kind, there, as_json, render)
        return
    from keyrun.ci.home import Home
    from keyrun.ci.hub import Hub

    with Hub(Home()) as hub:
        show(here(hub), as_json, render)
    if not hub.home.has_had_a_server:
        advice = "if you meant one that is running, set KEYRUN_HOME as it does"
        write(sys.stderr, f"warning: no server has been started in {hub.home.folder} yet; {advice}\n")


def connected(operation: Callable[["Session", "Client"], T]) -> Callable[["Session"], T]:
    def perform(session: "Session") -> T:
        with connect() as client:
            return operation(session, client)

    return perform


def _folder() -> str:
    return str(click.get_current_context().obj)


def perform(operation: Callable[["Session"], T], as_json: bool, render: Callable[[T], str]) -> T:
    from keyrun.local.session import in_session

    context = click.get_current_context()
    with closing(progress_for(on_stdout=context.info_name == "run" and not as_json)) as progress:
        value = in_session(context.obj, progress, operation)
    show(value, as_json, render)
    return value
