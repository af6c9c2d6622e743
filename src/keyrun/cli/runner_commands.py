"""`keyrun runner`: insights for GitHub Actions."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeVar

import click

from keyrun.cli.commands import runner
from keyrun.cli.options import json_option, stacked
from keyrun.cli.output import show
from keyrun.cli.progress import progress_for

if TYPE_CHECKING:
    from keyrun.client.insights import Source
    from keyrun.insights.settings import CostSettings

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

repo_option = click.option("--repo", metavar="OWNER/NAME", help="Default: this clone's remote.")
direct_option = click.option("--direct", is_flag=True, help="Ignore KEYRUN_SERVER.")


def _report_options(days: int) -> Callable[[F], F]:
    options = (
        repo_option,
        click.option("--all", "is_all", is_flag=True, help="Every repository of its account."),
        click.option("--days", type=click.IntRange(1, 90), default=days, show_default=True),
        click.option("--refresh", is_flag=True, help="Ask GitHub now, however recent the last sync is."),
    )
    return stacked(*options, direct_option, json_option)


_change_options = stacked(
    repo_option,
    click.option("--pull-request", type=click.IntRange(1, 2**31 - 1), metavar="N", help="Its newest commit."),
    click.option("--run", type=click.IntRange(1, 2**53 - 1), metavar="ID", help="One workflow run instead."),
    direct_option,
    json_option,
)


def ask_source(
    repo: str | None, direct: bool, question: Callable[["Source", str | None], T], is_all: bool = False
) -> T:
    from keyrun.client.insights import ask

    with closing(progress_for(on_stdout=False)) as progress:
        return ask(click.get_current_context().obj, progress, repo, question, is_direct=direct, is_all=is_all)


@runner.command()
@_report_options(days=7)
def status(repo: str | None, is_all: bool, days: int, refresh: bool, direct: bool, as_json: bool) -> None:
    """Show runners, waits and run times, failures by whose fault they are, and advice."""
    from keyrun.cli import runner_text
    from keyrun.insights.values import Overview, Scope

    def question(source: "Source", name: str | None) -> Overview:
        scope = Scope(name, is_all, days, refresh)
        return (
            source.overview(scope, "all", None) if as_json else source.overview(scope, "failed", runner_text.FAILURES)
        )

    show(ask_source(repo, direct, question, is_all), as_json, runner_text.overview)


@runner.command()
@_report_options(days=30)
def compare(repo: str | None, is_all: bool, days: int, refresh: bool, direct: bool, as_json: bool) -> None:
    """Compare GitHub's runners and your own machines: jobs, minutes, waits, failures and estimated cost."""
    from keyrun.cli import runner_text
    from keyrun.insights.values import Scope

    found = ask_source(repo, direct, lambda source, name: source.costs(Scope(name, is_all, days, refresh)), is_all)
    show(found, as_json, runner_text.costs)


@runner.command()
@_change_options
def verdict(repo: str | None, pull_request: int | None, run: int | None, direct: bool, as_json: bool) -> int:
    """Say whether a pull request's red jobs are the fault of the code or of the machine.

    Exit status: 0 if all passed; 1 if the code failed; 3 if it was not tested, or not yet.
    """
    from keyrun.cli import runner_text
    from keyrun.insights.values import Asked

    _require_one(pull_request, run)
    found = ask_source(repo, direct, lambda source, name: source.verdict(name, Asked(pull_request, run)))
    show(found, as_json, runner_text.verdict)
    return found.exit_status


@runner.command()
@click.option("--dry-run", is_flag=True, help="Only say what would be run.")
@_change_options
def rerun(
    repo: str | None, pull_request: int | None, run: int | None, dry_run: bool, direct: bool, as_json: bool
) -> int:
    """Run again the jobs whose verdict is machine or never_ran, at most twice.

    Exit status: 3 if one could not be started.
    """
    from keyrun.cli import runner_text
    from keyrun.insights.values import Asked

    _require_one(pull_request, run)
    done = ask_source(repo, direct, lambda source, name: source.rerun(name, Asked(pull_request, run), is_dry=dry_run))
    show(done, as_json, runner_text.rerun)
    return done.exit_status


def _require_one(pull_request: int | None, run: int | None) -> None:
    if (pull_request is None) == (run is None):
        raise click.UsageError("Give either --pull-request or --run.")


_power_options = stacked(
    click.option("--idle-watts", metavar="W"),
    click.option("--loaded-watts", metavar="W"),
    click.option("--wear-per-hour", metavar="AMOUNT", help="For each busy hour."),
    direct_option,
    json_option,
)


@runner.command()
@click.option(
    "--plan", type=click.Choice(["free", "pro", "team", "enterprise"], case_sensitive=False), help="On GitHub."
)
@click.option("--account-plan", "account_plans", multiple=True, metavar="ACCOUNT=PLAN", help="Where it differs.")
@click.option("--currency", metavar="CODE", help="Of power and wear.")
@click.option("--usd-rate", metavar="USD", help="What one unit of it is worth.")
@click.option("--kwh-price", metavar="AMOUNT")
@click.option("--hosted-slowdown", metavar="FACTOR", help="Of an own machine's job on GitHub's 2 cores.")
@click.option("--price", "prices", multiple=True, metavar="KIND=USD", help="For a minute. KIND= restores GitHub's.")
@click.option("--label", "labels", multiple=True, metavar="LABEL=KIND", help="The size of a larger runner.")
@_power_options
def settings(direct: bool, as_json: bool, **given: Any) -> None:
    """Show or change the figures that costs are estimated from.

    Watts and wear are for machines with none of their own.
    """
    from keyrun.insights.settings import checked, pairs
    from keyrun.model.plain import plain

    def change(old: "CostSettings") -> "CostSettings":
        new = plain(old) | {name: value for name, value in given.items() if isinstance(value, str)}
        if new["currency"].strip().upper() != old.currency:
            new["usd_rate"] = given["usd_rate"]
        for name in ("account_plans", "prices", "labels"):
            merged = new[name] | pairs(given[name], name.replace("_", " "))
            new[name] = {key: value for key, value in merged.items() if value != ""}
        return checked(new)

    _change_settings(change if any(value not in (None, ()) for value in given.values()) else None, direct, as_json)


@runner.command()
@click.argument("name")
@click.option("--runner", "runners", multiple=True, metavar="PATTERN", help="Of runners' names. May be repeated.")
@click.option("--always-on/--on-demand", "is_always_on", default=None, help="Whether it takes power between jobs.")
@click.option("--remove", is_flag=True)
@_power_options
def machine(name: str, remove: bool, direct: bool, as_json: bool, **given: Any) -> None:
    """Group runners into one physical machine, and say what it takes to run."""
    from keyrun.insights.settings import with_machine

    changes = None if remove else {field: value for field, value in given.items() if value not in (None, ())}
    _change_settings(lambda old: with_machine(old, name.strip(), changes), direct, as_json)


def _change_settings(change: Callable[["CostSettings"], "CostSettings"] | None, direct: bool, as_json: bool) -> None:
    from keyrun.cli import runner_text
    from keyrun.insights.settings import ShownSettings

    def question(source: "Source", _: str | None) -> ShownSettings:
        shown = source.settings()
        return source.save_settings(change(shown.settings)) if change else shown

    show(ask_source(None, direct, question, is_all=True), as_json, runner_text.settings)
