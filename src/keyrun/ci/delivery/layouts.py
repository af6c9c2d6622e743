"""Artifacts and attestations as OCI image layouts on disk, which skopeo then copies."""

import hashlib
import json
import os
import re
import tarfile
import tempfile
from collections.abc import Mapping
from typing import Any

from keyrun.model.errors import UsageError
from keyrun.model.files import EXECUTABLE, FILE, FOLDER, LINK, File
from keyrun.model.ids import Digest, canonical_json
from keyrun.store.blobs import Blobs
from keyrun.store.folders import write_files
from keyrun.store.trees import read_tree

DSSE = "application/vnd.dsse.envelope.v1+json"
MAX_DOCUMENT = 4 << 20

Json = dict[str, Any]
_OCI = "application/vnd.oci.image"


class Layout:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        os.makedirs(f"{folder}/blobs/sha256", exist_ok=True)

    @property
    def digest(self) -> str:
        match _parsed(self._read("index.json")):
            case {"manifests": [{"digest": str(digest)}]} if re.fullmatch("sha256:[0-9a-f]{64}", digest):
                return digest
        raise UsageError("bad_artifact", "its OCI layout does not list exactly one image", "Deliver each by itself.")

    @property
    def layers(self) -> list[Json]:
        return list(json.loads(self.blob(self.digest))["layers"]) if os.path.exists(f"{self.folder}/index.json") else []

    def blob(self, digest: str) -> bytes:
        return self._read(f"blobs/sha256/{os.path.basename(digest.partition(':')[2])}")

    def add(self, data: bytes, media_type: str) -> Json:
        with open(f"{self.folder}/new", "wb") as stream:
            stream.write(data)
        return self.add_new(media_type)

    def add_new(self, media_type: str) -> Json:
        """Of the file `new`."""
        with open(new := f"{self.folder}/new", "rb") as stream:
            digest, size = hashlib.file_digest(stream, "sha256").hexdigest(), stream.tell()
        os.replace(new, f"{self.folder}/blobs/sha256/{digest}")
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": size}

    def make_image(self, layers: list[Json], platform: Mapping[str, str]) -> None:
        config = {
            **platform,
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in layers]},
        }
        manifest = {"schemaVersion": 2, "mediaType": f"{_OCI}.manifest.v1+json", "layers": layers}
        manifest["config"] = self.add(canonical_json(config), f"{_OCI}.config.v1+json")
        index = {"schemaVersion": 2, "manifests": [self.add(canonical_json(manifest), f"{_OCI}.manifest.v1+json")]}
        for name, document in {"index.json": index, "oci-layout": {"imageLayoutVersion": "1.0.0"}}.items():
            with open(f"{self.folder}/{name}", "wb") as stream:
                stream.write(canonical_json(document))

    def _read(self, path: str) -> bytes:
        with open(f"{self.folder}/{path}", "rb") as stream:
            return stream.read(MAX_DOCUMENT)


def of_outputs(blobs: Blobs, outputs: Digest, platform: str, folder: str) -> Layout:
    """The image that they hold, or else one whose only layer is they."""
    files, layout = read_tree(blobs, outputs), Layout(folder)
    paths = {file.path for file in files if file.mode in (FILE, EXECUTABLE)}
    roots = [path.removesuffix("oci-layout") for path in paths if os.path.basename(path) == "oci-layout"]
    if len(roots := [root for root in roots if f"{root}index.json" in paths]) > 1:
        raise UsageError("bad_artifact", "its outputs hold more than one OCI layout", "Give each a task of its own.")
    if roots:  # without links, which would lead to the server's own files
        own = (file for file in files if file.path in paths and file.path.startswith(roots[0]))
        write_files(
            folder, [([file._replace(path=file.path.removeprefix(roots[0])) for file in own], blobs.contents)], None
        )
        _check_whole(layout, {file.path.removeprefix(roots[0]): file.content for file in files if file.path in paths})
        return layout
    with tarfile.open(f"{folder}/new", "w", format=tarfile.PAX_FORMAT) as archive:
        for file in files:
            _add_member(archive, blobs, file)
    system, _, processor = platform.partition("/")
    layout.make_image([layout.add_new(f"{_OCI}.layer.v1.tar")], {"os": system, "architecture": processor})
    return layout


def _check_whole(layout: Layout, contents: Mapping[str, str]) -> None:
    """Or its push would fail for ever, as if the registry were at fault."""
    wanted = [(layout.digest, True)]
    for digest, is_manifest in wanted:
        if contents.get(f"blobs/{digest.replace(':', '/')}") != digest.removeprefix("sha256:"):
            raise UsageError("bad_artifact", f"its OCI layout lacks the blob {digest[:80]}", "Write the whole image.")
        match _parsed(layout.blob(digest)) if is_manifest else {"manifests": []}:
            case {"manifests": list(listed)}:
                has_manifests = True
            case {"config": config, "layers": list(layers)}:
                listed, has_manifests = [config, *layers], False
            case _:
                raise UsageError("bad_artifact", f"{digest} is no manifest", "Write an OCI image.")
        wanted += [(str(each.get("digest") if isinstance(each, dict) else each), has_manifests) for each in listed]


def _add_member(archive: tarfile.TarFile, blobs: Blobs, file: File) -> None:
    member = tarfile.TarInfo(file.path)
    member.mode = 0o644 if file.mode == FILE else 0o755
    if file.mode in (FOLDER, LINK):
        member.type = tarfile.DIRTYPE if file.mode == FOLDER else tarfile.SYMTYPE
        member.linkname = os.fsdecode(blobs.read(file.content)) if file.mode == LINK else ""
        return archive.addfile(member)
    member.size = file.size
    with tempfile.SpooledTemporaryFile(MAX_DOCUMENT, dir=os.path.dirname(str(archive.name))) as stream:
        for chunk in blobs.chunks(file.content):  # which checks them
            stream.write(chunk)
        stream.seek(0)
        return archive.addfile(member, stream)


def _parsed(data: bytes) -> object:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None
