"""Gitea. Any idle runner that has a job's label may be given it."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

from keyrun.egress.addresses import origin_of
from keyrun.forge import fields
from keyrun.forge.api import MAX_PAGES, Api
from keyrun.forge.credentials import Token
from keyrun.forge.github_app import App
from keyrun.forge.http import Refused
from keyrun.forge.kinds.gitea import Gitea
from keyrun.forge.queues.catalog import CiSystem, Launch, Place, Program, on_forge
from keyrun.forge.queues.protocol import (
    Conclusion,
    JobState,
    Mark,
    Queue,
    Registered,
    Rerun,
    Seen,
    Step,
    Trigger,
    accounts_of,
    mark_on,
)
from keyrun.model.ids import GitId

RUNNER_SERVICE = "/api/actions/runner.v1.RunnerService/"
NEEDS = "write:repository, as the repository's owner"
CONCLUSIONS: dict[str, Conclusion] = {"success": "passed", "failure": "failed", "cancelled": "canceled"}
_STATES: dict[str, JobState] = {"queued": "queued", "in_progress": "running", "completed": "ended"}
_ACTIONS_USER = -2
_OF_A_PULL = re.compile(r"(.*)@(refs/pull/\d+/head|[0-9a-f]{40}|[0-9a-f]{64})")


class _Run(NamedTuple):
    event: str
    ref: str
    """After a review or a merge it is only a commit's ID."""
    commit: str
    workflow: str
    people: tuple[tuple[str, bool], ...]


class _Listed(NamedTuple):
    id: int
    path: str
    """Its workflow and ref."""
    has_ended: bool


class GiteaQueue(Queue):
    binds = False

    def __init__(self, place: Place, token: App | str) -> None:
        api_url, slug, _ = place
        gitea = Gitea(api_url, slug, str(token))
        self.forge, self._api, self._path = gitea, gitea.api, f"/repos/{slug}/actions"
        self._site = api_url.removesuffix("/api/v1")
        self.hosts: tuple[str, ...] = (origin_of(api_url).authority,)

    def active(self, labels: Collection[str]) -> list[Seen]:
        return self._jobs(f"{self._path}/jobs?status=queued&status=in_progress&limit=50")

    def of_run(self, run: str) -> list[Seen]:
        return self._jobs(f"{self._path}/runs/{run}/jobs?limit=50")

    def job(self, job: str, run: str) -> Seen | None:
        """Before 1.27, a job that is run again keeps its number, so our ID for it has its attempt too."""
        read = self._api.find(f"{self._path}/jobs/{job.partition('.')[0]}", _read_job, needs=NEEDS)
        found = self._numbered([read])[0] if read else None
        if found and found.id != job:
            return found._replace(id=job, state="ended", runner="", conclusion="canceled", steps=())
        return found

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger:
        run = self._api.get(f"{self._path}/runs/{job.run}", _read_run, needs=NEEDS)
        return self._trigger(*(run if run.ref.startswith("refs/") else run._replace(ref=self._pull_at(run.commit))))

    def register(self, name: str, label: str, job: str | None) -> Registered:
        """The repository's registration token is the same each time, so it never leaves the server."""
        path = f"{self._path}/runners/registration-token"
        token = self._api.create(path, None, lambda body: fields.name(body, "token"), needs=NEEDS)
        wanted = {"name": name, "token": token, "version": "keyrun", "labels": [label], "ephemeral": True}
        with closing(Api(self._site, Token(self._site, None))) as service:
            made = service.create(f"{RUNNER_SERVICE}Register", wanted, _read_runner, needs="none")
        return Registered(made.pop("id"), made | {"url": self._site})

    def taken_by(self, runner: str, hint: str, job: tuple[str, str] | None) -> Seen | None:
        running = self._jobs(f"{self._path}/jobs?status=in_progress&limit=50")
        return next((each for each in running if each.runner == runner), None)

    def registrations(self) -> Mapping[str, str]:
        return dict(self._api.numbered_pages(f"{self._path}/runners?limit=50", named, needs=NEEDS, within="runners"))

    def deregister(self, runner: str) -> bool:
        try:
            self._api.write("DELETE", f"{self._path}/runners/{runner}", None, needs=NEEDS)
        except Refused as refusal:
            if refusal.status != 404:
                raise
        return True

    def turn_away(self, job: str, why: str) -> None: ...

    def rerun(self, run: str, jobs: Collection[str]) -> Rerun:
        """Gitea repeats one job or all that failed, and only once the whole run has ended. From 1.27 that gives
        every job a new number, so there is one request for a run."""
        if self._api.get("/version", _minor_version, needs=NEEDS) < 26:
            return "impossible"
        path = f"{self._path}/runs/{run}"
        # The query keeps this reader apart from that of `trigger`.
        whole = self._api.find(f"{path}?page=1", _read_listed, needs=NEEDS)
        if not whole or self._is_superseded(whole):
            return "needless"
        unpassed = [each for each in self.of_run(run) if each.conclusion != "passed"]
        if not (still := [each for each in unpassed if each.id in jobs]):
            return "needless"
        if not whole.has_ended:
            return "later"
        if len(still) == 1:
            self._api.write("POST", f"{path}/jobs/{still[0].id.partition('.')[0]}/rerun", None, needs=NEEDS)
        elif any(each.conclusion == "failed" and each not in still for each in unpassed):
            return "impossible"
        else:
            self._api.write("POST", f"{path}/rerun-failed-jobs", None, needs=NEEDS)
        return "started"

    def mark(self, mark: Mark, earlier: str | None) -> str | None:
        return mark_on(self.forge, mark, earlier)

    def _trigger(
        self, event: str, ref: str, commit: str, workflow: str, people: tuple[tuple[str, bool], ...]
    ) -> Trigger:
        _, kind, name = [*ref.split("/", 2), "", ""][:3]
        if kind != "pull":
            return Trigger(event, ref, name, commit, workflow, False, *accounts_of(*people))
        number = name.partition("/")[0]
        pull = self.forge.pull_request(int(number)) if number.isascii() and number.isdigit() else None
        people = ((pull.author, pull.author_is_bot), *people) if pull else people
        event = event if event == "pull_request_target" else "pull_request"
        return Trigger(
            event, ref, pull.branch if pull else "", commit, workflow, not pull or pull.is_fork, *accounts_of(*people)
        )

    def _is_superseded(self, run: _Listed) -> bool:
        """Runs are listed newest first."""
        for page in range(1, MAX_PAGES):
            listed = self._api.get(f"{self._path}/runs?limit=50&page={page}", _read_runs, needs=NEEDS)
            if any(each.id > run.id and each.path == run.path for each in listed):
                return True
            if not listed or listed[-1].id <= run.id:
                break
        return False

    def _pull_at(self, commit: str) -> str:
        """Its ref. A fork's comes first, and one that cannot be found counts as a fork's."""
        pulls = [pull for pull in self.forge.open_pull_requests() if pull.head == commit]
        found = max(pulls, key=lambda pull: pull.is_fork) if pulls else self.forge.pulls.merged_with(GitId(commit), "")
        return f"refs/pull/{found.number if found else 0}/head"

    def _jobs(self, path: str) -> list[Seen]:
        listed = self._api.numbered_pages(path, _read_job, needs=NEEDS, within="jobs")
        return self._numbered(list(filter(None, listed)))

    def _numbered(self, jobs: list[tuple[Seen, int]]) -> list[Seen]:
        """Before 1.27, an attempt is counted only once a runner has taken it."""
        is_repeated = any(job.state == "queued" and attempt for job, attempt in jobs)
        lags = not is_repeated or self._api.get("/version", _minor_version, needs=NEEDS) < 27
        return [job._replace(id=f"{job.id}.{attempt + (lags and job.state == 'queued')}") for job, attempt in jobs]


def named(body: object) -> tuple[str, str]:
    return fields.text(body, "name"), str(fields.number(body, "id"))


def _read_runner(body: object) -> dict[str, str]:
    return {name: fields.name(body, f"runner.{name}") for name in ("id", "uuid", "token")}


def _minor_version(body: object) -> float:
    """Any that is not 1.N counts as later than all that are."""
    version = re.match(r"1\.(\d+)", fields.text(body, "version"))
    return int(version[1]) if version else math.inf


def _read_listed(body: object) -> _Listed:
    return _Listed(fields.number(body, "id"), fields.name(body, "path"), fields.text(body, "status") == "completed")


def _read_runs(body: object) -> list[_Listed]:
    return [_read_listed(each) for each in fields.optional(body, "workflow_runs", list) or ()]


def _read_run(body: object) -> _Run:
    """Its path is FILE@REF, and whoever wrote the code can put "@refs/heads/" into either."""
    event, path, branch = fields.text(body, "event"), fields.name(body, "path"), fields.text(body, "head_branch")
    # Before 1.27, a scheduled run has the event of the push that set its schedule. Only its actor differs:
    # the Actions user, whose own pushes start nothing.
    if event == "push" and fields.optional(body, "actor.id", int) == _ACTIONS_USER:
        event = "schedule"
    if branch:
        ref = f"refs/heads/{branch}"
    elif of_a_pull := event.startswith("pull_request") and _OF_A_PULL.fullmatch(path):
        ref = of_a_pull[2]
    else:
        ref = "".join(path.partition("@refs/tags/")[1:])[1:]
    people = (fields.account(body, who) for who in ("actor", "trigger_actor") if fields.optional(body, who, dict))
    return _Run(event, ref, fields.commit(body, "head_sha"), path.removesuffix(f"@{ref}"), tuple(people))


def _read_job(body: object) -> tuple[Seen, int] | None:
    """With its attempt, unless it waits for another job or an approval. Its time of creation is only its run's."""
    if not (state := _STATES.get(fields.text(body, "status"))):
        return None
    runner = str(fields.optional(body, "runner_id", int) or "") * (state != "queued")
    seen = Seen(
        id=str(fields.number(body, "id")),
        run=str(fields.number(body, "run_id")),
        name=fields.text(body, "name"),
        labels=fields.texts(body, "labels"),
        state=state,
        url=fields.text(body, "html_url"),
        runner=runner,
        conclusion=CONCLUSIONS.get(fields.text(body, "conclusion"), "canceled") if state == "ended" else None,
        steps=tuple(map(_read_step, fields.optional(body, "steps", list) or ())),
    )
    return seen, fields.optional(body, "run_attempt", int) or 0


def _read_step(body: object) -> Step:
    start, end = (fields.moment(body, name) or 0 for name in ("started_at", "completed_at"))
    return Step(
        fields.text(body, "name"), fields.text(body, "conclusion"), round(end - start) if end > start > 0 else 0
    )


def _program(launch: Launch) -> Program:
    """It takes the gate for Gitea, and has no token."""
    state = {
        "id": 1,
        "uuid": "relayed",
        "name": launch.name,
        "token": "relayed",
        "address": launch.gate,
        "ephemeral": True,
    }
    config = {
        "runner": {"file": f"{launch.own}/runner.json", "fetch_timeout": "60s", "timeout": f"{launch.timeout_s:.0f}s"},
        "cache": {"enabled": False},
        "host": {"workdir_parent": f"{launch.work}/jobs"},
    }
    files = {"runner.json": json.dumps(state | {"labels": [f"{launch.label}:host"]}), "config.yaml": json.dumps(config)}
    program = '"$(command -v gitea-runner || echo act_runner)"'
    return Program(
        f"exec {program} daemon --once --config {launch.own}/config.yaml",
        {"RUNNER_TOOL_CACHE": f"{launch.work}/_tool"},
        files=files,
    )


SYSTEM = CiSystem("Gitea", partial(on_forge, "gitea"), GiteaQueue, _program)
