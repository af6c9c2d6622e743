"""The verified branch, clusters of failures, and who is told."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from keyrun.api.routing import Body, Routes, Text, TheCaller, TheHub, Url
from keyrun.ci.notices import clusters, listening
from keyrun.ci.notices.values import AddedListener, Clusters, Notices
from keyrun.ci.repositories import names_meant
from keyrun.ci.values import Done
from keyrun.ci.verified import overview
from keyrun.ci.verified.values import VerifiedBranches

routes = Routes("merges")


class NewListener(Body):
    name: Text
    url: Url | None = None
    agents: list[Text] = Field([], max_length=100, description="The accounts that it stands for. With none, the team.")
    mention: Text | None = Field(None, description="What a comment must begin with to wake them.")


@routes("GET /verified", "read")
def show_verified(hub: TheHub, caller: TheCaller, repo: Text | None = None) -> VerifiedBranches:
    """Each protected branch, with its newest breakages and culprits."""
    return overview.show(hub, caller, repo)


@routes("POST /verified/resume", "administer")
def resume_verified(
    hub: TheHub, caller: TheCaller, repo: Text | None = None, branch: Text | None = None
) -> VerifiedBranches:
    """After a stop. The next move may go to any verified commit of the branch as it is now."""
    return overview.resume(hub, caller, repo, branch)


@routes("GET /clusters", "read")
def list_clusters(hub: TheHub, caller: TheCaller, repo: Text | None = None) -> Clusters:
    """The 100 largest."""
    return clusters.largest(hub, names_meant(hub, caller, repo))


@routes("GET /notices", "read")
def list_notices(
    hub: TheHub, caller: TheCaller, repo: Text | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 50
) -> Notices:
    """The newest first, with the listeners."""
    return listening.show(hub, caller, repo, limit)


@routes("PUT /listeners", "administer")
def add_listener(hub: TheHub, caller: TheCaller, new: NewListener, repo: Text | None = None) -> AddedListener:
    """`secret` signs the webhooks that it gets."""
    return listening.add(hub, caller, repo, new.name, new.url, new.agents, new.mention)


@routes("DELETE /listeners", "administer")
def remove_listener(hub: TheHub, caller: TheCaller, name: Text, repo: Text | None = None) -> Done:
    listening.remove(hub, caller, repo, name)
    return Done()
