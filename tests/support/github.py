"""A stand-in for GitHub Enterprise Server on loopback. A body that breaks the published schemas fails the test."""

import base64
import hashlib
import hmac
import itertools
import json
import os
import re
import secrets
import subprocess
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.github_actions import ACTIONS_ROUTES, Actions, ActionsApi, stamp
from tests.support.github_pulls import PULL_ROUTES, PullsApi
from tests.support.github_runners import RUNNER_ROUTES, RunnersApi
from tests.support.github_schemas import Refusal, check, filled, found
from tests.support.services import loopback_client

GIT_ENV = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
REPO = r"/repos/([^/]+/[^/]+)"
ROUTES = (
    ("GET", r"/meta", "anyone", "_meta"),
    ("POST", r"/app-manifests/([^/]+)/conversions", "anyone", "_convert"),
    ("GET", REPO + r"/installation", "app", "_installation"),
    ("POST", r"/app/installations/(\d+)/access_tokens", "app", "_new_token"),
    ("GET", REPO + r"/pulls", "user installation", "_list_pulls"),
    ("GET", REPO + r"/pulls/(\d+)", "user installation", "_get_pull"),
    ("POST", REPO + r"/statuses/(\w+)", "user", "_new_status"),
    ("POST", REPO + r"/check-runs", "installation", "_new_check_run"),
    ("GET", REPO + r"/check-runs/(\d+)", "installation", "_get_check_run"),
    ("PATCH", REPO + r"/check-runs/(\d+)", "installation", "_update_check_run"),
    ("GET", REPO + r"/check-runs/(\d+)/annotations", "user installation", "_list_annotations"),
    ("GET", REPO + r"/hooks", "user", "_list_hooks"),
    ("POST", REPO + r"/hooks", "user", "_new_hook"),
    ("PATCH", REPO + r"/hooks/(\d+)", "user", "_update_hook"),
    *((verb, path.replace("REPO", REPO), "user installation", name) for verb, path, name in ACTIONS_ROUTES),
    *((verb, REPO + path, "user installation", name) for verb, path, name in (*RUNNER_ROUTES, *PULL_ROUTES)),
)
"""Who may call each is what keyrun's App for pools is permitted, which leaves out statuses and hooks."""


class Caller(NamedTuple):
    kind: str
    app_id: int | None = None
    repositories: list | None = None


class Request(NamedTuple):
    caller: Caller
    path: str
    query: dict
    body: dict


@dataclass
class Pull:
    number: int
    source: str
    target: str
    author: str
    bot: bool
    fork: bool
    head: str | None = None
    is_open: bool = True
    is_source_deleted: bool = False
    is_draft: bool = False
    has_conflict: bool = False
    title: str = "A change"
    body: str = ""
    merged_as: str | None = None
    comments: list = field(default_factory=list)


@dataclass
class Repository:
    id: int
    slug: str
    path: Path
    pulls: dict = field(default_factory=dict)
    check_runs: dict = field(default_factory=dict)
    statuses: list = field(default_factory=list)
    hooks: dict = field(default_factory=dict)
    has_app: bool = True
    actions: Actions = field(default_factory=Actions)

    def git(self, *arguments, text=None):
        options = {"env": GIT_ENV, "input": text, "text": True, "check": True, "stdout": subprocess.PIPE}
        return subprocess.run(["git", "--git-dir", self.path, *arguments], **options).stdout

    def follow_branches(self):
        if following := [pull for pull in self.pulls.values() if pull.is_open]:
            refs = dict(map(str.split, self.git("for-each-ref", "--format=%(refname) %(objectname)").splitlines()))
            if moved := [pull for pull in following if refs.get(pull.source, pull.head) != pull.head]:
                for pull in moved:
                    pull.head = refs[pull.source]
                updates = "".join(f"update refs/pull/{pull.number}/head {pull.head}\n" for pull in moved)
                self.git("update-ref", "--stdin", text=updates)

    def require_commit(self, sha):
        if " commit " not in self.git("cat-file", "--batch-check", text=f"{sha}\n"):
            raise Refusal(422, f"No commit found for SHA: {sha}")


@cache
def _app_key():
    return rsa.generate_private_key(65537, 2048)


def _user(login, bot=False):
    return filled("SimpleUser", login=login, type="Bot" if bot else "User")


class GitHub(ActionsApi, PullsApi, RunnersApi):
    def __init__(self, folder, port):
        super().__init__()
        self.url = f"http://127.0.0.1:{port}"
        self.api_url = f"{self.url}/api/v3"
        self.runners_url = self.url
        """Where runners are told to call. They go round their proxy for an address that is plainly loopback."""
        self.token = f"ghp_{secrets.token_hex(18)}"
        self.rate_limit = None
        """Set it to headers, such as {"retry-after": "1"} or {}, and the API refuses every call with them."""
        self.allowance = None
        """Set it to how many of 5,000 calls are left in this hour."""
        self.before_call = lambda path: None
        """It may raise a Refusal."""
        self.is_read_only = False
        self.posts_may_cross = False
        """A check run can be completed between a client's look at it and its update, which GitHub then carries out."""
        self.token_life_s = 3600
        self.webhook_secret = None
        """That of the newest App."""
        self.repositories = {}
        self.installation_tokens = {}
        self.requests = []
        """The method, path and status of each API call."""
        self.faults = []
        self._folder = folder
        self._codes = set()
        self._apps = set()
        self._ids = itertools.count(1)
        self._lock = threading.RLock()

    def new_repository(self, slug):
        repository = Repository(next(self._ids), slug, self._folder / f"{slug}.git")
        repository.path.mkdir(parents=True)
        repository.git("init", "--quiet", "--bare", "--initial-branch=main")
        repository.git("config", "uploadpack.hideRefs", "refs/forks")
        repository.git("config", "uploadpack.allowAnySHA1InWant", "true")
        self.repositories[slug] = repository
        return repository.path

    def with_actions(self, slug, **about):
        self.new_repository(slug)
        self.repositories[slug].actions = Actions(**about)
        return self.repositories[slug].actions

    def pull_at(self, slug, commit, branch="work", target="main", fork=False, draft=False, author="alice"):
        """A pull request whose commits git does not have."""
        pulls = self.repositories[slug].pulls
        number = len(pulls) + 1
        pulls[number] = Pull(number, f"refs/heads/{branch}", target, author, False, fork, commit, is_draft=draft)
        return number

    def open_pull(self, slug, branch, target="main", author="alice", bot=False, fork=False):
        """For a fork, give a ref such as refs/forks/x. Heads catch up with their branches at each request."""
        with self._lock:
            repository = self.repositories[slug]
            source = branch if branch.startswith("refs/") else f"refs/heads/{branch}"
            pull = Pull(len(repository.pulls) + 1, source, target, author, bot, fork)
            repository.pulls[pull.number] = pull
            repository.follow_branches()
            assert pull.head, f"{source} has not been pushed"
            return pull.number

    def close_pull(self, slug, number):
        with self._lock:
            self.repositories[slug].follow_branches()
            self.repositories[slug].pulls[number].is_open = False

    def check_runs(self, slug, sha):
        """By name, the newest: id, status, conclusion, details_url, output (title, summary) and annotations."""
        with self._lock:
            runs = self.repositories[slug].check_runs.values()
            return {run["name"]: dict(run) for run in runs if run["head_sha"] == sha}

    def statuses(self, slug, sha):
        """By context, the newest: state, description and target_url."""
        with self._lock:
            return {status["context"]: status for commit, status in self.repositories[slug].statuses if commit == sha}

    def deliver(self, url, secret, event, payload):
        """The payload is sent as it is, so that it can be a recorded one, a short one or a bad one."""
        body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        headers = {"content-type": "application/json", "x-github-event": event}
        headers["x-github-delivery"] = secrets.token_hex(16)
        headers["x-hub-signature-256"] = f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"
        with loopback_client() as client:
            return client.post(url, content=body, headers=headers).status_code

    def manifest_code(self):
        """What GitHub hands back when someone has confirmed a manifest. The App is installed everywhere."""
        self._codes.add(code := secrets.token_hex(20))
        return code

    def answer(self, method, target, headers, data):
        path, _, query = target.partition("?")
        if path.startswith("/storage/"):
            return self._stored_log(path, headers)
        if path.startswith(("/broker/", "/releases/", "/twirp/")):
            return self._answer_runner(method, path, data)
        if not path.startswith("/api/v3/"):
            return self._serve_git(method, path, query, headers, data)
        with self._lock:
            try:
                status, body, extra = self._route(method, path.removeprefix("/api/v3"), query, headers, data)
            except Refusal as refusal:
                status, body, extra = refusal.answer
            content = json.dumps(body).encode()
            if method == "GET" and status == 200:
                extra["etag"] = f'W/"{hashlib.sha256(content).hexdigest()}"'
                if headers.get("if-none-match") == extra["etag"]:
                    status, content, extra = 304, b"", {"etag": extra["etag"]}
            self.requests.append((method, path, status))
            if self.allowance is not None:
                self.allowance = max(0, self.allowance - (status != 304))
                limits = {"limit": 5000, "remaining": self.allowance, "reset": int(time.time()) + 1800}
                extra |= {f"x-ratelimit-{name}": str(figure) for name, figure in limits.items()}
        return status, content, extra | {"content-type": "application/json", "x-github-enterprise-version": "3.21.0"}

    def _route(self, method, path, query, headers, data):
        if self.rate_limit is not None:
            raise Refusal(403, "You have exceeded a secondary rate limit.", self.rate_limit)
        if self.allowance == 0:
            raise Refusal(403, "API rate limit exceeded for user ID 1.")
        self.before_call(path)
        for verb, pattern, callers, name in ROUTES:
            if verb == method and (match := re.fullmatch(pattern, path)):
                caller, arguments = Caller("anyone"), list(match.groups())
                if callers != "anyone":
                    caller = self._caller(headers.get("authorization", "").removeprefix("Bearer "))
                if caller.kind not in callers.split():
                    raise Refusal(403, "Resource not accessible")
                if pattern.startswith(REPO):
                    arguments[0] = self._repository(caller, arguments[0])
                request = Request(caller, path, dict(parse_qsl(query)), json.loads(data or b"{}"))
                return getattr(self, name)(request, *arguments)
        raise Refusal(404, "Not Found")

    def _caller(self, token):
        if token == self.token:
            return Caller("user")
        if token in self.installation_tokens:
            caller, expiry = self.installation_tokens[token]
            if time.time() < expiry:
                return caller
        try:
            claims = jwt.decode(token, _app_key().public_key(), ["RS256"], options={"require": ["iat", "exp", "iss"]})
        except jwt.InvalidTokenError:
            raise Refusal(401, "Bad credentials") from None
        if int(claims["iss"]) not in self._apps or claims["exp"] > time.time() + 600:
            raise Refusal(401, "A JSON web token could not be decoded")
        return Caller("app", int(claims["iss"]))

    def _repository(self, caller, slug):
        repository = found(self.repositories.get(slug))
        is_in_scope = caller.repositories is None or slug.partition("/")[2] in caller.repositories
        return found(repository if caller.kind == "user" or (repository.has_app and is_in_scope) else None)

    def _serve_git(self, method, path, query, headers, data):
        try:
            with self._lock:
                slug = found(re.fullmatch(r"/([^/]+/[^/]+?)(?:\.git)?/(info/refs|git-\w+-pack)", path))
                login = base64.b64decode(headers.get("authorization", "").removeprefix("Basic ")).decode()
                caller = self._caller(login.partition(":")[2])
                if caller.kind == "app" or (self.is_read_only and "git-receive-pack" in path + query):
                    raise Refusal(403, "Write access to repository not granted.")
                self._repository(caller, slug[1]).follow_branches()
        except Refusal as refusal:
            return refusal.answer[0], b"", {"www-authenticate": 'Basic realm="GitHub"'}
        env = {"GIT_PROJECT_ROOT": str(self._folder), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "someone"}
        env |= {"REQUEST_METHOD": method, "PATH_INFO": f"/{slug[1]}.git/{slug[2]}", "QUERY_STRING": query}
        env |= {"CONTENT_TYPE": headers.get("content-type", ""), "CONTENT_LENGTH": str(len(data))}
        env |= {"HTTP_CONTENT_ENCODING": headers.get("content-encoding", "")}
        env |= {"GIT_PROTOCOL": headers.get("git-protocol", "")}
        output = subprocess.run(["git", "http-backend"], env=GIT_ENV | env, input=data, capture_output=True).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        extra = dict(line.split(": ", 1) for line in head.decode().splitlines())
        extra.pop("Content-Length", None)
        return int(extra.pop("Status", "200")[:3]), content, extra

    def _page(self, request, items, model, render, most=100):
        size, page = min(int(request.query.get("per_page", 30)), most), int(request.query.get("page", 1))
        link = f'<{self.api_url}{request.path}?{urlencode(request.query | {"page": page + 1})}>; rel="next"'
        body = [check(model, render(item)) for item in list(items)[(page - 1) * size : page * size]]
        return 200, body, {"link": link} if page * size < len(items) else {}

    def _meta(self, request):
        return 200, check("ApiOverview", filled("ApiOverview")), {}

    def _convert(self, request, code):
        self._codes.remove(found(code if code in self._codes else None))
        self._apps.add(app_id := next(self._ids))
        form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        app = {"id": app_id, "slug": "keyrun", "html_url": f"{self.url}/github-apps/keyrun"}
        self.webhook_secret = secrets.token_hex(20)
        app |= {"pem": _app_key().private_bytes(*form).decode(), "webhook_secret": self.webhook_secret}
        model = "AppManifestsCodeConversionsPostResponse201"
        return 201, check(model, filled(model, **app)), {}

    def _installation(self, request, repository):
        app_id = request.caller.app_id
        return 200, check("Installation", filled("Installation", id=app_id + 1000, app_id=app_id)), {}

    def _new_token(self, request, installation):
        check("AppInstallationsInstallationIdAccessTokensPostBody", request.body)
        if int(installation) != request.caller.app_id + 1000:
            raise Refusal(404, "Not Found")
        token, expiry = f"ghs_{secrets.token_hex(30)}", time.time() + self.token_life_s
        caller = Caller("installation", request.caller.app_id, request.body.get("repositories"))
        self.installation_tokens[token] = caller, expiry
        expires_at = datetime.fromtimestamp(expiry, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return 201, check("InstallationToken", {"token": token, "expires_at": expires_at}), {}

    def _pull(self, model, repository, pull):
        home = origin = filled("Repository", id=repository.id, full_name=repository.slug)
        if pull.fork:
            origin = filled("Repository", id=10**6, full_name=f"{pull.author}/fork", fork=True)
        head = {"ref": pull.source.split("/", 2)[2], "sha": pull.head}
        head = filled(f"{model}PropHead", **head, repo=None if pull.is_source_deleted else origin)
        base = filled(f"{model}PropBase", ref=pull.target, repo=home)
        state, user = "open" if pull.is_open else "closed", _user(pull.author, pull.bot)
        more = {"draft": pull.is_draft, "created_at": stamp(time.time() // 86_400 * 86_400 - 40 * 86_400)}
        more |= self._about_merging(repository, pull)
        return filled(model, number=pull.number, state=state, user=user, head=head, base=base, **more)

    def _list_pulls(self, request, repository):
        repository.actions.require("pull_requests")
        repository.follow_branches()
        pulls = [pull for pull in repository.pulls.values() if pull.is_open or request.query.get("state") == "all"]
        if head := request.query.get("head"):
            owner, _, branch = head.partition(":")
            pulls = [
                pull
                for pull in pulls
                if repository.slug.startswith(f"{owner}/") and pull.source == f"refs/heads/{branch}"
            ]
        pulls = pulls if request.query.get("direction") == "asc" else pulls[::-1]
        model = "PullRequestSimple"
        return self._page(request, pulls, model, lambda pull: self._pull(model, repository, pull))

    def _get_pull(self, request, repository, number):
        repository.follow_branches()
        pull = found(repository.pulls.get(int(number)))
        body = self._pull("PullRequest", repository, pull) | {"mergeable": not pull.has_conflict}
        return 200, check("PullRequest", body), {}

    def _new_status(self, request, repository, sha):
        status = {"description": None, "target_url": None} | check("ReposOwnerRepoStatusesShaPostBody", request.body)
        description = status["description"] or ""
        assert len(description) <= 140 and max(description, default="") <= "\uffff", "GitHub refuses this description"
        repository.require_commit(sha)
        repository.statuses.append((sha, status))
        return 201, check("Status", filled("Status", **status)), {}

    def _new_check_run(self, request, repository):
        check(f"ReposOwnerRepoCheckRunsPostBodyOneof{0 if 'conclusion' in request.body else 1}", request.body)
        repository.require_commit(request.body["head_sha"])
        run = {"id": next(self._ids), "app_id": request.caller.app_id, "status": "queued", "annotations": []}
        repository.check_runs[run["id"]] = run | {"conclusion": None, "details_url": None, "output": {}}
        return 201, self._change_check_run(request, repository, run["id"]), {}

    def _update_check_run(self, request, repository, number):
        model = f"ReposOwnerRepoCheckRunsCheckRunIdPatchBodyAnyof{0 if 'conclusion' in request.body else 1}"
        check(model, request.body)
        return 200, self._change_check_run(request, repository, int(number)), {}

    def _change_check_run(self, request, repository, number):
        run, changes = found(repository.check_runs.get(number)), dict(request.body)
        if run["app_id"] != request.caller.app_id:
            raise Refusal(403, "Invalid app_id")
        if run["status"] == "completed" and "status" in changes:
            assert self.posts_may_cross, "a completed check run keeps its conclusion"
        assert changes.get("status", "queued") in ("queued", "in_progress", "completed"), "reserved for Actions"
        output = dict(changes.pop("output", run["output"]))
        added = output.pop("annotations", [])
        assert len(output.get("summary", "").encode()) <= 65535, "the summary is too long"
        assert all(len(note.get("title", "")) <= 255 and len(note["message"].encode()) <= 65536 for note in added)
        assert all(note["start_line"] >= 1 and note["message"] and note["path"] for note in added)
        run.update(changes, output=output, annotations=run["annotations"] + added)
        return self._check_run(run)

    def _check_run(self, run):
        shown = {name: run[name] for name in ("id", "name", "head_sha", "status", "conclusion", "details_url")}
        output = filled("CheckRunPropOutput", **run["output"], annotations_count=len(run["annotations"]))
        app = filled("Integration", id=run["app_id"])
        return check("CheckRun", filled("CheckRun", **shown, output=output, app=app))

    def _get_check_run(self, request, repository, number):
        return 200, self._check_run(found(repository.check_runs.get(int(number)))), {}

    def _list_annotations(self, request, repository, number):
        repository.actions.require("checks")
        job = repository.actions.job_by_check_run(int(number))
        notes = job.annotations if job else found(repository.check_runs.get(int(number)))["annotations"]
        return self._page(request, notes, "CheckAnnotation", lambda note: filled("CheckAnnotation", **note))

    def _hook(self, hook):
        return check("Hook", filled("Hook", **hook | {"config": hook["config"] | {"secret": "********"}}))

    def _list_hooks(self, request, repository):
        return self._page(request, repository.hooks.values(), "Hook", self._hook)

    def _new_hook(self, request, repository):
        hook = check("ReposOwnerRepoHooksPostBody", request.body) | {"id": next(self._ids)}
        if any(other["config"]["url"] == hook["config"]["url"] for other in repository.hooks.values()):
            raise Refusal(422, "Hook already exists on this repository")
        repository.hooks[hook["id"]] = hook
        return 201, self._hook(hook), {}

    def _update_hook(self, request, repository, number):
        hook = found(repository.hooks.get(int(number)))
        hook.update(check("ReposOwnerRepoHooksHookIdPatchBody", request.body))
        return 200, self._hook(hook), {}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        data = self.read_body()
        try:
            status, content, headers = self.server.github.answer(self.command, self.path, self.headers, data)
        except Exception:
            self.server.github.faults.append(f"{self.command} {self.path}\n{traceback.format_exc()}")
            status, content, headers = 500, b"", {}
        self.send_response(status)
        for name, value in (headers | {"content-length": str(len(content))}).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # a runner breaks its long poll off
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = respond

    def read_body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def github(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with Server(("127.0.0.1", 0), Handler) as server:
        server.github = GitHub(folder, server.server_port)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server.github
        finally:
            server.shutdown()
            thread.join()
            assert not server.github.faults, "\n".join(server.github.faults)
