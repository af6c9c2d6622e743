"""Signed microVM images that no guest could boot, for workers that are played by hand."""

from keyrun.model.ids import digest_of
from keyrun.model.vm_image import PARTS, About, digest_of_image
from keyrun.remote.frames import framed
from keyrun.signing.dsse import Signer
from keyrun.signing.vm_image import statement

BUILDER = Signer(bytes(32))


def push_made_up(site, name, signer=BUILDER, status=200, platform="linux/amd64"):
    parts = {part: f"{part} of {name}".encode() for part in PARTS}
    about = About(platform, "bookworm", {}, {part: digest_of(data) for part, data in parts.items()})
    site.request("PUT", "/vm/upload", content=b"".join(framed((digest_of(d), len(d), [d]) for d in parts.values())))
    for path in ("/vm/missing", "/vm/images"):
        site.api("POST", path, status=status, body={"envelope": signer.sign(statement(about)).decode()})
    return digest_of_image(about)
