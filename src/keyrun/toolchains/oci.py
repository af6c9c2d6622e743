"""OCI images as roots. skopeo fetches and verifies; the layers are applied here, with no privileges."""

import json
import os
import posixpath
import shutil
import tarfile
import threading

from keyrun.model.errors import MachineError
from keyrun.store.folders import remove_tree
from keyrun.toolchains.helper import HelperFailed, run_helper
from keyrun.toolchains.roots import inside

_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"


def pull(skopeo: str, image: str, platform: str, folder: str, cancel: threading.Event) -> None:
    name, _, digest = image.partition("@")
    registry = name.partition("/")[0]
    if ":" in name.rpartition("/")[2]:
        name = name.rpartition(":")[0]  # skopeo refuses a tag beside a digest
    # The digest vouches for the content, so no signature policy is needed, nor TLS on loopback.
    argv = [skopeo, "--insecure-policy", "--override-os=linux", f"--override-arch={platform.partition('/')[2]}"]
    argv += ["copy", "--quiet", "--retry-times=2", "--dest-decompress"]
    if is_on_loopback(registry):
        argv.append("--src-tls-verify=false")
    try:
        run_helper([*argv, f"docker://{name}@{digest}", f"dir:{folder}"], cancel, lambda _: None)
    except HelperFailed as error:
        hint = "Check the reference and the network. For a private image, run `docker login` or `skopeo login`."
        raise MachineError("image_unavailable", f"could not fetch {image}: {error}", hint) from None


def is_on_loopback(registry: str) -> bool:
    return registry.rsplit(":", 1)[0] in ("localhost", "127.0.0.1", "[::1]")


def unpack(pulled: str, root: str) -> dict[str, str]:
    """Returns the image's environment variables."""

    def blob(descriptor: dict[str, str]) -> str:
        return os.path.join(pulled, os.path.basename(descriptor["digest"].partition(":")[2]))

    try:
        with open(os.path.join(pulled, "manifest.json"), "rb") as stream:
            manifest = json.load(stream)
        for layer in manifest["layers"]:
            with tarfile.open(blob(layer)) as archive:
                _apply(archive, root)
        with open(blob(manifest["config"]), "rb") as stream:
            variables = (json.load(stream).get("config") or {}).get("Env") or []
    except (KeyError, tarfile.TarError) as error:
        hint = "Use an OCI image, or a Docker image with a version 2 manifest."
        raise MachineError("image_unreadable", f"the image cannot be unpacked: {error!r}", hint) from None
    return {variable.partition("=")[0]: variable.partition("=")[2] for variable in variables}


def _apply(archive: tarfile.TarFile, root: str) -> None:
    members = [(member, *_split(member.name)) for member in archive]
    # Whiteouts hide only what lower layers hold, wherever they stand in the archive.
    for _, folder, name in members:
        place = inside(root, folder)
        if name == _OPAQUE and os.path.isdir(place):
            for entry in os.listdir(place):
                remove_tree(os.path.join(place, entry))
        elif name.startswith(_WHITEOUT) and name[len(_WHITEOUT) :] not in ("", ".", ".."):
            remove_tree(os.path.join(place, name[len(_WHITEOUT) :]))
    for member, folder, name in members:
        if name and not name.startswith(_WHITEOUT):
            place = inside(root, folder)
            os.makedirs(place, exist_ok=True)
            _extract(archive, member, root, os.path.join(place, name))


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, root: str, path: str) -> None:
    if member.isdir() and os.path.isdir(path) and not os.path.islink(path):
        return
    if os.path.lexists(path):
        remove_tree(path)
    if member.isdir():
        os.mkdir(path)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.islnk():
        folder, name = _split(member.linkname)
        os.link(os.path.join(inside(root, folder), name), path, follow_symlinks=False)
    elif member.isfile() and (source := archive.extractfile(member)):
        with open(path, "xb") as target:
            shutil.copyfileobj(source, target)
        os.chmod(path, 0o755 if member.mode & 0o111 else 0o644)
        os.utime(path, (member.mtime, member.mtime))


def _split(name: str) -> tuple[str, str]:
    return posixpath.split(posixpath.normpath("/" + name.lstrip("/")))
