"""Stand-ins on loopback for GitLab, Buildkite and Forgejo, from their API documents and their makers' own clients.

The routes by which Buildkite's and Forgejo's runners take a job are not published. Those here are made up.
"""

import itertools
import json
import re
import secrets
import threading
import traceback
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

from tests.support.github_actions import ago, sha, stamp


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        status, body = self.server.system.answer(self.command, self.path, self.headers, data)
        content = b"" if status == 204 else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(content)))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *_):
        pass


class System:
    """A route is a method whose docstring has its verb and path, and a * if it checks a token of its own."""

    scheme = "Bearer"

    def __init__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.system = self
        self.url, self.token = f"http://127.0.0.1:{self._server.server_port}", secrets.token_hex(16)
        self.jobs, self.runners, self.faults = {}, {}, []
        self._ids, self._lock = itertools.count(1), threading.RLock()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        assert not self.faults, self.faults[0]

    def answer(self, method, target, headers, data):
        path, _, query = target.partition("?")
        routes = (getattr(self, name) for name in dir(self) if name.startswith("on_"))
        for route in routes:
            verb, pattern, *is_open = route.__doc__.split()
            if verb == method and (match := re.fullmatch(pattern, path)):
                if not is_open and headers["authorization"] != f"{self.scheme} {self.token}":
                    return 401, {"message": "401 Unauthorized"}
                try:
                    body = json.loads(data) if data[:1] == b"{" else data
                    with self._lock:
                        return route(
                            SimpleNamespace(query=parse_qs(query), headers=headers, body=body), *match.groups()
                        )
                except Exception:
                    self.faults.append(traceback.format_exc())
                    return 500, {}
        return 404, {"message": "404 Not Found"}


class GitLab(System):
    project = "group/sub/app"

    def __init__(self):
        super().__init__()
        self.requests, self.statuses, self.fetched_with = {}, [], set()
        self.pending, self.is_locked = set(), False
        self.cars, self.retry_refusals = {}, {}
        """By merge request, what differs from a fresh car, or None once it has left. By job, why it is refused."""

    def queue(self, *script, tag="keyrun-4c", ref="main", source="push", user="alice", fork=None, pipeline=None):
        number = next(self._ids)
        if fork is not None:
            ref, source = f"refs/merge-requests/{number}/{'train' if ref == 'train' else 'head'}", "merge_request_event"
            self.requests[number] = {"source_branch": "work", "author": {"username": user}, "target_project_id": 7}
            self.requests[number]["source_project_id"] = 8 if fork else 7
        self.jobs[number] = job = SimpleNamespace(
            id=number, script=script, tag=tag, ref=ref, source=source, user=user, pipeline=pipeline or number,
            status="pending", runner=None, token=secrets.token_hex(8), trace=b"", reason=None, is_retried=False,
        )  # fmt: skip
        return job

    def _shown(self, job):
        pipeline = {"id": job.pipeline, "project_id": 7, "ref": job.ref, "sha": sha(job.pipeline), "status": "running"}
        return {
            "id": job.id, "name": "test", "status": job.status, "ref": job.ref, "tag": False, "tag_list": [job.tag],
            "queued_duration": 0.5, "failure_reason": job.reason, "pipeline": pipeline, "user": {"username": job.user},
            "commit": {"id": sha(job.pipeline), "message": "Change"}, "runner": job.runner and {"id": job.runner},
            "web_url": f"{self.url}/{self.project}/-/jobs/{job.id}",
        }  # fmt: skip

    def on_project(self, request, project):
        """GET /api/v4/projects/([^/]+)"""
        return (200, {"id": 7}) if unquote(project) == self.project else (404, {})

    def on_jobs(self, request, project):
        """GET /api/v4/projects/([^/]+)/jobs"""
        listed = [self._shown(job) for job in self.jobs.values() if job.status in request.query["scope[]"]]
        return (200, listed[::-1]) if unquote(project) == self.project else (404, {"message": "404 Project Not Found"})

    def on_job(self, request, number):
        r"""GET /api/v4/projects/[^/]+/jobs/(\d+)"""
        return 200, self._shown(self.jobs[int(number)])

    def on_pipelines(self, request):
        """GET /api/v4/projects/[^/]+/pipelines"""
        return 200, [{"id": max(job.pipeline for job in self.jobs.values() if [job.ref] == request.query["ref"])}]

    def on_pipeline(self, request, number):
        r"""GET /api/v4/projects/[^/]+/pipelines/(\d+)"""
        return 200, {"id": int(number), "ref": self.jobs[int(number)].ref, "source": self.jobs[int(number)].source}

    def on_pipeline_jobs(self, request, number):
        r"""GET /api/v4/projects/[^/]+/pipelines/(\d+)/jobs"""
        return 200, [
            self._shown(job) for job in self.jobs.values() if job.pipeline == int(number) and not job.is_retried
        ]

    def on_merge_request(self, request, number):
        r"""GET /api/v4/projects/[^/]+/merge_requests/(\d+)"""
        return 200, self.requests[int(number)]

    def on_trains(self, request):
        """GET /api/v4/projects/[^/]+/merge_trains"""
        return 200, [
            {"merge_request": {"iid": job.id}, "pipeline": {"id": job.pipeline}, "status": "fresh"} | changed
            for job in self.jobs.values()
            if job.ref.endswith("/train") and (changed := self.cars.get(job.id, {})) is not None
        ]

    def on_retry(self, request, number):
        r"""POST /api/v4/projects/[^/]+/jobs/(\d+)/retry"""
        if int(number) in self.retry_refusals:
            return 403, {"message": self.retry_refusals[int(number)]}
        (job := self.jobs[int(number)]).is_retried = True
        return 201, self._shown(self.queue(*job.script, tag=job.tag, ref=job.ref, pipeline=job.pipeline))

    def on_status(self, request):
        r"""POST /api/v4/projects/[^/]+/statuses/\w+"""
        status = request.body
        pipeline = status.get("pipeline_id", max(job.pipeline for job in self.jobs.values()))
        if self.is_locked:
            return 409, {"message": "Another update to this commit status is in progress"}
        if len(status["description"]) > 255:
            return 400, {"message": {"description": ["is too long (maximum is 255 characters)"]}}
        if status["state"] == "pending" and pipeline in self.pending:
            return 400, {"message": "Cannot transition status via :enqueue from :pending"}
        (self.pending.add if status["state"] == "pending" else self.pending.discard)(pipeline)
        self.statuses.append((status["state"], status["description"]))
        return 201, {"pipeline_id": pipeline}

    def on_new_runner(self, request):
        """POST /api/v4/user/runners"""
        assert (request.body["runner_type"], request.body["project_id"]) == ("project_type", 7)
        self.runners[number := next(self._ids)] = request.body | {"token": f"glrt-{secrets.token_hex(10)}"}
        return 201, {"id": number, "token": self.runners[number]["token"], "token_expires_at": None}

    def on_runners(self, request):
        """GET /api/v4/projects/[^/]+/runners"""
        return 200, [{"id": number, "description": each["description"]} for number, each in self.runners.items()]

    def on_delete_runner(self, request, number):
        r"""DELETE /api/v4/runners/(\d+)"""
        return 204 if self.runners.pop(int(number), None) else 404, {}

    def on_request(self, request):
        """POST /api/v4/jobs/request *"""
        for number, runner in self.runners.items():
            if runner["token"] == request.body["token"]:
                self.fetched_with.add(runner["token"])
                for job in self.jobs.values():
                    if job.status == "pending" and job.tag in runner["tag_list"]:
                        job.status, job.runner = "running", number
                        return 201, {"id": job.id, "token": job.token, "steps": [{"script": job.script}]}
                return 204, None
        return 403, {"message": "403 Forbidden"}

    def on_update(self, request, number):
        r"""PUT /api/v4/jobs/(\d+) *"""
        job = self.jobs[int(number)]
        assert request.body["token"] == job.token
        if job.status == "running":
            job.status, job.reason = request.body["state"], request.body.get("failure_reason")
        return 200, {}

    def on_trace(self, request, number):
        r"""PATCH /api/v4/jobs/(\d+)/trace *"""
        assert request.headers["job-token"] == self.jobs[int(number)].token
        self.jobs[int(number)].trace += request.body
        return 202, {}


class Buildkite(System):
    scheme = "Token"

    def __init__(self):
        super().__init__()
        self.stacks, self.is_paused, self.queue_key, self.asked_for_states = set(), False, "keyrun", 0

    def queue(self, command, label="keyrun-4c", pipeline="app", **env):
        usual = {"BRANCH": "main", "SOURCE": "webhook", "PULL_REQUEST": "false", "COMMIT": sha(command)}
        usual |= {"REPO": "git@forge.example:octo/app.git", "BUILD_CREATOR": "alice"}
        job = SimpleNamespace(
            id=str(uuid.uuid4()), command=command, label=label, pipeline=pipeline, state="scheduled", token=None,
            env={f"BUILDKITE_{name}": value for name, value in (usual | env).items()}, notes=[], ending=None,
        )  # fmt: skip
        self.jobs[job.id] = job
        return job

    def on_register(self, request):
        """POST /v3/stacks/register"""
        assert request.body.keys() == {"key", "type", "queue_key", "metadata"}
        assert re.fullmatch(r"[\w-]{1,80}", request.body["key"])
        self.stacks.add(request.body["key"])
        return 201, request.body

    def on_scheduled(self, request, stack):
        """GET /v3/stacks/([^/]+)/scheduled-jobs"""
        if stack not in self.stacks or request.query["queue_key"] != [self.queue_key]:
            return 404, {"message": "Not Found"}
        start, scheduled = (
            int(request.query.get("after", [0])[0]),
            [j for j in self.jobs.values() if j.state == "scheduled"],
        )
        listed = [
            {"id": job.id, "scheduled_at": stamp(ago(1)), "agent_query_rules": ["queue=keyrun", f"runs-on={job.label}"]}
            | {"pipeline": {"slug": job.pipeline}, "build": {"uuid": job.id[::-1]}, "step": {"key": "test"}}
            for job in scheduled[start : start + 2]
        ]
        page = {"has_next_page": start + 2 < len(scheduled), "end_cursor": str(start + 2)}
        return 200, {"jobs": listed, "page_info": page, "cluster_queue": {"id": "q", "dispatch_paused": self.is_paused}}

    def on_job(self, request, job):
        """GET /v3/stacks/[^/]+/jobs/([^/]+)"""
        return 200, {"id": job, "env": self.jobs[job].env, "command": self.jobs[job].command}

    def on_reserve(self, request):
        """PUT /v3/stacks/[^/]+/scheduled-jobs/batch-reserve"""
        reserved = [job for job in request.body["job_uuids"] if self.jobs[job].state in ("scheduled", "reserved")]
        for job in reserved:
            self.jobs[job].state = "reserved"
        return 200, {"reserved": reserved, "not_reserved": [j for j in request.body["job_uuids"] if j not in reserved]}

    def on_tokens(self, request):
        """POST /v3/stacks/[^/]+/job-acquisition-tokens"""
        (job,) = (self.jobs[each] for each in request.body["job_uuids"])
        assert job.state == "reserved"
        job.token = f"bkjat_{secrets.token_hex(8)}"
        return 201, {"job_acquisition_tokens": [{"job_uuid": job.id, "job_acquisition_token": job.token}]}

    def on_states(self, request):
        """POST /v3/stacks/[^/]+/jobs/get-states"""
        assert len(request.body["job_uuids"]) <= 1000
        self.asked_for_states += 1
        return 200, {"states": {job: self.jobs[job].state for job in request.body["job_uuids"] if job in self.jobs}}

    def on_finish(self, request, job):
        """POST /v3/stacks/[^/]+/jobs/([^/]+)/finish"""
        assert not self.jobs[job].ending, "it may be called only once"
        assert len(request.body["detail"].encode()) <= 4096
        self.jobs[job].state, self.jobs[job].ending = "finished", request.body
        return 200, {}

    def on_notifications(self, request):
        """POST /v3/stacks/[^/]+/notifications"""
        for note in request.body["notifications"]:
            assert 0 < len(note["detail"]) <= 256
            self.jobs[note["job_uuid"]].notes.append(note["detail"])
        return 200, {"errors": []}

    def on_agent(self, request, job, step):
        """PUT /v3/jobs/([^/]+)/(acquire|finish) *"""
        job = self.jobs[job]
        assert request.headers["authorization"] == f"Token {job.token}"
        job.state, job.ending = ("running", None) if step == "acquire" else ("finished", request.body)
        return 200, {"command": job.command}


class Forgejo(System):
    def queue(self, *script, event="push", ref="refs/heads/main", label="keyrun-4c"):
        job = SimpleNamespace(
            id=next(self._ids), handle=str(uuid.uuid4()), script=script, event=event, ref=ref, label=label,
            status="waiting", log=None,
        )  # fmt: skip
        self.jobs[job.id] = job
        return job

    def _shown(self, job):
        return {
            "id": job.id,
            "run_id": job.id,
            "handle": job.handle,
            "name": "t",
            "runs_on": [job.label],
            "status": job.status,
        }

    def on_waiting(self, request):
        """GET /api/v1/repos/octo/app/actions/runners/jobs"""
        labels, active = request.query["labels"][0].split(","), ("waiting", "running")
        return 200, [
            self._shown(job) for job in self.jobs.values() if job.status in active and job.label in labels
        ] or None

    def on_run(self, request, number):
        r"""GET /api/v1/repos/octo/app/actions/runs/(\d+)"""
        job = self.jobs[int(number)]
        run = {"id": job.id, "commit_sha": sha(job.id), "workflow_id": "ci.yml", "trigger_user": {"login": "alice"}}
        return 200, run | {"trigger_event": job.event, "event_payload": json.dumps({"ref": job.ref})}

    def on_run_jobs(self, request, number):
        r"""GET /api/v1/repos/octo/app/actions/runs/(\d+)/jobs"""
        return 200, [self._shown(self.jobs[int(number)])]

    def on_new_runner(self, request):
        """POST /api/v1/repos/octo/app/actions/runners"""
        assert request.body["ephemeral"] is True
        made = {"id": next(self._ids), "uuid": str(uuid.uuid4()), "token": secrets.token_hex(20)}
        self.runners[made["id"]] = made | {"name": request.body["name"]}
        return 201, made

    def on_runners(self, request):
        """GET /api/v1/repos/octo/app/actions/runners"""
        return 200, [
            {"id": r["id"], "name": r["name"]} for r in self.runners.values() if request.query["page"] == ["1"]
        ]

    def on_delete_runner(self, request, number):
        r"""DELETE /api/v1/repos/octo/app/actions/runners/(\d+)"""
        return 204 if self.runners.pop(int(number), None) else 404, {}

    def on_runner(self, request, step):
        """POST /runner/(take|finish) *"""
        said = request.body
        assert any((each["uuid"], each["token"]) == (said["uuid"], said["token"]) for each in self.runners.values())
        (job,) = (each for each in self.jobs.values() if each.handle == said["handle"])
        job.status = "running" if step == "take" else "success" if said["has_passed"] else "failure"
        job.log = said.get("log")
        return 200, job.script
