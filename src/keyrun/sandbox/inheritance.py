"""What tasks would inherit from whoever started keyrun, put back to the sandbox contract's values."""

import resource
import signal

from keyrun.model.contract import OPEN_FILES, STACK_SIZE

_UNLIMITED = resource.RLIM_INFINITY
RLIMITS = {
    "-c": (resource.RLIMIT_CORE, 0),
    "-d": (resource.RLIMIT_DATA, _UNLIMITED),
    "-f": (resource.RLIMIT_FSIZE, _UNLIMITED),
    "-n": (resource.RLIMIT_NOFILE, OPEN_FILES),
    "-s": (resource.RLIMIT_STACK, STACK_SIZE),
    "-t": (resource.RLIMIT_CPU, _UNLIMITED),
    "-v": (resource.RLIMIT_AS, _UNLIMITED),
}


def reset_rlimits() -> list[str]:
    """Returns the `ulimit` flags whose hard limit is too low, and which we may not raise."""
    too_low = []
    for flag, (limit, wanted) in RLIMITS.items():
        hard = resource.getrlimit(limit)[1]
        try:
            resource.setrlimit(limit, (wanted, _UNLIMITED if _UNLIMITED in (wanted, hard) else max(wanted, hard)))
        except ValueError:
            resource.setrlimit(limit, (hard, hard))
            too_low.append(flag)
    processes = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))
    return too_low


def stop_ignoring_signals() -> None:
    """An ignored signal, as under nohup, stays ignored in children. One that is handled does not."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # subprocess restores these two
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
