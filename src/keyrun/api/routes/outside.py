"""Routes for callers with no token of ours: forges, browsers and other CI systems. Each has a proof of its own."""

import json
from html import escape
from typing import Annotated, Literal

import anyio
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.responses import HTMLResponse, RedirectResponse, Response

from keyrun.api.routing import Body, Routes, Text, TheHub, Url
from keyrun.ci import external, github_setup, hooks, runs
from keyrun.ci.values import Done, ServerRuns

routes = Routes("integrations")

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
}

ReportToken = Annotated[
    HTTPAuthorizationCredentials | None, Depends(HTTPBearer(scheme_name="ReportToken", auto_error=False))
]


class CheckReport(Body):
    status: Literal["RUNNING", "PASSED", "FAILED"]
    title: Text | None = None
    url: Url | None = None


@routes("POST /hooks/github", None, is_public=True, takes="application/json")
async def github_app_webhook(request: Request, hub: TheHub) -> Done:
    await anyio.to_thread.run_sync(hooks.from_app, hub, await request.body(), dict(request.headers))
    return Done()


@routes("POST /hooks/repos/{repo:path}", None, is_public=True, takes="application/json")
async def repository_webhook(request: Request, hub: TheHub, repo: Text) -> Done:
    await anyio.to_thread.run_sync(hooks.from_repository, hub, repo, await request.body(), dict(request.headers))
    return Done()


@routes("POST /runs/{run}/report", None, is_public=True)
def report_check(hub: TheHub, run: Text, report: CheckReport, bearer: ReportToken) -> ServerRuns:
    """For another CI system, with the `report_token` of its check request as the bearer token."""
    token = bearer.credentials if bearer else ""
    return runs.summaries(hub, [external.take_report(hub, run, token, report.status, report.title or "", report.url)])


@routes("GET /github/app/new", None, is_public=True, gives="text/html")
def github_app_form(hub: TheHub, state: Text) -> Response:
    action, manifest = github_setup.form(hub, state)
    page = f"""<!doctype html><html lang="en"><title>keyrun</title><main><h1>Connect keyrun to GitHub</h1>
<form method="post" action="{escape(action)}">
<input type="hidden" name="manifest" value="{escape(json.dumps(manifest))}">
<button>Create the GitHub App</button></form></main></html>"""
    return HTMLResponse(page, headers=_PAGE_HEADERS)


@routes("GET /github/app/callback", None, is_public=True, status=303)
def github_app_made(hub: TheHub, state: Text, code: Text) -> Response:
    return RedirectResponse(github_setup.finish(hub, state, code), 303, _PAGE_HEADERS)
