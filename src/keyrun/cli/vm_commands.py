"""`keyrun vm`."""

from typing import TYPE_CHECKING

import click

from keyrun.cli.commands import vm
from keyrun.cli.options import json_option
from keyrun.cli.place import ask, connected, perform
from keyrun.cli.text import table
from keyrun.model.environment import CONDA_SUBDIRS
from keyrun.model.plain import revive
from keyrun.model.units import format_size
from keyrun.model.wording import counted

if TYPE_CHECKING:
    from keyrun.ci.values import ServerImages
    from keyrun.local.session import Session
    from keyrun.local.vm import Built, LocalImage, LocalImages
    from keyrun.remote.client import Client


@vm.command()
@click.option("--template", metavar="FILE", help="Packages and files to add, in TOML.")
@click.option("--platform", type=click.Choice(list(CONDA_SUBDIRS)), help="Default: this machine's.")
@click.option("--for-pools", is_flag=True, help="Add Docker, git, sudo and what else runner pools need.")
@json_option
def build(template: str | None, platform: str | None, for_pools: bool, as_json: bool) -> None:
    """Make a kernel, an initramfs and a root from Debian's packages, and sign them."""
    from keyrun.local.vm import build

    def said(built: "Built") -> str:
        following = "Try `keyrun box` or `keyrun run --isolation microvm`. `keyrun vm push` gives it to a server."
        return f"Built {_described(built)}.\nSigned with the key {built.key}.\n{following}"

    perform(lambda session: build(session, template, platform, for_pools=for_pools), as_json, said)


@vm.command("list")
@click.option("--remote", is_flag=True, help="The server's, with how far each has been rolled out.")
@json_option
def list_images(remote: bool, as_json: bool) -> None:
    """List images, the newest first."""
    from keyrun.ci.values import ServerImages
    from keyrun.local.vm import list_images

    def said(found: "LocalImages") -> str:
        rows = ((e.image[:12], e.platform, f"Linux {e.kernel}", format_size(e.size), e.added_at) for e in found.images)
        lines = table(rows) or ["No images. `keyrun vm build` makes one."]
        return "\n".join(lines + [f"This machine signs with the key {found.key}."] * bool(found.key))

    if remote:
        ask(ServerImages, lambda client: client.get("/vm/images"), as_json, _rollout)
    else:
        perform(list_images, as_json, said)


@vm.command()
@click.argument("image", required=False)
@json_option
def push(image: str | None, as_json: bool) -> None:
    """Send IMAGE, or the newest, to the server. It goes to the canaries first."""
    from keyrun.ci.values import ServerImages
    from keyrun.local.vm import images_of
    from keyrun.remote import vm_images

    def send(session: "Session", client: "Client") -> ServerImages:
        return revive(ServerImages, vm_images.push(client, images := images_of(session), images.find(image)))

    perform(connected(send), as_json, _rollout)


@vm.command()
@click.argument("image", required=False)
@json_option
def pull(image: str | None, as_json: bool) -> None:
    """Get IMAGE, or the current one, from the server, for tasks and boxes on this machine."""
    from keyrun.local.vm import described, images_of
    from keyrun.remote import vm_images
    from keyrun.toolchains.host import host_platform

    def fetch(session: "Session", client: "Client") -> "LocalImage":
        digest = vm_images.pull(client, images := images_of(session), image, host_platform()).digest
        return described(images, images.path(digest))

    perform(connected(fetch), as_json, lambda found: f"Pulled {_described(found)}.")


@vm.command()
@click.argument("image")
@json_option
def promote(image: str, as_json: bool) -> None:
    """Give the canary IMAGE to all workers now."""
    _decide(image, "promote", as_json)


@vm.command()
@click.argument("image")
@json_option
def rollback(image: str, as_json: bool) -> None:
    """Take IMAGE away from the workers, which go back to the one before it."""
    _decide(image, "rollback", as_json)


def _decide(image: str, what: str, as_json: bool) -> None:
    from keyrun.ci.values import ServerImages

    if not (image.isascii() and image.isalnum()):
        raise click.UsageError("IMAGE is the start of a digest, as `keyrun vm list --remote` shows it.")
    ask(ServerImages, lambda client: client.call("POST", f"/vm/images/{image}/{what}"), as_json, _rollout)


def _described(image: "LocalImage") -> str:
    return f"the image {image.image[:12]} for {image.platform}, with Linux {image.kernel} ({format_size(image.size)})"


def _rollout(found: "ServerImages") -> str:
    rows = [
        (
            *(each.image[:12], each.platform, each.state.replace("_", " "), counted(len(each.workers), "worker")),
            *(counted(each.tasks, "task"), counted(each.failures, "failure"), each.why),
        )
        for each in found.images
    ]
    return "\n".join(table(rows) or ["No images. `keyrun vm push` sends one."])
