"""Python's compiled files in a toolchain, which is mounted read-only and so can never refresh them."""

import glob
import os
import struct

_HEADER = struct.Struct("<4sIII")
"""Magic number, flags, and the source's time and size."""


def redate(prefix: str) -> None:
    """Packaging rounds the sources' times, and Python would compile most of its library again on every start."""
    for path in glob.iglob(f"{glob.escape(prefix)}/lib/python3.*/**/__pycache__/*.pyc", recursive=True):
        source = f"{os.path.dirname(os.path.dirname(path))}/{os.path.basename(path).partition('.')[0]}.py"
        with open(path, "rb") as stream:
            header, code = stream.read(_HEADER.size), stream.read()
        if len(header) == _HEADER.size and os.path.isfile(source):
            (magic, flags, time, size), info = _HEADER.unpack(header), os.stat(source)
            if flags == 0 and size == info.st_size and abs(int(info.st_mtime) - time) == 1:
                os.unlink(path)  # it is a hard link into the package cache
                with open(path, "wb") as stream:
                    stream.write(_HEADER.pack(magic, flags, int(info.st_mtime), size) + code)
