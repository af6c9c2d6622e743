"""Stopping executions on a signal."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from keyrun.local.session import Session

_GRACE_S = 5


@contextmanager
def signals_cancel(session: Session) -> Iterator[None]:
    """An exception at an arbitrary point could lose a finished result, so signals only set a flag."""
    # A stalled fetch or another process's download cannot be canceled. The sandboxes die with us.
    last_resort = threading.Timer(_GRACE_S, os._exit, [130])

    def handle(*_: object) -> None:
        if not session.interrupted.is_set():
            session.interrupt()
            last_resort.start()

    with ExitStack() as restore:
        restore.callback(last_resort.cancel)
        is_ours = threading.current_thread() is threading.main_thread()  # else the front calls `interrupt`
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_ours else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, handle))
        yield
