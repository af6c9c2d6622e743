"""How each system's runner is started for one job."""

import json
import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from keyrun.forge.queues.protocol import System
from keyrun.machines.heartbeat import LISTENER
from keyrun.pools.host.tools import OWN, WORK
from keyrun.pools.messages import Order

_ONCE_ADMITTED = f". {OWN}/call.sh\ncall started || exit\n"


class Program(NamedTuple):
    script: str
    env: Mapping[str, str] = {}
    secrets: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """In the sandbox's own folder."""


def github(order: Order, settings: Mapping[str, str], gate: str) -> Program:
    """The listener itself is run, because run.sh hides that GitHub has refused it."""
    env = {"ACTIONS_RUNNER_HOOK_JOB_STARTED": f"{OWN}/job-started.sh", "DOTNET_LTTNG": "0"}
    return Program(f"exec ./{LISTENER} run", env, {"ACTIONS_RUNNER_INPUT_JITCONFIG": settings["configuration"]})


def gitea(order: Order, settings: Mapping[str, str], gate: str) -> Program:
    """It takes the gate for Gitea, and has no token."""
    state = {"id": 1, "uuid": "relayed", "name": order.name, "token": "relayed", "address": gate, "ephemeral": True}
    config = {
        "runner": {"file": f"{OWN}/runner.json", "fetch_timeout": "60s", "timeout": f"{order.timeout_s:.0f}s"},
        "cache": {"enabled": False},
        "host": {"workdir_parent": f"{WORK}/jobs"},
    }
    files = {"runner.json": json.dumps(state | {"labels": [f"{order.label}:host"]}), "config.yaml": json.dumps(config)}
    program = '"$(command -v gitea-runner || echo act_runner)"'
    return Program(
        f"exec {program} daemon --once --config {OWN}/config.yaml", {"RUNNER_TOOL_CACHE": f"{WORK}/_tool"}, files=files
    )


def forgejo(order: Order, settings: Mapping[str, str], gate: str) -> Program:
    words = ["--url", settings["url"], "--uuid", settings["uuid"], "--token-url", f"file://{OWN}/token"]
    words += ["--label", f"{order.label}:host", "--handle", settings["handle"], "--wait"]
    return Program(
        f"{_ONCE_ADMITTED}exec forgejo-runner one-job {shlex.join(words)}", files={"token": settings["token"]}
    )


def gitlab(order: Order, settings: Mapping[str, str], gate: str) -> Program:
    """It takes the gate for GitLab, and has no token: a runner's would be good for any number of jobs."""
    words = ["--url", gate, "--token", "glrt-relayed", "--name", order.name, "--max-builds", "1"]
    words += ["--builds-dir", f"{WORK}/builds", "--cache-dir", "/tmp/gitlab-cache"]
    return Program(f"exec gitlab-runner run-single {shlex.join(words)}", {"RUNNER_EXECUTOR": "shell"})


def buildkite(order: Order, settings: Mapping[str, str], gate: str) -> Program:
    words = [
        "--acquire-job",
        settings["job"],
        "--reflect-exit-status",
        "--name",
        order.name,
        "--endpoint",
        settings["url"],
    ]
    words += ["--tags", f"queue={settings['queue']},runs-on={order.label}", "--build-path", f"{WORK}/builds"]
    words += ["--plugins-path", f"{WORK}/_plugins"]
    return Program(
        f"{_ONCE_ADMITTED}exec buildkite-agent start {shlex.join(words)}",
        secrets={"BUILDKITE_AGENT_TOKEN": settings["token"]},
    )


PROGRAMS: dict[System, Callable[[Order, Mapping[str, str], str], Program]] = {
    "github": github,
    "gitea": gitea,
    "forgejo": forgejo,
    "gitlab": gitlab,
    "buildkite": buildkite,
}
