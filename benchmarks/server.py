"""A server with its default settings, but for a limit on requests that lets a benchmark ask often."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from benchmarks.engine import KEYRUN, expect, measure


class Server:
    def __init__(self, http: httpx.Client, pid: int) -> None:
        self.http = http
        self.pid = pid

    def call(self, method: str, path: str, **body: Any) -> Any:
        return self.http.request(method, f"/api/v1{path}", **body).raise_for_status().json()

    def add(self, name: str, remote: Path) -> None:
        self.call("POST", "/repos", json={"name": name, "url": str(remote)})

    def verdict(self, name: str, commit: str, pause_s: float = 0.02, limit: int = 1, status: str = "PASSED") -> Any:
        while True:
            for run in self.call("GET", "/runs", params={"repo": name, "limit": limit})["runs"]:
                if run["commit"] == commit and run["status"] in ("PASSED", "FAILED"):
                    expect(run["status"], status)
                    return run
            time.sleep(pause_s)


@contextmanager
def serving(home: Path) -> Iterator[Server]:
    home.mkdir(exist_ok=True)
    (home / "keyrun.toml").write_text('[requests]\nper_token = "1000/second"\n')
    token = measure(home, KEYRUN, "token", "create", "--role", "owner", KEYRUN_HOME=home).stdout.strip()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command, env = [KEYRUN, "serve", "--listen", address], os.environ | {"KEYRUN_HOME": str(home)}
    options = {"headers": {"Authorization": f"Bearer {token}"}, "trust_env": False, "timeout": 300}
    with (
        open(home / "log", "ab") as log,
        subprocess.Popen(command, env=env, stderr=log) as process,
        httpx.Client(base_url=f"http://{address}", **options) as http,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    http.get("/healthz")
                    break
                time.sleep(0.1)
            yield Server(http, process.pid)
        finally:
            process.terminate()


def git(folder: Path, *args: object) -> str:
    return measure(folder, "git", *args).stdout.strip()
