"""The commands that plan and run tasks."""

from typing import TYPE_CHECKING

import click

from keyrun.cli import text
from keyrun.cli.place import Place, connected, place_options

if TYPE_CHECKING:
    from keyrun.local.session import Session
from keyrun.cli.commands import keyrun
from keyrun.cli.options import (
    base_option,
    isolation_option,
    jobs_option,
    json_option,
    rev_option,
    targets_argument,
)
from keyrun.cli.place import perform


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
