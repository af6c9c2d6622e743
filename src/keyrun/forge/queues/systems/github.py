"""GitHub and GitHub Enterprise Server. Any idle runner that has a job's label may be given it."""

import re
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from keyrun.egress.addresses import origin_of
from keyrun.forge import fields
from keyrun.forge.actions import ACTIONS, ADMINISTRATION, CONTENTS, PAGE
from keyrun.forge.actions_values import Job, Run, read_job, read_run
from keyrun.forge.github_app import App, is_hosted
from keyrun.forge.http import Refused
from keyrun.forge.kinds.github import MERGE_QUEUE, GitHub
from keyrun.forge.protocol import ForgeError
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
    trailers_of,
)
from keyrun.forge.runners import Release, Runners

_HOSTED = (
    *("github.com", "api.github.com", "codeload.github.com", "*.actions.githubusercontent.com"),
    *("objects.githubusercontent.com", "release-assets.githubusercontent.com"),
    # Logs and artifacts. A pattern would let a job write to anybody's storage.
    *(f"productionresultssa{number}.blob.core.windows.net" for number in range(20)),
)
_STATES: dict[str, JobState] = {"queued": "queued", "in_progress": "running", "completed": "ended"}
_CONCLUSIONS: dict[str, Conclusion] = {"success": "passed", "neutral": "passed", "cancelled": "canceled"}
_NOT_RUNNING = ("queued", "waiting", "pending")
"""While one job waits for a review or its concurrency group, that is its run's status, whatever the others do."""
_EXPIRES_S = 23.5 * 3600
"""GitHub gives a queued job up after a day."""
_READ_AGAIN_S = 600
_RELEASES_S = 3600


class _Run(NamedTuple):
    run: Run
    people: tuple[tuple[str, bool], ...]
    trailers: tuple[str | None, str | None]


class _Job(NamedTuple):
    job: Job
    url: str
    runner: str


class GitHubQueue(Queue):
    binds = False

    def __init__(self, github: GitHub) -> None:
        self.forge, self._api, self._actions = github, github.api, github.actions
        self._path, self._runners = f"/repos/{github.actions.slug}", Runners(github.api, github.actions.slug)
        self._read: dict[int, tuple[float, float, list[Seen]]] = {}
        """For each run that waits: when it was last changed, when its jobs were read, and those that were queued."""
        self._releases: tuple[float, list[Release]] | None = None
        self.hosts = _hosts(origin_of(github.actions.api_url).authority)

    def active(self, labels: Collection[str]) -> list[Seen]:
        """There is no list of jobs. A run that is only waiting is read again when it changes, or now and then."""
        now, running = time.monotonic(), self._runs("in_progress")
        waiting = [run for status in _NOT_RUNNING for run in self._runs(status)]
        read = {run.id: self._read.get(run.id, (0, 0, [])) for run in waiting}
        due = [run for run in waiting if read[run.id][0] != run.updated_at or now > read[run.id][1] + _READ_AGAIN_S]
        # The oldest first, and few at a time, so that a backlog cannot use up the allowance of calls at once.
        due = sorted(due, key=lambda run: (read[run.id][1], run.created_at))[:PAGE]
        self._read = read
        found = []
        for run in due:
            jobs = self.of_run(str(run.id))
            read[run.id] = run.updated_at, now, [job for job in jobs if job.state == "queued"]
            found += [job for job in jobs if job.state != "queued"]
        found += [job for run in running for job in self.of_run(str(run.id))]
        return found + [job for _, _, jobs in read.values() for job in jobs]

    def of_run(self, run: str) -> list[Seen]:
        return [_seen(each) for each in self._jobs(run, "latest") if each.job.status in _STATES]

    def job(self, job: str, run: str) -> Seen | None:
        found = self._api.find(f"{self._path}/actions/jobs/{job}", _read_job, needs=ACTIONS)
        return _seen(found) if found else None

    def trigger(self, job: Seen, is_protected: Callable[[str], bool]) -> Trigger:
        # The query keeps this reader's answer apart from that of the insights.
        path = f"{self._path}/actions/runs/{job.run}?exclude_pull_requests=false"
        run, people, trailers = self._api.get(path, _read_run, needs=ACTIONS)
        is_queued = run.event == "merge_group" or bool(MERGE_QUEUE.fullmatch(run.branch))  # its branch is also pushed
        is_fork = bool(run.fork) or (is_queued and self._queue_has_a_fork(run))
        if run.event.startswith("pull_request"):
            ref = f"refs/pull/{run.pull_request or 0}/merge"
            if pull := run.pull_request and self.forge.pull_request(run.pull_request):
                people = ((pull.author, pull.author_is_bot), *people)
        else:
            ref = self._ref_of(run, is_protected)
        return Trigger(
            run.event, ref, run.branch, run.commit_id, run.workflow, is_fork, *accounts_of(*people), *trailers
        )

    def release(self, processor: str) -> Release:
        """The current one. An Enterprise Server's comes with a token that does not last, and so is not remembered."""
        known = self._releases
        if not known or time.monotonic() > known[0] + _RELEASES_S or any(each.token for each in known[1]):
            known = self._releases = time.monotonic(), self._runners.releases()
        if release := next((each for each in known[1] if each[:2] == ("linux", processor) and each.sha256), None):
            return release
        self._releases = None
        message = f"GitHub lists no runner with a checksum for Linux on {processor}"
        raise ForgeError("runner_unavailable", message, "keyrun runs none that it cannot check.")

    def forget_releases(self) -> None:
        self._releases = None

    def register(self, name: str, label: str, job: str | None) -> Registered:
        made = self._runners.register(name, [label])
        return Registered(str(made.id), {"configuration": made.configuration})

    def taken_by(self, runner: str, hint: str, job: tuple[str, str] | None) -> Seen | None:
        run = hint if re.fullmatch("[0-9]{1,18}", hint) else job and job[1]
        return next((each for each in (self.of_run(run) if run else ()) if each.runner == runner), None)

    def registrations(self) -> Mapping[str, str]:
        def read(body: object) -> tuple[str, str]:
            return fields.text(body, "name"), str(fields.number(body, "id"))

        path = f"{self._path}/actions/runners?page=1&per_page={PAGE}"
        return dict(self._api.pages(path, read, needs=ADMINISTRATION, within="runners"))

    def deregister(self, runner: str) -> bool:
        return self._runners.deregister(int(runner))

    def turn_away(self, job: str, why: str) -> None: ...

    def rerun(self, run: str, jobs: Collection[str]) -> Rerun:
        """GitHub takes one request for a run at a time, and only once all of it has ended."""
        if not (whole := self._actions.run(int(run))) or self._is_superseded(whole):
            return "needless"
        listed = [each.job for each in self._jobs(run, "all")]
        meant = {(job.name, job.completed_at) for job in listed if str(job.id) in jobs}
        failed = [job for job in listed if job.attempt == whole.attempt and job.has_verdict and not job.has_passed]
        # A later attempt lists a copy of each job that it did not repeat.
        if not (still := [job for job in failed if (job.name, job.completed_at) in meant]):
            return "needless"
        if whole.conclusion is None:
            return "later"
        if len(still) == len(failed) > 1:
            self._actions.rerun_failed_jobs(whole.id)
        else:
            self._actions.rerun_job(still[0].id)
        return "started" if len(still) in (1, len(failed)) else "later"

    def mark(self, mark: Mark, earlier: str | None) -> str | None:
        return mark_on(self.forge, mark, earlier)

    def _runs(self, status: str) -> list[Run]:
        path = f"{self._path}/actions/runs?status={status}&per_page={PAGE}"
        return self._api.pages(path, read_run, needs=ACTIONS, within="workflow_runs")

    def _jobs(self, run: str, which: str) -> list[_Job]:
        path = f"{self._path}/actions/runs/{run}/jobs?per_page={PAGE}&filter={which}"
        try:
            return self._api.pages(path, _read_job, needs=ACTIONS, within="jobs")
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return []

    def _ref_of(self, run: Run, is_protected: Callable[[str], bool]) -> str:
        """A run has only a short name, and a tag may be named like a protected branch, and be deleted again."""
        if run.event == "release" or (
            run.event != "merge_group" and self._commit_at(f"tags/{run.branch}") == run.commit_id
        ):
            return f"refs/tags/{run.branch}"
        if not is_protected(run.branch):
            return f"refs/heads/{run.branch}"
        head = self._commit_at(f"heads/{run.branch}")
        path = f"{self._path}/compare/{run.commit_id}...{head}?per_page=1&page=2"  # the first page has the whole diff
        is_on_it = head == run.commit_id or (head and self._api.find(path, _is_ahead, needs=CONTENTS))
        return f"refs/{'heads' if is_on_it else 'gone'}/{run.branch}"

    def _commit_at(self, ref: str) -> str | None:
        found = self._api.find(f"{self._path}/git/ref/{quote(ref)}", _read_object, needs=CONTENTS)
        while found and found[0] == "tag":
            found = self._api.find(f"{self._path}/git/tags/{found[1]}", _read_object, needs=CONTENTS)
        return found[1] if found else None

    def _queue_has_a_fork(self, run: Run) -> bool:
        """Each entry of a merge queue holds the code of those before it."""
        path = f"{self._path}/git/matching-refs/heads/gh-readonly-queue/"
        refs = [run.branch, *self._api.pages(path, lambda body: fields.text(body, "ref"), needs=CONTENTS)]
        entries = (MERGE_QUEUE.fullmatch(ref.removeprefix("refs/heads/")) for ref in refs)
        numbers = {int(entry["number"]) for entry in entries if entry}
        return any(pull is None or pull.is_fork for pull in map(self.forge.pull_request, numbers))

    def _is_superseded(self, run: Run) -> bool:
        """Repeating an old run could cancel a newer one, or deploy over it."""
        others = self._actions.latest_runs(branch=run.branch, event=run.event)
        return any((each.workflow, each.fork) == (run.workflow, run.fork) and each.id > run.id for each in others)


def _hosts(api: str) -> tuple[str, ...]:
    if api == "api.github.com":
        return _HOSTED
    own = api.removeprefix("api.") if is_hosted(api) else api
    return (own, f"*.{own}", *(_HOSTED if is_hosted(api) else ()))


def _read_run(body: object) -> _Run:
    people = (fields.account(body, who) for who in ("actor", "triggering_actor") if fields.optional(body, who, dict))
    return _Run(read_run(body), tuple(people), trailers_of(fields.optional(body, "head_commit.message", str) or ""))


def _read_job(body: object) -> _Job:
    return _Job(read_job(body), fields.text(body, "html_url"), str(fields.optional(body, "runner_id", int) or ""))


def _read_object(body: object) -> tuple[str, str]:
    return fields.text(body, "object.type"), fields.commit(body, "object.sha")


def _is_ahead(body: object) -> bool:
    return fields.text(body, "status") in ("ahead", "identical")


def _seen(found: _Job) -> Seen:
    job, conclusion = found.job, None
    if job.conclusion:
        is_expired = not job.was_picked_up and job.wait_s >= _EXPIRES_S
        conclusion = "expired" if is_expired else _CONCLUSIONS.get(job.conclusion, "failed")
    state = _STATES.get(job.status, "queued")
    state = "running" if state == "queued" and found.runner else state
    steps = tuple(Step(step.name, step.conclusion, step.seconds) for step in job.steps)
    return Seen(str(job.id), str(job.run), job.name, job.labels, state, job.created_at, *found[1:], conclusion, steps)


def _program(launch: Launch) -> Program:
    """The listener itself is run, because run.sh hides that GitHub has refused it."""
    env = {"ACTIONS_RUNNER_HOOK_JOB_STARTED": launch.hook, "DOTNET_LTTNG": "0"}
    return Program(
        "exec ./bin/Runner.Listener run", env, {"ACTIONS_RUNNER_INPUT_JITCONFIG": launch.settings["configuration"]}
    )


def _open(place: Place, access: App | str) -> GitHubQueue:
    return GitHubQueue(GitHub(place.api_url, place.project, access))


SYSTEM = CiSystem("GitHub", partial(on_forge, "github"), _open, _program, lists_releases=True, assigns_unseen=True)
