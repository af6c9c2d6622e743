"""Where GitHub Actions' jobs run, requests to move them, and the CI policy. Approving is the console's alone."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from keyrun.api.routing import Body, LongText, Routes, Text, TheCaller, TheHub
from keyrun.ci import placement_run, placements
from keyrun.insights.placement.policy import CiPolicy
from keyrun.insights.placement.values import PlacementRequests, Placements, Preview, Wanted, WholeRequest

routes = Routes("placement")


class WantedPlacement(Body):
    repo: Text | None = Field(None, description="Its name here, or OWNER/NAME.")
    to: list[Text] = Field([], max_length=100, description="The labels that the jobs are to ask for.")
    remove: bool = Field(False, description="Delete the variable instead.")
    workflow: Text | None = Field(None, description="Change RUNNER_<WORKFLOW> in place of LINUX_RUNNER.")

    @property
    def wanted(self) -> Wanted:
        return Wanted(tuple(self.to), self.remove, self.workflow)


class Reasoned(Body):
    reason: LongText | None = Field(None, description="For whoever approves it.")


class RequestedPlacement(WantedPlacement, Reasoned):
    pass


@routes("GET /actions/placement", "read")
def show_placement(hub: TheHub, caller: TheCaller, repo: Text | None = None) -> Placements:
    """What each job of the default branch's workflows asks for, and where it ran."""
    return placements.placements_of(hub, caller, repo)


@routes("POST /actions/placement/preview", "read")
def preview_placement(hub: TheHub, caller: TheCaller, asked: WantedPlacement) -> Preview:
    """It changes nothing."""
    return placements.preview(hub, caller, asked.repo, asked.wanted)


@routes("GET /actions/placements", "read")
def list_placements(
    hub: TheHub, caller: TheCaller, repo: Text | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> PlacementRequests:
    """With no `repo`, those of every repository."""
    return placements.list_requests(hub, caller, repo, limit)


@routes("POST /actions/placements", "run")
def request_placement(hub: TheHub, caller: TheCaller, asked: RequestedPlacement) -> WholeRequest:
    """An admin then approves it at its `url`, signed in. No token can."""
    return placements.request(hub, caller, asked.repo, asked.wanted, asked.reason)


@routes("GET /actions/placements/{placement}", "read")
def show_placement_request(hub: TheHub, caller: TheCaller, placement: Text) -> WholeRequest:
    return placements.show_request(hub, caller, placement)


@routes("POST /actions/placements/{placement}/run", "run")
def run_placement(hub: TheHub, caller: TheCaller, placement: Text) -> WholeRequest:
    """It writes the variable, within an hour of the approval."""
    return placement_run.run(hub, caller, placement)


@routes("POST /actions/placements/{placement}/cancel", "run")
def cancel_placement(hub: TheHub, caller: TheCaller, placement: Text) -> WholeRequest:
    """Of one that has run, it ends the watch and clears the alerts, which takes an admin."""
    return placements.cancel(hub, caller, placement)


@routes("POST /actions/placements/{placement}/revert", "run")
def revert_placement(hub: TheHub, caller: TheCaller, placement: Text, asked: Reasoned) -> WholeRequest:
    """A new request, for the value that the variable had before."""
    return placements.revert(hub, caller, placement, asked.reason)


@routes("GET /actions/policy", "read")
def ci_policy(hub: TheHub, caller: TheCaller) -> CiPolicy:
    return placements.show_policy(hub, caller)


@routes("PUT /actions/policy", "administer")
def save_ci_policy(hub: TheHub, caller: TheCaller, policy: CiPolicy) -> CiPolicy:
    """`version` is the one that was read. Only an owner may allow paid minutes again, or add an exception."""
    return placements.save_policy(hub, caller, policy)
