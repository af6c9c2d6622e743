"""From the arguments of task() and check() to checked values."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, cast, get_args

from keyrun.define import values
from keyrun.define.limits import MAX_ARGUMENT_SIZE, MAX_COMMAND_PARTS, MAX_COMMAND_SIZE
from keyrun.define.overrides import dep_names
from keyrun.define.values import Invalid
from keyrun.egress.addresses import LISTED_HOST
from keyrun.model import contract
from keyrun.model.environment import CONDA_SUBDIRS
from keyrun.model.errors import Location, did_you_mean
from keyrun.model.files import parents
from keyrun.model.task import (
    SECRET_NAME,
    SECRET_NAME_HINT,
    Cache,
    Check,
    Kind,
    Level,
    Needs,
    Recipe,
    Service,
    Stamp,
    Task,
)
from keyrun.model.units import MIB, TIB, parse_duration_ms, parse_size
from keyrun.plan.graph import matching

_TOOLCHAIN = re.compile(r"[a-z0-9_][a-z0-9_.+-]*(@[0-9<>=!~*][\w.*+!<>=~,|]*)?", re.ASCII)
_IMAGE = re.compile(r"[\w\[][\w.:/\[\]-]*@sha256:[0-9a-f]{64}", re.ASCII)
_CONDA_NAMES = {"java": "openjdk", "node": "nodejs", "postgres": "postgresql"}
_LEVELS, _KINDS, _CACHES = get_args(Level), get_args(Kind), get_args(Cache)
_WEEK_MS = 7 * 24 * 3600 * 1000

TASK_FIELDS = (
    *("name", "run", "inputs", "outputs", "deps", "workdir", "env", "toolchains", "root", "services", "git", "level"),
    *("kind", "reports", "retries", "timeout", "cpus", "memory", "platform", "hosts", "caches", "emits", "after"),
    *("shared", "machine_exit_codes", "gpus", "secrets", "shards", "sharded_run", "kvm"),
)
"""In the order of prelude.star."""


def task(at: Location, fields: Mapping[str, Any]) -> Task:
    name, run, inputs, outputs, deps, workdir, env, toolchains, root, services, git, level, *rest = fields.values()
    kind, reports, retries, timeout, cpus, memory, platform, hosts, caches, emits, after, _, exit_codes, *rest = rest
    gpus, secrets, _, _, kvm = rest
    stamps = tuple((variable, _stamp(value["stamp"])) for variable, value in env.items() if isinstance(value, dict))
    env = env | {variable: "" for variable, _ in stamps} if stamps else env
    recipe = Recipe(
        command=values.command("run", run),
        env=_env(env),
        workdir=values.repository_path(workdir or "."),
        level=cast(Level, values.one_of("level", level, _LEVELS)),
        timeout_ms=_timeout(timeout),
        cpus=values.within("cpus", cpus, 1, 4096),
        memory=_memory(memory),
        retries=values.within("retries", retries, 0, 10),
        services=tuple(map(_service, services)),
        outputs=_written_paths("outputs", [*outputs, emits] if emits else outputs),
        reports=_written_paths("reports", reports),
        git=git,
        hosts=_hosts(hosts, level),
        caches=tuple(sorted({cast(Cache, values.one_of("caches", cache, _CACHES)) for cache in caches})),
        emits=values.repository_path(emits) if emits else "",
        machine_exit_codes=tuple(sorted({values.within("machine_exit_codes", code, 1, 255) for code in exit_codes})),
        gpus=values.within("gpus", gpus, 0, 64),
        secrets=_secrets(secrets, level, env),
        kvm=kvm,
    )
    _check_command_size(recipe)
    if kvm and any("host" in item for item in toolchains):
        raise Invalid("a task with kvm = True runs in a VM, which cannot have host()", "Use toolchain() or oci_root().")
    return Task(
        values.name(name),
        cast(Kind, values.one_of("kind", kind, _KINDS)),
        at,
        recipe,
        values.patterns(inputs),
        _needs(toolchains, root, platform, git),
        dep_names(deps),
        dep_names(after),
        stamps,
    )


def check(at: Location, fields: Sequence[Any], tasks: Mapping[str, Task]) -> Check:
    name, members, required_on, post_merge = fields
    chosen = [(member, selector["if_affected"]) for selector in members for member in _members(selector, tasks)]
    return Check(
        values.name(name),
        at,
        always=tuple(sorted({member for member, if_affected in chosen if not if_affected})),
        if_affected=tuple(sorted({member for member, if_affected in chosen if if_affected})),
        required_on=tuple(required_on),
        post_merge=post_merge,
    )


def _members(selector: Mapping[str, Any], tasks: Mapping[str, Task]) -> list[str]:
    pattern, what = selector["pattern"], "test" if selector["tests_only"] else "task"
    names = matching(pattern, tasks)
    names = [name for name in names if what == "task" or tasks[name].kind == "test"]
    if not names and pattern != "*":
        hint = did_you_mean(pattern, tasks.keys() - {pattern}, f"Define such a {what}, or take it out of the check.")
        raise Invalid(f'no {what} matches "{pattern}"', hint, "unknown_task")
    return names


def _env(env: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    for name, value in env.items():
        if not name or "=" in name:
            raise Invalid(f"{name!r} cannot name a variable", 'Write env = {"NAME": "value"}.')
        values.argument(f"the variable {name[:100]!r}", name + value)
    return tuple(sorted(env.items()))


def _stamp(what: str) -> Stamp:
    return cast(Stamp, values.one_of("stamp()", what, get_args(Stamp)))


def _hosts(hosts: Sequence[str], level: str) -> tuple[str, ...]:
    if hosts and level in ("sealed", "reproducible"):
        raise Invalid(f"a {level} task cannot have hosts", 'Add level = "declared".')
    for host in hosts:
        if not re.fullmatch(LISTED_HOST, host.lower()):
            hint = 'Write "example.org", "example.org:8443" or "*.example.org", with no scheme or path.'
            raise Invalid(f"{host[:200]!r} is not a host", hint)
    return tuple(sorted({host.lower() for host in hosts}))


def _secrets(names: Sequence[str], level: str, env: Mapping[str, str]) -> tuple[str, ...]:
    if names and level != "open":
        raise Invalid(f"a {level} task cannot have secrets", 'Add level = "open".')
    for name in names:
        if not re.fullmatch(SECRET_NAME, name):
            raise Invalid(f"{name[:200]!r} cannot name a secret", SECRET_NAME_HINT)
        if name in env:
            raise Invalid(f"{name} is both a secret and in env", "Take it out of env.")
    return tuple(sorted(set(names)))


@cache
def _timeout(text: str) -> int:
    try:
        if 0 < (timeout := parse_duration_ms(text)) <= _WEEK_MS:
            return timeout
    except ValueError:
        pass
    raise Invalid(f'timeout cannot be "{text}"', 'Write a duration of up to a week, such as "90s" or "1h30m".')


@cache
def _memory(text: str) -> int:
    try:
        if 16 * MIB <= (memory := parse_size(text)) <= 64 * TIB:
            return memory
    except ValueError:
        pass
    raise Invalid(f'memory cannot be "{text}"', 'Write a size of 16MiB or more, such as "512MiB" or "8GiB".')


def _service(fields: Mapping[str, Any]) -> Service:
    ready = () if fields["ready"] is None else values.command("ready", fields["ready"])
    return Service(values.command("a service's run", fields["run"]), ready, _timeout(fields["timeout"]))


def _written_paths(field: str, written: Sequence[str]) -> tuple[str, ...]:
    paths = set(map(values.repository_path, written))
    for path in paths:
        if not path or path.partition("/")[0] == ".git" or "*" in path:
            hint = "Name files or folders below the root, without wildcards. A folder means all below it."
            raise Invalid(f'{field} cannot hold "{path or "."}"', hint)
    return tuple(sorted(path for path in paths if paths.isdisjoint(parents(path))))


def _check_command_size(recipe: Recipe) -> None:
    words = [*recipe.command, *(name + value for name, value in recipe.env)]
    hint = "Move the commands to a script, and make that an input."
    if len(words) > MAX_COMMAND_PARTS or sum(map(len, words)) > MAX_COMMAND_SIZE:
        raise Invalid(f"run and env exceed {MAX_COMMAND_PARTS:,} words or 1 MiB together", hint, "limit")
    if sum(len(word) for service in recipe.services for word in service.command + service.ready) > (
        MAX_ARGUMENT_SIZE // 5  # they are quoted into one argument, which can make them five times as long
    ):
        raise Invalid(f"the services exceed {MAX_ARGUMENT_SIZE // 5:,} characters", hint, "limit")


def _needs(toolchains: Sequence[Any], root: Mapping[str, str] | None, platform: str | None, git: bool) -> Needs:
    specs = {_conda_spelling(item["toolchain"]) for item in toolchains if "toolchain" in item}
    hosts = [item["host"] for item in toolchains if "host" in item]
    for spec in specs:
        if not _TOOLCHAIN.fullmatch(spec):
            hint = 'Write a conda-forge package as NAME@VERSION, such as toolchain("go@1.26").'
            raise Invalid(f'"{spec}" is not a toolchain', hint)
    if root and not _IMAGE.fullmatch(root["image"]):
        hint = 'Write "REF@sha256:…": a tag can move. `skopeo inspect docker://REF` gives the digest.'
        raise Invalid(f'oci_root("{root["image"]}") does not name an image by digest', hint)
    if root and hosts:
        raise Invalid("host() and oci_root() both give the root", "Keep one of them.")
    if git and not root and not hosts and not any(spec.partition("@")[0] == "git" for spec in specs):
        specs.add("git")
    return Needs(
        tuple(sorted(specs)),
        root["image"] if root else None,
        tuple(dict.fromkeys(_host_path(path) for paths in hosts for path in paths)) if hosts else None,
        platform and values.one_of("platform", platform, list(CONDA_SUBDIRS)),
    )


def _conda_spelling(spec: str) -> str:
    name, at, version = spec.partition("@")
    return _CONDA_NAMES.get(name, name) + at + version


def _host_path(written: str) -> str:
    path = "/" + posixpath.normpath(written).lstrip("/")
    taken = (*contract.MOUNT_POINTS, "/etc", "/sys", "/var/tmp", "/run")
    inside_taken = any(path.startswith(f"{folder}/") for folder in ("/dev", "/proc", "/sys", contract.WORKSPACE))
    above_taken = any(f"{folder}/".startswith(path.rstrip("/") + "/") for folder in taken)
    if not written.startswith("/") or ":" in path or "\0" in path or inside_taken or above_taken:
        raise Invalid(f'host() cannot mount "{written}"', 'Name the folder of a tool, such as "/opt/cuda".')
    return path
