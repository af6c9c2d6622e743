"""The Actions part of the GitHub stand-in: runs, jobs, logs, runners and variables."""

import base64
import hashlib
import itertools
import posixpath
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from urllib.parse import unquote

from tests.support.github_schemas import Refusal, check, filled, found

ACTIONS_ROUTES = (
    ("GET", r"REPO", "_get_repository"),
    ("GET", r"/orgs/([^/]+)/repos", "_organization_repositories"),
    ("GET", r"/user/repos", "_own_repositories"),
    ("GET", r"REPO/actions/runs", "_list_runs"),
    ("GET", r"REPO/actions/runs/(\d+)", "_get_run"),
    ("GET", r"REPO/actions/runs/(\d+)/jobs", "_list_jobs"),
    ("GET", r"REPO/actions/jobs/(\d+)", "_get_job"),
    ("GET", r"REPO/git/ref/(.+)", "_get_ref"),
    ("GET", r"REPO/git/tags/(\w+)", "_get_tag"),
    ("GET", r"REPO/git/matching-refs/(.+)", "_matching_refs"),
    ("GET", r"REPO/compare/(\w+)\.\.\.(\w+)", "_compare"),
    ("GET", r"REPO/actions/jobs/(\d+)/logs", "_link_to_log"),
    ("POST", r"REPO/actions/jobs/(\d+)/rerun", "_rerun_job"),
    ("POST", r"REPO/actions/runs/(\d+)/rerun-failed-jobs", "_rerun_failed"),
    ("GET", r"REPO/actions/runners", "_list_runners"),
    ("GET", r"/orgs/([^/]+)/actions/runners", "_organization_runners"),
    ("GET", r"REPO/actions/(variables|organization-variables)", "_list_variables"),
    ("POST", r"REPO/actions/variables", "_new_variable"),
    ("GET", r"REPO/actions/variables/(\w+)", "_get_variable"),
    ("PATCH", r"REPO/actions/variables/(\w+)", "_update_variable"),
    ("DELETE", r"REPO/actions/variables/(\w+)", "_delete_variable"),
    ("GET", r"REPO/actions/permissions/fork-pr-contributor-approval", "_fork_approval"),
    ("GET", r"REPO/branches/(.+)", "_branch"),
    ("GET", r"REPO/contents/(.+)", "_contents"),
    ("GET", r"REPO/git/trees/(\w+)", "_tree"),
)
HOUR, DAY = 3600, 86_400
EXIT_1 = "Process completed with exit code 1."
EXPIRED = object()

_ids = itertools.count(2**33)
"""Real ones no longer fit 32 bits."""


def stamp(seconds):
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def ago(seconds):
    return int(time.time() - seconds)


def sha(text):
    return hashlib.sha1(str(text).encode()).hexdigest()


@dataclass
class Job:
    """`runner` is an own runner's name, or None if none took it. `steps` has names, seconds and maybe conclusions."""

    name: str = "test"
    conclusion: str | None = "success"
    said: tuple = ()
    """Its annotations. Those that start with "You are" are warnings."""
    log: object = None
    """What its last step printed, or the whole log as bytes."""
    wait: int = 5
    seconds: int = 60
    after: int = 0
    labels: tuple | None = None
    runner: str | None = "GitHub Actions 1000000001"
    group: str | None = None
    steps: tuple | None = None
    id: int = 0
    attempt: int = 1
    created: int = 0
    copied_at: int | None = None
    runner_id: int | None = None

    @property
    def started(self):
        return self.created + self.wait if self.runner else self.created

    @property
    def ended(self):
        return self.created + self.wait + (self.seconds if self.runner else 0)

    @property
    def annotations(self):
        levels = (("warning" if text.startswith("You are") else "failure", text) for text in self.said)
        return [{"path": ".github", "annotation_level": level, "message": text} for level, text in levels]

    def timed_steps(self):
        listed = [("Set up job", 0), ("Run tests", self.seconds, self.conclusion)] if self.steps is None else self.steps
        at = self.started
        for name, seconds, *conclusion in listed if self.runner else ():
            yield name, conclusion[0] if conclusion else "success", at, (at := at + seconds)

    def whole_log(self):
        """As the runner writes it: a BOM, a time on each line, and each step's script in a group."""
        if isinstance(self.log, bytes):
            return self.log
        header = ["Current runner version: '2.330.0'", "##[group]Run tests", "\x1b[36;1mt || echo error: no\x1b[0m"]
        lines = [(self.started, line) for line in (*header, "shell: /usr/bin/bash -e {0}", "##[endgroup]")]
        lines += [(self.ended, line) for line in self.log.splitlines()]
        lines += [(self.ended, f"##[{'warning' if t.startswith('You are') else 'error'}]{t}") for t in self.said]
        lines += [(self.ended, "Post job cleanup."), (self.ended, "fatal: this line is no part of the step")]
        return ("\ufeff" + "".join(f"{stamp(at)[:-1]}.1234567Z {line}\n" for at, line in lines)).encode()


def failed(name="test", log="", said=(EXIT_1,), **fields):
    return Job(name, "failure", tuple(said), log, **fields)


@dataclass
class Run:
    id: int
    created: int
    event: str
    branch: str
    commit: str
    workflow: str
    pull: int | None
    target: str
    fork: bool
    forced_conclusion: str | None
    jobs: list = field(default_factory=list)
    attempt: int = 0
    began: int = 0
    other_pulls: tuple = ()
    actor: str = "alice"
    message: str = "Change"
    held_as: str | None = None
    """Its status while a job, which is not listed here, waits for a review or a concurrency group."""

    def attempt_with(self, *jobs, at=None, kept=None):
        """The other jobs of the last attempt are `kept`, and listed again as copies."""
        kept = [job for job in self.latest if job.name not in {each.name for each in jobs}] if kept is None else kept
        self.began = self.created if not self.attempt else at or self.updated + 60
        self.attempt += 1
        self.jobs += [replace(job, id=next(_ids), attempt=self.attempt, copied_at=self.began) for job in kept]
        self.jobs += [replace(j, id=next(_ids), attempt=self.attempt, created=self.began + j.after) for j in jobs]
        return self

    @property
    def latest(self):
        return [job for job in self.jobs if job.attempt == self.attempt]

    @property
    def updated(self):
        return max([self.began, *(job.ended for job in self.jobs if job.conclusion)])

    @property
    def status(self):
        is_running = any(job.runner and not job.conclusion for job in self.latest)
        return self.held_as or ("completed" if self.conclusion else "in_progress" if is_running else "queued")

    @property
    def conclusion(self):
        ends = {job.conclusion for job in self.latest}
        usual = next((each for each in (None, "failure", "cancelled", "success") if each in ends), "skipped")
        return self.forced_conclusion or usual


@dataclass
class Actions:
    private: bool = True
    organization: bool = False
    archived: bool = False
    runs: dict = field(default_factory=dict)
    runners: list = field(default_factory=list)
    organization_runners: list = field(default_factory=list)
    variables: dict = field(default_factory=dict)
    variables_updated: dict = field(default_factory=dict)
    """When each was last set, unless that was long ago."""
    variable_writes: list = field(default_factory=list)
    """The name and value of each write through the API. None is a deletion."""
    after_variable_write: object = None
    """It is called before the write is answered, and may raise a Refusal."""
    organization_variables: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    fork_approval: str = "first_time_contributors"
    forbidden: set = field(default_factory=set)
    """Permissions that the caller lacks."""
    protected: tuple = ("main",)
    reruns: list = field(default_factory=list)
    refs: dict = field(default_factory=dict)
    """Such as "heads/main": its commits, the newest last."""
    _jobs: dict = field(default_factory=dict)

    def run(
        self, *jobs, at=None, event=None, branch=None, commit=None, workflow="ci.yml", pull=None, target="main",
        fork=False, conclusion=None,
    ):  # fmt: skip
        number, is_pull = next(_ids), bool(pull or fork)
        where = event or ("pull_request" if is_pull else "push"), branch or ("work" if is_pull else "main")
        path = workflow if "/" in workflow else f".github/workflows/{workflow}"
        run = Run(number, at or ago(2 * HOUR), *where, commit or sha(number), path, pull, target, fork, conclusion)
        self.runs[number] = run.attempt_with(*jobs)
        return run

    def add_runner(self, name, *labels, status="online", busy=False, to=None):
        named = [{"name": label} for label in ("self-hosted", *labels)]
        runner = filled("Runner", id=next(_ids), name=name, status=status, busy=busy, labels=named)
        (self.runners if to is None else to).append(runner)

    def set_variable(self, name, value):
        self.variables[name], self.variables_updated[name] = value, ago(0)

    def job(self, number):
        if number not in self._jobs:
            self._jobs = {job.id: (run, job) for run in self.runs.values() for job in run.jobs}
        return self._jobs.get(number)

    def job_by_check_run(self, number):
        """A job's check run has a number of its own."""
        return (self.job(number - 10**12) or (None, None))[1]

    def require(self, permission):
        if permission in self.forbidden:
            raise Refusal(403, "Resource not accessible by personal access token")


class ActionsApi:
    def _about(self, model, repository):
        owner, about = repository.slug.partition("/")[0], repository.actions
        owner = filled("SimpleUser", login=owner, type="Organization" if about.organization else "User")
        named = {"id": repository.id, "full_name": repository.slug, "html_url": f"{self.url}/{repository.slug}"}
        return filled(
            model, **named, owner=owner, private=about.private, default_branch="main", archived=about.archived
        )

    def _get_repository(self, request, repository):
        return 200, check("FullRepository", self._about("FullRepository", repository)), {}

    def _of_organization(self, owner):
        own = [each for slug, each in self.repositories.items() if slug.startswith(f"{owner}/")]
        return found([each for each in own if each.actions.organization] or None)

    def _organization_repositories(self, request, owner):
        model = "MinimalRepository"
        return self._page(request, self._of_organization(owner), model, lambda each: self._about(model, each))

    def _own_repositories(self, request):
        own = [each for each in self.repositories.values() if not each.actions.organization]
        return self._page(request, own, "Repository", lambda each: self._about("Repository", each))

    def _counted_page(self, request, items, model, render, name, total=None, most=100):
        status, listed, headers = self._page(request, items, model, render, most)
        return status, {"total_count": len(items) if total is None else total, name: listed}, headers

    def _run(self, repository, run):
        home = self._about("MinimalRepository", repository)
        origin = filled("MinimalRepository", id=10**6, full_name="alice/fork") if run.fork else home
        side = {"sha": run.commit, "repo": {"id": repository.id, "url": "x", "name": "x"}}
        pull = filled(
            "PullRequestMinimal", number=run.pull, head=side | {"ref": run.branch}, base=side | {"ref": run.target}
        )
        actor = filled("SimpleUser", login=run.actor, type="Bot" if run.actor.endswith("[bot]") else "User")
        return filled(
            "WorkflowRun", id=run.id, run_attempt=run.attempt, path=run.workflow, event=run.event,
            head_branch=run.branch, head_sha=run.commit, conclusion=run.conclusion,
            status=run.status, actor=actor, triggering_actor=actor,
            head_commit=filled("SimpleCommit", id=run.commit, message=run.message),
            created_at=stamp(run.created), updated_at=stamp(run.updated), repository=home, head_repository=origin,
            pull_requests=[pull | {"number": n} for n in (run.pull, *run.other_pulls) if run.pull and not run.fork],
        )  # fmt: skip

    def _list_runs(self, request, repository):
        """The newest first. With a filter, only the first 1,000 can be reached."""
        repository.actions.require("actions")
        query, runs = request.query, sorted(repository.actions.runs.values(), key=lambda run: (-run.created, -run.id))
        filters = query.keys() - {"page", "per_page"}
        assert filters <= {"created", "head_sha", "branch", "event", "status"}, filters
        for name, own in (("head_sha", "commit"), ("branch", "branch"), ("event", "event"), ("status", "status")):
            runs = [run for run in runs if query.get(name, getattr(run, own)) == getattr(run, own)]
        if created := query.get("created"):
            open_ended = {"<=": (stamp(0), created[2:]), ">=": (created[2:], stamp(2**33))}
            ends = open_ended.get(created[:2]) or created.split("..")
            first, last = (datetime.fromisoformat(each).timestamp() for each in ends)
            runs = [run for run in runs if first <= run.created <= last]
        reached = runs[:1000] if filters else runs
        return self._counted_page(
            request, reached, "WorkflowRun", lambda run: self._run(repository, run), "workflow_runs", len(runs)
        )

    def _get_run(self, request, repository, number):
        return 200, check("WorkflowRun", self._run(repository, found(repository.actions.runs.get(int(number))))), {}

    def _job(self, repository, run, job):
        is_hosted = (job.runner or "").startswith("GitHub Actions")
        steps = [
            {"name": name, "number": n, "status": "completed" if ending else "in_progress", "conclusion": ending}
            | {"started_at": stamp(start), "completed_at": stamp(end if ending else None)}
            for n, (name, ending, start, end) in enumerate(job.timed_steps(), 1)
        ]
        return filled(
            "Job", id=job.id, run_id=run.id, run_attempt=job.attempt, name=job.name, conclusion=job.conclusion,
            status="completed" if job.conclusion else "in_progress" if job.runner else "queued", steps=steps,
            created_at=stamp(job.copied_at or job.created), started_at=stamp(job.started),
            completed_at=stamp(job.ended if job.conclusion else None), runner_name=job.runner or "",
            runner_id=job.runner_id, html_url=f"{self.url}/{repository.slug}/actions/runs/{run.id}/job/{job.id}",
            runner_group_name=job.group or ("GitHub Actions" if is_hosted else "Default" if job.runner else ""),
            labels=["ubuntu-latest" if is_hosted else "self-hosted"] if job.labels is None else list(job.labels),
            check_run_url=f"{self.api_url}/repos/{repository.slug}/check-runs/{job.id + 10**12}",
        )  # fmt: skip

    def _list_jobs(self, request, repository, number):
        run = found(repository.actions.runs.get(int(number)))
        jobs = run.jobs if request.query.get("filter") == "all" else run.latest
        return self._counted_page(request, jobs, "Job", lambda job: self._job(repository, run, job), "jobs")

    def _get_job(self, request, repository, number):
        return 200, check("Job", self._job(repository, *found(repository.actions.job(int(number))))), {}

    def _ref(self, name, commits):
        """Every tag is annotated, and its object's ID is its commit's backwards."""
        kind, at = ("tag", commits[-1][::-1]) if name.startswith("tags/") else ("commit", commits[-1])
        return filled("GitRef", ref=f"refs/{name}", object=filled("GitRefPropObject", type=kind, sha=at))

    def _get_tag(self, request, repository, tag):
        tagged = filled("GitTagPropObject", type="commit", sha=tag[::-1])
        return 200, check("GitTag", filled("GitTag", sha=tag, object=tagged)), {}

    def _get_ref(self, request, repository, name):
        return 200, check("GitRef", self._ref(name, found(repository.actions.refs.get(unquote(name))))), {}

    def _matching_refs(self, request, repository, start):
        listed = [each for each in repository.actions.refs.items() if each[0].startswith(start)]
        return self._page(request, listed, "GitRef", lambda each: self._ref(*each))

    def _compare(self, request, repository, base, head):
        is_ahead = any(base in commits and commits[-1] == head for commits in repository.actions.refs.values())
        return (
            200,
            check("CommitComparison", filled("CommitComparison", status="ahead" if is_ahead else "diverged")),
            {},
        )

    def _link_to_log(self, request, repository, number):
        repository.actions.require("logs")
        if found(found(repository.actions.job(int(number)))[1].log) is EXPIRED:
            raise Refusal(410, "Gone")
        return 302, "", {"location": f"{self.url}/storage/{repository.slug}/{number}?signature=secret"}

    def _stored_log(self, path, headers):
        assert "authorization" not in headers, "the token was sent to the logs' storage"
        slug, _, number = path.removeprefix("/storage/").rpartition("/")
        return 200, self.repositories[slug].actions.job(int(number))[1].whole_log(), {}

    def _rerun_job(self, request, repository, number):
        check("ReposOwnerRepoActionsJobsJobIdRerunPostBody", request.body)
        run, job = found(repository.actions.job(int(number)))
        if job.attempt != run.attempt:
            raise Refusal(403, "Only jobs from the current attempt can be re-run")
        return self._rerun(repository, run, [job])

    def _rerun_failed(self, request, repository, number):
        check("ReposOwnerRepoActionsRunsRunIdRerunFailedJobsPostBody", request.body)
        run = found(repository.actions.runs.get(int(number)))
        return self._rerun(repository, run, [job for job in run.latest if job.conclusion not in ("success", "skipped")])

    def _rerun(self, repository, run, jobs):
        repository.actions.require("actions: write")
        if run.conclusion is None:
            raise Refusal(403, "This workflow is already running")
        repository.actions.reruns.append([job.name for job in jobs])
        run.attempt_with(
            *(Job(job.name, None, runner=None, wait=0, labels=job.labels) for job in jobs), at=self.rerun_at(run)
        )
        self.queue_again(run)
        return 201, {}, {}

    def _list_runners(self, request, repository):
        repository.actions.require("administration")
        return self._counted_page(request, repository.actions.runners, "Runner", dict, "runners")

    def _organization_runners(self, request, owner):
        about = self._of_organization(owner)[0].actions
        about.require("organization_self_hosted_runners")
        return self._counted_page(request, about.organization_runners, "Runner", dict, "runners")

    def _list_variables(self, request, repository, kind):
        repository.actions.require("variables")
        if kind != "variables" and not repository.actions.organization:
            raise Refusal(422, "Validation Failed")
        listed = list(getattr(repository.actions, kind.replace("-", "_")).items())
        return self._counted_page(
            request,
            listed,
            "ActionsVariable",
            lambda v: filled("ActionsVariable", name=v[0], value=v[1]),
            "variables",
            most=30,
        )

    def _get_variable(self, request, repository, name):
        repository.actions.require("variables")
        variable = filled("ActionsVariable", name=name, value=found(repository.actions.variables.get(name)))
        updated_at = stamp(repository.actions.variables_updated.get(name)) or variable["updated_at"]
        return 200, check("ActionsVariable", variable | {"updated_at": updated_at}), {}

    def _new_variable(self, request, repository):
        repository.actions.require("variables: write")
        body = check("ReposOwnerRepoActionsVariablesPostBody", request.body)
        if body["name"] in repository.actions.variables:
            raise Refusal(409, "Already exists - Variable already exists")
        self._write_variable(repository.actions, body["name"], body["value"])
        return 201, {}, {}

    def _update_variable(self, request, repository, name):
        repository.actions.require("variables: write")
        body = check("ReposOwnerRepoActionsVariablesNamePatchBody", request.body)
        found(repository.actions.variables.get(name))
        self._write_variable(repository.actions, name, body["value"])
        return 204, None, {}

    def _delete_variable(self, request, repository, name):
        repository.actions.require("variables: write")
        found(repository.actions.variables.get(name))
        self._write_variable(repository.actions, name, None)
        return 204, None, {}

    def _write_variable(self, actions, name, value):
        actions.variables.pop(name) if value is None else actions.set_variable(name, value)
        actions.variable_writes.append((name, value))
        if actions.after_variable_write:
            actions.after_variable_write()

    def _fork_approval(self, request, repository):
        repository.actions.require("administration")
        return 200, check("ActionsForkPrContributorApproval", {"approval_policy": repository.actions.fork_approval}), {}

    def _branch(self, request, repository, name):
        branch = filled("BranchWithProtection", name=name, protected=name in repository.actions.protected)
        return 200, check("BranchWithProtection", branch), {}

    def _contents(self, request, repository, path):
        repository.actions.require("contents")
        files = repository.actions.files
        if path in files:
            content = base64.encodebytes(files[path] if isinstance(files[path], bytes) else files[path].encode())
            return 200, check("ContentFile", filled("ContentFile", path=path, content=content.decode())), {}
        inside = found([name for name in files if posixpath.dirname(name) == path] or None)
        entries = (filled("ContentDirectoryItems", type="file", path=name, sha=sha(files[name])) for name in inside)
        return 200, [check("ContentDirectoryItems", entry) for entry in entries], {}

    def _tree(self, request, repository, commit):
        repository.actions.require("contents")
        entries = [
            {"path": path, "mode": "100644", "type": "blob", "sha": sha(path)} for path in repository.actions.files
        ]
        return 200, check("GitTree", {"sha": commit, "truncated": False, "tree": entries}), {}
