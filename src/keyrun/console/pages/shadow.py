"""keyrun beside GitHub Actions: how far it is, and each difference."""

from starlette.responses import Response

from keyrun.api.routes.shadow import Explanation
from keyrun.api.routing import TheHub
from keyrun.console.visit import Name, Pages, TheVisit
from keyrun.migrate.shadow import operations

pages = Pages()


@pages("GET /shadow", "read")
def shadow(visit: TheVisit, hub: TheHub, repo: Name | None = None) -> Response:
    names = operations.shadowed(hub, visit.caller)
    chosen = repo or next(iter(names), None)
    return visit.page("shadow", names=names, found=chosen and operations.show(hub, visit.caller, chosen))


@pages("POST /explain-difference", "run", "explain a difference")
def explain(visit: TheVisit, hub: TheHub, repo: Name) -> Response:
    with visit.keeping_the_form():
        said = visit.entered(Explanation)
        operations.explain(hub, visit.caller, repo, said.commit, said.note)
        return visit.go_to("shadow", repo=repo)
    return shadow(visit, hub, repo)
