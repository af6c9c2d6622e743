"""A job's folders as disks. Those that it only reads are made once, and found again by their digests."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack

from keyrun.model.errors import MachineError
from keyrun.model.ids import canonical_json, digest_of
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.namespaces import Namespaces
from keyrun.sandbox.vm.confined import program, run_confined
from keyrun.store.folders import seal_of
from keyrun.store.sealed import SealedFolders

UUID = "6b657972-756e-4000-8000-000000000000"

_SOURCE = "/source"
_EXT4 = (
    *("-q", "-F", "-t", "ext4", "-b", "4096", "-I", "256", "-i", "8192", "-m", "0", "-G", "1024"),
    *("-O", "none,extent,flex_bg,sparse_super2,sparse_super,uninit_bg,dir_index,dir_nlink,filetype,ext_attr"),
    *("-O", "large_file,huge_file,extra_isize"),
    *("-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0,no_copy_xattrs,hash_seed=" + UUID),
)
"""Used once, so it has no journal and no spare copies. The seed fixes the order in which folders are listed."""


class Disks:
    def __init__(self, sandbox: Namespaces, layers: SealedFolders, others: Sequence[SealedFolders] = ()) -> None:
        self._sandbox = sandbox
        self._layers = layers
        self._sealed = (layers, *others)

    def image_of(self, folder: str, cleanup: ExitStack) -> int:
        """Opened for reading only. It is kept beside a sealed folder, whose name is its digest.

        Of any other folder, such as a compiler's cache, only the latest image is kept."""
        keeper = next((each for each in self._sealed if folder.startswith(each.folder + "/")), None)
        inside = folder[len(keeper.folder) + 1 :] if keeper else ""
        family, home = f"erofs-{digest_of(canonical_json(inside or folder))[:32]}", keeper or self._layers
        name = family if keeper else f"{family}-{seal_of(folder, linked=False)[0][:32]}"

        def build(staging: str) -> None:
            for older, _, _ in () if keeper else list(home.entries()):
                if older.startswith(family) and older != name:
                    home.evict(older)
            self.write_erofs(folder, f"{staging}/image")
            if keeper and not keeper.is_intact(inside.partition("/")[0]):
                raise MachineError("toolchain_changed", f"{folder} was changed while it was read", "Run it again.")

        with home.pin(name):
            return cleanup.enter_context(open(f"{home.ensure(name, build)}/image", "rb")).fileno()

    def write_erofs(self, folder: str, path: str, *options: str) -> None:
        with open(path, "xb") as image:
            self._fill(image.fileno(), folder, [program("mkfs.erofs"), "--quiet", "-x-1", *options, "{}", _SOURCE])
            os.fchown(image.fileno(), os.geteuid(), os.getegid())
            os.fchmod(image.fileno(), 0o444)

    def scratch(self, folder: str, size: int, cleanup: ExitStack) -> int:
        """A sparse copy of the folder. It has no name, so not even a crash leaves it behind."""
        disk = cleanup.enter_context(tempfile.TemporaryFile(dir=os.path.dirname(folder))).fileno()  # noqa: SIM115
        os.ftruncate(disk, size)
        self._fill(disk, folder, [program("mke2fs"), *_EXT4, "-d", _SOURCE, "{}"])
        return disk

    def _fill(self, disk: int, folder: str, command: list[str]) -> None:
        if (owner := sandbox_owner()) is not None:
            os.fchown(disk, owner, owner)
        command = [f"/proc/self/fd/{disk}" if word == "{}" else word for word in command]
        run_confined(self._sandbox, ["--ro-bind", self._sandbox.launcher.reachable(folder), _SOURCE], command, disk)
