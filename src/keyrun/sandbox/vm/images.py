"""This machine's microVM images. Each is a folder that its digest names, and opens only with a trusted signature."""

import hashlib
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property

from keyrun.model.errors import MachineError, UsageError
from keyrun.model.observer import Observer
from keyrun.model.vm_image import PARTS, About, digest_of_image
from keyrun.signing import vm_image
from keyrun.signing.dsse import Signer
from keyrun.store.folders import make_state_folder, remove_tree, write_atomically
from keyrun.store.signer import signer_at

_ENVELOPE = "envelope.json"
_KEPT = 3


class BadImage(MachineError):
    """It is not what a trusted key has signed."""


class Image:
    """Checked, and held open: what is booted is what was hashed, whatever becomes of its folder."""

    def __init__(self, folder: str, about: About) -> None:
        self.about, self.digest = about, digest_of_image(about)
        self._root = open(f"{folder}/root", "rb")  # noqa: SIM115
        self.root = self._root.fileno()
        with open(f"{folder}/kernel", "rb") as kernel, open(f"{folder}/initramfs", "rb") as initramfs:
            self.kernel, self.initramfs = kernel.read(), initramfs.read()
        found = hashlib.sha256(self.kernel), hashlib.sha256(self.initramfs), hashlib.file_digest(self._root, "sha256")
        for part, hasher in zip(PARTS, found, strict=True):
            if hasher.hexdigest() != about.parts[part]:
                raise ValueError(f"its {part} is not what was signed")

    def __del__(self) -> None:
        if hasattr(self, "_root"):
            self._root.close()


class Images:
    def __init__(self, home: str, only_keys: Collection[str] = ()) -> None:
        """With `only_keys`, neither this machine's own key nor a server's is trusted."""
        self.folder = os.path.join(home, "vm")
        self._only_keys = only_keys
        self._key_path, self._server_keys = f"{self.folder}/signing.key", f"{self.folder}/server-keys"

    @property
    def own_keys(self) -> list[str]:
        return [self._signer.public_key.hex()] if os.path.exists(self._key_path) else []

    def trust_server(self, keys: Iterable[str]) -> None:
        make_state_folder(self.folder)
        write_atomically(self._server_keys, "\n".join(keys).encode())

    def digests(self) -> list[str]:
        """The one that was built or pulled last comes first."""
        with suppress(FileNotFoundError):
            found = [entry for entry in os.scandir(self.folder) if re.fullmatch("[0-9a-f]{64}", entry.name)]
            return [entry.name for entry in sorted(found, key=lambda entry: -entry.stat().st_mtime_ns)]
        return []

    def find(self, name: str | None, platform: str | None = None) -> str:
        """`name` is the start of a digest, or an image's folder. Returns its folder."""
        if name and "/" in name:
            return name
        matching = [self.path(digest) for digest in self.digests() if digest.startswith((name or "").lower())]
        if name and len(matching) != 1:
            message = f'{len(matching) or "no"} microVM images here start with "{name}"'
            raise UsageError("unknown_image", message, "See `keyrun vm list`.")
        for folder in matching:
            if name or platform in (None, self.describe(folder)[0].platform):
                return folder
        hint = "Make one with `keyrun vm build`, or get a server's with `keyrun vm pull`."
        raise MachineError("vm_unavailable", "this machine has no microVM image", hint)

    def path(self, digest: str) -> str:
        return os.path.join(self.folder, digest)

    def describe(self, folder: str) -> tuple[About, bytes]:
        """With its envelope, whose signature is not checked."""
        with _refusing(folder), open(f"{folder}/{_ENVELOPE}", "rb") as stream:
            return vm_image.claimed(envelope := stream.read()), envelope

    def open(self, folder: str) -> Image:
        with _refusing(folder):
            return Image(folder, vm_image.verified(self.describe(folder)[1], self._trusted()))

    @contextmanager
    def staging(self) -> Iterator[str]:
        make_state_folder(self.folder)
        folder = tempfile.mkdtemp(".new", dir=self.folder)
        try:
            yield folder
        finally:
            remove_tree(folder)

    def sign(self, staged: str, platform: str, suite: str, packages: Mapping[str, str]) -> str:
        """Keeps the staged parts as an image of this machine's making. Returns its digest."""
        parts = {}
        for part in PARTS:
            with open(f"{staged}/{part}", "rb") as stream:
                parts[part] = hashlib.file_digest(stream, "sha256").hexdigest()
        about = About(platform, suite, dict(packages), parts)
        return self._keep(staged, digest_of_image(about), self._signer.sign(vm_image.statement(about)))

    def check(self, envelope: bytes) -> None:
        with _refusing("from the server"):
            vm_image.verified(envelope, self._trusted())

    def admit(self, staged: str, envelope: bytes) -> Image:
        """Keeps the staged parts of another machine's image, if they are what a trusted key has signed."""
        with _refusing("from the server"):
            image = Image(staged, vm_image.verified(envelope, self._trusted()))
        self._keep(staged, image.digest, envelope)
        return image

    def _keep(self, staged: str, digest: str, envelope: bytes) -> str:
        write_atomically(f"{staged}/{_ENVELOPE}", envelope)
        remove_tree(self.path(digest))
        os.rename(staged, self.path(digest))
        older: dict[str, list[str]] = {}
        for each in self.digests():
            with suppress(MachineError):
                older.setdefault(self.describe(self.path(each))[0].platform, []).append(each)
        for each in (each for listed in older.values() for each in listed[_KEPT:]):
            remove_tree(self.path(each))
        return digest

    def _trusted(self) -> Collection[str]:
        of_server: list[str] = []
        with suppress(FileNotFoundError), open(self._server_keys) as stream:
            of_server = stream.read().split()
        return self._only_keys or [*self.own_keys, *of_server]

    @cached_property
    def _signer(self) -> Signer:
        return signer_at(self._key_path, Observer())


@contextmanager
def _refusing(which: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        hint = "Build or pull it again. To trust another machine's images, put its key in KEYRUN_VM_KEYS."
        raise BadImage("bad_image", f"the microVM image {which} is refused: {error}", hint) from None
