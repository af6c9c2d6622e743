"""GitLab, hosted or self-managed. Any idle runner that has a job's tag may be given it."""

import re
import shlex
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from keyrun.egress.addresses import origin_of
from keyrun.forge import fields, texts
from keyrun.forge.api import Api
from keyrun.forge.credentials import Token
from keyrun.forge.github_app import App
from keyrun.forge.http import Refused
from keyrun.forge.protocol import ForgeError
from keyrun.forge.queues.catalog import CiSystem, Given, Launch, Place, Program
from keyrun.forge.queues.protocol import (
    CONTEXT,
    Conclusion,
    JobState,
    Mark,
    Queue,
    Registered,
    Rerun,
    Seen,
    Trigger,
    accounts_of,
    trailers_of,
)

_NEEDS = "the scopes api and create_runner, as a maintainer of the project"
_HOSTED = {"gitlab.com": ("cdn.artifacts.gitlab-static.net",)}
_STATES: dict[str, JobState] = {
    "pending": "queued",
    "preparing": "running",
    "running": "running",
    "canceling": "running",
}
_CONCLUSIONS: dict[str, Conclusion] = {"success": "passed", "failed": "failed", "canceled": "canceled"}
_EVENTS = {"push": "push", "schedule": "schedule"} | dict.fromkeys(("web", "api", "trigger"), "workflow_dispatch")
_MAX_TEXT = 255
_MERGE_REQUEST = re.compile(r"refs/merge-requests/(\d{1,10})/(head|merge|train)")


class _Job(NamedTuple):
    seen: Seen
    ref: str
    is_tag: bool
    commit: str
    user: tuple[str, bool]
    trailers: tuple[str | None, str | None]


class _Car(NamedTuple):
    request: int
    pipeline: int
    """0 until it has one."""
    is_stale: bool


class GitLabQueue(Queue):
    binds = False

    def __init__(self, place: Place, token: App | str) -> None:
        api_url, project, _ = place
        self._api, self._path = Api(api_url, Token(api_url, str(token))), f"/projects/{quote(project, safe='')}"
        self._site = api_url.removesuffix("/api/v4")
        own = origin_of(api_url).authority
        self.hosts: tuple[str, ...] = (own, *_HOSTED.get(own, ()))

    def active(self, labels: Collection[str]) -> list[Seen]:
        path = f"{self._path}/jobs?scope[]=pending&scope[]=running&per_page=100"
        return [each.seen for each in self._api.pages(path, _read_job, needs=_NEEDS)]

    def of_run(self, run: str) -> list[Seen]:
        """Without those that have been retried."""
        path = f"{self._path}/pipelines/{run}/jobs?per_page=100"
        return [each.seen for each in self._api.pages(path, _read_job, needs=_NEEDS)]

    def job(self, job: str, run: str) -> Seen | None:
        found = self._api.find(f"{self._path}/jobs/{job}", _read_job, needs=_NEEDS)
        return found.seen if found else None

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger:
        found = self._api.get(f"{self._path}/jobs/{job.id}", _read_job, needs=_NEEDS)
        source = self._pipeline(job.run)[0]
        event, branch, people = _EVENTS.get(source, source), found.ref, [found.user]
        ref, is_fork = f"refs/{'tags' if found.is_tag else 'heads'}/{branch}", source == "external_pull_request_event"
        if request := _MERGE_REQUEST.fullmatch(branch):
            branch, is_fork, author = self._request(int(request[1]))
            is_fork = is_fork or (request[2] == "train" and self._train_may_have_a_fork(int(request[1]), int(job.run)))
            event = "merge_group" if request[2] == "train" else "pull_request"
            ref, people = f"refs/pull/{request[1]}/merge", [author, *people]
        return Trigger(
            event, ref, branch, found.commit, ".gitlab-ci.yml", is_fork, *accounts_of(*people), *found.trailers
        )

    def register(self, name: str, label: str, job: str | None) -> Registered:
        def read(body: object) -> Registered:
            return Registered(str(fields.number(body, "id")), {"token": fields.name(body, "token"), "url": self._site})

        project = self._api.get(self._path, lambda body: fields.number(body, "id"), needs=_NEEDS)
        wanted = {"runner_type": "project_type", "project_id": project, "description": name, "locked": True}
        return self._api.create(
            "/user/runners", wanted | {"tag_list": [label], "run_untagged": False}, read, needs=_NEEDS
        )

    def taken_by(self, runner: str, hint: str, job: tuple[str, str] | None) -> Seen | None:
        found = self.job(hint, "") if re.fullmatch("[0-9]{1,18}", hint) else None
        return found if found and found.runner == runner else None

    def registrations(self) -> Mapping[str, str]:
        def read(body: object) -> tuple[str, str]:
            return fields.text(body, "description"), str(fields.number(body, "id"))

        return dict(self._api.pages(f"{self._path}/runners?type=project_type&per_page=100", read, needs=_NEEDS))

    def deregister(self, runner: str) -> bool:
        try:
            self._api.write("DELETE", f"/runners/{runner}", None, needs=_NEEDS)
        except Refused as refusal:
            if refusal.status != 404:
                raise
        return True

    def turn_away(self, job: str, why: str) -> None: ...

    def _request(self, number: int) -> tuple[str, bool, tuple[str, bool]]:
        return self._api.get(f"{self._path}/merge_requests/{number}", _read_request, needs=_NEEDS)

    def _train_may_have_a_fork(self, request: int, pipeline: int) -> bool:
        """Each car holds the code of those before it. One that has left the train is on no list, but its code
        stays in the pipelines that were made while it was there."""
        path = f"{self._path}/merge_trains?scope=active&per_page=100"
        cars = self._api.pages(path, _read_car, needs=_NEEDS)
        own = next((car for car in cars if car.request == request), None)
        # A pipeline exists a moment before its car names it, and a child pipeline is never named.
        if not own or pipeline < own.pipeline or (pipeline == own.pipeline and own.is_stale):
            return True
        return any(self._request(car.request)[1] for car in cars)

    def rerun(self, run: str, jobs: Collection[str]) -> Rerun:
        still = [each for each in self.of_run(run) if each.id in jobs and each.conclusion != "passed"]
        if not still or self._is_superseded(run):
            return "needless"
        refusals = []
        for job in still:
            try:
                self._api.write("POST", f"{self._path}/jobs/{job.id}/retry", None, needs=_NEEDS)
            except Refused as refusal:  # 403 may be about this job alone
                refusals.append(refusal)
        if len(refusals) == len(still):
            raise refusals[0]
        return "started"

    def mark(self, mark: Mark, earlier: str | None) -> str | None:
        """GitLab refuses a second pending status of one name, so the first one's words stay.

        A status goes to the commit's newest pipeline unless it names one, and a pipeline cannot end while one is
        pending. So the receipt is the pipeline."""
        if mark.title and earlier:
            return earlier
        status: dict[str, object] = {"state": "pending" if mark.title else "success", "name": CONTEXT}
        status |= {"description": texts.line(mark.title or "Nothing is held", _MAX_TEXT)}
        status |= {"target_url": mark.url} if len(mark.url) <= _MAX_TEXT else {}
        status |= {"pipeline_id": int(earlier)} if earlier and earlier.isdigit() else {}
        try:
            return self._api.create(f"{self._path}/statuses/{mark.commit}", status, _receipt, needs=_NEEDS)
        except Refused as refusal:
            if refusal.status != 409:  # another status of this commit is being written
                raise
            raise ForgeError("forge_unavailable", refusal.message, "It is tried again.") from None

    def _pipeline(self, run: str) -> tuple[str, str]:
        path = f"{self._path}/pipelines/{run}"
        return self._api.get(path, lambda body: (fields.text(body, "source"), fields.text(body, "ref")), needs=_NEEDS)

    def _is_superseded(self, run: str) -> bool:
        path = f"{self._path}/pipelines?ref={quote(self._pipeline(run)[1], safe='')}&order_by=id&sort=desc&per_page=1"
        return self._api.get(path, _newest, needs=_NEEDS) > int(run)


def _receipt(body: object) -> str:
    return str(fields.optional(body, "pipeline_id", int) or "pending")


def _newest(body: object) -> int:
    return max((fields.number(each, "id") for each in fields.required({"listed": body}, "listed", list)), default=0)


def _user(body: object, path: str) -> tuple[str, bool]:
    name = fields.text(body, f"{path}.username")
    return name, bool(fields.optional(body, f"{path}.bot", bool) or re.match(r"(project|group)_\d+_bot", name))


def _read_request(body: object) -> tuple[str, bool, tuple[str, bool]]:
    is_fork = fields.optional(body, "source_project_id", int) != fields.number(body, "target_project_id")
    return fields.text(body, "source_branch"), is_fork, _user(body, "author")


def _read_car(body: object) -> _Car:
    pipeline = fields.optional(body, "pipeline.id", int) or 0
    return _Car(fields.number(body, "merge_request.iid"), pipeline, fields.text(body, "status") == "stale")


def _read_job(body: object) -> _Job:
    status, runner = fields.text(body, "status"), str(fields.optional(body, "runner.id", int) or "")
    state, conclusion = _STATES.get(status, "ended"), None
    if state == "ended":
        is_expired = not runner and fields.text(body, "failure_reason").startswith("stuck_")
        conclusion = "expired" if is_expired else _CONCLUSIONS.get(status, "canceled")
    waited = body.get("queued_duration") if isinstance(body, dict) and state == "queued" else None
    seen = Seen(
        str(fields.number(body, "id")), str(fields.number(body, "pipeline.id")), fields.text(body, "name"),
        fields.texts(body, "tag_list"), state, time.time() - waited if isinstance(waited, int | float) else None,
        fields.text(body, "web_url"), runner, conclusion,
    )  # fmt: skip
    about = fields.name(body, "ref"), bool(fields.optional(body, "tag", bool)), fields.commit(body, "pipeline.sha")
    return _Job(seen, *about, _user(body, "user"), trailers_of(fields.optional(body, "commit.message", str) or ""))


def _program(launch: Launch) -> Program:
    """It takes the gate for GitLab, and has no token: a runner's would be good for any number of jobs."""
    words = ["--url", launch.gate, "--token", "glrt-relayed", "--name", launch.name, "--max-builds", "1"]
    words += ["--builds-dir", f"{launch.work}/builds", "--cache-dir", "/tmp/gitlab-cache"]
    return Program(f"exec gitlab-runner run-single {shlex.join(words)}", {"RUNNER_EXECUTOR": "shell"})


def _locate(given: Given) -> Place | None:
    with suppress(ValueError):
        site = given.url.removesuffix("/api/v4") if given.url else str(origin_of(given.clone_url))
        path = given.clone_url[len(site) :] if given.clone_url.startswith(f"{site}/") else ""
        if project := given.project or path.removesuffix(".git").strip("/"):
            return Place(f"{site}/api/v4", project)
    return None


SYSTEM = CiSystem("GitLab", _locate, GitLabQueue, _program)
