"""MicroVM images."""

from typing import Annotated, Literal

from fastapi import Request
from pydantic import Field
from starlette.responses import Response, StreamingResponse

from keyrun.api.routes.workers import receive_blobs
from keyrun.api.routing import BYTES, Body, Routes, Text, TheCaller, TheHub
from keyrun.ci import vm_images
from keyrun.ci.values import Done, ServerImages
from keyrun.remote.messages import Digests, ImageOffer

routes = Routes("microVM images")


class SignedImage(Body):
    envelope: Annotated[str, Field(pattern=r"^[ -~]+$", description="DSSE, as `keyrun vm build` wrote it.")]


@routes("GET /vm/images", "read")
def list_images(hub: TheHub) -> ServerImages:
    return vm_images.listing(hub)


@routes("POST /vm/missing", "administer")
def missing_parts(hub: TheHub, caller: TheCaller, image: SignedImage) -> Digests:
    return Digests(vm_images.lacking_parts(hub, caller, image.envelope))


@routes("PUT /vm/upload", "administer", takes=BYTES)
async def upload_parts(request: Request, hub: TheHub, caller: TheCaller) -> Done:
    """Each part is a line of `DIGEST SIZE`, and then its bytes."""
    caller.require_every_repository("change microVM images")
    return await receive_blobs(request, hub, vm_images.OWNER)


@routes("POST /vm/images", "administer")
def add_image(hub: TheHub, caller: TheCaller, image: SignedImage) -> ServerImages:
    return vm_images.add(hub, caller, image.envelope)


@routes("POST /vm/images/{image}/promote", "administer")
def promote_image(hub: TheHub, caller: TheCaller, image: Text) -> ServerImages:
    return vm_images.decide(hub, caller, image, "promote")


@routes("POST /vm/images/{image}/rollback", "administer")
def roll_back_image(hub: TheHub, caller: TheCaller, image: Text) -> ServerImages:
    return vm_images.decide(hub, caller, image, "rollback")


@routes("GET /vm/offer", ("read", "work", "host"))
def offer_image(hub: TheHub, image: Text | None = None, platform: Text | None = None) -> ImageOffer:
    """That image, or else the platform's current one."""
    return vm_images.offer(hub, image, platform)


@routes("GET /vm/images/{image}/parts/{part}", ("read", "work", "host"), gives=BYTES)
def image_part(hub: TheHub, image: Text, part: Literal["kernel", "initramfs", "root"]) -> Response:
    return StreamingResponse(vm_images.part(hub, image, part), media_type=BYTES)
