"""An archive as the kernel unpacks one at boot. Several may follow each other."""

import stat
from collections.abc import Mapping

from keyrun.model.files import parents


def archive(files: Mapping[str, bytes]) -> bytes:
    folders = sorted({folder for path in files for folder in parents(path)})
    entries = [(folder, stat.S_IFDIR | 0o755, b"") for folder in folders]
    entries += [(path, stat.S_IFREG | 0o755, data) for path, data in sorted(files.items())]
    packed = bytearray()
    for inode, (path, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        name = path.encode() + b"\0"
        fields = inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name), 0
        for piece in (b"070701" + b"%08x" * len(fields) % fields + name, data):
            packed += piece + bytes(-len(piece) % 4)
    return bytes(packed)
