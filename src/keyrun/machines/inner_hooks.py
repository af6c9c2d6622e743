"""The hooks of a sandboxed job. They only say when it begins and ends: the key and the meter stay outside."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from keyrun.machines.hooks import VARIABLES
from keyrun.machines.meter import SAMPLE_S, Meter, Subject
from keyrun.model import contract
from keyrun.sandbox.launcher import sandbox_owner
from keyrun.sandbox.namespaces import make_owned
from keyrun.sandbox.protocol import Mount
from keyrun.store.folders import settle, write_atomically

_STARTED = re.compile(rb"started (\d{1,15}) (\d{1,9}) ([\w-]{1,200})\n")
_SCRIPT = 'echo "{moment} $GITHUB_RUN_ID $GITHUB_RUN_ATTEMPT $GITHUB_JOB" | timeout 5 tee {pipe} >/dev/null || true\n'


@contextmanager
def metered(
    folder: str, meter: Meter, subject: Callable[[int, int, str], Subject]
) -> Iterator[tuple[Sequence[Mount], Mapping[str, str]]]:
    """Gives what the sandbox must mount and set."""
    shared = make_owned(f"{folder}/hooks")
    os.mkfifo(f"{shared}/pipe", 0o600)
    settle(f"{shared}/pipe", sandbox_owner())
    for moment in VARIABLES:
        script = _SCRIPT.format(pipe=f"{contract.OWN_FILES}/pipe", moment=moment)
        write_atomically(f"{shared}/job-{moment}.sh", script.encode())
    pipe, has_ended = os.open(f"{shared}/pipe", os.O_RDWR | os.O_NONBLOCK), threading.Event()
    thread = threading.Thread(target=_follow, args=(pipe, meter, subject, has_ended))
    thread.start()
    try:
        env = {name: f"{contract.OWN_FILES}/job-{moment}.sh" for moment, name in VARIABLES.items()}
        yield [Mount(contract.OWN_FILES, shared)], env
    finally:
        has_ended.set()
        thread.join()
        os.close(pipe)


def _follow(pipe: int, meter: Meter, subject: Callable[[int, int, str], Subject], has_ended: threading.Event) -> None:
    """The job can write to the pipe too. So only the first word of each kind counts, and the last report is ours."""
    has_started = has_completed = False
    while True:
        is_last = has_ended.wait(SAMPLE_S)
        said = _waiting_in(pipe)
        if not has_started and (match := _STARTED.match(said)):
            has_started = True
            meter.begin(subject(int(match[1]), int(match[2]), match[3].decode()))
        if is_last:
            return meter.send()
        if has_started and not has_completed and b"completed " in said:
            has_completed = True
            meter.send()
        meter.sample()


def _waiting_in(pipe: int) -> bytes:
    try:
        return os.read(pipe, 1 << 16)
    except BlockingIOError:
        return b""
