"""Failures of the disk that holds the store."""

import errno
import os

from keyrun.model.errors import MachineError

MIN_FREE = 1 << 20
"""With less than this left, some write may have failed, so nothing that a task did is believed."""


def free_bytes(folder: str) -> int:
    disk = os.statvfs(folder)
    out_of_inodes = disk.f_files > 0 and disk.f_favail == 0
    return 0 if out_of_inodes else disk.f_bavail * disk.f_frsize


def disk_full(folder: str) -> MachineError:
    hint = "Free some space, for example with `keyrun gc --max-size 1GiB`, and run again."
    return MachineError("disk_full", f"the disk that holds {folder} is full", hint)


def as_machine_error(error: Exception, home: str) -> MachineError:
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or (
        os.path.isdir(home) and free_bytes(home) < MIN_FREE
    ):
        return disk_full(home)
    hint = f"Check that {home} can be written and has room, or set KEYRUN_HOME. `keyrun doctor` checks the rest."
    return MachineError("io", str(error), hint)
