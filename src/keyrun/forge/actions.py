"""One repository's GitHub Actions. Safe to share between threads. Any method may raise ForgeError; none sleeps."""

import base64
import binascii
from collections import defaultdict
from collections.abc import Callable
from typing import IO, NamedTuple, TypeVar
from urllib.parse import quote, urlencode, urlsplit

from keyrun.forge import actions_values as values
from keyrun.forge import fields, variables
from keyrun.forge.actions_values import About, Annotation, Job, Pull, Run, Runner
from keyrun.forge.api import Api
from keyrun.forge.http import Allowance, Refused
from keyrun.model.ids import GitId

T = TypeVar("T")

PAGE = 100
MAX_LISTED = 1000
"""A filtered list of runs stops there."""

ACTIONS = "Actions (read)"
CHECKS = "Checks (read)"
CONTENTS = "Contents (read)"
PULLS = "Pull requests (read)"
ADMINISTRATION = "Administration (read)"
ORGANIZATION_RUNNERS = "the organization's Self-hosted runners (read)"
VARIABLES = variables.READ


class NoSuchRepository(Refused):
    exit_status = 2


class RunsPage(NamedTuple):
    total: int
    runs: list[Run]


def source_of(api_url: str, slug: str) -> str:
    """What a repository's records are kept under."""
    return f"{urlsplit(api_url).netloc}/{slug}".lower()


class Actions:
    def __init__(self, api: Api, api_url: str, slug: str) -> None:
        self.api_url = api_url
        self.slug = slug
        self.source = source_of(api_url, slug)
        self._api = api
        self._path = f"/repos/{slug}"
        self.repository_variables = variables.Variables(api, self._path)

    @property
    def allowance(self) -> Allowance | None:
        return self._api.connection.allowance

    def about(self) -> About:
        if about := self._api.find(self._path, values.read_about, needs="Metadata (read)"):
            return about
        message = f"GitHub has no repository {self.slug}, or does not show it to this credential"
        raise NoSuchRepository(404, message, "Check its name, and which repositories the token is for.")

    def runs_if_changed(self, query: str, etag: str) -> tuple[RunsPage, str] | None:
        return self._api.if_changed(f"{self._path}/actions/runs?{query}", etag, _read_runs, needs=ACTIONS)

    def latest_runs(self, **wanted: str) -> list[Run]:
        """One page."""
        return self._once(f"/actions/runs?{urlencode(wanted)}&per_page={PAGE}", _read_runs, ACTIONS).runs

    def runs_of(self, commit: GitId) -> list[Run]:
        return self._pages(f"/actions/runs?head_sha={commit}&", values.read_run, ACTIONS, "workflow_runs")

    def run(self, number: int) -> Run | None:
        return self._api.find(f"{self._path}/actions/runs/{number}", values.read_run, needs=ACTIONS)

    def jobs(self, run: int) -> list[Job]:
        """Of every attempt. An attempt that repeats only some jobs lists copies of the others, which are left out."""
        listed = self._pages(f"/actions/runs/{run}/jobs?filter=all&", values.read_job, ACTIONS, "jobs")
        jobs: list[Job] = []
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for job in sorted({job.id: job for job in listed}.values(), key=lambda job: (job.attempt, job.id)):
            twins = alike[job.name, job.conclusion, job.started_at, job.completed_at]
            original = next((n for n in twins if jobs[n].last_attempt < job.attempt), None) if job.conclusion else None
            if original is None:
                twins.append(len(jobs))
                jobs.append(job._replace(run=run))
            else:
                jobs[original] = jobs[original]._replace(last_attempt=job.attempt)
        return jobs

    def annotations(self, job: Job) -> list[Annotation]:
        return self._pages(f"/check-runs/{job.check_run}/annotations?", values.read_annotation, CHECKS)

    def download_log(self, job: Job, sink: IO[bytes], limit: int) -> bool:
        return self._api.connection.download(f"{self._path}/actions/jobs/{job.id}/logs", sink, limit, needs=ACTIONS)

    def rerun_job(self, job: int) -> None:
        """With the jobs that need it."""
        self._api.write("POST", f"{self._path}/actions/jobs/{job}/rerun", {}, needs="Actions (write)")

    def rerun_failed_jobs(self, run: int) -> None:
        self._api.write("POST", f"{self._path}/actions/runs/{run}/rerun-failed-jobs", {}, needs="Actions (write)")

    def pull(self, number: int) -> Pull | None:
        try:
            return self._once(f"/pulls/{number}", values.read_pull, PULLS)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    def open_pulls(self) -> list[Pull]:
        return self._pages("/pulls?state=open&direction=asc&", values.read_pull, PULLS)

    def is_protected(self, branch: str) -> bool:
        """In doubt it is."""
        try:
            return self._once(f"/branches/{quote(branch)}", lambda b: fields.required(b, "protected", bool), CONTENTS)
        except Refused:
            return True

    def runners(self) -> list[Runner]:
        return self._pages("/actions/runners?", values.read_runner, ADMINISTRATION, "runners")

    def organization_runners(self) -> list[Runner]:
        path = f"/orgs/{self.slug.partition('/')[0]}/actions/runners?per_page={PAGE}"
        listed = self._api.pages(path, values.read_runner, needs=ORGANIZATION_RUNNERS, within="runners")
        return [runner._replace(is_of_organization=True) for runner in listed]

    def variables(self, *, is_of_organization: bool) -> dict[str, str]:
        """Its own win over its organization's."""
        return (self.repository_variables.inherited() if is_of_organization else {}) | self.repository_variables.own()

    def fork_approval(self) -> str:
        path = f"{self._path}/actions/permissions/fork-pr-contributor-approval"
        return self._api.get(path, lambda body: fields.text(body, "approval_policy"), needs=ADMINISTRATION)

    def folder(self, path: str) -> dict[str, str]:
        """Of the default branch: each file's path and ID."""

        def read(body: object) -> dict[str, str]:
            files = [each for each in body if fields.text(each, "type") == "file"] if isinstance(body, list) else []
            return {fields.name(each, "path"): fields.name(each, "sha") for each in files}

        return self._api.find(f"{self._path}/contents/{quote(path)}", read, needs=CONTENTS) or {}

    def file(self, path: str, commit: GitId | None = None) -> bytes:
        """Empty if it has more than 1 MiB."""
        return self._once(f"/contents/{quote(path)}" + (f"?ref={commit}" if commit else ""), _content, CONTENTS)

    def paths(self, commit: GitId) -> list[str] | None:
        """None if there are more than GitHub lists."""
        return self._once(f"/git/trees/{commit}?recursive=1", _paths, CONTENTS)

    def _once(self, path: str, read: Callable[[object], T], needs: str) -> T:
        answer = self._api.if_changed(self._path + path, "", read, needs=needs)
        assert answer, "no ETag was sent"
        return answer[0]

    def _pages(self, path: str, read: Callable[[object], T], needs: str, within: str | None = None) -> list[T]:
        return self._api.pages(f"{self._path}{path}per_page={PAGE}", read, needs=needs, within=within)


def repositories_in_scope(api: Api, slug: str | None, *, is_all: bool) -> list[str]:
    """That one, or with `is_all` every one of its account."""
    listed = _repositories_of(api, slug and slug.partition("/")[0]) if is_all else []
    return sorted({name.lower(): name for name in filter(None, [slug, *listed])}.values(), key=str.lower)


def _repositories_of(api: Api, owner: str | None) -> list[str]:
    """Those that are not archived, of an account or else of whoever is logged in."""

    def listed(path: str) -> list[str]:
        found = api.pages(f"{path}per_page={PAGE}", _unarchived_name, needs="Metadata (read)")
        return [name for name in found if name and (not owner or name.lower().startswith(f"{owner.lower()}/"))]

    if owner is None:
        return listed("/user/repos?affiliation=owner&")
    try:
        return listed(f"/orgs/{owner}/repos?")
    except Refused as refusal:
        if refusal.status != 404:
            raise
    # The second has only the public ones.
    return listed("/user/repos?affiliation=owner,collaborator&") or listed(f"/users/{owner}/repos?")


def _unarchived_name(body: object) -> str | None:
    return None if fields.optional(body, "archived", bool) else fields.name(body, "full_name")


def _read_runs(body: object) -> RunsPage:
    total = min(fields.required(body, "total_count", int), 2**31 - 1)
    return RunsPage(total, list(map(values.read_run, fields.required(body, "workflow_runs", list))))


def _content(body: object) -> bytes:
    try:
        return base64.b64decode(fields.optional(body, "content", str) or "")
    except (binascii.Error, ValueError):
        raise fields.Malformed("content is not base64") from None


def _paths(body: object) -> list[str] | None:
    if fields.optional(body, "truncated", bool):
        return None
    return [
        fields.text(each, "path") for each in fields.required(body, "tree", list) if fields.text(each, "type") == "blob"
    ]
