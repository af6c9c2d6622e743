"""The run page, and steering a run."""

from starlette.responses import Response

from keyrun.api.routing import Offset
from keyrun.console.visit import Name, Pages, TheVisit
from keyrun.local.overview import PAGE, overview, task_table
from keyrun.local.view import RunView
from keyrun.store.courses import Shown

pages = Pages()


@pages("GET /runs/{run}", "read")
def run_page(visit: TheVisit, run: Name, show: Shown | None = None, name: Name = "", offset: Offset = 0) -> Response:
    def page(view: RunView) -> Response:
        whole = overview(view)
        has_misses = any(whole.counts[each] for each in ("joined", "ran", "failed", "skipped", "canceled"))
        shown = show or ("misses" if has_misses and not name else "all")
        return visit.page(
            "run", run=view.summary, overview=whole, table=task_table(view, shown, name.strip(), offset),
            notes=view.notes, answer=view.answer, may_steer=visit.records.may_steer(view), show=shown, name=name,
            offset=offset, page_size=PAGE,
        )  # fmt: skip

    return visit.records.about(run, page)


@pages("POST /runs/{run}/cancel", "run", "cancel a run")
def cancel(visit: TheVisit, run: Name) -> Response:
    visit.records.cancel(run)
    return visit.go_to(f"runs/{run}")


@pages("POST /runs/{run}/rerun", "run", "re-run anything")
def rerun(visit: TheVisit, run: Name, task: Name | None = None) -> Response:
    new = visit.records.rerun(run, task)
    return visit.go_to(f"runs/{new}" if new else "runs")
