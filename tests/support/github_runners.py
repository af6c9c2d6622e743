"""The GitHub stand-in's self-hosted runners: their REST routes, and the broker that feeds the real runner.

GitHub publishes nothing on the broker. It has the six routes that the runner was seen to need.
"""

import base64
import hashlib
import itertools
import json
import math
import time
import uuid
from dataclasses import dataclass, field
from typing import NamedTuple

import jwt

from tests.support.github_actions import Job, Run, stamp
from tests.support.github_schemas import Refusal, check, filled, found

RUNNER_ROUTES = (
    ("GET", r"/actions/runners/downloads", "_list_releases"),
    ("POST", r"/actions/runners/generate-jitconfig", "_register"),
    ("DELETE", r"/actions/runners/(\d+)", "_deregister"),
    ("GET", r"/actions/permissions/fork-pr-workflows-private-repos", "_private_forks"),
)
_CONCLUSIONS = {"succeeded": "success", "failed": "failure", "canceled": "cancelled"}


@dataclass
class Queued:
    slug: str
    run: Run
    steps: tuple
    runner: int | None = None
    result: dict | None = None
    job: Job | None = None
    variables: dict = field(default_factory=dict)

    @property
    def said(self):
        """What its steps wrote as `::error::`."""
        return [note["message"] for step in self.result.get("stepResults", ()) for note in step.get("annotations", ())]


class RunnersApi:
    def __init__(self):
        self.release = b"an archive"
        self.release_checksum = None
        """Set it to list another than the true one, or "" to list none."""
        self.private_forks = {"run_workflows_from_fork_pull_requests": False}
        self.registrations = {}
        """Every one that was ever made, by ID: the repository and what was asked."""
        self.sessions = set()
        self.is_gate_open = False
        """A job can wait for it, at /twirp/gate."""
        self._queue = []
        self._runner_ids = itertools.count(1)

    def queue_job(self, slug, *steps, name="test", labels=None, actor="alice", at=None, **about):
        """A step is a script, or a `Step`. With no labels, any runner will do."""
        with self._lock:
            job = Job(name, None, runner=None, wait=0, labels=labels)
            run = self.repositories[slug].actions.run(job, at=at or int(time.time()), **about)
            run.actor = actor
            self._queue.append(queued := Queued(slug, run, steps, job=run.jobs[0]))
            return queued

    def attempts(self, queued):
        return [each for each in self._queue if each.run is queued.run]

    def rerun_at(self, run):
        return int(time.time()) if any(each.run is run for each in self._queue) else None

    def queue_again(self, run):
        for earlier in [each for each in self._queue if each.run is run][:1]:
            self._queue += [
                Queued(earlier.slug, run, earlier.steps, job=job) for job in run.latest if not job.conclusion
            ]

    def give_up(self, queued, conclusion="failure"):
        """As GitHub does when a job is canceled, has waited for a day, or has lost its runner."""
        with self._lock:
            job, since = queued.job, math.ceil(time.time())
            job.seconds, job.wait = (since - job.started, job.wait) if job.runner else (0, since - job.created)
            job.conclusion = conclusion
            if runner := self._listed(queued.slug, queued.runner):
                runner["busy"] = False

    def hand_to(self, queued, name):
        """Whichever runner GitHub happens to choose."""
        with self._lock:
            self._assign(
                queued, next(each for each in self.repositories[queued.slug].actions.runners if each["name"] == name)
            )

    def complete(self, queued, conclusion="succeeded"):
        with self._lock:
            self._broker("POST completejob", queued.runner, {"conclusion": conclusion, "stepResults": []})

    def register_runner(self, slug, name, labels=("self-hosted",)):
        """Returns what the listener is given."""
        actions, number = self.repositories[slug].actions, next(self._runner_ids)
        named = [{"name": label} for label in labels]
        actions.runners.append(filled("Runner", id=number, name=name, status="offline", busy=False, labels=named))
        self.registrations[number] = {"slug": slug, "name": name, "labels": list(labels)}
        url = f"{self.runners_url}/broker/{number}/"
        settings = {"agentId": number, "agentName": name, "poolId": 1, "ephemeral": True, "disableUpdate": True}
        settings |= {"serverUrl": url, "serverUrlV2": url, "useV2Flow": True, "workFolder": "_work"}
        files = {
            ".runner": settings | {"gitHubUrl": f"{self.url}/{slug}"},
            ".credentials": {"scheme": "OAuthAccessToken", "data": {"token": "toy"}},
        }
        return _encoded({name: _encoded(content) for name, content in files.items()})

    def _list_releases(self, request, repository):
        repository.actions.require("administration")
        checksum = hashlib.sha256(self.release).hexdigest() if self.release_checksum is None else self.release_checksum
        listed = []
        for system, processor in itertools.product(("osx", "linux", "win"), ("arm64", "x64")):
            name = f"actions-runner-{system}-{processor}.tar.gz"
            about = {"os": system, "architecture": processor, "download_url": f"{self.url}/releases/{name}"}
            listed.append(about | {"filename": name} | ({"sha256_checksum": checksum} if checksum else {}))
        return 200, [check("RunnerApplication", each) for each in listed], {}

    def _register(self, request, repository):
        repository.actions.require("administration: write")
        wanted = check("ReposOwnerRepoActionsRunnersGenerateJitconfigPostBody", request.body)
        if any(runner["name"] == wanted["name"] for runner in repository.actions.runners):
            raise Refusal(409, "Already exists - A runner with that name already exists.")
        configuration = self.register_runner(repository.slug, wanted["name"], wanted["labels"])
        made = {"runner": repository.actions.runners[-1], "encoded_jit_config": configuration}
        return 201, check("OrgsOrgActionsRunnersGenerateJitconfigPostResponse201", made), {}

    def _deregister(self, request, repository, number):
        repository.actions.require("administration: write")
        runner = found(self._listed(repository.slug, int(number)))
        if runner["busy"]:
            raise Refusal(
                422, f"Bad request - Runner {runner['name']} is currently running a job and cannot be deleted."
            )
        repository.actions.runners.remove(runner)
        return 204, None, {}

    def _private_forks(self, request, repository):
        repository.actions.require("administration")
        if not repository.actions.private:
            raise Refusal(422, "Validation Failed")
        model = "ActionsForkPrWorkflowsPrivateRepos"
        return 200, check(model, filled(model, **self.private_forks)), {}

    def _listed(self, slug, number):
        return next((each for each in self.repositories[slug].actions.runners if each["id"] == number), None)

    def _answer_runner(self, method, path, data):
        if path.startswith("/releases/"):
            self.requests.append((method, path, 200))
            return 200, self.release, {}
        if path.startswith("/twirp/"):
            self.requests.append((method, path, 200))
            return (
                404 if path.endswith("/gate") and not self.is_gate_open else 200,
                b'{"ok": true}',
                {"content-type": "application/json"},
            )
        _, _, number, route = path.split("/", 3)
        with self._lock:
            body = self._broker(f"{method} {route}", int(number), json.loads(data or b"{}"))
        if body is None:
            time.sleep(0.1)  # the real one holds the request for most of a minute
            return 202, b"", {}
        return 200, json.dumps(body).encode(), {"content-type": "application/json"}

    def _broker(self, route, number, body):
        slug = self.registrations[number]["slug"]
        runner, taken = self._listed(slug, number), next((e for e in self._queue if e.runner == number), None)
        match route:
            case "POST session":
                self.sessions.add(number)
                (runner or {})["status"] = "online"
                return {"sessionId": str(uuid.uuid4()), "ownerName": "x"}
            case "GET message" if runner and not taken:
                labels = {label["name"] for label in runner["labels"]}
                queued = (
                    each for each in self._queue if each.slug == slug and not (each.runner or each.job.conclusion)
                )
                waiting = next((each for each in queued if labels >= set(each.job.labels or ())), None)
                return waiting and self._assign(waiting, runner)
            case "POST acquirejob":
                return self._job_message(taken)
            case "POST renewjob":
                return {"lockedUntil": stamp(time.time() + 600)}
            case "POST completejob":
                self.repositories[slug].actions.runners.remove(runner)
                _complete(taken, body)
                return {}
        return {} if route == "DELETE session" else None

    def _assign(self, queued, runner):
        queued.runner = queued.job.runner_id = runner["id"]
        runner["busy"] = True
        queued.job.runner, queued.job.wait = runner["name"], int(time.time()) - queued.job.created
        request = {
            "runner_request_id": str(uuid.uuid4()),
            "run_service_url": f"{self.runners_url}/broker/{runner['id']}/",
        }
        return {"messageId": 1, "messageType": "RunnerJobRequest", "body": json.dumps(request)}

    def _job_message(self, queued):
        name, url = queued.job.name, f"{self.runners_url}/broker/{queued.runner}/"
        context = {"repository": queued.slug, "event_name": queued.run.event, "run_id": str(queued.run.id)}
        context |= {"run_attempt": str(queued.job.attempt), "sha": queued.run.commit}
        context |= {"job": name, "actor": "alice", "server_url": self.url, "api_url": self.api_url, "event": {}}
        access = {"scheme": "OAuth", "parameters": {"AccessToken": jwt.encode({"scp": ""}, "k" * 32)}}
        variables = {"system.github.job": name, "process.clean": "true", "DistributedTask.NewActionMetadata": "true"}
        variables["actions_uses_cache_service_v2"] = "true"
        services = {"ResultsServiceUrl": f"{self.runners_url}/", "CacheServerUrl": f"{self.runners_url}/cache/"}
        endpoint = {
            "name": "SystemVssConnection",
            "url": url,
            "authorization": access,
            "data": services | queued.variables,
        }
        return {
            "messageType": "RunnerJobRequest", "requestId": 1, "mask": [], "jobName": name, "jobDisplayName": name,
            "plan": {"planId": str(uuid.uuid4()), "planType": "actions", "version": 0},
            "timeline": {"id": str(uuid.uuid4())}, "jobId": str(uuid.uuid4()),
            "variables": {variable: {"value": value} for variable, value in variables.items()},
            "resources": {"endpoints": [endpoint]},
            "contextData": {"github": _mapping(context)},
            "steps": [_step(n, script) for n, script in enumerate(queued.steps)],
        }  # fmt: skip


def _complete(queued, result):
    job = queued.job
    notes = [note for step in result.get("stepResults", ()) for note in step.get("annotations", ())]
    job.said = tuple(note["message"] for note in notes if str(note["level"]).upper() in ("FAILURE", "3"))
    job.seconds, job.log = math.ceil(time.time()) - job.started, ""
    job.conclusion = _CONCLUSIONS[result["conclusion"].lower()]
    queued.result = result


class Step(NamedTuple):
    script: str = ""
    uses: str | None = None
    """A local action's folder."""
    condition: str = "success()"


def _step(position, step):
    script, uses, condition = Step(step) if isinstance(step, str) else step
    names = {"id": str(uuid.uuid4()), "name": f"step{position}", "contextName": f"step{position}"}
    inputs = {"type": 2, "map": [{"Key": "script", "Value": script}]}
    what = {"reference": {"type": "script"}, "inputs": inputs}
    what = {"reference": {"type": "repository", "repositoryType": "self", "path": uses}} if uses else what
    return names | {"type": "action", "condition": condition} | what


def _mapping(value):
    return {"t": 2, "d": [{"k": k, "v": _mapping(v)} for k, v in value.items()]} if isinstance(value, dict) else value


def _encoded(value):
    return base64.b64encode(json.dumps(value).encode()).decode()
