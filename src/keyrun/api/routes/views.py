"""Runs and tasks as the console explains them."""

from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from keyrun.api.downloads import attachment
from keyrun.api.routing import BYTES, Days, LongText, Number, Offset, Routes, Text, TheCaller, TheHub
from keyrun.ci.queue import show_queue
from keyrun.ci.values import Queue
from keyrun.ci.view import hit_rate_of, viewing
from keyrun.local import details, downloads, log_windows, overview
from keyrun.local.hit_rate import HitRate
from keyrun.store.courses import Shown

routes = Routes("views")

Limit = Annotated[int, Query(ge=1, le=10_000)]


@routes("GET /runs/{run}/overview", "read")
def run_overview(hub: TheHub, caller: TheCaller, run: Text) -> overview.Overview:
    """What it cost and saved, its graph with the hits collapsed, its critical path, and where its time went."""
    with viewing(hub, caller, run) as view:
        return overview.overview(view)


@routes("GET /runs/{run}/tasks", "read")
def run_tasks(
    hub: TheHub,
    caller: TheCaller,
    run: Text,
    show: Shown = "all",
    name: Annotated[Text | None, Query(description="Any part of a task's name.")] = None,
    offset: Offset = 0,
    limit: Limit = overview.PAGE,
) -> overview.TaskTable:
    """Those that have ended, with the tier and the worker that wrote each result."""
    with viewing(hub, caller, run) as view:
        return overview.task_table(view, show, name or "", offset, limit)


@routes("GET /runs/{run}/task", "read")
def task_detail(hub: TheHub, caller: TheCaller, run: Text, task: Text) -> details.TaskDetail:
    with viewing(hub, caller, run) as view:
        return details.task_detail(view, task)


@routes("GET /runs/{run}/task/log", "read")
def task_log(
    hub: TheHub, caller: TheCaller, run: Text, task: Text, first: Number | None = None, around: Number | None = None
) -> log_windows.LogWindow:
    """Up to 300 lines: from `first`, around a line, or else the last."""
    with viewing(hub, caller, run) as view:
        return log_windows.log_window(view, task, first=first, around=around)


@routes("GET /runs/{run}/task/search", "read")
def search_task_log(
    hub: TheHub, caller: TheCaller, run: Text, task: Text, text: Text, first: Number = 1
) -> log_windows.LogMatches:
    with viewing(hub, caller, run) as view:
        return log_windows.search_log(view, task, text, first)


@routes("GET /runs/{run}/task/tests", "read")
def task_tests(
    hub: TheHub, caller: TheCaller, run: Text, task: Text, offset: Offset = 0, limit: Limit = details.TESTS_PAGE
) -> details.TaskTests:
    with viewing(hub, caller, run) as view:
        return details.task_tests(view, task, offset, limit)


@routes("GET /runs/{run}/task/outputs", "read")
def task_outputs(
    hub: TheHub, caller: TheCaller, run: Text, task: Text, offset: Offset = 0, limit: Limit = downloads.FILES_PAGE
) -> downloads.OutputFiles:
    with viewing(hub, caller, run) as view:
        return downloads.list_outputs(view, task, offset, limit)


@routes("GET /runs/{run}/task/download", "read", gives=BYTES)
def download_outputs(hub: TheHub, caller: TheCaller, run: Text, task: Text, path: LongText | None = None) -> Response:
    """One output, or with no `path` all of them as a tar archive."""
    with viewing(hub, caller, run) as view:
        return attachment(downloads.download_outputs(view, task, path))


@routes("GET /runs/{run}/task/key-change", "read")
def task_key_change(hub: TheHub, caller: TheCaller, run: Text, task: Text) -> details.KeyChange:
    """How its manifest differs from the last one."""
    with viewing(hub, caller, run) as view:
        return details.key_change(view, task)


@routes("GET /runs/{run}/task/history", "read")
def task_history(hub: TheHub, caller: TheCaller, run: Text, task: Text) -> details.TaskHistory:
    with viewing(hub, caller, run) as view:
        return details.task_history(view, task)


@routes("GET /hit-rate", "read")
def hit_rate(hub: TheHub, caller: TheCaller, repo: Text | None = None, days: Days = 30) -> HitRate:
    """Day by day, with the inputs that caused most misses."""
    return hit_rate_of(hub, caller, repo, days)


@routes("GET /queue", "read")
def queue(hub: TheHub, caller: TheCaller) -> Queue:
    """The first 100 waiting tasks of each lane, with what each waits for."""
    return show_queue(hub, caller)
