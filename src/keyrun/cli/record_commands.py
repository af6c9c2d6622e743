"""The commands about a run that has started: its tasks, logs and outputs."""

import os
import sys
from typing import TYPE_CHECKING

import click

from keyrun.cli import text
from keyrun.cli.output import writing_to
from keyrun.cli.place import Place, ask, connected, place_options, pull_option, repo_option
from keyrun.model.results import RUN_STATUSES, Status

if TYPE_CHECKING:
    from keyrun.local.session import Session
    from keyrun.remote.client import Client
from keyrun.cli.commands import keyrun
from keyrun.cli.options import (
    isolation_option,
    json_option,
    run_option,
)
from keyrun.cli.place import perform


@keyrun.command()
@click.argument("task")
@run_option
@place_options
@json_option
def explain(task: str, run_id: str | None, place: Place, as_json: bool) -> None:
    """Say why TASK ran or was a hit, and what its key was made of."""
    from keyrun.local.explain import Explanation, explain

    if (place := place.of_run(run_id)).is_server:
        ask(Explanation, lambda c: c.get("/explanation", task=task, **place.which(c)), as_json, text.explanation)
    else:
        perform(lambda session: explain(session, task, run_id), as_json, text.explanation)


@keyrun.command()
@click.argument("task")
@click.option("--lines", metavar="A:B", default=":", help="Only lines A to B, from 1. Either may be left out.")
@click.option("--failed", is_flag=True, help="Only its failure: the first error, the failing tests and an excerpt.")
@click.option("-f", "--follow", is_flag=True, help="On a server: go on printing until the task ends.")
@run_option
@place_options
@json_option
def logs(task: str, lines: str, failed: bool, follow: bool, run_id: str | None, place: Place, as_json: bool) -> None:
    """Print what TASK printed, byte for byte. For a hit, that is the log of the reused execution."""
    from keyrun.local.logs import Lines, LogPage, log_bytes, log_page

    wanted, place = Lines.parse(lines), place.of_run(run_id)
    if follow and (failed or as_json or lines != ":"):
        raise click.UsageError(
            "--follow prints the whole log as it is, so it cannot go with --failed, --json or --lines."
        )
    if failed:
        from keyrun.cli.failure_text import failure
        from keyrun.local.failures import FailedLog, failed_log

        if lines != ":":
            raise click.UsageError("--failed chooses the lines itself, so it cannot go with --lines.")
        if place.is_server:
            ask(FailedLog, lambda c: c.get("/log/failed", task=task, **place.which(c)), as_json, failure)
        else:
            perform(lambda session: failed_log(session, task, run_id), as_json, failure)
        return
    if place.is_server:
        from keyrun.cli.remote_runs import copy_log

        if as_json:
            ask(LogPage, lambda c: c.get("/log", task=task, lines=lines, **place.which(c)), as_json, lambda _: "")
        else:
            copy_log(place, task, lines, follow)
        return

    def copy(session: "Session") -> None:
        chunks = log_bytes(session, task, run_id, wanted)[1]
        with writing_to(sys.stdout):
            sys.stdout.buffer.writelines(chunks)

    perform((lambda session: log_page(session, task, run_id, wanted)) if as_json else copy, as_json, lambda _: "")


@keyrun.command()
@click.argument("task")
@click.option("--to", required=True, metavar="DIR", help="Where to write them; '.' for the current folder.")
@run_option
@place_options
@json_option
def outputs(task: str, to: str, run_id: str | None, place: Place, as_json: bool) -> None:
    """Write TASK's outputs under DIR, at their repository paths.

    Each output replaces the file or the whole folder that is at its path.
    """
    from keyrun.local.outputs import write_outputs

    if (place := place.of_run(run_id)).is_server:
        from keyrun.client import files

        perform(connected(lambda s, c: files.write_outputs(s, c, place.which(c), task, to)), as_json, text.outputs)
    else:
        perform(lambda session: write_outputs(session, task, run_id, to), as_json, text.outputs)


@keyrun.command()
@click.argument("task")
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@isolation_option
@run_option
@place_options
@json_option
def repro(task: str, command: tuple[str, ...], run_id: str | None, place: Place, as_json: bool) -> int:
    """Open a shell, or run COMMAND, in the sandbox that TASK had.

    The files are those that it started with, and its services are started too. Nothing is stored.
    The exit status is the command's own. With --json, its output goes to stderr.
    """
    from keyrun.local.repro import repro

    stdout = (sys.stderr if as_json else sys.stdout).fileno()
    if (place := place.of_run(run_id, otherwise_here=True)).is_server:
        from keyrun.client import files

        there = connected(lambda s, c: files.repro(s, c, place.which(c), task, command, stdout))
        return perform(there, as_json, lambda _: "").exit_code
    return perform(lambda s: repro(s, task, run_id, command, stdout), as_json, lambda _: "").exit_code


@keyrun.group()
def runs() -> None:
    """Look at this checkout's runs, or at a server's."""


@runs.command("list")
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True, help="How many to list.")
@click.option("--branch", metavar="NAME", help="On a server: only this branch's, and its pull requests'.")
@click.option("--author", metavar="NAME", help="On a server: only this author's.")
@click.option("--status", type=click.Choice(RUN_STATUSES, case_sensitive=False), help="Only those with this status.")
@place_options
@json_option
def list_runs(
    limit: int, branch: str | None, author: str | None, status: Status | None, place: Place, as_json: bool
) -> None:
    """List runs, newest first."""
    from keyrun.local.history import list_runs

    if branch or author or place.of_run(None).is_server:
        from keyrun.ci.values import ServerRuns
        from keyrun.cli import server_text

        def get(client: "Client") -> object:
            repo = place.name(client) if place.pull_request else place.repo or os.environ.get("KEYRUN_REPO")
            wanted = {"pull_request": place.pull_request, "branch": branch, "author": author, "status": status}
            return client.get("/runs", repo=repo or None, limit=limit, **wanted)

        ask(ServerRuns, get, as_json, server_text.runs)
    else:
        perform(lambda session: list_runs(session, limit, status), as_json, text.runs)


@runs.command("show")
@click.argument("run_id", metavar="[ID]", required=False)
@place_options
@json_option
def show_run(run_id: str | None, place: Place, as_json: bool) -> None:
    """Show a run's tasks and timings. The default is the latest run."""
    from keyrun.local.history import show_run

    if (place := place.of_run(run_id)).is_server:
        from keyrun.ci.values import ServerRunDetail
        from keyrun.cli import server_text

        ask(
            ServerRunDetail,
            lambda client: client.get("/status", **place.which(client)),
            as_json,
            server_text.run_detail,
        )
    else:
        perform(lambda session: show_run(session, run_id), as_json, text.run_detail)


def _steering(verb: str, help_text: str) -> None:
    @runs.command(verb, help=help_text)
    @click.argument("run_id", metavar="[ID]", required=False)
    @repo_option
    @pull_option
    @json_option
    def steer(run_id: str | None, repo: str | None, pull_request: int | None, as_json: bool) -> None:
        from keyrun.ci.values import ServerRuns
        from keyrun.cli import server_text

        if not (run_id or pull_request):
            raise click.UsageError("Give a run's ID, or --pull-request.")
        place = Place(repo, pull_request, run=run_id)
        ask(
            ServerRuns,
            lambda c: c.call("POST", f"/{verb}", query=place.which(c)),
            as_json,
            lambda v: server_text.runs(v) if v.runs else "It starts over.",
        )


_steering("cancel", "Cancel a run on the server. Tasks that another run wants go on.")
_steering("rerun", "Start a run on the server again. Stored passes are reused, so only what failed is executed.")
_steering("approve", "Let this version of an agent's or a fork's change run, though it changes the definitions.")
