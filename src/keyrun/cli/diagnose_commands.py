"""The commands that say what failed and why."""

from typing import Literal

import click

from keyrun.cli.commands import keyrun
from keyrun.cli.options import jobs_option, json_option
from keyrun.cli.place import Place, ask, connected, perform, place_options, repo_option


@keyrun.command()
@click.option("--run", "run_id", metavar="ID", help="This run, not the latest.")
@place_options
@json_option
def failures(run_id: str | None, place: Place, as_json: bool) -> None:
    """Say what failed in the latest run, whose fault it is, and how to reproduce it."""
    from keyrun.cli import failure_text
    from keyrun.local.failures import failures

    if (place := place.of_run(run_id)).is_server:
        from keyrun.ci.values import ServerFailures
        from keyrun.cli import server_text

        ask(
            ServerFailures, lambda client: client.get("/failures", **place.which(client)), as_json, server_text.failures
        )
    else:
        perform(lambda session: failures(session, run_id), as_json, failure_text.failures)


@keyrun.group()
def tests() -> None:
    """Look at this repository's tests."""


@tests.command("list")
@click.option("--flaky", is_flag=True, help="Only those that have both failed and passed with one key.")
@click.option("--sort", type=click.Choice(["name", "score", "failures", "duration"]), default="name")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N.")
@place_options
@json_option
def list_tests(
    flaky: bool, sort: Literal["name", "score", "failures", "duration"], limit: int | None, place: Place, as_json: bool
) -> None:
    """List the tests that logs and reports have named, with their flake scores."""
    from keyrun.cli import failure_text
    from keyrun.local.tests import Tests, list_tests

    if (place := place.of_run(None)).is_server:
        ask(
            Tests,
            lambda c: c.get("/tests", flaky=flaky, sort=sort, limit=limit, **place.which(c)),
            as_json,
            failure_text.tests,
        )
        return
    perform(lambda session: list_tests(session, flaky=flaky, order=sort, limit=limit), as_json, failure_text.tests)


@keyrun.command()
@click.argument("task")
@click.option("--good", required=True, metavar="REV", help="A commit where TASK passed.")
@click.option("--bad", required=True, metavar="REV", help="A later one, where it failed.")
@click.option("--test", metavar="ID", help="Look only at this test of TASK.")
@jobs_option
@place_options
@json_option
def culprit(task: str, good: str, bad: str, test: str | None, jobs: int | None, place: Place, as_json: bool) -> None:
    """Find the commit that broke TASK, or that none did.

    Only commits that change its fingerprint are tried, stored results are reused, and flakes are allowed for.
    """
    from keyrun.cli import failure_text
    from keyrun.local.culprit import culprit

    if place.is_server:
        from keyrun.cli import remote_runs

        perform(
            connected(lambda s, c: remote_runs.culprit(s, c, place, task, good, bad, test)),
            as_json,
            failure_text.culprit,
        )
        return
    perform(lambda session: culprit(session, task, good, bad, test=test, jobs=jobs), as_json, failure_text.culprit)


@keyrun.command()
@click.option("--sample", type=click.IntRange(0), default=10, show_default=True, metavar="N",
              help="How many of this checkout's results to run again.")  # fmt: skip
@place_options
@json_option
def audit(sample: int, place: Place, as_json: bool) -> int:
    """Check every result's signature and files, run a sample again with no cache, and revoke what is wrong.

    Exit status: 1 if a result was wrong; 3 if the store was damaged.
    """
    from keyrun.cli import failure_text
    from keyrun.local.audit import audit

    if place.is_server:
        from keyrun.cli import remote_runs

        return perform(
            connected(lambda s, c: remote_runs.audit(s, c, place, sample)), as_json, failure_text.audit
        ).exit_status
    return perform(lambda session: audit(session, sample), as_json, failure_text.audit).exit_status


@keyrun.command()
@repo_option
@json_option
def clusters(repo: str | None, as_json: bool) -> None:
    """Group the failures of the server's open pull requests by test and error."""
    from keyrun.ci.notices.values import Clusters
    from keyrun.cli import merge_text

    ask(Clusters, lambda client: client.get("/clusters", repo=repo), as_json, merge_text.clusters)
