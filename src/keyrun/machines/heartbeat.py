"""`runner heartbeat`: the machine's figures, and those of each runner that is running on it."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import NoReturn
from urllib.parse import urlsplit

import psutil

from keyrun.insights.health import HEARTBEAT_S, MAX_RUNNERS, Heartbeat, RunnerUse
from keyrun.insights.runner_names import service_name
from keyrun.machines import readings
from keyrun.machines.key import require_key
from keyrun.machines.memory_group import MemoryGroup
from keyrun.model.errors import KeyrunError
from keyrun.model.observer import Observer
from keyrun.model.text import field_text

LISTENER = "bin/Runner.Listener"


def take_heartbeat(host: str) -> Heartbeat:
    runners = tuple(islice(_runners(), MAX_RUNNERS))
    use = readings.machine_use("/var/lib" if os.path.isdir("/var/lib") else "/")
    return Heartbeat(host, readings.this_platform(), readings.boot_hash(), readings.installation_hash(), use, runners)


def beat_for_ever(host: str, observer: Observer) -> NoReturn:
    require_key()
    while True:
        try:
            require_key().send(take_heartbeat(host))  # the key may have been rotated
        except KeyrunError as error:
            observer.warning(f"the heartbeat was not taken: {error.message}")
        time.sleep(HEARTBEAT_S)


def _runners() -> Iterator[RunnerUse]:
    listed = {each.pid: each.info for each in psutil.process_iter(["ppid", "cmdline"])}
    found = {pid: runner for pid, info in listed.items() if (runner := _runner_of(pid, info["cmdline"] or []))}

    def is_inside_another(pid: int) -> bool:
        seen = {pid}
        while (pid := listed[pid]["ppid"]) in listed and pid not in seen:
            if pid in found:
                return True
            seen.add(pid)
        return False

    for pid, runner in found.items():
        if not is_inside_another(pid):
            group = MemoryGroup.of(pid)
            yield RunnerUse(runner.name, runner.repo, group.used(), group.cap(), group.kills()) if group else runner


def _runner_of(pid: int, argv: Sequence[str]) -> RunnerUse | None:
    if argv and argv[0].endswith(LISTENER) and "run" in argv[1:2]:
        return _configured(pid, argv[0])
    at = next((n for n, pair in enumerate(pairwise(argv)) if pair == ("runner", "serve")), 0)
    if not any("keyrun" in word for word in argv[:at]):
        return None
    following = dict(pairwise(part for word in argv[at:] for part in word.split("=", word.startswith("--"))))
    slot, repo = following.get("--slot", "1"), following.get("--repo")
    name = service_name(readings.this_host(following.get("--host")), int(slot) if slot.isdecimal() else 1)
    return RunnerUse(field_text(name), repo and field_text(repo))


def _configured(pid: int, program: str) -> RunnerUse:
    """Another user's runner may be closed to us. Its folder's name would not do, as that may be a user's."""
    with suppress(psutil.Error):
        program = os.path.normpath(os.path.join(psutil.Process(pid).cwd(), program))
    folder = os.path.dirname(os.path.dirname(program))
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), open(f"{folder}/.runner", "rb") as file:
        settings = {name.lower(): value for name, value in json.load(file).items()}
        repo = urlsplit(settings.get("githuburl") or "").path.strip("/")
        is_known = repo and not repo.startswith("enterprises/")
        return RunnerUse(field_text(settings["agentname"]), field_text(repo) if is_known else None)
    return RunnerUse(f"process {pid}")
