"""Keeping the server's own worker running. It is a process apart, as sandboxes change limits and adopt orphans."""

import json
import signal
import subprocess
import sys
import time
from contextlib import suppress

from keyrun.auth.tokens import renew_own
from keyrun.ci.hub import Hub
from keyrun.worker.loop import Options

_RESTART_S = 10


class OwnWorker:
    def __init__(self, hub: Hub, server: str, url: str) -> None:
        self._hub = hub
        self._name = f"server {server}"
        self._url = url
        self._process: subprocess.Popen[bytes] | None = None
        self._started_at = -float(_RESTART_S)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def keep_running(self) -> None:
        config = self._hub.config.worker
        if self.is_running or not config.enabled or time.monotonic() - self._started_at < _RESTART_S:
            return
        self.close()
        self._started_at = time.monotonic()
        options = Options(self._name, config.cpus, config.memory, None, config.open_tasks, config.canary)
        told = [self._url, renew_own(self._hub.db, self._name), self._hub.home.folder, options]
        command = [sys.executable, "-P", "-m", "keyrun.worker.own"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(told).encode() + b"\n")

    def ask_to_stop(self) -> None:
        """The first time it drains, and the second time it stops its tasks."""
        if self._process:
            self._process.send_signal(signal.SIGTERM)

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None
