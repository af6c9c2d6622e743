"""Forgejo 16 and later, where a runner can be started for one job."""

import shlex
from collections.abc import Callable, Collection, Mapping
from functools import partial
from urllib.parse import quote

from keyrun.forge import fields
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import CiSystem, Launch, Program, on_forge
from keyrun.forge.queues.protocol import JobState, Registered, Rerun, Seen, Trigger
from keyrun.forge.queues.systems.gitea import CONCLUSIONS, NEEDS, GiteaQueue, named

_STATES: dict[str, JobState] = {"waiting": "queued", "running": "running"}


class ForgejoQueue(GiteaQueue):
    """A job's ID here is its handle, which is that of one attempt."""

    binds = True

    def active(self, labels: Collection[str]) -> list[Seen]:
        return self._api.get(f"{self._path}/runners/jobs?labels={quote(','.join(sorted(labels)))}", _read, needs=NEEDS)

    def of_run(self, run: str) -> list[Seen]:
        found = self._api.find(f"{self._path}/runs/{run}/jobs", _read, needs=NEEDS)
        # The query keeps this reader apart from that of `trigger`.
        if found is None and self._api.find(f"{self._path}/runs/{run}?page=1", bool, needs=NEEDS):
            raise ForgeError("forge_refused", "this Forgejo does not list a run's jobs", "Pools need Forgejo 16.")
        return found or []

    def job(self, job: str, run: str) -> Seen | None:
        return next((each for each in self.of_run(run) if each.id == job), None)

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger:
        def read(body: object) -> tuple[str, str, str, str, tuple[tuple[str, bool], ...]]:
            payload = fields.decode((fields.optional(body, "event_payload", str) or "{}").encode(errors="replace"))
            number = fields.optional(payload, "pull_request.number", int)
            ref = f"refs/pull/{number}/head" if number else fields.text(payload, "ref")
            about = fields.commit(body, "commit_sha"), fields.text(body, "workflow_id")
            return fields.text(body, "trigger_event"), ref, *about, (fields.account(body, "trigger_user"),)

        return self._trigger(*self._api.get(f"{self._path}/runs/{job.run}", read, needs=NEEDS))

    def register(self, name: str, label: str, job: str | None) -> Registered:
        def read(body: object) -> Registered:
            settings = {name: fields.name(body, name) for name in ("uuid", "token")}
            return Registered(str(fields.number(body, "id")), settings | {"url": self._site, "handle": job or ""})

        if not job:
            raise ForgeError("forge_refused", "the job has ended", "Nothing need be done.")
        return self._api.create(f"{self._path}/runners", {"name": name, "ephemeral": True}, read, needs=NEEDS)

    def taken_by(self, runner: str, hint: str, job: tuple[str, str] | None) -> Seen | None:
        return self.job(*job) if job else None

    def registrations(self) -> Mapping[str, str]:
        return dict(self._api.numbered_pages(f"{self._path}/runners?limit=50", named, needs=NEEDS))

    def rerun(self, run: str, jobs: Collection[str]) -> Rerun:
        return "impossible"


def _read(body: object) -> list[Seen]:
    """An empty list is null."""
    found = []
    for each in fields.optional({"jobs": body}, "jobs", list) or ():
        if (status := fields.text(each, "status")) not in ("blocked", "unknown"):
            about = fields.name(each, "handle"), str(fields.number(each, "run_id")), fields.text(each, "name")
            conclusion = None if status in _STATES else CONCLUSIONS.get(status, "canceled")
            found.append(
                Seen(*about, fields.texts(each, "runs_on"), _STATES.get(status, "ended"), conclusion=conclusion)
            )
    return found


def _program(launch: Launch) -> Program:
    words = [
        "--url",
        launch.settings["url"],
        "--uuid",
        launch.settings["uuid"],
        "--token-url",
        f"file://{launch.own}/token",
    ]
    words += ["--label", f"{launch.label}:host", "--handle", launch.settings["handle"], "--wait"]
    return Program(
        f"{launch.once_admitted}exec forgejo-runner one-job {shlex.join(words)}",
        files={"token": launch.settings["token"]},
    )


SYSTEM = CiSystem("Forgejo", partial(on_forge, "forgejo"), ForgejoQueue, _program)
