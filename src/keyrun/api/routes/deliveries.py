"""Environments, deliveries and their provenance. Approving is the console's alone."""

from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field

from keyrun.api.routes.admin import Credential
from keyrun.api.routing import Body, LongText, Routes, Text, TheCaller, TheHub, Url
from keyrun.ci.delivery import attesting, environments, records, starting, values
from keyrun.ci.values import Done, SourceKind
from keyrun.model.task import ENVIRONMENT_NAME

routes = Routes("deliveries")

_HOST = r"(localhost|[a-z0-9-]+(\.[a-z0-9-]+)+|[a-z0-9.-]+:[0-9]{1,5})"
Cleared = Literal[""]


class EnvironmentChanges(Body):
    """What is left out stays. An empty text clears a setting."""

    name: str = Field(pattern=f"^{ENVIRONMENT_NAME}$")
    registry: str | None = Field(
        None, max_length=150, pattern=rf"^{_HOST}(/[a-z0-9]+([._-][a-z0-9]+)*)*$", description="HOST/PREFIX."
    )
    registry_login: Annotated[str, Field(max_length=20_000, pattern=r"^[^:]+:[\s\S]+$")] | Cleared | None = None
    url: LongText | None = None
    forge: SourceKind | None = None
    token: Credential | None = None
    file: Text | None = None
    branch: Text | Cleared | None = None
    source: Text | Cleared | None = None
    is_production: bool | None = None
    approvals: int | None = Field(None, ge=0, le=20)
    freezes: Annotated[list[Text], Field(max_length=100)] | None = None
    canary_file: Text | Cleared | None = None
    canary_task: Text | Cleared | None = None
    canary_query: Annotated[str, Field(max_length=5000)] | None = None
    canary_max: float | None = None
    canary_for_s: float | None = Field(None, gt=0, le=7 * 86_400)
    prometheus: Url | Cleared | None = None
    merges: bool | None = None


class WantedDelivery(Body):
    name: Text
    repo: Text | None = None
    rev: Text | None = Field(None, description="An earlier verified commit.")
    branch: Text | None = None
    dry_run: bool = False


@routes("GET /environments", "read")
def list_environments(hub: TheHub, caller: TheCaller, repo: Text | None = None) -> values.Environments:
    return environments.show(hub, caller, repo)


@routes("PUT /environments", "administer")
def set_environment(
    hub: TheHub, caller: TheCaller, changes: EnvironmentChanges, repo: Text | None = None
) -> values.EnvironmentInfo:
    return environments.configure(
        hub, caller, repo, changes.name, changes.model_dump(exclude_none=True, exclude={"name"})
    )


@routes("DELETE /environments", "administer")
def remove_environment(hub: TheHub, caller: TheCaller, name: Text, repo: Text | None = None) -> Done:
    environments.remove(hub, caller, repo, name)
    return Done()


@routes("GET /deliveries", "read")
def list_deliveries(
    hub: TheHub,
    caller: TheCaller,
    repo: Text | None = None,
    skipped: bool = False,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> values.Deliveries:
    """The newest first."""
    return records.list_deliveries(hub, caller, repo, limit, with_skipped=skipped)


@routes("POST /deliveries", "run")
def start_delivery(hub: TheHub, caller: TheCaller, wanted: WantedDelivery) -> values.DeliveryInfo:
    """Only an admin may start one that is no dry run, and an agent none."""
    started = starting.request(hub, caller, wanted.repo, wanted.name, wanted.rev, wanted.branch, is_dry=wanted.dry_run)
    return records.show(hub, caller, started.id)


@routes("GET /deliveries/{delivery}", "read")
def show_delivery(hub: TheHub, caller: TheCaller, delivery: Text) -> values.DeliveryInfo:
    return records.show(hub, caller, delivery)


@routes("POST /deliveries/{delivery}/cancel", "run")
def cancel_delivery(hub: TheHub, caller: TheCaller, delivery: Text) -> values.DeliveryInfo:
    """Only an admin may cancel one that is no dry run."""
    return records.cancel(hub, caller, delivery)


@routes("GET /provenance/image", "read")
def verify_image(
    hub: TheHub,
    caller: TheCaller,
    image: Annotated[str, Query(max_length=500, pattern=r"^[!-~]+@sha256:[0-9a-f]{64}$")],
) -> values.ImageProvenance:
    return attesting.verify_image(hub, caller, image)


@routes("GET /provenance/key", "read")
def provenance_key(hub: TheHub) -> values.ProvenanceKey:
    return attesting.public_key(hub)
