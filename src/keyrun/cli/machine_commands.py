"""`keyrun runner`: own machines as runners."""

import os
import signal
import sys
import threading
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from keyrun.cli.commands import runner
from keyrun.cli.options import json_option, stacked
from keyrun.cli.output import show, write, writing_to
from keyrun.cli.progress import Progress, progress_for
from keyrun.cli.runner_commands import repo_option
from keyrun.model.errors import UsageError
from keyrun.model.text import printable

if TYPE_CHECKING:
    from keyrun.machines.steps import Plan
    from keyrun.machines.wanted import Wanted


_host_option = click.option("--host", metavar="NAME", help="This machine's name. Default: its host name.")
_slot_option = click.option(
    "--slot", type=click.IntRange(1, 99), default=1, metavar="N", help="2, 3 and so on, for more jobs at once."
)
_dry_option = click.option("--dry-run", is_flag=True, help="Only show it.")
_root_option = click.option(
    "--root", default="/", type=click.Path(exists=True, file_okay=False), help="Change this tree, and start nothing."
)
_dir_option = click.option("--dir", "folder", required=True, metavar="DIR", help="The runner's, with config.sh.")


class _Log(Progress):
    def warning(self, message: str) -> None:
        """A service's log must show that a fault lasts."""
        write(sys.stderr, printable(f"warning: {message}\n"))


_service_options = stacked(
    repo_option,
    _host_option,
    _slot_option,
    click.option("--label", "labels", multiple=True, metavar="LABEL", help="A further one. May be repeated."),
    click.option("--mount", "mounts", multiple=True, metavar="DIR", help="Show jobs this folder, read-only."),
    click.option("--allow-public", is_flag=True, help="Even for a public repository."),
    click.option("--token-file", metavar="FILE", help="Register with this token, and not the login of gh."),
)


def _path(given: str) -> str:
    return os.path.normpath(os.path.join(click.get_current_context().obj, os.path.expanduser(given)))


def _refuse_windows() -> None:
    if sys.platform == "win32":
        hint = "Run `wsl --install` in PowerShell, install keyrun inside it, and run this command there."
        raise UsageError("wrong_platform", "on Windows, a runner is set up inside WSL2", hint)


def _wanted(
    repo: str | None,
    host: str | None,
    slot: int,
    labels: tuple[str, ...] = (),
    mounts: tuple[str, ...] = (),
    allow_public: bool = False,
    token_file: str | None = None,
) -> "Wanted":
    _refuse_windows()
    from keyrun.forge.github_login import Login
    from keyrun.machines.readings import this_host
    from keyrun.machines.wanted import Wanted
    from keyrun.remote.naming import remote_addresses

    slug = Login().required_slug(repo, () if repo else remote_addresses(click.get_current_context().obj))
    named = tuple(filter(None, (label.strip() for given in labels for label in given.split(","))))
    paths = tuple(dict.fromkeys(map(_path, mounts)))
    return Wanted(slug, this_host(host), slot, named, paths, allow_public, token_file and _path(token_file))


def _carry_out(plan: "Plan", as_json: bool) -> None:
    from keyrun.cli import machine_text
    from keyrun.machines.steps import carry_out

    stream = sys.stderr if as_json else sys.stdout
    write(sys.stderr, printable("".join(f"warning: {warning}\n" for warning in plan.setup.warnings)))
    if not plan.setup.is_dry_run:
        carry_out(plan.steps, lambda command: write(stream, printable(machine_text.command(command)) + "\n"))
    show(plan.setup, as_json, machine_text.setup)


@runner.command()
@_service_options
@click.option("--memory", default="75%", show_default=True, metavar="SIZE", help="Its cap, such as 8GiB.")
@_root_option
@_dry_option
@json_option
def add(memory: str, root: str, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Make this machine a runner, with a new sandbox for each job.

    Every command is printed before it runs. Running this again is safe, and applies the options given then.
    """
    wanted = _wanted(**given)
    from keyrun.machines.adding import plan_add
    from keyrun.machines.readings import this_platform

    _carry_out(plan_add(wanted, memory, _path(root), this_platform(), is_dry=dry_run), as_json)


@runner.command()
@repo_option
@_slot_option
@_root_option
@_dry_option
@json_option
def remove(repo: str | None, slot: int, root: str, dry_run: bool, as_json: bool) -> None:
    """Undo `runner add`, once the running job has ended."""
    wanted = _wanted(repo, None, slot)
    from keyrun.machines.removing import plan_remove

    _carry_out(plan_remove(wanted, _path(root), is_dry=dry_run), as_json)


@runner.command()
@_service_options
@click.option("--once", is_flag=True, help="End after one job.")
def serve(once: bool, **given: Any) -> None:
    """Take jobs, each as a new runner in a new sandbox. This is what the service of `runner add` runs.

    On SIGTERM it ends, after the running job.
    """
    wanted = _wanted(**given)
    from keyrun.machines import service

    def log(data: bytes) -> None:
        with writing_to(sys.stdout):
            sys.stdout.write(printable(data.decode(errors="replace")))

    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    service.serve(wanted, _Log(sys.stderr), log, stopping, once=once)


@runner.command()
@click.option("--stdin", "from_stdin", is_flag=True, help="Save one from `token create --role health`.")
@click.option("--rotate", is_flag=True, help="Make a new one, and revoke the saved one.")
@click.option("--repo", "repositories", multiple=True, metavar="NAME", help="Make one for only these of the server's.")
@_host_option
@json_option
def key(from_stdin: bool, rotate: bool, repositories: tuple[str, ...], host: str | None, as_json: bool) -> None:
    """Make and save a key that can report this machine's health, and do nothing else. It is never printed."""
    from keyrun.cli import machine_text
    from keyrun.machines.key import ensure_key
    from keyrun.machines.readings import this_host
    from keyrun.machines.secret_files import secret_in

    if from_stdin and (rotate or repositories):
        raise click.UsageError("--stdin goes with neither --rotate nor --repo.")
    given = None
    if from_stdin:
        typed = click.prompt("Key", hide_input=True, err=True).encode() if sys.stdin.isatty() else None
        given = secret_in(typed or sys.stdin.buffer.read(1 << 16), "the input")
    show(ensure_key(this_host(host), list(repositories), given=given, rotate=rotate), as_json, machine_text.key)


@runner.command()
@click.option("--once", is_flag=True, help="Send one, and end.")
@_dry_option
@_host_option
@json_option
def heartbeat(once: bool, dry_run: bool, host: str | None, as_json: bool) -> None:
    """Tell the server every 2 minutes how this machine and its runners are doing."""
    _refuse_windows()
    from keyrun.cli import machine_text
    from keyrun.machines.heartbeat import beat_for_ever, take_heartbeat
    from keyrun.machines.key import require_key
    from keyrun.machines.readings import this_host

    if not (once or dry_run):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # being stopped is no error
        beat_for_ever(this_host(host), _Log(sys.stderr))
    beat = take_heartbeat(this_host(host))
    if not dry_run:
        require_key().send(beat)
    show(beat, as_json, machine_text.heartbeat)


@runner.group()
def hooks() -> None:
    """Report each job's memory, kills, swap and load from a runner that keyrun did not set up."""


@hooks.command("install")
@_dir_option
@_host_option
@json_option
def install_hooks(folder: str, host: str | None, as_json: bool) -> None:
    """Turn the hooks on in the runner's .env, beside any that are there."""
    _refuse_windows()
    from keyrun.cli import machine_text
    from keyrun.machines import hooks
    from keyrun.machines.readings import this_host

    show(hooks.install_hooks(_path(folder), host and this_host(host)), as_json, machine_text.hooks)


@hooks.command("remove")
@_dir_option
@json_option
def remove_hooks(folder: str, as_json: bool) -> None:
    """Turn them off, and put the earlier ones back."""
    _refuse_windows()
    from keyrun.cli import machine_text
    from keyrun.machines import hooks

    show(hooks.remove_hooks(_path(folder)), as_json, machine_text.hooks)


@hooks.command(hidden=True)
@click.option("--job", type=int, required=True)
@click.option("--worker", type=int, required=True)
def watch(job: int, worker: int) -> None:
    from keyrun.machines import watch

    watch.watch(job, worker, _Log(sys.stderr))


@runner.command()
@repo_option
@click.option("--all", "is_all", is_flag=True, help="Every repository of its account.")
@json_option
def audit(repo: str | None, is_all: bool, as_json: bool) -> int:
    """List every self-hosted runner, and how outsiders' code could reach one. It asks GitHub with your own login.

    Exit status: 1 with a finding of high severity; 3 if something could not be checked.
    """
    from keyrun.cli import machine_text
    from keyrun.client.insights import heard_runners
    from keyrun.forge.github_login import Login
    from keyrun.insights import audit
    from keyrun.remote.naming import remote_addresses

    login, remotes = Login(), remote_addresses(click.get_current_context().obj)
    slug = login.slug(repo, remotes) if is_all else login.required_slug(repo, remotes)
    with closing(progress_for(on_stdout=False)) as progress:
        found = audit.audit(login, slug, heard_runners(progress), progress, is_all)
    show(found, as_json, machine_text.audit)
    return found.exit_status
