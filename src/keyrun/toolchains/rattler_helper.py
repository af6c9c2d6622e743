"""Solves and installs conda packages, as a process of its own.

py-rattler is large and cannot be interrupted, so keyrun itself never imports it. The request is
JSON on stdin; progress and the answer are JSON lines on stdout.
"""

import asyncio
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

import rattler
from rattler.exceptions import SolverError

from keyrun.model.environment import Package

CHANNEL = "conda-forge"
_HOST = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}
"""What the base root offers. The machine that solves has no say."""


def main() -> None:
    request = json.load(sys.stdin)
    status = 0
    try:
        asyncio.run(_solve(request) if "specs" in request else _install(request))
    except Exception as error:
        unsolvable = isinstance(error, SolverError) or "MatchSpec" in type(error).__name__
        if unsolvable:
            _say(unsolvable=str(error).strip())
        else:
            print(error, file=sys.stderr, flush=True)
            status = 1
    os._exit(status)  # rattler's threads can outlive the interpreter's shutdown


def _say(**fields: object) -> None:
    os.write(1, json.dumps(fields).encode() + b"\n")


def _channel(name: str) -> rattler.Channel:
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    return rattler.Channel(name, rattler.ChannelConfig(alias.rstrip("/") + "/") if alias else None)


def _client() -> rattler.Client:
    return rattler.Client.from_config(rattler.Config.load_from_default_locations("keyrun"))


async def _solve(request: dict[str, Any]) -> None:
    build = rattler.BuildString("0")
    records = await rattler.solve(
        [_channel(CHANNEL)],
        request["specs"],
        gateway=rattler.Gateway(cache_dir=Path(request["cache"], "index"), client=_client()),
        platforms=[request["subdir"], "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
            for name, version in _HOST.items()
        ],
    )
    packages = []
    for record in records:
        if record.sha256 is None:
            raise ValueError(f"the channel gives no SHA-256 for {record.file_name}")
        packages.append([CHANNEL, f"{record.subdir}/{record.file_name}", record.sha256.hex()])
    _say(packages=sorted(packages))


async def _install(request: dict[str, Any]) -> None:
    await rattler.install(
        [_record(Package(*package)) for package in request["packages"]],
        request["folder"],
        platform=rattler.Subdir(request["subdir"]),
        execute_link_scripts=False,
        show_progress=False,
        client=_client(),
        reporter=_Progress(),  # type: ignore[abstract]
        alternative_target_prefix=request["mounted_at"],
        # Installed files are hard links into this cache, so damage to one is damage to both.
        package_cache=rattler.PackageCache.new_layered(
            [Path(request["cache"], "packages")], validation_mode=rattler.ValidationMode.full()
        ),
    )


def _record(package: Package) -> rattler.RepoDataRecord:
    name, version, build = package.name_version_build
    subdir, _, file = package.file.partition("/")
    base_url = _channel(package.channel).base_url
    record = rattler.PackageRecord(
        name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(package.sha256)
    )
    return rattler.RepoDataRecord(record, file, f"{base_url.rstrip('/')}/{package.file}", base_url)


class _Progress(rattler.InstallerReporter):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._downloads: list[tuple[int, int]] = []
        self._said_at = 0.0

    def on_download_start(self, cache_entry: int) -> int:
        with self._lock:
            self._downloads.append((0, 0))
            return len(self._downloads) - 1

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        with self._lock:
            self._downloads[download_idx] = (progress, total or progress)
            if time.monotonic() - self._said_at > 0.1:
                self._said_at = time.monotonic()
                _say(progress=[sum(column) for column in zip(*self._downloads, strict=True)])


if __name__ == "__main__":
    main()
