"""Writes an OCI layout: a base, one layer of files, and settings. Nothing in it depends on the time or the machine."""

import gzip
import hashlib
import json
import os
import posixpath
import shutil
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WORKSPACE = Path("/workspace")
_OCI = "application/vnd.oci.image"
_TIME = "1970-01-01T00:00:00Z"
_PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64"}
_LAYER_TYPES = {"application/vnd.docker.image.rootfs.diff.tar.gzip": f"{_OCI}.layer.v1.tar+gzip"}
_MAX_LINKS = 40

Json = dict[str, Any]


class Layout:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / "blobs/sha256").mkdir(parents=True)

    def path(self, descriptor: Json) -> Path:
        return self.folder / "blobs" / str(descriptor["digest"]).replace(":", "/")

    def add(self, file: Path, media_type: str) -> Json:
        descriptor = {"mediaType": media_type, "digest": digest_of(file), "size": file.stat().st_size}
        shutil.move(file, self.path(descriptor))
        return descriptor

    def add_json(self, value: Json, media_type: str) -> Json:
        (self.folder / "new").write_text(json.dumps(value, sort_keys=True, separators=(",", ":")))
        return self.add(self.folder / "new", media_type)


def digest_of(file: Path) -> str:
    with file.open("rb") as stream:
        return f"sha256:{hashlib.file_digest(stream, 'sha256').hexdigest()}"


def take_base(folder: Path, layout: Layout) -> tuple[Json, list[Json]]:
    """From an OCI layout or from skopeo's own kind of folder. Gives the configuration and the layers."""
    is_layout = (folder / "index.json").exists()
    if not is_layout and not (folder / "manifest.json").exists():
        sys.exit("keyrun: base must be a task of oci_image() or dockerfile_image()")

    def blob(descriptor: Json) -> Path:
        return folder / ("blobs/sha256" if is_layout else "") / str(descriptor["digest"]).partition(":")[2]

    top = json.loads((folder / ("index.json" if is_layout else "manifest.json")).read_bytes())
    manifest = json.loads(blob(top["manifests"][0]).read_bytes()) if is_layout else top
    layers = []
    for layer in manifest["layers"]:
        shutil.copyfile(blob(layer), layout.path(layer))
        layers.append(layer | {"mediaType": _LAYER_TYPES.get(layer["mediaType"], layer["mediaType"])})
    return json.loads(blob(manifest["config"]).read_bytes()), layers


def folders_and_links(layers: list[Path]) -> dict[str, str | None]:
    """By absolute path: a link's target, or None for a folder."""
    found: dict[str, str | None] = {}
    for layer in layers:
        with tarfile.open(layer) as archive:
            members = {posixpath.normpath(f"/{member.name.lstrip('/')}"): member for member in archive}
        for folder, name in map(posixpath.split, members):
            if name.startswith(".wh."):
                gone = posixpath.join(folder, "" if name == ".wh..wh..opq" else f"{name[4:]}/")
                found = {path: target for path, target in found.items() if not f"{path}/".startswith(gone)}
        for path, member in members.items():
            found.pop(path, None)
            folder = path
            while (folder := posixpath.dirname(folder)) not in found:  # a layer need not list its folders
                found[folder] = None
            if member.isdir() or member.issym():
                found[path] = member.linkname if member.issym() else None
    return found


def resolved(path: str, existing: dict[str, str | None]) -> str:
    """A layer that wrote /bin/x where /bin is a link would hide all else in /bin."""
    place, pending, links = "/", path.split("/")[::-1], 0
    while pending:
        step = posixpath.normpath(posixpath.join(place, pending.pop()))
        if (target := existing.get(step)) is None:
            place = step
        elif (links := links + 1) > _MAX_LINKS:
            sys.exit(f"keyrun: {path} leads through too many links of the base")
        else:
            pending += target.split("/")[::-1]
            place = "/" if target.startswith("/") else place
    return place


def placed(source: Path, destination: str, existing: dict[str, str | None]) -> Iterator[tuple[str, Path]]:
    if source.is_dir() and not source.is_symlink():
        yield resolved(destination, existing), source
        for child in sorted(set(source.iterdir()) - {WORKSPACE / ".keyrun"}):
            yield from placed(child, posixpath.join(destination, child.name), existing)
    else:
        folder, name = posixpath.split(destination)
        yield posixpath.join(resolved(folder, existing), name), source


def write_layer(file: Path, spec: Json, existing: dict[str, str | None]) -> None:
    entries: dict[str, Path | None] = {}
    for destination, written in spec["files"]:
        if not (source := WORKSPACE / written).exists():
            sys.exit(f'keyrun: "{written}" is neither a file of the repository nor an output of a dependency')
        into = destination + source.name if destination.endswith("/") and source.is_file() else destination
        entries |= placed(source.resolve(), into, existing)
    implied = {str(folder): None for path in entries for folder in Path(path).parents}
    with tarfile.open(file, "w", format=tarfile.PAX_FORMAT) as archive:
        for path, entry in sorted((implied | entries).items()):
            info = tarfile.TarInfo(path.lstrip("/"))
            info.uid, info.gid = spec["owner"] if entry else (0, 0)
            if entry and entry.is_symlink():
                info.type, info.linkname, info.mode = tarfile.SYMTYPE, os.readlink(entry), 0o777
                archive.addfile(info)
            elif entry and entry.is_file():
                if path in implied or existing.get(path, "") is None:
                    sys.exit(f'keyrun: {path} is a folder in the image; to put a file into it, write "{path}/"')
                info.size, info.mode = entry.stat().st_size, 0o755 if entry.stat().st_mode & 0o100 else 0o644
                with entry.open("rb") as stream:
                    archive.addfile(info, stream)
            elif path != "/" and path not in existing:  # the base's folders keep their modes and owners
                info.type, info.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(info)


def configured(inherited: Json, spec: Json) -> Json:
    settings = {name: value for name, value in inherited.items() if value is not None}
    if spec["entrypoint"] is not None:
        settings.pop("Cmd", None)  # as in a Dockerfile: it was meant for the base's entry point
    fields = {"Entrypoint": "entrypoint", "Cmd": "cmd", "User": "user", "WorkingDir": "workdir"}
    settings |= {name: spec[field] for name, field in fields.items() if spec[field] is not None}
    env = dict(variable.partition("=")[::2] for variable in settings.get("Env", [])) | spec["env"]
    merged = {
        "Env": [f"{name}={value}" for name, value in sorted(env.items())],
        "Labels": settings.get("Labels", {}) | spec["labels"],
        "ExposedPorts": settings.get("ExposedPorts", {}) | {port: {} for port in spec["ports"]},
    }
    return settings | {name: value for name, value in merged.items() if value}


def assemble(spec: Json) -> None:
    layout = Layout(WORKSPACE / spec["out"])
    image: Json = {"os": "linux", "architecture": _PROCESSORS[os.uname().machine]}
    layers: list[Json] = []
    if spec["base"]:
        image, layers = take_base(WORKSPACE / spec["base"], layout)
    diff_ids = image.get("rootfs", {}).get("diff_ids") or []
    history = image.get("history") or [{"created": _TIME} for _ in layers]
    step: Json = {"created": _TIME, "created_by": "keyrun oci_image", "empty_layer": True}
    if spec["files"] or not layers:
        plain, packed = layout.folder / "layer.tar", layout.folder / "layer.tar.gz"
        try:
            existing = folders_and_links([layout.path(layer) for layer in layers])
        except tarfile.ReadError:
            sys.exit("keyrun: a layer of the base is neither a plain nor a gzip tar file")
        write_layer(plain, spec, existing)
        with plain.open("rb") as source, packed.open("wb") as raw, gzip.GzipFile("", "wb", 6, raw, 0) as target:
            shutil.copyfileobj(source, target)
        diff_ids.append(digest_of(plain))
        plain.unlink()
        layers.append(layout.add(packed, f"{_OCI}.layer.v1.tar+gzip"))
        del step["empty_layer"]
    config: Json = {name: image[name] for name in ("os", "architecture", "variant") if name in image}
    config |= {"created": _TIME, "config": configured(image.get("config") or {}, spec), "history": [*history, step]}
    config["rootfs"] = {"type": "layers", "diff_ids": diff_ids}
    manifest = {"schemaVersion": 2, "mediaType": f"{_OCI}.manifest.v1+json", "layers": layers}
    manifest["config"] = layout.add_json(config, f"{_OCI}.config.v1+json")
    top = layout.add_json(manifest, f"{_OCI}.manifest.v1+json")
    index = {"schemaVersion": 2, "mediaType": f"{_OCI}.index.v1+json", "manifests": [top]}
    (layout.folder / "index.json").write_text(json.dumps(index))
    (layout.folder / "oci-layout").write_text('{"imageLayoutVersion":"1.0.0"}')
    (layout.folder / "digest").write_text(f"{top['digest']}\n")
    print(top["digest"])


if __name__ == "__main__":
    assemble(json.loads(sys.argv[1]))
