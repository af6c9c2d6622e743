"""`keyrun vm build` and `vm list`, for this machine's microVM images."""

import os
from contextlib import closing, suppress
from dataclasses import dataclass

from keyrun.execute.sandboxes import Sandboxes
from keyrun.local.interrupts import signals_cancel
from keyrun.local.session import Session
from keyrun.model.errors import MachineError
from keyrun.model.times import timestamp
from keyrun.model.vm_image import PARTS, digest_of_image
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.vm.building import Builder
from keyrun.sandbox.vm.images import Images
from keyrun.sandbox.vm.settings import read_vm_settings
from keyrun.sandbox.vm.template import FOR_POOLS, Template, read_template
from keyrun.toolchains.host import host_platform


@dataclass(frozen=True)
class LocalImage:
    image: str
    platform: str
    kernel: str
    size: int
    path: str
    added_at: str
    packages: dict[str, str]


@dataclass(frozen=True)
class Built(LocalImage):
    key: str
    """That signed it."""


@dataclass(frozen=True)
class LocalImages:
    images: list[LocalImage]
    """Tasks get the first for this platform."""
    key: str | None


def images_of(session: Session) -> Images:
    return Images(session.store.settings.home, read_vm_settings().keys)


def build(session: Session, template_path: str | None, platform: str | None, *, for_pools: bool) -> Built:
    template = read_template(os.path.join(session.folder, template_path)) if template_path else Template()
    template = template._replace(packages=template.packages + FOR_POOLS * for_pools)
    images, platform, activity = images_of(session), platform or host_platform(), "building a microVM image"
    with (
        closing(Sandboxes(session.store, session.observer, session.cancel)) as sandboxes,
        images.staging() as staged,
        signals_cancel(session),
    ):
        work = make_owned(f"{session.store.scratch}/image")
        session.observer.preparing(activity)
        try:
            builder = Builder(sandboxes.namespaces, sandboxes.disks, work, session.cancel)
            packages = builder.build(template, platform, staged)
        finally:
            session.observer.prepared(activity)
        digest = images.sign(staged, platform, template.suite, packages)
    return Built(**vars(described(images, images.path(digest))), key=images.own_keys[0])


def list_images(session: Session) -> LocalImages:
    images, found = images_of(session), []
    for digest in images.digests():
        with suppress(MachineError, FileNotFoundError):
            found.append(described(images, images.path(digest)))
    return LocalImages(found, next(iter(images.own_keys), None))


def described(images: Images, folder: str) -> LocalImage:
    about, size = images.describe(folder)[0], sum(os.path.getsize(f"{folder}/{part}") for part in PARTS)
    added_at = timestamp(os.stat(folder).st_mtime)
    return LocalImage(
        digest_of_image(about), about.platform, about.kernel_version, size, folder, added_at, about.packages
    )
