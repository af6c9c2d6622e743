"""Where GitHub Actions' jobs run: previews, requests and their approval, and the CI policy."""

from collections.abc import Callable

from starlette.responses import Response

from keyrun.api.routes.placement import Reasoned
from keyrun.api.routing import TheHub
from keyrun.ci import insights, placement_run, placements
from keyrun.console.visit import Name, Pages, TheVisit, Visit
from keyrun.insights.placement import policy, wording
from keyrun.insights.placement.values import Wanted, WholeRequest

pages = Pages()

_REQUESTS = 25
_LISTS = ("paid_exceptions", "controlled", "standby")


@pages("GET /ci/placement", "read")
def placement(
    visit: TheVisit,
    hub: TheHub,
    repo: Name | None = None,
    to: Name = "",
    remove: bool = False,
    workflow: Name | None = None,
) -> Response:
    if not (known := [each.name for each in insights.on_github(hub, visit.caller)]):
        return visit.page("ci_empty")
    name = insights.find_on_github(hub, visit.caller, repo).name if repo or len(known) == 1 else None
    now = preview = None
    with visit.keeping_the_form():
        if name and (to or remove or "preview" in visit.request.query_params):
            preview = placements.preview(hub, visit.caller, name, _wanted(to, remove, workflow))
    with visit.keeping_the_form():
        if name and not preview:
            now = placements.placements_of(hub, visit.caller, name)
    return visit.page(
        "placement", repositories=known, repo=name, to=to, remove=remove, workflow=workflow, now=now, preview=preview,
        requests=placements.list_requests(hub, visit.caller, name, _REQUESTS).requests, words=wording,
    )  # fmt: skip


@pages("POST /ci/request-placement", "run", "request a placement")
def request(
    visit: TheVisit, hub: TheHub, repo: Name, to: Name = "", remove: bool = False, workflow: Name | None = None
) -> Response:
    with visit.keeping_the_form():
        made = placements.request(
            hub, visit.caller, repo, _wanted(to, remove, workflow), visit.entered(Reasoned).reason
        )
        return visit.go_to(f"ci/placements/{made.id}")
    return placement(visit, hub, repo, to, remove, workflow)


@pages("GET /ci/placements/{number}", "read")
def requested(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    return visit.page("placement_request", found=placements.show_request(hub, visit.caller, number), words=wording)


@pages("POST /ci/placements/{number}/approve", "administer", "approve a placement")
def approve(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    return _step(visit, hub, number, lambda: placements.approve(hub, visit.caller, number))


@pages("POST /ci/placements/{number}/run", "run", "run a placement")
def run(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    return _step(visit, hub, number, lambda: placement_run.run(hub, visit.caller, number))


@pages("POST /ci/placements/{number}/cancel", "run", "cancel a placement")
def cancel(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    return _step(visit, hub, number, lambda: placements.cancel(hub, visit.caller, number))


@pages("POST /ci/placements/{number}/revert", "run", "request a placement")
def revert(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    return _step(visit, hub, number, lambda: placements.revert(hub, visit.caller, number, None))


@pages("GET /ci/policy", "administer")
def ci_policy(visit: TheVisit, hub: TheHub) -> Response:
    return visit.page("ci_policy", policy=placements.show_policy(hub, visit.caller))


@pages("POST /ci/set-policy", "administer", "change the CI policy")
def set_policy(visit: TheVisit, hub: TheHub) -> Response:
    with visit.keeping_the_form():
        lists = {name: list(filter(str.strip, visit.form.get(name, "").splitlines())) for name in _LISTS}
        others = {name: visit.form.get(name) for name in ("no_paid_minutes", "version")}
        placements.save_policy(hub, visit.caller, policy.checked(lists | others))
        return visit.go_to("ci/policy", saved=1)
    return ci_policy(visit, hub)


def _wanted(to: str, remove: bool, workflow: str | None) -> Wanted:
    """The button that previews a removal sends the labels' field too."""
    return Wanted(() if remove else (to,), remove, workflow)


def _step(visit: Visit, hub: TheHub, number: str, operation: Callable[[], WholeRequest]) -> Response:
    with visit.keeping_the_form():
        return visit.go_to(f"ci/placements/{operation().id}")
    return requested(visit, hub, number)
