"""The commands that run a server, a worker or a front for agents, and look after their machine."""

import os
from typing import Any

import click

from keyrun.cli.commands import keyrun
from keyrun.cli.options import isolation_option, json_option
from keyrun.cli.output import show
from keyrun.cli.place import ask, connect
from keyrun.model.wording import counted

config_option = click.option(
    "--config", type=click.Path(exists=True, dir_okay=False, resolve_path=True), metavar="FILE",
    help="The server's settings. Default: the file last given, or keyrun.toml in KEYRUN_HOME.",
)  # fmt: skip


@keyrun.command()
@click.option("--listen", metavar="HOST:PORT", help="Default: 127.0.0.1:8470.")
@config_option
def serve(listen: str | None, config: str | None) -> None:
    """Run a team's CI: with no settings, on SQLite and this disk, with a worker of its own."""
    from keyrun.api.listening import bind
    from keyrun.ci.home import Home

    home = Home(config)
    # The rest takes seconds to load. With the port open first, a command after `keyrun serve &` waits for it.
    with home.occupy(), bind(listen or home.config.listen) as listener:
        from keyrun.api.serve import serve
        from keyrun.console.served import ServedConsole

        serve(home, listener, ServedConsole)


@keyrun.command()
@click.option("--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="Default: a free port on 127.0.0.1.")
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@json_option
@click.pass_obj
def console(folder: str, /, listen: str, no_browser: bool, as_json: bool) -> None:
    """Show this repository's runs on this machine in a browser, until Ctrl-C."""
    from keyrun.ci.values import SetupLink
    from keyrun.console.laptop import open_console

    def announce(link: SetupLink) -> None:
        show(link, as_json, lambda _: f"The console is at {link.url}\nCtrl-C stops it.")

    open_console(folder, listen, announce, in_browser=not no_browser)


@keyrun.command()
@click.argument("name")
@click.option("--role", required=True, type=click.Choice(["viewer", "member", "admin", "owner"]))
@config_option
@json_option
def invite(name: str, role: Any, config: str | None, as_json: bool) -> None:
    """Print a link with which NAME signs in to the console. It works once, for a day.

    Run it on the server's machine: no token can stand for a person.
    """
    from keyrun.auth.roles import OPERATOR
    from keyrun.ci.home import Home
    from keyrun.ci.hub import Hub
    from keyrun.ci.invitations import invite

    if not name.strip():
        raise click.UsageError("NAME is empty.")
    with Hub(Home(config)) as hub:
        show(invite(hub, OPERATOR, name.strip(), role, hub.home.url), as_json, lambda link: link.url)


@keyrun.group(invoke_without_command=True)
@click.option("--name", metavar="NAME", help="Default: the host's name.")
@click.option("--cpus", type=click.IntRange(1, 4096), metavar="N", help="How many its tasks may take together.")
@click.option("--memory", metavar="SIZE", help="Likewise, such as 32GiB.")
@click.option("--gpus", type=click.IntRange(0), metavar="N", help="Likewise.")
@click.option("--open/--no-open", "runs_open", default=None,
              help="Whether to take open tasks, which get this host's network. Default: unless untrusted.")  # fmt: skip
@click.option("--canary", is_flag=True, help="Be among the first to get each new microVM image.")
@isolation_option
def worker(
    name: str | None, cpus: int | None, memory: str | None, gpus: int | None, runs_open: bool | None, canary: bool
) -> int:
    """Execute tasks for KEYRUN_SERVER, in the tier of KEYRUN_TOKEN.

    SIGTERM lets the running tasks end. A second signal stops them, and they run again elsewhere.
    """
    if click.get_current_context().invoked_subcommand:
        return 0
    from keyrun.store.settings import read_settings, size_setting
    from keyrun.worker.loop import Options, work

    options = Options(name, cpus, size_setting("--memory", memory) if memory else None, gpus, runs_open, canary)
    with connect() as client:
        return work(client, read_settings(), options)


@worker.command("list")
@json_option
def list_workers(as_json: bool) -> None:
    """List the server's workers and lanes."""
    from keyrun.ci.values import Fleet
    from keyrun.cli import server_text

    ask(Fleet, lambda client: client.get("/workers"), as_json, server_text.fleet)


@keyrun.command()
@click.argument("file", type=click.Path(dir_okay=False))
@config_option
@json_option
def backup(file: str, config: str | None, as_json: bool) -> None:
    """Write the server's records and blobs to FILE. Run it on the server's machine, which may go on serving."""
    from keyrun.ci.backup import back_up
    from keyrun.ci.home import Home
    from keyrun.ci.hub import Hub

    with Hub(Home(config)) as hub:
        made = back_up(hub, os.path.abspath(file))
    amount = f"{counted(made.rows, 'record')} and {counted(made.blobs, 'blob')}"
    caution = f"It is of no use without {made.master_key_file}: keep a copy of that apart."
    show(made, as_json, lambda _: f"Wrote {amount} to {made.path}.\n{caution}")


@keyrun.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "--master-key", type=click.Path(exists=True, dir_okay=False), metavar="FILE", help="The old server's master.key."
)
@config_option
@json_option
def restore(file: str, master_key: str | None, config: str | None, as_json: bool) -> None:
    """Fill a new server's database and blob store from a backup. They need not be of the same kinds."""
    from keyrun.ci.backup import restore
    from keyrun.ci.home import Home

    home = Home(config)
    made = restore(home, file, master_key)
    home.remember_config()
    show(
        made,
        as_json,
        lambda _: f"Restored {counted(made.rows, 'record')} and {counted(made.blobs, 'blob')}. Next: `keyrun serve`.",
    )


@keyrun.command("audit-log")
@click.option("--limit", type=click.IntRange(1, 10_000), default=100, show_default=True)
@click.option("--before", type=click.IntRange(1), metavar="N", help="Only entries with a lower number.")
@json_option
def audit_log(as_json: bool, **query: Any) -> None:
    """Show who changed what on the server, the newest first."""
    from keyrun.ci.values import AuditLog
    from keyrun.cli import server_text

    ask(AuditLog, lambda client: client.get("/audit-log", **query), as_json, server_text.audit_log)


@keyrun.command()
@click.pass_obj
def mcp(folder: str) -> None:
    """Serve this repository's CI to a coding agent, over MCP on standard input and output."""
    from keyrun.mcp.server import serve

    serve(folder)
