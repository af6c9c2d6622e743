"""The commands of the cache for other tools."""

import sys
from typing import TYPE_CHECKING, Any

import click

from keyrun.cache import values
from keyrun.cache.catalog import build_tools
from keyrun.cache.gateway.package_wiring import PACKAGE_MANAGERS
from keyrun.cli import cache_text
from keyrun.cli.commands import cache
from keyrun.cli.options import json_option, seconds
from keyrun.cli.output import write
from keyrun.cli.place import here_or_there, route
from keyrun.model.errors import UsageError
from keyrun.model.text import printable

if TYPE_CHECKING:
    from keyrun.ci.hub import Hub

_CLASSES = click.Choice(["protected", "pull-request", "fork", "release"])
TOOLS = sorted(build_tools() | PACKAGE_MANAGERS)
_writer_option = click.option(
    "--writer", required=True, metavar="WRITER", help="As `cache token` and `cache stats` name it."
)


@cache.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--repo", metavar="NAME", help="With a token of the API. Default: this clone's.")
@click.option("--class", "token_class", type=_CLASSES, help="Act with fewer rights. An admin may also be protected.")
@click.option("--job", metavar="NAME", help="What this job is called among the writers.")
@click.option("--scope", metavar="S", help="Such as a pull request's number: its jobs then share an overlay.")
@click.option("--without", multiple=True, type=click.Choice(TOOLS), metavar="TOOL",
              help=f"Leave this one as it is: {', '.join(TOOLS)}. May be repeated.")  # fmt: skip
@click.option("--deadline", default="3s", envvar="KEYRUN_CACHE_DEADLINE", metavar="DURATION", show_default=True,
              help="How long the server may be silent.")  # fmt: skip
@click.option("--bazel-grpc", "with_grpc", is_flag=True, help="Give Bazel REAPI over gRPC, and not HTTP.")
@click.pass_obj
def execute(folder: str, /, command: tuple[str, ...], deadline: str, **options: Any) -> int:
    """Run COMMAND with every supported tool pointed at the cache, and exit as it does.

    The identity is KEYRUN_CACHE_TOKEN, else KEYRUN_TOKEN, else the OIDC token of a GitHub Actions job.
    If the server fails, COMMAND runs without it.
    """
    from keyrun.cache.gateway.running import Options, run

    if (deadline_s := seconds("--deadline", deadline)) < 1:
        raise UsageError("usage", "--deadline is at least 1s", "A busy server needs that long to say so.")
    given = Options(deadline_s=deadline_s, **options)
    return run(command, folder, given, lambda text: write(sys.stderr, printable(f"keyrun: {text}") + "\n"))


@cache.command("token")
@click.option("--repo", required=True, metavar="NAME")
@click.option("--class", "token_class", required=True, type=_CLASSES)
@click.option("--scope", metavar="S", help="Pull-request tokens with one scope share an overlay. Default: its own.")
@click.option("--name", help="For the list of writers.")
@click.option("--job", metavar="NAME", help="For one job: its shared entries wait for `cache finish`. It lasts 6h.")
@click.option("--for-jobs", is_flag=True, help="Only for `cache exec`, each of which is then a job of its own.")
@click.option("--expires", metavar="DURATION", help="Such as 8h.")
@json_option
def create_token(expires: str | None, as_json: bool, **options: Any) -> None:
    """Print a new cache token. It is shown this once. With no KEYRUN_TOKEN, this works on the server in KEYRUN_HOME."""
    options["expires_in_s"] = expires and seconds("--expires", expires)

    def here(hub: "Hub") -> values.CacheToken:
        from keyrun.api.routes.cache import NewCacheToken
        from keyrun.api.routing import checked
        from keyrun.auth.roles import OPERATOR
        from keyrun.ci.cache import create_token

        return create_token(hub, OPERATOR, **checked(NewCacheToken, options).model_dump())

    here_or_there(
        values.CacheToken, here, lambda c: c.post("/cache/tokens", **options), as_json, lambda made: made.token
    )


@cache.command()
@_writer_option
@click.option("--failed", is_flag=True, help="Drop its shared entries instead.")
@json_option
def finish(writer: str, failed: bool, as_json: bool) -> None:
    """End a token that was made with --job, and publish its shared entries."""
    _end(writer, "failed" if failed else "finished", as_json)


@cache.command()
@_writer_option
@json_option
def revoke(writer: str, as_json: bool) -> None:
    """End a token, and keep what it has published."""
    _end(writer, "revoked", as_json)


@cache.command()
@_writer_option
@click.option("--dry-run", is_flag=True, help="Only say what would go, and who has read it.")
@json_option
def purge(writer: str, dry_run: bool, as_json: bool) -> None:
    """End a token, remove its entries from every tier, and list who read them."""
    _operate(
        values.Purge,
        "purge",
        f"POST {route('cache/writers', writer)}/purge",
        as_json,
        cache_text.purge,
        writer,
        dry_run=dry_run,
    )


@cache.command()
@click.option("--repo", metavar="NAME", help="Default: all.")
@click.option("--days", type=click.IntRange(1, 365), default=7, show_default=True)
@json_option
def stats(repo: str | None, days: int, as_json: bool) -> None:
    """Show hit rates, bytes, tiers, quotas and writers."""
    _operate(values.Stats, "stats", "GET /cache/stats", as_json, cache_text.stats, repo=repo, days=days)


@cache.command()
@_writer_option
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True)
@json_option
def show(writer: str, limit: int, as_json: bool) -> None:
    """Show what a token has written and restored, and who has read its entries."""
    _operate(
        values.WriterDetails,
        "writer_details",
        f"GET {route('cache/writers', writer)}",
        as_json,
        cache_text.details,
        writer,
        limit=limit,
    )


def _end(writer: str, outcome: values.State, as_json: bool) -> None:
    def here(hub: "Hub") -> values.WriterInfo:
        from keyrun.auth.roles import OPERATOR
        from keyrun.ci.cache import end_token

        return end_token(hub, OPERATOR, writer, outcome)

    here_or_there(
        values.WriterInfo,
        here,
        lambda c: c.post(f"{route('cache/writers', writer)}/end", outcome=outcome),
        as_json,
        cache_text.ended,
    )


def _operate(kind: Any, operation: str, request: str, as_json: bool, render: Any, *named: str, **query: Any) -> None:
    def here(hub: "Hub") -> Any:
        from keyrun.auth.roles import OPERATOR
        from keyrun.ci import cache

        hub.cache.tally.has_others = True
        if operation != "purge":  # which waits for itself, after the entries are gone
            hub.cache.tally.settle()
        return getattr(cache, operation)(hub, OPERATOR, *named, **query)

    method, path = request.split()
    here_or_there(kind, here, lambda client: client.call(method, path, query=query), as_json, render)
