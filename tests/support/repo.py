"""A real git repository, and the real command line run inside it."""

import json
import os
import re
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.prepare import CACHE

KEYRUN = [str(Path(sys.executable).with_name("keyrun"))]


@dataclass
class Done:
    status: int
    stdout: bytes
    stderr: str

    @property
    def text(self):
        return self.stdout.decode()

    @property
    def json(self):
        return json.loads(self.stdout)


class Report(dict):
    """The JSON of a run or a plan."""

    def task(self, name):
        (task,) = (task for task in self["tasks"] if task["task"] == name)
        return task

    def each(self, field):
        return {task["task"]: task[field] for task in self["tasks"]}

    @property
    def ran(self):
        return {task["task"] for task in self["tasks"] if task["source"] == "ran"}

    def reasons(self, name):
        return [(reason["kind"], reason["name"]) for reason in self.task(name)["reasons"]]


def clean_env(folder):
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "LANG": "C.UTF-8",
        "KEYRUN_HOME": str(folder / "home"),
        "XDG_CACHE_HOME": str(CACHE),
        "CONDA_CHANNEL_ALIAS": (folder / "no-channel").as_uri(),
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ALLOW_PROTOCOL": "file",
        "GIT_AUTHOR_NAME": "Test",
        "GIT_AUTHOR_EMAIL": "test@example.invalid",
        "GIT_COMMITTER_NAME": "Test",
        "GIT_COMMITTER_EMAIL": "test@example.invalid",
    }


class Repo:
    def __init__(self, path, env, command=KEYRUN):
        self.path = Path(path)
        self.env = dict(env)
        self.command = list(command)

    @classmethod
    def create(cls, path, env, *init_args):
        path.mkdir()
        repo = cls(path, env)
        repo.git("init", "-q", "-b", "main", *init_args)
        return repo

    @property
    def home(self):
        return Path(self.env["KEYRUN_HOME"])

    def using(self, **env):
        return Repo(self.path, self.env | {name: str(value) for name, value in env.items()}, self.command)

    def clone(self, name, *args):
        self.git("clone", "-q", *args, self.path.as_uri(), self.path.parent / name)
        return Repo(self.path.parent / name, self.env)

    def write(self, files):
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def define(self, starlark, files=None):
        return self.write({".keyrun/ci.star": textwrap.dedent(starlark).lstrip("\n"), **(files or {})})

    def git(self, *args, stdin=None):
        done = subprocess.run(["git", *map(str, args)], cwd=self.path, env=self.env, input=stdin, capture_output=True)
        assert done.returncode == 0, done.stderr
        return os.fsdecode(done.stdout).strip()

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "Change")
        return self.git("rev-parse", "HEAD")

    def start(self, *args, **options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*self.command, *map(str, args)], cwd=self.path, env=self.env, **streams | options)

    def keyrun(self, *args, status=0, stdin=b"", **options):
        process = self.start(*args, stdin=subprocess.PIPE, **options)
        return finish(process, status, stdin)

    def json(self, *args, status=0, **options):
        return Report(self.keyrun(*args, "--json", status=status, **options).json)

    def run(self, *args, **options):
        return self.json("run", *args, **options)

    def plan(self, *args):
        return self.json("plan", *args)

    def key(self, *args):
        (task,) = self.plan(*args)["tasks"]
        return task["key"]

    def fingerprints(self, *args):
        return self.plan(*args).each("fingerprint")

    def moved_by(self, files):
        """The tasks whose fingerprints change when these files are written."""
        before = self.fingerprints()
        return {name for name, now in self.write(files).fingerprints().items() if now != before.get(name)}

    def error(self, *args, status=2):
        return self.json(*args, status=status)["error"]

    def log(self, task):
        return self.keyrun("logs", task).text

    def output(self, task, path):
        folder = self.path.parent / f"outputs-{time.time_ns()}"
        self.keyrun("outputs", task, "--to", folder)
        return (folder / path).read_text()

    def shell(self, script, fields=""):
        """Runs a script as a task, and returns what it printed."""
        self.define(f"task(name = 'probe', run = {json.dumps(textwrap.dedent(script), ensure_ascii=False)}, {fields})")
        self.keyrun("run", "probe")
        return self.log("probe")


def finish(process, status=0, stdin=None):
    try:
        stdout, stderr = process.communicate(stdin, timeout=240)
    finally:
        process.kill()
    done = Done(process.returncode, stdout or b"", stderr.decode(errors="replace"))
    assert status is None or done.status == status, f"{process.args}: {done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    assert not re.search(r"(?m)^(?!  \| ).*Traceback", done.stderr), done.stderr  # a task's own is quoted
    return done


def wait_until(condition, pause_s=0.02, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_s)
    return value


def processes_with(marker):
    """Host process IDs whose command line holds the marker."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            if marker.encode() in (entry / "cmdline").read_bytes():
                found.append(int(entry.name))
        except OSError:
            continue
    return sorted(found)


GATE = "touch started; until [ -s started ]; do sleep 0.02; done"
"""Holds a task, from the root of its workspace, until the test lets it go."""


def at_gate(repo, count=1):
    """Waits for that many tasks to reach GATE, and returns a function that lets them go."""

    def waiting():
        with suppress(FileNotFoundError):  # an earlier task's files are going away
            found = [gate for gate in repo.home.glob("sessions/*/task-*/files/started") if not gate.stat().st_size]
            return found if len(found) >= count else None

    gates = wait_until(waiting)
    return lambda: [gate.write_text("go") for gate in gates if gate.exists()]
