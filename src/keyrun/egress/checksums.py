"""Checksums, as lockfiles write them: sha256:HEX, sha512-BASE64 and Go's h1:BASE64."""

import hashlib
import re
import zipfile
import zlib
from base64 import b64encode
from collections.abc import Mapping
from typing import IO

_STRONGEST_FIRST = ("sha512", "sha384", "sha256", "sha1")
_MAX_GO_MODULE = 500 << 20
"""Go's own limit on a module's unpacked size."""


def from_hashes(hashes: Mapping[str, str]) -> str | None:
    return next((f"{name}:{hashes[name].lower()}" for name in _STRONGEST_FIRST if hashes.get(name)), None)


def from_labelled(text: str) -> str | None:
    """From NAME:HEX or NAME=HEX."""
    name, _, value = text.replace("=", ":").partition(":")
    return from_hashes({name: value})


def from_integrity(text: str) -> str | None:
    found = {word.partition("-")[0]: word.partition("?")[0] for word in text.split()}
    return next((found[name] for name in _STRONGEST_FIRST if name in found), None)


def kind_of(checksum: str) -> str:
    """Its algorithm and the character after that, which tells the encoding."""
    return checksum[: len(re.split("[:-]", checksum, maxsplit=1)[0]) + 1]


def compute(kind: str, name: str, stream: IO[bytes]) -> str:
    stream.seek(0)
    if kind == "h1:":
        return _go_zip(stream) if name.endswith(".zip") else _h1([(b"go.mod", _digest("sha256", stream))])
    digest = _digest(kind[:-1], stream)
    return kind + (digest.hex() if kind.endswith(":") else b64encode(digest).decode())


def _digest(algorithm: str, stream: IO[bytes]) -> bytes:
    hasher = hashlib.new(algorithm)
    while chunk := stream.read(1 << 18):
        hasher.update(chunk)
    return hasher.digest()


def _go_zip(stream: IO[bytes]) -> str:
    files = []
    try:
        with zipfile.ZipFile(stream) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_GO_MODULE:
                return "h1:(too large to be a module)"
            for entry in archive.infolist():
                with archive.open(entry) as member:
                    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & 0x800 else "cp437")
                    files.append((name, _digest("sha256", member)))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
        return "h1:(not a zip file)"
    return _h1(files)


def _h1(files: list[tuple[bytes, bytes]]) -> str:
    listing = b"".join(b"%b  %b\n" % (digest.hex().encode(), name) for name, digest in sorted(files))
    return "h1:" + b64encode(hashlib.sha256(listing).digest()).decode()
