"""Bounds on the files that a task gives back, the same in every back end."""

from keyrun.model.files import path_text
from keyrun.model.units import format_size

MAX_OUTPUT_FILES = 500_000
_MAX_PATH = 2048


class BadOutput(Exception):
    """Says what is wrong."""


class Allowance:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._size = self._count = 0

    def admit_path(self, path: bytes, waiting: int = 0) -> None:
        """`waiting` counts those that are known to follow."""
        self._count += 1
        if len(path) > _MAX_PATH:
            raise BadOutput(f'the output "{path_text(path[:80])}…" has a path of more than {_MAX_PATH} bytes')
        if self._count + waiting > MAX_OUTPUT_FILES:
            raise BadOutput(f"the outputs hold more than {MAX_OUTPUT_FILES:,} files; pack them into an archive")

    def admit_bytes(self, size: int) -> None:
        self._size += size
        if self._size > self._max_size:
            limit = format_size(self._max_size)
            raise BadOutput(f"the outputs exceed {limit}; KEYRUN_MAX_OUTPUT_SIZE raises the limit")


def special_file(path: bytes) -> BadOutput:
    return BadOutput(f'the output "{path_text(path)}" is a pipe, socket or device, which cannot be stored')
