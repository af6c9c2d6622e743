"""Gitea. Any idle runner that has a job's label may be given it."""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from typing import NamedTuple

from keyrun.egress.addresses import origin_of
from keyrun.forge import fields
from keyrun.forge.gitea import Gitea
from keyrun.forge.http import Api, Refused, Token
from keyrun.forge.queues.protocol import (
    Conclusion,
    JobState,
    Mark,
    Registered,
    Rerun,
    Seen,
    Step,
    Trigger,
    accounts_of,
    mark_on,
)

RUNNER_SERVICE = "/api/actions/runner.v1.RunnerService/"
NEEDS = "write:repository, as the repository's owner"
CONCLUSIONS: dict[str, Conclusion] = {"success": "passed", "failure": "failed", "cancelled": "canceled"}
_STATES: dict[str, JobState] = {"queued": "queued", "in_progress": "running", "completed": "ended"}


class _Run(NamedTuple):
    event: str
    path: str
    commit: str
    people: tuple[tuple[str, bool], ...]


class GiteaQueue:
    binds = False

    def __init__(self, gitea: Gitea, api_url: str, slug: str) -> None:
        self.forge, self._api, self._path = gitea, gitea.api, f"/repos/{slug}/actions"
        self._site = api_url.removesuffix("/api/v1")
        self.hosts: tuple[str, ...] = (origin_of(api_url).authority,)

    def active(self, labels: Collection[str]) -> list[Seen]:
        return self._jobs(f"{self._path}/jobs?status=queued&status=in_progress&limit=50")

    def of_run(self, run: str) -> list[Seen]:
        return self._jobs(f"{self._path}/runs/{run}/jobs?limit=50")

    def job(self, job: str, run: str) -> Seen | None:
        """Running a job again keeps its number, so our ID for it has its attempt too."""
        found = self._api.find(f"{self._path}/jobs/{job.partition('.')[0]}", _read_job, needs=NEEDS)
        if found and found.id != job:
            return found._replace(id=job, state="ended", runner="", conclusion="canceled", steps=())
        return found

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger:
        run = self._api.get(f"{self._path}/runs/{job.run}", _read_run, needs=NEEDS)
        workflow, _, ref = run.path.partition("@refs/")
        return self._trigger(run.event, f"refs/{ref}", run.commit, workflow, run.people)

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
        return "impossible"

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

    def _jobs(self, path: str) -> list[Seen]:
        return list(filter(None, self._api.numbered_pages(path, _read_job, needs=NEEDS, within="jobs")))


def named(body: object) -> tuple[str, str]:
    return fields.text(body, "name"), str(fields.number(body, "id"))


def _read_runner(body: object) -> dict[str, str]:
    return {name: fields.name(body, f"runner.{name}") for name in ("id", "uuid", "token")}


def _read_run(body: object) -> _Run:
    people = (fields.account(body, who) for who in ("actor", "trigger_actor") if fields.optional(body, who, dict))
    return _Run(fields.text(body, "event"), fields.name(body, "path"), fields.commit(body, "head_sha"), tuple(people))


def _read_job(body: object) -> Seen | None:
    """None while it waits for another job or an approval. Its time of creation is its run's, and so is left out."""
    if not (state := _STATES.get(fields.text(body, "status"))):
        return None
    runner = str(fields.optional(body, "runner_id", int) or "") * (state != "queued")
    attempt = (fields.optional(body, "run_attempt", int) or 0) + (state == "queued")
    return Seen(
        id=f"{fields.number(body, 'id')}.{attempt}",
        run=str(fields.number(body, "run_id")),
        name=fields.text(body, "name"),
        labels=fields.texts(body, "labels"),
        state=state,
        url=fields.text(body, "html_url"),
        runner=runner,
        conclusion=CONCLUSIONS.get(fields.text(body, "conclusion"), "canceled") if state == "ended" else None,
        steps=tuple(map(_read_step, fields.optional(body, "steps", list) or ())),
    )


def _read_step(body: object) -> Step:
    start, end = (fields.moment(body, name) or 0 for name in ("started_at", "completed_at"))
    return Step(
        fields.text(body, "name"), fields.text(body, "conclusion"), round(end - start) if end > start > 0 else 0
    )
