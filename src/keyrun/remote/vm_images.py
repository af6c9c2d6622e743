"""Moving microVM images between a machine and a server."""

import os
from contextlib import suppress
from functools import partial
from typing import Any

from keyrun.model.errors import MachineError
from keyrun.model.plain import revive
from keyrun.model.units import MIB
from keyrun.model.vm_image import PARTS
from keyrun.remote.client import Client
from keyrun.remote.frames import framed
from keyrun.remote.messages import ImageOffer
from keyrun.sandbox.vm.images import Image, Images


def push(client: Client, images: Images, folder: str) -> Any:
    about, envelope = images.open(folder).about, images.describe(folder)[1].decode()
    missing = client.post("/vm/missing", envelope=envelope)["digests"]
    for part in (part for part in PARTS if about.parts[part] in missing):
        with open(f"{folder}/{part}", "rb") as stream:
            blob = about.parts[part], os.fstat(stream.fileno()).st_size, iter(partial(stream.read, MIB), b"")
            client.call("PUT", "/vm/upload", content=framed([blob]))
    return client.post("/vm/images", envelope=envelope)


def pull(client: Client, images: Images, name: str | None, platform: str) -> Image:
    offer = revive(ImageOffer, client.get("/vm/offer", image=name, platform=platform))
    images.trust_server(offer.keys)
    with suppress(MachineError):
        held = images.open(folder := images.path(os.path.basename(offer.image)))
        os.utime(folder)
        return held
    images.check(offer.envelope.encode())
    with images.staging() as staged:
        for part in PARTS:
            path = f"/vm/images/{offer.image}/parts/{part}"
            with client.open("GET", path) as response, open(f"{staged}/{part}", "wb") as stream:
                stream.writelines(response.iter_bytes())
        return images.admit(staged, offer.envelope.encode())
