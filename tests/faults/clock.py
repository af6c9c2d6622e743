"""A wall clock for one keyrun process, which can be moved while it runs."""

import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path


class Clock:
    def __init__(self, process):
        self._skew, library = process.home.with_name("skew"), process.home.parent.with_name("clock.so")
        if not library.exists():
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"), "-ldl"], check=True
            )
        self._skew.write_bytes(bytes(8))
        self._python = ["env", f"LD_PRELOAD={library}", f"SKEW_FILE={self._skew}", sys.executable]
        process.command = [*self._python, *process.command]

    @contextmanager
    def skewed(self, seconds):
        self._set(seconds)
        try:
            began = time.time()
            told = float(subprocess.check_output([*self._python, "-Sc", "import time; print(time.time())"]))
            assert began <= told - seconds <= time.time(), "the clock was not moved"
            yield
        finally:
            self._set(0)

    def _set(self, seconds):
        with self._skew.open("r+b") as stream:
            stream.write(struct.pack("q", seconds))
