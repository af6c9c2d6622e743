"""`keyrun runner placement` and `keyrun runner policy`: moving GitHub Actions' jobs between runners."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar

import click

from keyrun.cli.commands import runner
from keyrun.cli.options import json_option
from keyrun.cli.output import show
from keyrun.cli.runner_commands import ask_source, direct_option, repo_option
from keyrun.model.errors import UsageError

if TYPE_CHECKING:
    from keyrun.client.placements import Requests
    from keyrun.insights.placement.values import Wanted, WholeRequest

T = TypeVar("T")

_reason_option = click.option("--reason", metavar="TEXT", help="For whoever approves it.")
_id_argument = click.argument("number", metavar="ID")


def _change_options(command: Callable[..., T]) -> Callable[..., T]:
    @repo_option
    @click.option(
        "--to", multiple=True, metavar="LABEL…", help="What the jobs are to ask for. A runner needs them all."
    )
    @click.argument("more", nargs=-1, metavar="")
    @click.option("--remove", is_flag=True, help="Delete the variable, so that the jobs go to their fallback.")
    @click.option("--workflow", metavar="FILE", help="Change RUNNER_<WORKFLOW> in place of LINUX_RUNNER.")
    @wraps(command)
    def wanting(*, to: tuple[str, ...], more: tuple[str, ...], remove: bool, workflow: str | None, **rest: Any) -> T:
        from keyrun.insights.placement.values import Wanted
        from keyrun.insights.placement.variable import checked

        if more and not to:
            raise click.UsageError(f'Got the unexpected argument "{more[0]}". Labels follow --to.')
        return command(wanted=checked(Wanted((*to, *more), remove, workflow)), **rest)

    return wanting


def _show_request(call: Callable[["Requests"], "WholeRequest"], as_json: bool) -> None:
    from keyrun.cli import placement_text
    from keyrun.client.placements import Requests

    show(call(Requests()), as_json, placement_text.request)


@runner.group()
def placement() -> None:
    """Show where jobs run, and move them by changing one repository variable.

    The variable is LINUX_RUNNER, or RUNNER_<WORKFLOW> for one workflow. A change is previewed, requested, approved by
    an admin who is signed in to the console, and then run. All but show and preview need a server.
    """


@placement.command("show")
@repo_option
@direct_option
@json_option
def show_placement(repo: str | None, direct: bool, as_json: bool) -> None:
    """List what each job asks for now, and where it ran."""
    from keyrun.cli import placement_text

    show(ask_source(repo, direct, lambda source, name: source.placements(name)), as_json, placement_text.placements)


@placement.command()
@_change_options
@direct_option
@json_option
def preview(repo: str | None, wanted: "Wanted", direct: bool, as_json: bool) -> None:
    """Say which jobs would move, and what that would do to waits and cost. It changes nothing."""
    from keyrun.cli import placement_text

    show(ask_source(repo, direct, lambda source, name: source.preview(name, wanted)), as_json, placement_text.preview)


@placement.command()
@_change_options
@_reason_option
@json_option
def request(repo: str | None, wanted: "Wanted", reason: str | None, as_json: bool) -> None:
    """Request the change that preview shows, and print where an admin approves it."""
    from keyrun.client.insights import name_on_server

    name = name_on_server(click.get_current_context().obj, repo)
    _show_request(lambda requests: requests.make(name, wanted, reason), as_json)


@placement.command("list")
@click.argument("number", metavar="[ID]", required=False)
@click.option("--repo", metavar="OWNER/NAME", help="Default: every repository.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@json_option
def list_requests(number: str | None, repo: str | None, limit: int, as_json: bool) -> None:
    """List the requests, or show one with its preview and the jobs that were watched."""
    from keyrun.cli import placement_text
    from keyrun.client.placements import Requests

    if number is None:
        show(Requests().listed(repo, limit), as_json, placement_text.requests)
    else:
        _show_request(lambda requests: requests.show(number), as_json)


@placement.command(hidden=True)
@_id_argument
@json_option
def approve(number: str, as_json: bool) -> None:
    """Refuse, and say where a person approves it."""
    from keyrun.client.placements import Requests

    hint = f"Give an admin this address: {Requests().show(number).url}"
    raise UsageError("forbidden", "only a person who has signed in may approve a placement, and no token", hint)


@placement.command()
@_id_argument
@json_option
def run(number: str, as_json: bool) -> None:
    """Write the variable, within an hour of the approval. The server then watches the next 10 jobs."""
    _show_request(lambda requests: requests.run(number), as_json)


@placement.command()
@_id_argument
@json_option
def cancel(number: str, as_json: bool) -> None:
    """Withdraw a request. Of one that has run, end the watch and clear its alerts."""
    _show_request(lambda requests: requests.cancel(number), as_json)


@placement.command()
@_id_argument
@_reason_option
@json_option
def revert(number: str, reason: str | None, as_json: bool) -> None:
    """Request the value that the variable had before. That needs an approval and a run too."""
    _show_request(lambda requests: requests.revert(number, reason), as_json)


@runner.command()
@click.option(
    "--no-paid-minutes/--allow-paid-minutes",
    default=None,
    help="Whether a private repository's jobs may be moved to hosted runners. Only an owner allows it again.",
)
@click.option("--paid-exception", "paid_exceptions", multiple=True, metavar="OWNER/NAME[:FILE]", help="Exempt from it.")
@click.option("--controlled", multiple=True, metavar="PATTERN", help="Repositories that are read-only here.")
@click.option("--standby", multiple=True, metavar="PATTERN", help="Runners, labels or machines that are no target.")
@click.option("--remove", is_flag=True, help="Take the given entries out, in place of adding them.")
@json_option
def policy(no_paid_minutes: bool | None, remove: bool, as_json: bool, **given: tuple[str, ...]) -> None:
    """Show or change the CI policy, which limits where a server moves jobs."""
    from keyrun.cli import placement_text
    from keyrun.client.placements import Requests
    from keyrun.insights.placement.policy import edited

    if remove and not any(given.values()):
        raise click.UsageError("--remove needs --paid-exception, --controlled or --standby.")
    found = Requests().policy()
    if no_paid_minutes is not None or any(given.values()):
        found = Requests().save_policy(edited(found, no_paid_minutes, given, is_removal=remove))
    show(found, as_json, placement_text.policy)
