"""One pipeline's jobs in one Buildkite queue, through the Stacks API. Each agent is started for one job."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from urllib.parse import urlencode

from keyrun.egress.addresses import origin_of
from keyrun.forge import fields, texts
from keyrun.forge.api import Api
from keyrun.forge.clients import split_url
from keyrun.forge.credentials import Token
from keyrun.forge.github_app import App
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import CiSystem, Given, Launch, Place, Program
from keyrun.forge.queues.protocol import (
    Conclusion,
    JobState,
    Mark,
    Queue,
    Registered,
    Rerun,
    Seen,
    Trigger,
    accounts_of,
    gone,
    trailers_of,
)
from keyrun.model.errors import UsageError

_NEEDS = "an agent token of the queue's cluster"
_HOSTED = {"agent.buildkite.com": ("agent-edge.buildkite.com", "buildkiteartifacts.com")}
_RESERVED_S = 900
_MOST = 1000
_MAX_KEY, _MAX_NOTE, _MAX_REASON_BYTES = 80, 256, 4000
_ENDINGS: dict[str, Conclusion] = {"finished": "unknown", "timed_out": "failed", "expired": "expired"}
_ENDINGS |= dict.fromkeys(("canceled", "skipped", "broken"), "canceled")
_STATES: dict[str, JobState] = {"scheduled": "queued", "reserved": "queued"}
_STATES |= dict.fromkeys(_ENDINGS, "ended")
_UUID = re.compile(r"[0-9a-f-]{36}")


class BuildkiteQueue(Queue):
    binds = True

    def __init__(self, place: Place, token: App | str) -> None:
        self._url, self._pipeline, self._queue = place
        self._api = Api(self._url, Token(self._url, str(token)), scheme="Token")
        own = origin_of(self._url).authority
        self.hosts: tuple[str, ...] = (own, *_HOSTED.get(own, ()))

    def active(self, labels: Collection[str]) -> list[Seen]:
        """Only those that are queued."""
        found: list[Seen] = []
        cursor: str | None = ""
        while cursor is not None and len(found) < 100 * _MOST:
            query = {"queue_key": self._queue, "limit": _MOST} | ({"after": cursor} if cursor else {})
            path = f"{self._stack}/scheduled-jobs?{urlencode(query)}"
            try:
                page, following = self._api.get(path, self._page, needs=_NEEDS)
            except Refused as refusal:
                if refusal.status == 404:  # the stack may have been removed, and the next call registers it again
                    vars(self).pop("_stack", None)
                raise
            found, cursor = found + page, None if following == cursor else following
        return found

    def of_run(self, run: str) -> list[Seen]:
        return []

    def job(self, job: str, run: str) -> Seen | None:
        return self._seen({job: run}).get(job)

    def jobs(self, runs: Mapping[str, str]) -> Iterator[Seen]:
        """Running jobs are on no list, and this call may be made 20 times a second."""
        wanted = list(runs.items())
        for batch in (dict(wanted[start : start + _MOST]) for start in range(0, len(wanted), _MOST)):
            seen = self._seen(batch)
            yield from (seen.get(job) or gone(job, run) for job, run in batch.items())

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger:
        def read(body: object) -> Trigger:
            def said(name: str) -> str:
                return fields.text(body, f"env.BUILDKITE_{name}")

            event, branch, number = said("SOURCE"), said("BRANCH"), said("PULL_REQUEST")
            if event == "webhook":  # which may also be for a check run, a deployment or a release
                event = "merge_group" if said("MERGE_QUEUE_BASE_BRANCH") else said("GITHUB_EVENT") or "push"
            ref, is_fork = f"refs/tags/{said('TAG')}" if said("TAG") else f"refs/heads/{branch}", False
            if number not in ("", "false"):
                theirs, ours = (split_url(said(name).lower()) for name in ("PULL_REQUEST_REPO", "REPO"))
                event, ref, is_fork = "pull_request", f"refs/pull/{number}/merge", not theirs or theirs != ours
            people = accounts_of(*((said(f"BUILD_{who}"), False) for who in ("CREATOR", "AUTHOR", "AUTHOR_EMAIL")))
            trailers = trailers_of(fields.optional(body, "env.BUILDKITE_MESSAGE", str) or "")
            return Trigger(event, ref, branch, said("COMMIT"), self._pipeline, is_fork, *people, *trailers)

        return self._api.get(f"{self._stack}/jobs/{job.id}", read, needs=_NEEDS)

    def register(self, name: str, label: str, job: str | None) -> Registered:
        """The agent gets a token that is good for this job alone."""

        def read(body: object) -> list[str]:
            issued = fields.optional(body, "job_acquisition_tokens", list) or ()
            return [fields.name(each, "job_acquisition_token") for each in issued]

        tokens, path = [], f"{self._stack}/scheduled-jobs/batch-reserve"
        wanted = {"job_uuids": [job], "reservation_expiry_seconds": _RESERVED_S}
        if job and self._api.create(path, wanted, lambda b: fields.texts(b, "reserved"), needs=_NEEDS, method="PUT"):
            tokens = self._api.create(f"{self._stack}/job-acquisition-tokens", {"job_uuids": [job]}, read, needs=_NEEDS)
        if not (job and tokens):
            raise ForgeError("job_unavailable", "Buildkite did not let the job be reserved", "It is tried again.")
        return Registered(name, {"token": tokens[0], "job": job, "url": self._url, "queue": self._queue})

    def taken_by(self, runner: str, hint: str, job: tuple[str, str] | None) -> Seen | None:
        return self.job(*job) if job else None

    def registrations(self) -> Mapping[str, str]:
        return {}

    def deregister(self, runner: str) -> bool:
        return True

    def turn_away(self, job: str, why: str) -> None:
        ending = {"exit_status": 1, "detail": texts.block(why, _MAX_REASON_BYTES)}
        self._api.write("POST", f"{self._stack}/jobs/{job}/finish", ending, needs=_NEEDS)

    def rerun(self, run: str, jobs: Collection[str]) -> Rerun:
        return "impossible"

    def mark(self, mark: Mark, earlier: str | None) -> str | None:
        if mark.title:
            notes = [{"job_uuid": job, "detail": texts.line(mark.title, _MAX_NOTE)} for job in mark.jobs[:_MOST]]
            self._api.write("POST", f"{self._stack}/notifications", {"notifications": notes}, needs=_NEEDS)
        return None

    @cached_property
    def _stack(self) -> str:
        key = re.sub(r"[^a-z0-9-]", "-", f"keyrun-{self._queue}".lower())[:_MAX_KEY]
        stack = {"key": key, "type": "custom", "queue_key": self._queue, "metadata": {"by": "keyrun"}}
        self._api.write("POST", "/stacks/register", stack, needs=_NEEDS)
        return f"/stacks/{key}"

    def _seen(self, runs: Mapping[str, str]) -> dict[str, Seen]:
        def read(body: object) -> dict[str, str]:
            return {job: fields.text(body, f"states.{job}") for job in runs}

        states = self._api.create(f"{self._stack}/jobs/get-states", {"job_uuids": list(runs)}, read, needs=_NEEDS)
        return {
            job: Seen(job, runs[job], "", (), _STATES.get(said, "running"), conclusion=_ENDINGS.get(said))
            for job, said in states.items()
            if said
        }

    def _page(self, body: object) -> tuple[list[Seen], str | None]:
        if any(fields.optional(body, f"cluster_queue.{name}", bool) for name in ("dispatch_paused", "paused")):
            raise ForgeError("forge_refused", f"the queue {self._queue} is paused", "Resume it in Buildkite.")
        has_more = fields.optional(body, "page_info.has_next_page", bool)
        return list(filter(None, map(self._read_job, fields.required(body, "jobs", list)))), (
            fields.name(body, "page_info.end_cursor") if has_more else None
        )

    def _read_job(self, body: object) -> Seen | None:
        """The API has had a job's pipeline and build both beside it and as objects."""

        def said(kind: str, name: str) -> str:
            return fields.text(body, f"{kind}_{name}") or fields.text(body, f"{kind}.{name}")

        if said("pipeline", "slug") != self._pipeline:
            return None
        rules = (rule.partition("=") for rule in fields.texts(body, "agent_query_rules"))
        labels = tuple(value for name, _, value in rules if name == "runs-on")
        about = (
            fields.name(body, "id", _UUID),
            said("build", "id") or said("build", "uuid"),
            said("step", "key") or "job",
        )
        return Seen(*about, labels, "queued", fields.moment(body, "scheduled_at"))


def _program(launch: Launch) -> Program:
    given = launch.settings
    words = ["--acquire-job", given["job"], "--reflect-exit-status", "--name", launch.name, "--endpoint", given["url"]]
    words += ["--tags", f"queue={given['queue']},runs-on={launch.label}"]
    words += ["--build-path", f"{launch.work}/builds", "--plugins-path", f"{launch.work}/_plugins"]
    script = f"{launch.once_admitted}exec buildkite-agent start {shlex.join(words)}"
    return Program(script, secrets={"BUILDKITE_AGENT_TOKEN": given["token"]})


def _locate(given: Given) -> Place:
    if not given.project:
        raise UsageError("usage", "Buildkite needs a pipeline", "Give its slug with --project.")
    return Place(given.url or "https://agent.buildkite.com/v3", given.project, given.queue or "keyrun")


SYSTEM = CiSystem("Buildkite", _locate, BuildkiteQueue, _program)
