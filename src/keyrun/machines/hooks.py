"""`runner hooks install`: scripts for a runner that keyrun did not set up, and its `.env`."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from keyrun.machines.heartbeat import LISTENER
from keyrun.machines.key import KEY_FILE
from keyrun.machines.program import COMMAND
from keyrun.model.errors import MachineError, UsageError
from keyrun.store.folders import write_atomically
from keyrun.store.settings import read_settings

FOLDER = "keyrun-hooks"
VARIABLES = {"started": "ACTIONS_RUNNER_HOOK_JOB_STARTED", "completed": "ACTIONS_RUNNER_HOOK_JOB_COMPLETED"}
GIVE_UP_S = 5

_SHELLS = {".sh": "bash -e", ".ps1": "pwsh -File"}
_HEAD = "#!/usr/bin/env bash\n# Written by `keyrun runner hooks install`. Nothing of keyrun's can fail the job.\n"
_SCRIPTS = {
    # With a blank tracking ID, the runner does not take the meter for a job's leftover.
    "started": """(
    cd {folder} && rm -f measuring-* && echo $$ >running || exit
    RUNNER_TRACKING_ID= KEYRUN_HOME={home} {keyrun} runner hooks watch --job $$ --worker $PPID >last.log 2>&1 &
    while [ ! -e measuring-$$ ] && kill -0 $! && [ $SECONDS -lt {seconds} ]; do sleep 0.05; done
) </dev/null >/dev/null 2>&1 || true
""",
    "completed": """(
    cd {folder} && read -r job <running && rm running || exit
    while [ -e "measuring-$job" ] && [ $SECONDS -lt {seconds} ]; do sleep 0.05; done
) </dev/null >/dev/null 2>&1 || true
""",
}


@dataclass(frozen=True)
class Hooks:
    env_file: str
    scripts: list[str]
    earlier_hooks: list[str]
    """They go on running, and can still fail a job."""
    is_changed: bool
    warnings: list[str]


def install_hooks(runner: str, host: str | None) -> Hooks:
    home = read_settings().home
    with _as_its_owner(runner) as owner:
        installed = _install(_EnvFile(runner), home, host)
    return replace(installed, warnings=_warnings(home, owner))


def remove_hooks(runner: str) -> Hooks:
    """The scripts stay, emptied, for the runner reads `.env` only when it starts and a missing hook fails jobs."""
    with _as_its_owner(runner):
        settings = _EnvFile(runner)
        earlier = _earlier(settings)
        is_changed = settings.update({name: earlier.get(moment) for moment, name in VARIABLES.items()})
        for moment in VARIABLES if os.path.isdir(folder := f"{settings.folder}/{FOLDER}") else ():
            write_atomically(f"{folder}/job-{moment}.sh", os.fsencode(_last(earlier, moment)), 0o755)
    return Hooks(settings.path, [], list(earlier.values()), is_changed, [])


@contextmanager
def _as_its_owner(runner: str) -> Iterator[int]:
    """Jobs can put links in that folder, which root must not follow."""
    if not os.path.exists(f"{runner}/{LISTENER}"):
        raise UsageError("no_runner", f"{runner} is not a runner's folder", "Give the one that holds config.sh.")
    owner, own_group, is_root = os.stat(runner), os.getegid(), os.geteuid() == 0
    if is_root:
        os.setegid(owner.st_gid)
        os.seteuid(owner.st_uid)
    try:
        yield owner.st_uid
    except OSError as error:
        hint = "The runner's user must be able to write it. Run this as that user."
        raise MachineError("cannot_write", f"{error.filename}: {error.strerror}", hint) from None
    finally:
        if is_root:
            os.seteuid(0)
            os.setegid(own_group)


def _install(settings: "_EnvFile", home: str, host: str | None) -> Hooks:
    folder = f"{settings.folder}/{FOLDER}"
    scripts = {moment: f"{folder}/job-{moment}.sh" for moment in VARIABLES}
    earlier = _earlier(settings)
    if re.search(r"""[\s"\\]""", folder):
        message = "the runner cannot start a hook whose path has a space, a quote or a backslash: every job would fail"
        raise UsageError("bad_hook", message, f"Move {settings.folder}.")
    if odd := [path for path in earlier.values() if os.path.splitext(path)[1].lower() not in _SHELLS]:
        message = f"the hook {odd[0]!r} ends in neither .sh nor .ps1, so keyrun's cannot call it"
        raise UsageError("bad_hook", message, "Name such a script in .env, with no quotes or trailing spaces.")
    words = {"folder": shlex.quote(folder), "home": shlex.quote(home), "seconds": GIVE_UP_S}
    words["keyrun"] = (f"KEYRUN_RUNNER_HOST={host} " if host else "") + shlex.join(COMMAND)
    os.makedirs(folder, exist_ok=True)
    write_atomically(f"{folder}/earlier.json", json.dumps(earlier).encode())
    for moment, path in scripts.items():
        write_atomically(path, os.fsencode(_HEAD + _SCRIPTS[moment].format(**words) + _last(earlier, moment)), 0o755)
    is_changed = settings.update({VARIABLES[moment]: path for moment, path in scripts.items()})
    return Hooks(settings.path, list(scripts.values()), list(earlier.values()), is_changed, [])


class _EnvFile:
    """Every byte of its other lines is kept."""

    def __init__(self, runner: str) -> None:
        self.folder = os.path.realpath(runner)
        self.path = os.path.realpath(f"{self.folder}/.env")
        self._data, self._mode = b"", 0o644
        with suppress(FileNotFoundError), open(self.path, "rb") as stream:
            self._data, self._mode = stream.read(), os.fstat(stream.fileno()).st_mode & 0o777
        if b"\0" in self._data:
            raise UsageError("bad_encoding", f"{self.path} looks like UTF-16", "Save it as UTF-8.")

    def get(self, name: str) -> str:
        values = [match["value"] for match in self._line(name).finditer(self._data)]
        return os.fsdecode(values[-1]) if values else ""

    def update(self, values: dict[str, str | None]) -> bool:
        data, newline = self._data, b"\r\n" if b"\r\n" in self._data else b"\n"
        for name, value in values.items():
            if self.get(name) != (value or ""):
                data = self._line(name).sub(rb"\g<mark>", data)
                data += newline * (data.removeprefix(b"\xef\xbb\xbf")[-1:] not in (b"", b"\n"))
                data += os.fsencode(f"{name}={value}") + newline if value else b""
        if data != self._data:
            write_atomically(self.path, data, self._mode)
        return data != self._data

    @staticmethod
    def _line(name: str) -> re.Pattern[bytes]:
        return re.compile(rb"(?<![^\r\n])(?P<mark>(?:\xef\xbb\xbf)?)%b=(?P<value>[^\r\n]*)\r?\n?" % name.encode())


def _earlier(settings: _EnvFile) -> dict[str, str]:
    """Where `.env` names ours, even at a path from before the folder moved, the one that ours calls."""
    noted: dict[str, str] = {}
    with suppress(OSError, ValueError), open(f"{settings.folder}/{FOLDER}/earlier.json", "rb") as stream:
        noted = json.load(stream)
    named = {moment: settings.get(name) for moment, name in VARIABLES.items()}
    found = {m: noted.get(m) if path.endswith(f"/{FOLDER}/job-{m}.sh") else path for m, path in named.items()}
    return {moment: path for moment, path in found.items() if path}


def _last(earlier: dict[str, str], moment: str) -> str:
    shell = _SHELLS.get(os.path.splitext(earlier.get(moment, ""))[1].lower())
    return f"exec {shell} {shlex.quote(earlier[moment])}\n" if shell else "exit 0\n"


def _warnings(home: str, owner: int) -> list[str]:
    key = f"{home}/{KEY_FILE}"
    if not os.path.exists(key):
        return ["there is no saved health key, so nothing is reported yet. Run `keyrun runner key`."]
    if owner not in (0, os.stat(key).st_uid):
        return [f"the runner's user cannot read {key}. Run `keyrun runner key`, and this command, as that user."]
    return []
