"""The commands. Each imports its operation when it is called, so that none pays for the others."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar, get_args

import click

from keyrun.cli import text
from keyrun.cli.output import show, writing_to
from keyrun.cli.place import Place, ask, connected, place_options
from keyrun.cli.progress import progress_for
from keyrun.model.environment import CONDA_SUBDIRS, GPU_KIND
from keyrun.model.results import RUN_STATUSES, Isolation, Status

if TYPE_CHECKING:
    from keyrun.local.session import Session
    from keyrun.remote.client import Client

T = TypeVar("T")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
run_option = click.option("--run", "run_id", metavar="ID", help="This run, not the latest one with the task.")
rev_option = click.option("--rev", metavar="REV", help="Use this commit instead of the working tree.")
base_option = click.option("--base", metavar="REV", help="Compare with the merge base with REV.")
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1, 4096), metavar="N", help="How many cpus tasks may take together."
)
isolation_option = click.option(
    "--isolation", type=click.Choice(get_args(Isolation), case_sensitive=False), expose_value=False,
    callback=lambda _, __, chosen: chosen and os.environ.update(KEYRUN_ISOLATION=chosen),
    help="What tasks run in on this machine. Also KEYRUN_ISOLATION.",
)  # fmt: skip
targets_argument = click.argument("targets", nargs=-1, metavar="[TARGET]...")


def perform(operation: Callable[["Session"], T], as_json: bool, render: Callable[[T], str]) -> T:
    from keyrun.local.session import in_session

    context = click.get_current_context()
    with closing(progress_for(on_stdout=context.info_name == "run" and not as_json)) as progress:
        value = in_session(context.obj, progress, operation)
    show(value, as_json, render)
    return value


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option("-C", "folder", type=click.Path(exists=True, file_okay=False), default=".", metavar="DIR",
              help="Act as if started in DIR.")  # fmt: skip
@click.version_option(package_name="keyrun", prog_name="keyrun")
@click.pass_context
def keyrun(context: click.Context, folder: str) -> None:
    """Run only the tasks whose inputs changed, each in a fresh sandbox.

    Tasks are discovered, or defined in .keyrun/*.star. State is kept in KEYRUN_HOME.
    KEYRUN_SERVER and KEYRUN_TOKEN point commands at a server.

    Exit status: 0 passed; 1 the code failed; 2 wrong usage or definitions; 3 the machine failed,
    so the code was not tested; 4 held by a budget; 130 interrupted.
    """
    context.obj = os.path.abspath(folder)


@keyrun.command()
@targets_argument
@rev_option
@base_option
@jobs_option
@click.option("--fail-fast", is_flag=True, help="Stop everything at the first failure.")
@click.option("--rerun", is_flag=True, help="Ignore stored results for the targets.")
@click.option("--no-diagnose", is_flag=True, help="Do not run a failed task at the base, or with more inputs.")
@isolation_option
@place_options
@json_option
def run(
    targets: tuple[str, ...],
    rev: str | None,
    base: str | None,
    jobs: int | None,
    fail_fast: bool,
    rerun: bool,
    no_diagnose: bool,
    place: Place,
    as_json: bool,
) -> int:
    """Run the tasks that have no stored result.

    TARGET is a task, a check or a pattern such as 'test:*'. The default is every task that is not
    open. The working tree is taken as `git add -A` would see it, and is never changed: use
    `keyrun outputs` to get what a task wrote. With --remote, it is sent to the server's workers.
    """
    if place.is_server:
        from keyrun.cli import remote_runs, server_text
        from keyrun.model.results import exit_status

        options = {"fail_fast": fail_fast, "rerun": rerun, "diagnose": not no_diagnose}
        there = connected(
            lambda session, client: remote_runs.run(session, client, place, targets, rev, base, **options)
        )
        ended = perform(there, as_json, server_text.followed)
        return exit_status(ended.status, ended.tasks)
    from keyrun.local.run import run

    def operation(session: "Session") -> "text.Run":
        return run(
            session, targets, rev=rev, base=base, jobs=jobs, fail_fast=fail_fast, rerun=rerun, diagnose=not no_diagnose
        )

    return perform(operation, as_json, text.run).exit_status


@keyrun.command()
@targets_argument
@rev_option
@base_option
@click.option("--explain", is_flag=True, help="List the hits too, with every reason and key.")
@place_options
@json_option
def plan(
    targets: tuple[str, ...], rev: str | None, base: str | None, explain: bool, place: Place, as_json: bool
) -> None:
    """Show what a run would do, and why, without running anything.

    TARGET is as for `keyrun run`. With --base, the tasks added, removed and redefined are listed too.
    """
    from keyrun.local.plan import plan

    def operation(session: "Session") -> "text.Plan":
        if not place.is_server:
            return plan(session, targets, rev=rev, base=base)
        from keyrun.cli import remote_runs

        return connected(lambda _, client: remote_runs.plan(session, client, place, targets, rev, base))(session)

    perform(operation, as_json, lambda value: text.plan(value, explain))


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


@keyrun.command()
@click.option("--dry-run", is_flag=True, help="Print the Starlark, and write nothing.")
@json_option
def init(dry_run: bool, as_json: bool) -> None:
    """Write the discovered tasks to .keyrun/ci.star, to edit. Their keys stay the same."""
    from keyrun.local.init import init

    perform(lambda session: init(session, dry_run=dry_run), as_json, text.initialized)


@keyrun.command()
@click.option("--commits", type=click.IntRange(1, 100_000), default=100, show_default=True, metavar="N",
              help="How many first-parent commits to count.")  # fmt: skip
@click.option("--rev", metavar="REV", help="End at this commit instead of HEAD.")
@click.option("--current-definitions", is_flag=True, help="Plan every commit with today's .keyrun folder.")
@json_option
def replay(commits: int, rev: str | None, current_definitions: bool, as_json: bool) -> None:
    """Show the share of tasks that would have been hits over recent history, and what cost the misses.

    Nothing is run. A commit that has no definitions is planned with today's.
    """
    from keyrun.local.replay import replay

    perform(lambda s: replay(s, commits, rev=rev, current_definitions=current_definitions), as_json, text.replay)


@keyrun.command()
@click.option("--update", is_flag=True, help="Move every pin to the newest version that matches.")
@click.option("--timings", is_flag=True, help="Pin the latest timings of tasks with shards, and move no other pin.")
@click.option("--platform", type=click.Choice(list(CONDA_SUBDIRS)), help="The platform of tasks that name none.")
@click.option("--gpu", metavar="'MODEL, DRIVER'", help="The GPU of tasks that have gpus. Default: this machine's.")
@json_option
def lock(update: bool, timings: bool, platform: str | None, gpu: str | None, as_json: bool) -> None:
    """Pin the root, toolchains, rule libraries, platform, GPU and shards' timings in .keyrun/lock.

    Commit that file, and keys are the same on every machine. Existing pins are kept.
    """
    from keyrun.local.lock import write_lock

    if gpu is not None and not re.fullmatch(GPU_KIND, gpu := gpu.strip()):
        raise click.UsageError("--gpu is a line of `nvidia-smi --query-gpu=name,driver_version --format=csv,noheader`.")
    perform(lambda s: write_lock(s, update=update, timings=timings, platform=platform, gpu=gpu), as_json, text.locked)


@keyrun.command()
@json_option
def doctor(as_json: bool) -> int:
    """Check that this host can run tasks, and say how to mend it if not."""
    from keyrun.local.doctor import doctor

    return 0 if perform(doctor, as_json, text.diagnosis).ok else 3


@keyrun.command()
@click.option("--max-size", metavar="SIZE", help="Such as 5GiB. Default: KEYRUN_MAX_STORE_SIZE, or 20GiB.")
@click.option("--remote", is_flag=True, help="Have the server expire its old logs and outputs now.")
@json_option
def gc(max_size: str | None, remote: bool, as_json: bool) -> None:
    """Evict what was used longest ago, until the store fits its bound.

    What a run in progress has used is kept.
    """
    if remote:
        from keyrun.ci.values import Expired
        from keyrun.cli import server_text

        if max_size:
            raise click.UsageError("A server expires by age, so --remote cannot go with --max-size.")
        ask(Expired, lambda client: client.call("POST", "/expire"), as_json, server_text.expired)
        return
    from keyrun.local.gc import collect_garbage
    from keyrun.store.settings import size_setting

    bound = None if max_size is None else size_setting("--max-size", max_size)
    perform(lambda session: collect_garbage(session, bound), as_json, text.eviction)
