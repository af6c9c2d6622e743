"""The task page, and its downloads."""

from typing import Literal

from starlette.responses import Response

from keyrun.api.downloads import attachment
from keyrun.api.routing import Number, Offset, Text
from keyrun.console.visit import Name, Pages, TheVisit
from keyrun.local import details, downloads
from keyrun.local.explain import explain
from keyrun.local.log_windows import WINDOW, log_window, search_log
from keyrun.local.logs import Lines
from keyrun.local.view import RunView
from keyrun.model.errors import KeyrunError

pages = Pages()

Tab = Literal["log", "tests", "outputs", "key", "history"]


@pages("GET /runs/{run}/task", "read")
def task_page(
    visit: TheVisit,
    run: Name,
    task: Name,
    tab: Tab = "log",
    line: Number | None = None,
    first: Number | None = None,
    end: bool = False,
    find: Text | None = None,
    find_from: Number = 1,
    offset: Offset = 0,
) -> Response:
    def log(view: RunView, detail: details.TaskDetail) -> dict[str, object]:
        failed = detail.failure and detail.failure.excerpt.log_range
        marked = Lines(line, line) if line else Lines.parse(failed) if failed else None
        found = search_log(view, task, find, find_from) if find else None
        if found and found.matches and not (line or first or end):
            marked = Lines(*[found.matches[0].number] * 2)
        window = log_window(view, task, first=first, around=marked.first if marked and not end else None)
        at = None if first else "end" if end or not marked else "mark"
        return {"log": window, "marked": marked, "found": found, "find": find, "opens_at": at, "page_size": WINDOW}

    def contents(view: RunView, detail: details.TaskDetail) -> dict[str, object]:
        match tab:
            case "log":
                return log(view, detail)
            case "history":
                return {"history": details.task_history(view, task)}
            case _ if detail.result is None:
                return {"absent": "this task has not ended" if view.is_unfinished else "this task never ended"}
            case "tests":
                return {"tests": details.task_tests(view, task, offset), "page_size": details.TESTS_PAGE}
            case "outputs":
                return {"outputs": downloads.list_outputs(view, task, offset), "page_size": downloads.FILES_PAGE}
            case "key":
                return {"key": explain(view.session, task, run), "change": details.key_change(view, task)}

    def page(view: RunView) -> Response:
        detail = details.task_detail(view, task)
        try:
            values = contents(view, detail)
        except KeyrunError as error:  # such as a log that has expired: the rest of the page still holds
            values = {"absent": "this task never ended" if error.code == "unknown_task" else error.message}
        about = {"run": view.summary, "detail": detail, "may_steer": visit.records.may_steer(view)}
        return visit.page("task", tab=tab, offset=offset, **about, **values)

    return visit.records.about(run, page)


@pages("GET /runs/{run}/log", "read")
def download_log(visit: TheVisit, run: Name, task: Name) -> Response:
    return attachment(visit.records.about(run, lambda view: downloads.download_log(view, task)))


@pages("GET /runs/{run}/outputs", "read")
def download_outputs(visit: TheVisit, run: Name, task: Name, path: Name | None = None) -> Response:
    return attachment(visit.records.about(run, lambda view: downloads.download_outputs(view, task, path)))
