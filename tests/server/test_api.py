"""The HTTP API: who may call what, its limits, and whether its OpenAPI document is true.

For a longer search for server errors, on PostgreSQL too: KEYRUN_FUZZ_EXAMPLES=200 KEYRUN_FUZZ_SEED=7.
"""

import copy
import hashlib
import os
import re
import socketserver
import subprocess
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import requests
import schemathesis
from fastapi.routing import iter_route_contexts
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.specs.openapi import checks

from keyrun.api.app import make_app
from tests.support.browser import person
from tests.support.github import github
from tests.support.github_actions import failed
from tests.support.github_site import BAD, DEFINITIONS, GOOD, OnGitHub, install_app
from tests.support.hand_worker import HandWorker
from tests.support.health import heartbeat, job_report
from tests.support.made_up_images import push_made_up
from tests.support.placement import CI, workflows
from tests.support.pools import Pool
from tests.support.repo import wait_until
from tests.support.site import Site

MIB = 1 << 20
ROLES = {"viewer", "agent", "member", "admin", "owner", "worker", "monitor", "health", "pool"}
ANYONE = ROLES - {"health"} | {"none", "unknown", "revoked", "expired"}
READERS = {"viewer", "agent", "member", "admin", "owner"}
RUNNERS = {"agent", "member", "admin", "owner"}
ADMINS = {"admin", "owner"}
WORKERS, HOSTS = {"worker"}, {"pool"}
BY_ITS_OWN_PROOF = set()
WHO_MAY = {
    "GET /api/v1/health/key": {"health"},
    "POST /api/v1/health/heartbeat": {"health"},
    "POST /api/v1/health/job": {"health"},
    "GET /healthz": ANYONE,
    "GET /metrics": {"monitor", "admin", "owner"},
    "POST /mcp": READERS,
    "GET /api/v1/openapi.json": ANYONE,
    "GET /api/v1/token": ROLES - {"health"},
    "GET /api/v1/runs": READERS,
    "GET /api/v1/runs/{run}": READERS,
    "GET /api/v1/status": READERS,
    "POST /api/v1/plan": READERS,
    "GET /api/v1/explanation": READERS,
    "GET /api/v1/failures": READERS,
    "GET /api/v1/log": READERS,
    "GET /api/v1/log/failed": READERS,
    "GET /api/v1/log/raw": READERS,
    "GET /api/v1/tests": READERS,
    "GET /api/v1/provenance": READERS,
    "GET /api/v1/outputs": READERS,
    "POST /api/v1/runs/{run}/blobs": READERS,
    "POST /api/v1/results/lookup": READERS,
    "POST /api/v1/results/blobs": READERS,
    "GET /api/v1/repos": READERS,
    "GET /api/v1/budgets": READERS,
    "GET /api/v1/workers": READERS,
    "GET /api/v1/runs/{run}/overview": READERS,
    "GET /api/v1/runs/{run}/tasks": READERS,
    "GET /api/v1/runs/{run}/task": READERS,
    "GET /api/v1/runs/{run}/task/log": READERS,
    "GET /api/v1/runs/{run}/task/search": READERS,
    "GET /api/v1/runs/{run}/task/tests": READERS,
    "GET /api/v1/runs/{run}/task/outputs": READERS,
    "GET /api/v1/runs/{run}/task/download": READERS,
    "GET /api/v1/runs/{run}/task/key-change": READERS,
    "GET /api/v1/runs/{run}/task/history": READERS,
    "GET /api/v1/hit-rate": READERS,
    "GET /api/v1/queue": READERS,
    "GET /api/v1/verified": READERS,
    "POST /api/v1/verified/resume": ADMINS,
    "GET /api/v1/clusters": READERS,
    "GET /api/v1/shadow": READERS,
    "PUT /api/v1/shadow": ADMINS,
    "POST /api/v1/shadow/notes": RUNNERS,
    "GET /api/v1/notices": READERS,
    "PUT /api/v1/listeners": ADMINS,
    "DELETE /api/v1/listeners": ADMINS,
    "GET /api/v1/environments": READERS,
    "PUT /api/v1/environments": ADMINS,
    "DELETE /api/v1/environments": ADMINS,
    "GET /api/v1/deliveries": READERS,
    "POST /api/v1/deliveries": RUNNERS,
    "GET /api/v1/deliveries/{delivery}": READERS,
    "POST /api/v1/deliveries/{delivery}/cancel": RUNNERS,
    "GET /api/v1/provenance/image": READERS,
    "GET /api/v1/provenance/key": READERS,
    "GET /api/v1/actions/overview": READERS,
    "GET /api/v1/actions/costs": READERS,
    "GET /api/v1/actions/verdict": READERS,
    "GET /api/v1/actions/settings": READERS,
    "GET /api/v1/actions/placement": READERS,
    "POST /api/v1/actions/placement/preview": READERS,
    "GET /api/v1/actions/placements": READERS,
    "GET /api/v1/actions/placements/{placement}": READERS,
    "GET /api/v1/actions/policy": READERS,
    "POST /api/v1/actions/placements": RUNNERS,
    "POST /api/v1/actions/placements/{placement}/run": RUNNERS,
    "POST /api/v1/actions/placements/{placement}/cancel": RUNNERS,
    "POST /api/v1/actions/placements/{placement}/revert": RUNNERS,
    "PUT /api/v1/actions/policy": ADMINS,
    "POST /api/v1/actions/rerun": RUNNERS,
    "PUT /api/v1/actions/settings": ADMINS,
    "POST /api/v1/runs": RUNNERS,
    "POST /api/v1/preflights": RUNNERS,
    "POST /api/v1/preflights/history": RUNNERS,
    "POST /api/v1/preflights/plan": RUNNERS,
    "POST /api/v1/cancel": RUNNERS,
    "POST /api/v1/rerun": RUNNERS,
    "POST /api/v1/culprit": RUNNERS,
    "GET /api/v1/sandbox": RUNNERS,
    "GET /api/v1/sandbox/objects": RUNNERS,
    "POST /api/v1/sandbox/pack": RUNNERS,
    "POST /api/v1/sandbox/blobs": RUNNERS,
    "POST /api/v1/approve": ADMINS,
    "POST /api/v1/audit": ADMINS,
    "POST /api/v1/repos": ADMINS,
    "PATCH /api/v1/repos": ADMINS,
    "DELETE /api/v1/repos": ADMINS,
    "PUT /api/v1/checks": ADMINS,
    "DELETE /api/v1/checks": ADMINS,
    "GET /api/v1/tokens": ADMINS,
    "POST /api/v1/tokens": ADMINS,
    "DELETE /api/v1/tokens/{token}": ADMINS,
    "GET /api/v1/secrets": ADMINS,
    "PUT /api/v1/secrets": ADMINS,
    "DELETE /api/v1/secrets": ADMINS,
    "PUT /api/v1/budgets": ADMINS,
    "GET /api/v1/budgets/preview": ADMINS,
    "GET /api/v1/sign-ins": ADMINS,
    "DELETE /api/v1/sign-ins/{sign_in}": ADMINS,
    "GET /api/v1/settings": ADMINS,
    "GET /api/v1/audit-log": ADMINS,
    "POST /api/v1/expire": ADMINS,
    "POST /api/v1/github/app": {"owner"},
    "GET /api/v1/cache/stats": READERS,
    "GET /api/v1/cache/writers/{writer}": READERS,
    "POST /api/v1/cache/tokens": ADMINS,
    "POST /api/v1/cache/writers/{writer}/end": ADMINS,
    "POST /api/v1/cache/writers/{writer}/purge": ADMINS,
    "POST /api/v1/cache/sessions": ANYONE,  # which it lets in, test_identity.py says
    "GET /api/v1/vm/images": READERS,
    "GET /api/v1/vm/offer": READERS | WORKERS | HOSTS,
    "GET /api/v1/vm/images/{image}/parts/{part}": READERS | WORKERS | HOSTS,
    "POST /api/v1/vm/missing": ADMINS,
    "PUT /api/v1/vm/upload": ADMINS,
    "POST /api/v1/vm/images": ADMINS,
    "POST /api/v1/vm/images/{image}/promote": ADMINS,
    "POST /api/v1/vm/images/{image}/rollback": ADMINS,
    "GET /api/v1/pools": READERS,
    "GET /api/v1/pools/{pool}": READERS,
    "GET /api/v1/pools/{pool}/load": READERS,
    "GET /api/v1/pool-jobs": READERS,
    "GET /api/v1/pool-jobs/{job}": READERS,
    "POST /api/v1/pools": ADMINS,
    "PATCH /api/v1/pools/{pool}": ADMINS,
    "DELETE /api/v1/pools/{pool}": ADMINS,
    "PUT /api/v1/pool-sources": ADMINS,
    "POST /api/v1/pool-incidents/{incident}/resolve": ADMINS,
    "POST /api/v1/pool-hosts": HOSTS,
    "POST /api/v1/pool-hosts/{host}/claim": HOSTS,
    "POST /api/v1/pool-hosts/{host}/heartbeat": HOSTS,
    "POST /api/v1/pool-runners/{runner}/program": HOSTS,
    "POST /api/v1/pool-runners/{runner}/registration": HOSTS,
    "POST /api/v1/pool-runners/{runner}/admission": HOSTS,
    "POST /api/v1/pool-runners/{runner}/secret": HOSTS,
    "POST /api/v1/pool-runners/{runner}/conclusion": HOSTS,
    "POST /api/v1/pool-runners/{runner}/end": HOSTS,
    "POST /api/v1/workers": WORKERS,
    "POST /api/v1/workers/{worker}/claim": WORKERS,
    "POST /api/v1/workers/{worker}/heartbeat": WORKERS,
    "POST /api/v1/workers/{worker}/drain": WORKERS,
    "GET /api/v1/leases/{lease}/objects": WORKERS,
    "POST /api/v1/leases/{lease}/pack": WORKERS,
    "POST /api/v1/leases/{lease}/blobs": WORKERS,
    "POST /api/v1/leases/{lease}/start": WORKERS,
    "POST /api/v1/leases/{lease}/log": WORKERS,
    "POST /api/v1/leases/{lease}/missing": WORKERS,
    "POST /api/v1/leases/{lease}/result": WORKERS,
    "POST /api/v1/leases/{lease}/search": WORKERS,
    "POST /api/v1/leases/{lease}/failure": WORKERS,
    "PUT /api/v1/leases/{lease}/upload": WORKERS,
    "POST /api/v1/hooks/github": BY_ITS_OWN_PROOF,
    "POST /api/v1/hooks/repos/{repo}": BY_ITS_OWN_PROOF,
    "POST /api/v1/runs/{run}/report": BY_ITS_OWN_PROOF,
    "GET /api/v1/github/app/new": BY_ITS_OWN_PROOF,
    "GET /api/v1/github/app/callback": BY_ITS_OWN_PROOF,
}
TASK_VIEWS = ("log", "search", "tests", "outputs", "download", "key-change", "history")
CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def route_of(request):
    patterns = {route: re.sub(r"\{\w+\}", "[^/]+", route) for route in WHO_MAY}
    (route,) = (r for r, pattern in patterns.items() if re.fullmatch(pattern, f"{request.method} {request.url.path}"))
    return route


def document_of(site):
    return site.api("GET", "/openapi.json")


def operations_of(document):
    return {f"{verb.upper()} {path}": each for path, item in document["paths"].items() for verb, each in item.items()}


def conforms(schema, response):
    method, path = route_of(response.request).split()
    names = dict.fromkeys(re.findall(r"\{(\w+)\}", path), "x")
    schema[path][method].Case(path_parameters=names).validate_response(response, checks=CONFORMANCE)


@pytest.fixture(scope="module")
def schema(single):
    return schemathesis.openapi.from_dict(dict(document_of(single)))


@pytest.fixture(scope="module")
def tokens(single):
    single.api("POST", "/pools", body={"name": "idle"})
    more = {"worker": {"tier": "shared"}, "pool": {"pool": "idle"}}
    made = {role: single.token(role, **more.get(role, {})) for role in ROLES}
    revoked = single.api("POST", "/tokens", body={"role": "owner"})
    single.api("GET", "/token", revoked["token"])
    single.api("DELETE", f"/tokens/{revoked['id']}")
    expired = single.token("owner", expires_in_s=1e-6)
    return made | {"none": None, "unknown": "keyrun_x", "revoked": revoked["token"], "expired": expired}


def test_the_table_has_every_route_and_the_document_names_the_same_roles(single):
    routes = iter_route_contexts(make_app(SimpleNamespace(), single.url, None).routes)
    found = {f"{verb} {r.path_format}" for r in routes for verb in (r.methods or {"POST"}) if verb != "HEAD"}
    assert found == set(WHO_MAY)
    documented = operations_of(document_of(single))
    assert found - set(documented) == {"POST /mcp", "GET /api/v1/openapi.json"}
    for route, operation in documented.items():
        assert set(operation.get("x-roles", ())) == (set() if WHO_MAY[route] is ANYONE else WHO_MAY[route]), route


@pytest.mark.parametrize("route", WHO_MAY)
def test_who_may_call(single, tokens, schema, route):
    """Each request names what does not exist, so one that is let in changes nothing."""
    method, path = re.sub(r"\{\w+\}", "nothing", route).split()
    body = None if method == "GET" else {"status": "PASSED"}
    for who, token in tokens.items():
        query = dict.fromkeys(("repo", "state", "code"), "nothing")
        response = single.http.request(method, single.url + path, headers=bearer(token), params=query, json=body)
        if who in WHO_MAY[route]:
            expected = {200, 400, 404, 409}
        elif WHO_MAY[route] is BY_ITS_OWN_PROOF and who != "health":
            expected = {404 if "/github/app/" in path else 401}
        else:
            expected = {403 if who in ROLES else 401}
        assert response.status_code in expected, (who, response.text)
        if who in ("owner", "none") and not path.endswith(("/mcp", ".json")):
            conforms(schema, response)


def test_mcp_keeps_no_session_to_listen_to_or_to_end(single, tokens):
    for method in ("GET", "DELETE"):
        for who, status in {"none": 401, "worker": 403, "viewer": 405}.items():
            headers = bearer(tokens[who]) | {"accept": "text/event-stream"}
            with single.http.stream(method, f"{single.url}/mcp", headers=headers) as response:
                assert response.status_code == status, (method, who)


def tour(site, hub, folder, neighbour):
    """Uses a repository through every route, as its admin and its worker would."""
    starlark = DEFINITIONS.replace("tasks()", "tests()")
    starlark += '    deliver("web", artifacts = [task("web", run = "touch a", outputs = ["a"])], environment = "e")'
    hosted = OnGitHub(site, hub, folder, starlark, app_secret=install_app(site, hub))
    project, name = hosted.project, hosted.project.name
    head, worker = project.head, HandWorker(site, "protected", name)

    def send(method, path, token=None, content=None, body=None, **query):
        response = site.request(method, path, token, params=query, content=content, json=body)
        assert response.status_code == 200, f"{path}: {response.text}"
        return response

    def work(assignment):
        lease = f"/leases/{assignment['lease']}"
        worker.post(f"/workers/{worker.id}/heartbeat", leases=[assignment["lease"]])
        objects = send("GET", f"{lease}/objects", worker.token).json()
        assert send("POST", f"{lease}/pack", worker.token, body=objects).content.startswith(b"PACK")
        worker.post(f"{lease}/missing", digests=["0" * 64])
        send("POST", f"{lease}/log", worker.token, b"so far", offset=0)
        return lease

    assignment = worker.claim()
    work(assignment)
    assert project.api("GET", "/log", task="test")["text"] == "so far"
    worker.finish(assignment)
    run, execution = project.verdict(head)["run"], worker.last["execution"]
    for about in ({"repo": name}, {"run": run}, {"run": run, "repo": neighbour}):
        for path in [
            "status",
            "explanation",
            "failures",
            "log",
            "log/raw",
            "tests",
            "provenance",
            "outputs",
            "sandbox",
            "budgets",
        ]:
            send("GET", f"/{path}", task="test", **about)
        objects = send("GET", "/sandbox/objects", task="test", **about).json()
        send("POST", "/sandbox/pack", body=objects, task="test", **about)
        send("POST", "/sandbox/blobs", body={"digests": [execution["environment"]]}, task="test", **about)
        send("POST", "/cancel", **about)
    for view in ("overview", "tasks", "task", *(f"task/{each}" for each in TASK_VIEWS)):
        send("GET", f"/runs/{run}/{view}", task="test", text="log")
    project.api("GET", "/hit-rate")
    assert project.api("POST", "/results/lookup", body={"digests": [execution["key"]]})["results"]
    for path in (f"/runs/{run}/blobs", "/results/blobs"):
        assert send("POST", path, body={"digests": [execution["log"]]}, repo=name).content.endswith(b"\nlog")
    assert site.api("POST", "/results/lookup", body={"digests": [execution["key"]]}, repo=neighbour)["results"] == []
    assert send("POST", "/results/blobs", body={"digests": [execution["log"]]}, repo=neighbour).content == b""

    tour_delivery(site, project)
    project.api("POST", "/rerun")
    project.verdict(head, check="merged")
    for files in (BAD, {"t.sh": "false\n"}):
        hosted.announce_push("main", commit := project.push("main", files))
        assignment = worker.claim()
        if files is BAD:
            worker.post(f"{work(assignment)}/failure", why="no disk", is_passing=False, lacks_blob=False)
        else:
            worker.finish(assignment, verdict="code", failure_kind="TEST", message="exit 1", exit_code=1, outputs=None)
        assert project.verdict(commit)["status"] == "FAILED"
        assert project.api("GET", "/failures")["failures"]
    project.api("GET", "/log/failed", task="test")
    worker.post(f"/workers/{worker.id}/drain", instance="1")

    chosen = {"repo": name, "rev": head}
    pack = subprocess.check_output(
        ["git", "pack-objects", "--stdout", "--revs", "-q"], cwd=project.path, env=project.env, input=head.encode()
    )
    project.api("POST", "/preflights/history", body={"commits": [head]})
    for path in ("/preflights", "/preflights/plan"):
        send("POST", path, content=pack, repo=name, head=head)
    for path in ("/runs", "/plan"):
        site.api("POST", path, body=chosen)
    project.api("POST", "/culprit", body={"task": "test", "good": head, "bad": "main"})
    project.api("POST", "/audit", sample=0)

    commit, number = hosted.open("agent/lax", {".keyrun/more.star": ""})
    project.reaches(commit, "HELD", pull_request=number)
    site.api("POST", "/plan", body={"repo": name, "pull_request": number})
    project.api("POST", "/approve", pull_request=number)
    lost = failed(said=["The runner has received a shutdown signal."], runner="box")
    hub.repositories[hosted.slug].actions.run(
        lost, failed("lint", "error: no"), commit=commit, branch="agent/lax", pull=number
    )
    key = site.token("health", repositories=[name])
    site.api("GET", "/health/key", key)
    site.api("POST", "/health/heartbeat", key, body=heartbeat())
    site.api("POST", "/health/job", key, body=job_report(repo=hosted.slug))
    for path in ("overview", "costs", "verdict"):
        project.api("GET", f"/actions/{path}", refresh=True, pull_request=number)
    assert site.api("POST", "/actions/rerun", body={"repo": name, "pull_request": number})["runs"]
    site.api("PUT", "/actions/settings", body=site.api("GET", "/actions/settings")["settings"])
    site.api("PUT", "/actions/policy", body=site.api("GET", "/actions/policy"))
    hub.repositories[hosted.slug].actions.files = workflows(ci=CI)
    project.api("GET", "/actions/placement")
    site.api("POST", "/actions/placement/preview", body={"repo": name, "remove": True})
    moved = site.api("POST", "/actions/placements", body={"repo": name, "to": ["box"]})["id"]
    with person(site, "admin") as admin:
        admin.send_form(f"/ci/placements/{moved}/approve")
    for step in ("run", "revert", "cancel"):
        site.api("POST", f"/actions/placements/{moved}/{step}", body={} if step == "revert" else None)
    site.api("GET", f"/actions/placements/{moved}")
    project.api("GET", "/actions/placements")
    project.api("PATCH", "/repos", body={"ignored": ["wip/*"]})
    project.api("PUT", "/checks", body={"name": "e2e", "url": hub.url, "post_merge": True})
    project.api("DELETE", "/checks", name="e2e")
    project.api("PUT", "/secrets", body={"name": "KEY", "value": "long enough", "task": "deploy"})
    project.api("GET", "/secrets")
    project.api("DELETE", "/secrets", name="KEY")
    site.api("PUT", "/budgets", body={"kind": "project", "name": name, "period": "total", "usd": 9})
    site.api("GET", "/budgets/preview", kind="project", name=name, period="total", usd=10)
    writer = site.api("POST", "/cache/tokens", body={"repo": name, "token_class": "protected", "job": "build"})[
        "writer"
    ]
    site.api("POST", "/cache/sessions", body={"repo": name})
    site.api("POST", f"/cache/writers/{writer}/end", body={"outcome": "finished"})
    site.api("POST", f"/cache/writers/{writer}/purge")
    site.api("GET", f"/cache/writers/{writer}")
    project.api("GET", "/cache/stats")
    image = [push_made_up(site, each, platform="linux/arm64") for each in "ab"][1]
    site.api("GET", "/vm/offer", image=image)
    send("GET", f"/vm/images/{image}/parts/root")
    for what in ("promote", "rollback"):
        site.api("POST", f"/vm/images/{image}/{what}")
    tour_pool(site, hub, name, hosted.slug)
    for is_running in (True, False):
        project.api("PUT", "/shadow", body={"is_running": is_running})
    project.api("GET", "/shadow")
    for path in (
        "/vm/images",
        "/pools",
        "/pool-jobs",
        "/repos",
        "/runs",
        "/budgets",
        "/workers",
        "/token",
        "/tokens",
        "/audit-log",
        "/queue",
        "/cache/stats",
    ):
        site.api("GET", path)
    for each in (worker.id, worker.token_id):
        site.api("DELETE", f"/tokens/{each}")
    site.on_server("invite", name, "--role", "viewer")
    (invited,) = (each for each in site.api("GET", "/sign-ins")["sign_ins"] if each["name"] == name)
    site.api("DELETE", f"/sign-ins/{invited['id']}")
    site.api("GET", "/settings")
    site.api("POST", "/expire")
    project.api("DELETE", "/repos")
    return name, run, worker.id, worker.token_id, head


def tour_delivery(site, project):
    project.until_verified(project.head)
    project.api("PATCH", "/repos", body={"verified": False})
    project.api("PUT", "/listeners", body={"name": "bot", "agents": ["bot"], "mention": "@bot"})
    place = {"url": project.added["url"], "registry": "localhost/a", "file": "t.sh"}
    project.api("PUT", "/environments", body={"name": "e", **place})
    path = f"/deliveries/{site.api('POST', '/deliveries', body={'repo': project.name, 'name': 'web'})['delivery']}"
    site.api("POST", f"{path}/cancel")
    wait_until(lambda: site.api("GET", path)["ended_at"], 0.1)
    for path in ("clusters", "notices", "environments", "deliveries"):
        project.api("GET", f"/{path}")
    site.api("GET", "/provenance/key")
    project.api("DELETE", "/listeners", name="bot")
    project.api("DELETE", "/environments", name="e")


def tour_pool(site, hub, name, slug):
    site.api("PUT", "/pool-sources", body={"token": hub.token}, repo=name)
    queued, pool = hub.queue_job(slug, labels=["keyrun-4c"]), Pool(site, name)
    pool.hub, host = hub, pool.hand_host()
    host.stop()
    pool.set(overcommit=2)
    host.ask(order := host.start(), "program", processor="x64")
    host.take(order, queued)
    host.finish(order, queued, image="0" * 64)
    hub.queue_job(slug, labels=["keyrun-4c"])
    for _ in range(2):
        host.end(host.start(), "failed")
    pool.job(verdict="passed")
    site.api("POST", f"/pool-incidents/{pool.shown['incidents'][0]['incident']}/resolve")
    site.api("GET", f"/pools/{name}/load")
    site.api("DELETE", f"/pools/{name}")


def test_real_answers_match_the_document_and_another_repositorys_tokens_get_none_of_them(bare, schema, tmp_path):
    neighbour = bare.project(tmp_path, 'check("pr", tasks = [])', {"own": "x"}).watch().name
    as_owner = bare.token("owner", repositories=[neighbour])
    as_worker = bare.token("worker", tier="protected", repositories=[neighbour])
    answers, granted, spied = [], [], copy.copy(bare)

    def request(method, path, token=None, **options):
        """The neighbour tries each request just before the one who may make it."""
        if not path.startswith("/github/app/") and (method, path) != ("POST", "/workers"):  # of no repository
            tried = bare.request(method, path, as_worker if token else as_owner, **options)
            if tried.status_code not in (403, 404) and "lease_ended" not in tried.text:
                granted.append(tried)
        answers.append(bare.request(method, path, token, **options))
        return answers[-1]

    spied.request = request
    with github(tmp_path / "github") as hub:
        private = tour(spied, hub, tmp_path, neighbour)
    answers += [bare.http.get(bare.url + path, headers=bearer(bare.owner)) for path in ("/healthz", "/metrics")]
    documented = operations_of(document_of(bare))
    for response in answers:
        conforms(schema, response)
        if response.request.content:
            kind = response.request.headers.get("content-type", "application/octet-stream")
            assert kind in documented[route_of(response.request)]["requestBody"]["content"]
    # These answer with types that the tour has seen. Other tests call them.
    untoured = {"hooks/github", "hooks/repos/{repo}", "runs/{run}/report", "leases/{lease}/search"}
    untoured |= {"pool-runners/{runner}/secret", "verified/resume", "shadow/notes"}
    reached = {route_of(each.request) for each in answers if each.status_code < 400}
    assert set(documented) - reached == {f"POST /api/v1/{path}" for path in untoured} | {"GET /api/v1/provenance/image"}

    its_own = {
        f"GET /api/v1/{path}"
        for path in ["repos", "runs", "budgets", "workers", "token", "tokens", "audit-log", "queue", "cache/stats"]
    } | {"GET /api/v1/pools", "GET /api/v1/pool-jobs", "GET /api/v1/provenance/key"}
    for response in granted:
        asked = response.request
        is_its_own = not asked.url.query and route_of(asked) in its_own
        is_its_own |= route_of(asked).startswith("GET /api/v1/vm/")  # images are of no repository
        assert is_its_own or asked.url.params.get("repo") == neighbour, (asked, response.text)
        assert "run" not in asked.url.params and not [each for each in private if each in response.text], asked
    assert bare.http.get(f"{bare.url}/metrics", headers=bearer(as_owner)).status_code == 403


def test_a_token_is_shown_once_and_kept_only_as_its_hash(single):
    made = single.api("POST", "/tokens", body={"role": "member"})
    assert single.api("GET", "/token", made["token"])["id"] == made["id"]
    hashed, server = hashlib.sha256(made["token"].encode()).hexdigest(), single.servers[0]
    stored = b"".join(path.read_bytes() for path in server.home.glob("server/records.db*"))
    assert hashed.encode() in stored and made["token"].encode() not in stored
    shown = str([single.api("GET", "/tokens"), single.api("GET", "/audit-log"), server.lines])
    assert made["id"] in shown and made["token"] not in shown and hashed not in shown
    single.api("GET", "/token", hashed, 401)


def test_no_token_makes_or_revokes_one_that_is_stronger_than_itself(single):
    def make(maker, status=200, **body):
        return single.api("POST", "/tokens", maker["token"], status, body)

    owner = {"token": single.owner}
    admin, limited = make(owner, role="admin"), make(owner, role="owner", repositories=["a", "b"], expires_in_s=3600)
    for role in ("admin", "owner"):
        make(admin, 403, role=role)
        single.api("DELETE", f"/tokens/{make(owner, role=role)['id']}", admin["token"], 403)
    make(limited, 403, role="viewer", repositories=["a", "c"])
    child = make(limited, role="owner", expires_in_s=7200)
    assert (child["repositories"], child["expires_at"]) == (["a", "b"], limited["expires_at"])
    assert {each["id"] for each in single.api("GET", "/tokens", limited["token"])["tokens"]} == {
        limited["id"],
        child["id"],
    }
    single.api("DELETE", f"/tokens/{admin['id']}", limited["token"], 404)
    for status, kind, name in ((403, "project", "*"), (403, "agent", "x"), (404, "project", "c")):
        single.api(
            "PUT", "/budgets", limited["token"], status, {"kind": kind, "name": name, "period": "total", "usd": 0}
        )
    # An empty list must not come to mean every repository. Only a server's own worker is mixed.
    make(owner, 400, role="viewer", repositories=[])
    make(owner, 400, role="worker", tier="mixed")
    make(owner, 400, role="worker")
    make(owner, 400, role="member", tier="protected")


@pytest.mark.parametrize(
    ("path", "limit"),
    [("/api/v1/tokens", MIB), ("/api/v1/preflights/history", MIB), ("/mcp", MIB), ("/api/v1/hooks/github", 5 * MIB)],
)
def test_an_oversized_body_gets_413_whether_or_not_its_length_is_declared(single, path, limit):
    headers = bearer(single.owner) | {"content-type": "application/json", "accept": "application/json"}
    for size, statuses in ((limit, {400, 401}), (limit + 1, {413})):
        for content in (b" " * size, iter([b" " * (size - 1), b" "])):
            response = single.http.post(single.url + path, headers=headers, content=content)
            assert response.status_code in statuses, response.text
    assert response.json()["error"]["code"] == "too_large"


def test_a_flood_gets_429_and_locks_nobody_else_out(tmp_path, schema):
    limits = {"per_token": "20/hour", "per_address": "200/hour", "per_worker_token": "30/hour"}
    with Site(tmp_path, requests=limits, worker={"enabled": False}) as site:
        member, other, worker = site.token("member"), site.token("member"), site.token("worker", tier="shared")
        for token, allowed in ((member, 20), (worker, 30), ("keyrun_guess", 200)):
            count = 0
            while (response := site.request("GET", "/token", token)).status_code != 429:
                assert (count := count + 1) <= allowed + 1
            assert count >= allowed or token == "keyrun_guess"
            assert 1 <= int(response.headers["retry-after"]) <= 7200
            conforms(schema, response)
            site.api("GET", "/token", other)
        for path in ("/hooks/github", "/runs/r-1/report"):
            site.api("POST", path, "keyrun_guess", 401, {"status": "PASSED"})
        assert site.http.get(f"{site.url}/healthz").status_code == 200, "or a balancer would take the server out"


def test_metrics_are_in_the_prometheus_format(single, tmp_path):
    project = single.project(tmp_path, DEFINITIONS, GOOD).watch()
    project.verdict()
    single.api("GET", "/runs/r-nothing", status=404)
    text = single.http.get(f"{single.url}/metrics", headers=bearer(single.token("monitor"))).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def value(name, **labels):
        (found,) = (each.value for each in samples if (each.name, each.labels) == (f"keyrun_{name}", labels))
        return found

    assert value("runs", repo=project.name, status="PASSED") == value("workers", tier="mixed", state="online") == 1
    assert value("spent_usd", repo=project.name) > 0 == value("wrong_hits_total", repo=project.name)
    assert value("http_requests_total", route="/api/v1/runs/{run}", status="404") >= 1
    assert "r-nothing" not in text, "each path would be a series of its own"


def test_a_result_with_numbers_that_cannot_be_stored_or_shown_is_refused(bare, tmp_path):
    project = bare.project(tmp_path, DEFINITIONS, GOOD).watch()
    worker = HandWorker(bare, "protected", project.name)
    assignment = worker.claim()
    for field in ("exit_code", "attempts", "peak_memory", "started_at", "duration_s", "cpu_s", "expires_at"):
        refusal = worker.finish(assignment, status=400, **{field: 1e300 if field[-2:] in ("at", "_s") else 2**70})
        assert field in refusal["error"]["message"]
    worker.finish(assignment)
    assert project.verdict()["status"] == "PASSED"


@contextmanager
def refusing_listener():
    class Refuse(socketserver.StreamRequestHandler):
        def handle(self):
            server.seen.append(self.rfile.readline().decode())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refuse) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_address[1]}", []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(params=["sqlite", "postgres"] if os.environ.get("KEYRUN_FUZZ_EXAMPLES") else ["sqlite"])
def confined(request, tmp_path):
    """Its git takes only files, and its HTTP goes to a proxy that refuses."""
    stores = {}
    if request.param == "postgres":
        # NO_PROXY takes no port in the bucket's client, so the bucket alone is reached by a name.
        minio = request.getfixturevalue("minio")
        named = vars(minio) | {"endpoint": minio.endpoint.replace("127.0.0.1", "localhost")}
        stores["minio"] = SimpleNamespace(**named, new_bucket=minio.new_bucket)
        stores["database"] = request.getfixturevalue("postgres").new_database()
    with refusing_listener() as proxy:
        env = {"GIT_ALLOW_PROTOCOL": "file"} | dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), proxy.url)
        env |= {"NO_PROXY": "localhost"} if stores else {}
        site = Site(tmp_path / "site", env=env, worker={"enabled": False}, lease="1h", poll_git="1s", **stores)
        site.tiers, site.proxy = (), proxy
        with site:
            yield site


@pytest.mark.slow_servers
def test_schemathesis_finds_no_server_error(confined, tmp_path):
    site, examples = confined, int(os.environ.get("KEYRUN_FUZZ_EXAMPLES") or 3)
    project = site.project(tmp_path, "[task(name = 't%d' % n, run = 'echo %d' % n) for n in range(40)]").watch()
    worker = HandWorker(site, "protected", project.name, cpus=64, memory=256 << 30)
    worker.finish(done := worker.claim())
    wait_until(lambda: project.api("GET", "/status")["tasks"])
    # Drawn in place of most of the generated values, which alone would seldom get past a 404.
    real = {"repo": project.name, "run": project.runs()[0]["run"], "task": done["task"], "worker": worker.id}
    real |= {"instance": "1", "pull_request": None, "base": None, "targets": [], "lines": "1:2"}
    real |= dict.fromkeys(("rev", "head", "good", "bad"), project.head) | {"digests": [worker.last["execution"]["log"]]}
    # Never generated: what the server would fetch or call, and what would make it wait.
    nowhere = {"url": f"{site.proxy.url}/a/b"}
    pinned = {"POST /api/v1/repos": {"url": project.added["url"]}, "PUT /api/v1/checks": nowhere}
    pinned |= {"POST /api/v1/github/app": nowhere, "POST /api/v1/workers/{worker}/claim": {"wait_s": 0}}
    pinned |= {"PUT /api/v1/listeners": nowhere, "PUT /api/v1/pool-sources": nowhere}
    pinned["PUT /api/v1/environments"] = {"url": project.added["url"], "registry": "localhost/a", "prometheus": None}
    schema, passed = schemathesis.openapi.from_dict(dict(document_of(site))), set()
    documented = operations_of(document := document_of(site))
    unpinned = {route for route, each in documented.items() if takes_a_url(document, each)} - set(pinned)
    assert unpinned == {"POST /api/v1/runs/{run}/report"}, "only this one's address is never called"

    # A request line has the whole URL only when it is sent to a proxy.
    link = site.api("POST", "/github/app", body=nowhere)["url"]
    assert site.http.get(link.replace("/new?", "/callback?code=x&")).status_code == 424
    project.api("PUT", "/checks", body={"name": "e2e"} | nowhere)
    project.push("work")
    wait_until(lambda: len(site.proxy.seen) >= 2)
    assert [line.startswith(f"POST {nowhere['url']}") for line in site.proxy.seen[:2]] == [True, True]

    def fuzz(route):
        method, path = route.split()
        operation, token = schema[path][method], worker.token if WHO_MAY[route] is WORKERS else site.owner
        modes = list(schemathesis.GenerationMode)[: 2 if {"parameters", "requestBody"} & set(documented[route]) else 1]

        @seed(int(os.environ.get("KEYRUN_FUZZ_SEED") or 0))
        @settings(
            max_examples=examples,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of([operation.as_strategy(mode) for mode in modes]), st.randoms(use_true_random=True))
        def attempt(case, random):
            share = 0.7 if route in passed else 1
            for part in (case.path_parameters, case.query, case.body):
                for name in sorted(real.keys() & part.keys()) if isinstance(part, dict) else ():
                    part[name] = real[name] if random.random() < share else part[name]
            if route in pinned:
                case.body = (case.body if isinstance(case.body, dict) else {}) | pinned[route]
            case.query.pop("follow", None)
            case.headers.pop("Authorization", None)
            response = case.call(site.url, session, headers=bearer(token), allow_redirects=False)
            assert response.status_code < 500, response.text
            case.validate_response(response, checks=CONFORMANCE)
            if response.status_code == 200:
                passed.add(route)

        attempt()

    # What ends a lease, a run or the repository goes last.
    last = (
        "/failure",
        "/drain",
        "/claim",
        "/cancel",
        "PATCH /api/v1/repos",
        "POST /api/v1/repos",
        "DELETE /api/v1/repos",
    )
    real["lease"] = worker.claim()["lease"]
    with requests.Session() as session:
        session.trust_env = False
        for route in sorted(documented, key=lambda route: [route.endswith(each) for each in reversed(last)]):
            fuzz(route)
    assert {"GET /api/v1/runs/{run}", "GET /api/v1/log", "POST /api/v1/leases/{lease}/start"} <= passed


def takes_a_url(document, operation):
    body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
    return bool(body) and "url" in document["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"]
