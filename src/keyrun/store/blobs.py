"""Bytes by SHA-256, one file each.

A blob is written under another name and renamed, so it is whole or absent. Its time is then
fixed, so a later write shows in `stat`. Whoever reads a blob checks its digest, and removes
it if it is wrong.
"""

import errno
import hashlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress

from keyrun.model.contract import FILE_TIME
from keyrun.model.errors import MachineError
from keyrun.model.files import File
from keyrun.model.ids import Digest, digest_of
from keyrun.store.folders import FIXED_TIMES, remove_tree, write_all

_READ_SIZE = 1 << 16
"""Most blobs are small, and a larger buffer costs more to allocate than they do to read."""
_BLOCK = 4096


class BadBlob(MachineError):
    def __init__(self, digest: str, *, damaged: bool) -> None:
        self.damaged = damaged
        message = f"stored data ({digest[:12]}) {'was damaged' if damaged else 'has been evicted'}"
        super().__init__("damaged" if damaged else "evicted", message, "Make it again with `keyrun run`.")


class Blobs:
    """Safe to share between threads and processes."""

    def __init__(self, folder: str, staging: str) -> None:
        self.folder = folder
        self.bytes_added = 0
        self.chunks_moved = 0
        """Shows that a long read or write is still going."""
        self._staging = staging
        self._serial = itertools.count()

    def path(self, digest: str) -> str:
        return f"{self.folder}/{digest[:2]}/{digest}"

    def put(self, data: bytes) -> Digest:
        digest = digest_of(data)
        if not self._reuse(digest, len(data)):
            self.put_chunks([data], digest)
        return digest

    def take_file(self, path: bytes) -> tuple[Digest, int]:
        """May move the file in, which spares writing it again and deleting it. Nobody may still have it open."""
        with open(path, "rb", buffering=0) as stream:
            info = os.fstat(stream.fileno())
            # Another name or an extended attribute would come along into the store.
            if info.st_nlink > 1 or os.listxattr(stream.fileno()):
                return self.put_file(path)
            digest = Digest(hashlib.file_digest(stream, "sha256").hexdigest())
            if not self._reuse(digest, info.st_size):
                os.fchown(stream.fileno(), os.geteuid(), os.getegid())
                os.fchmod(stream.fileno(), 0o644)
                self._publish(stream.fileno(), path, digest, info.st_size)
            return digest, info.st_size

    def adopt(self, path: str, digest: Digest, size: int) -> None:
        """Moves in a file of our own, which was hashed as it was written."""
        self._publish(path, path, digest, size)

    def put_file(self, path: str | bytes) -> tuple[Digest, int]:
        with open(path, "rb", buffering=0) as stream:
            size = os.fstat(stream.fileno()).st_size
            if size <= _READ_SIZE:
                return self.put(stream.readall()), size
            digest = Digest(hashlib.file_digest(stream, "sha256").hexdigest())
            if not self._reuse(digest, size):
                stream.seek(0)
                self.put_chunks(iter(lambda: stream.read(_READ_SIZE), b""), digest)
            return digest, size

    def put_chunks(self, chunks: Iterable[bytes], digest: Digest) -> None:
        """Publishes nothing unless the chunks are what the digest names."""
        staged = f"{self._staging}/blob-{next(self._serial)}"
        fd = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        try:
            hasher = hashlib.sha256()
            size = 0
            for chunk in chunks:
                hasher.update(chunk)
                write_all(fd, chunk)
                size += len(chunk)
                self.chunks_moved += 1
            if hasher.hexdigest() != digest:
                raise BadBlob(digest, damaged=True)
            self._publish(fd, staged, digest, size)
        except BaseException:
            os.unlink(staged)
            raise
        finally:
            os.close(fd)

    def check(self, digest: str, size: int) -> None:
        """The cheap test, which reads no content."""
        try:
            info = os.stat(self.path(digest))
        except (FileNotFoundError, NotADirectoryError):
            raise BadBlob(digest, damaged=False) from None
        if info.st_size != size or info.st_mtime != FILE_TIME:
            # A copy of the store has new times and good bytes.
            for _ in self.chunks(digest):
                pass
            os.utime(self.path(digest), FIXED_TIMES)

    def keep(self, digest: Digest) -> bool:
        """Returns whether it is here, and if so keeps it from eviction for as long as this session lives."""
        try:
            return Blobs._reuse(self, digest, os.stat(self.path(digest)).st_size)
        except FileNotFoundError:
            return False

    def is_sound(self, digest: str) -> bool:
        """Reads all of it."""
        try:
            for _ in self.chunks(digest):
                pass
        except BadBlob:
            return False
        return True

    def read(self, digest: str) -> bytes:
        return b"".join(self.chunks(digest))

    def chunks(self, digest: str) -> Iterator[bytes]:
        """Raises after the last chunk if the bytes were wrong."""
        hasher = hashlib.sha256()
        try:
            with open(self.path(digest), "rb", buffering=0) as stream:
                while chunk := stream.read(_READ_SIZE):
                    hasher.update(chunk)
                    self.chunks_moved += 1
                    yield chunk
            if hasher.hexdigest() == digest:
                return
        except (FileNotFoundError, NotADirectoryError):
            raise BadBlob(digest, damaged=False) from None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EIO, errno.EISDIR):
                raise
        remove_tree(self.path(digest))
        raise BadBlob(digest, damaged=True)

    def tail(self, digest: str, size: int) -> bytes:
        """For display only: it is not checked, and is empty if the blob is gone."""
        with suppress(FileNotFoundError), open(self.path(digest), "rb") as stream:
            stream.seek(max(0, os.fstat(stream.fileno()).st_size - size))
            return stream.read()
        return b""

    def contents(self, files: Sequence[File]) -> Generator[Iterable[bytes], None, None]:
        return (self.chunks(file.content) for file in files)

    def delete(self, digest: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path(digest))

    def elsewhere(self, before: float) -> Iterator[str]:
        """The digests that something behind this disk has held since before then."""
        return iter(())

    def _publish(self, file: int | str, path: str | bytes, digest: Digest, size: int) -> None:
        os.utime(file, FIXED_TIMES)
        try:
            os.rename(path, self.path(digest))
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.path(digest)), exist_ok=True)
            os.rename(path, self.path(digest))
        self.bytes_added += size + _BLOCK

    def _reuse(self, digest: Digest, size: int) -> bool:
        try:
            self.check(digest, size)
            # This moves its change time, by which eviction knows that a live run needs it.
            os.utime(self.path(digest), FIXED_TIMES)
        except (BadBlob, FileNotFoundError):
            return False
        return True
