"""The entry point: every ending becomes an exit status and, with --json, one object."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from keyrun.model.errors import Canceled, KeyrunError, UsageError

INTERRUPTED = 130


def main() -> NoReturn:
    # A plan makes many small values and no cycles; collecting them as they come costs a fifth of its time.
    gc.set_threshold(200_000)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = _dispatch(sys.argv[1:])
    except KeyrunError as unprintable:
        status = unprintable.exit_status
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)  # all is closed, and freeing a large plan value by value only takes time


def _dispatch(args: Sequence[str]) -> int:
    import click

    from keyrun.cli.commands import keyrun
    from keyrun.cli.output import print_error

    as_json = "--json" in (args[: args.index("--")] if "--" in args else args)
    try:
        with keyrun.make_context("keyrun", list(args)) as context:
            return int(keyrun.invoke(context) or 0)
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "keyrun"
        print_error(UsageError("usage", error.format_message(), f"See `{command} --help`."), as_json)
        return UsageError.exit_status
    except KeyrunError as error:
        print_error(error, as_json)
        return error.exit_status
    except (KeyboardInterrupt, Canceled):
        print_error(KeyrunError("interrupted", "interrupted", "Finished results are kept."), as_json)
        return INTERRUPTED
