"""The hook of a sandboxed job. It only names the job: the key and the meter stay outside, and see it end."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from keyrun.machines.hooks import VARIABLES
from keyrun.machines.meter import SAMPLE_S, Meter, Subject
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.options import make_owned
from keyrun.sandbox.protocol import Mount
from keyrun.store.folders import settle, write_atomically

_FOLDER = "/dev/keyrun"
_SCRIPT = f'echo "$GITHUB_RUN_ID $GITHUB_RUN_ATTEMPT $GITHUB_JOB" | timeout 5 tee {_FOLDER}/pipe >/dev/null || true\n'
_STARTED = re.compile(rb"(\d{1,15}) (\d{1,9}) ([\w-]{1,200})\n")


@contextmanager
def metered(
    folder: str, meter: Meter, subject: Callable[[int, int, str], Subject]
) -> Iterator[tuple[Sequence[Mount], Mapping[str, str]]]:
    """Gives what the sandbox must mount and set."""
    shared = make_owned(f"{folder}/hooks")
    os.mkfifo(f"{shared}/pipe", 0o600)
    settle(f"{shared}/pipe", sandbox_owner())
    write_atomically(f"{shared}/job-started.sh", _SCRIPT.encode())
    pipe, has_ended = os.open(f"{shared}/pipe", os.O_RDWR | os.O_NONBLOCK), threading.Event()
    thread = threading.Thread(target=_follow, args=(pipe, meter, subject, has_ended))
    thread.start()
    try:
        yield [Mount(_FOLDER, shared, is_read_only=True)], {VARIABLES["started"]: f"{_FOLDER}/job-started.sh"}
    finally:
        has_ended.set()
        thread.join()
        os.close(pipe)


def _follow(pipe: int, meter: Meter, subject: Callable[[int, int, str], Subject], has_ended: threading.Event) -> None:
    """The job can write to the pipe too, so only what comes first counts."""
    has_started = is_last = False
    while not is_last:
        is_last = has_ended.wait(SAMPLE_S)
        if not has_started and (match := _STARTED.match(_waiting_in(pipe))):
            has_started = True
            meter.begin(subject(int(match[1]), int(match[2]), match[3].decode()))
        meter.sample()
    meter.send()


def _waiting_in(pipe: int) -> bytes:
    try:
        return os.read(pipe, 1 << 16)
    except BlockingIOError:
        return b""
