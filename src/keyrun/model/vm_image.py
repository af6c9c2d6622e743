"""What a microVM image is made of."""

from typing import NamedTuple

from keyrun.model.ids import Digest, canonical_json, digest_of

PARTS = ("kernel", "initramfs", "root")


class About(NamedTuple):
    platform: str
    suite: str
    packages: dict[str, str]
    """Versions, by name."""
    parts: dict[str, str]
    """SHA-256, by name."""

    @property
    def kernel_version(self) -> str:
        return next((version for name, version in self.packages.items() if name.startswith("linux-image-")), "")


def digest_of_image(about: About) -> Digest:
    return digest_of(canonical_json(about._asdict()))
