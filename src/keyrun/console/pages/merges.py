"""What follows a merge: the verified branch, clusters of failures, and deliveries."""

from starlette.responses import Response

from keyrun.api.routing import TheHub
from keyrun.ci.delivery import environments, records
from keyrun.ci.notices import clusters
from keyrun.ci.repositories import names_meant
from keyrun.ci.verified import overview
from keyrun.console.visit import Name, Pages, TheVisit

pages = Pages()

_LISTED = 50


@pages("GET /verified", "read")
def verified(visit: TheVisit, hub: TheHub, repo: Name | None = None) -> Response:
    return visit.page("verified", repo=repo, branches=overview.show(hub, visit.caller, repo).branches)


@pages("POST /resume-verified", "administer", "resume a verified branch")
def resume(visit: TheVisit, hub: TheHub, repo: Name, branch: Name) -> Response:
    overview.resume(hub, visit.caller, repo, branch)
    return visit.go_to("verified", repo=repo)


@pages("GET /clusters", "read")
def cluster_list(visit: TheVisit, hub: TheHub, repo: Name | None = None) -> Response:
    return visit.page(
        "clusters", repo=repo, clusters=clusters.largest(hub, names_meant(hub, visit.caller, repo)).clusters
    )


@pages("GET /deliveries", "read")
def deliveries(visit: TheVisit, hub: TheHub, repo: Name | None = None) -> Response:
    found = records.list_deliveries(hub, visit.caller, repo, _LISTED, with_skipped=False).deliveries
    return visit.page(
        "deliveries", repo=repo, deliveries=found, environments=environments.show(hub, visit.caller, repo).environments
    )


@pages("GET /deliveries/{number}", "read")
def delivery(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    return visit.page("delivery", found=records.show(hub, visit.caller, number))


@pages("POST /deliveries/{number}/approve", "administer", "approve a delivery")
def approve(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    with visit.keeping_the_form():
        return visit.go_to(f"deliveries/{records.approve(hub, visit.caller, number).delivery}")
    return delivery(visit, hub, number)


@pages("POST /deliveries/{number}/cancel", "administer", "cancel a delivery")
def cancel(visit: TheVisit, hub: TheHub, number: Name) -> Response:
    with visit.keeping_the_form():
        return visit.go_to(f"deliveries/{records.cancel(hub, visit.caller, number).delivery}")
    return delivery(visit, hub, number)
