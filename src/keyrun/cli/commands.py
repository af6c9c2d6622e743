"""The tree of commands. Each command imports its operation when it is called, so that none pays for the others."""

import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import click


class _LateGroup(click.Group):
    """Its commands are declared in `PART_commands.py` for each of its parts, and imported when one is wanted."""

    def __init__(self, *args: Any, parts: Sequence[str], **options: Any) -> None:
        super().__init__(*args, **options)
        self._parts = parts

    def list_commands(self, ctx: click.Context) -> list[str]:
        for part in self._parts:
            import_module(f"keyrun.cli.{part}_commands")
        return super().list_commands(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for part in self._parts:
            if cmd_name not in self.commands:
                import_module(f"keyrun.cli.{part}_commands")
        return super().get_command(ctx, cmd_name)


@click.group(
    cls=_LateGroup,
    parts=("run", "record", "setup", "diagnose", "box", "server"),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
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


def _group(*parts: str) -> Callable[[Callable[[], None]], click.Group]:
    return keyrun.group(cls=_LateGroup, parts=parts)


@_group("cache")
def cache() -> None:
    """One cache for other tools' builds and downloads, which a pull request cannot poison."""


@_group("pool", "simulate")
def pool() -> None:
    """One fresh machine for each job of GitHub Actions, Gitea, Forgejo, GitLab or Buildkite."""


@_group("migrate")
def migrate() -> None:
    """Move from GitHub Actions, in small steps that can each be taken back."""


@_group("merge")
def verified() -> None:
    """The branch that is always green, and who broke the one that it follows."""


@_group("merge")
def notify() -> None:
    """Wake agents, and tell the team."""


@_group("delivery")
def environment() -> None:
    """Say where deliveries go, and what they must pass."""


@_group("delivery")
def deliver() -> None:
    """Take verified builds to a registry and an environment."""


@_group("token")
def token() -> None:
    """Make, list and revoke the server's tokens. With no KEYRUN_TOKEN, this works on the server in KEYRUN_HOME."""


@_group("repo")
def repo() -> None:
    """Add and set up the server's repositories."""


@_group("check")
def check() -> None:
    """Have another CI system carry out a check."""


@_group("github")
def github() -> None:
    """Connect the server to GitHub."""


@_group("secret")
def secret() -> None:
    """Keep secrets for tasks on protected branches."""


@_group("budget")
def budget() -> None:
    """Cap what sessions, agents, campaigns and projects spend."""


@_group("provenance")
def provenance() -> None:
    """Check where a server's result came from."""


@_group("vm")
def vm() -> None:
    """Build microVM images, and roll them out to a server's workers."""


@_group("runner", "machine", "placement")
def runner() -> None:
    """Judge GitHub Actions' jobs, show their waits and costs, and run them on your own machines.

    Reports ask the server if KEYRUN_SERVER is set and it watches the repository. Otherwise they ask GitHub, with
    GH_TOKEN or the login of gh. GITHUB_API_URL names another GitHub.
    """
