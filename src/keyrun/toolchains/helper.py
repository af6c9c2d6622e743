"""Running a helper program that can be stopped."""

import selectors
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence

from keyrun.model.errors import Canceled


class HelperFailed(Exception):
    """Holds what the helper wrote to stderr."""


def run_helper(
    argv: Sequence[str], cancel: threading.Event, on_line: Callable[[bytes], None], request: bytes = b""
) -> None:
    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
        stdin.write(request)
        stdin.seek(0)
        with (
            subprocess.Popen(
                argv, bufsize=0, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
            ) as process,
            selectors.DefaultSelector() as selector,
        ):
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ)
            try:
                while not cancel.is_set():
                    if selector.select(0.1):
                        if not (line := process.stdout.readline()):
                            break
                        on_line(line)
                else:
                    raise Canceled
            except BaseException:
                process.kill()
                raise
        if process.returncode:
            stderr.seek(0)
            raise HelperFailed(stderr.read().decode(errors="replace").strip() or f"status {process.returncode}")
