"""Running beside GitHub Actions."""

from typing import Annotated

from pydantic import Field

from keyrun.api.routing import Body, Routes, Text, TheCaller, TheHub
from keyrun.insights.values import MAX_DAYS
from keyrun.migrate.shadow import operations
from keyrun.migrate.shadow.values import Shadow

routes = Routes("shadow")


class ShadowChanges(Body):
    """What is left out stays."""

    is_running: bool | None = None
    days: int | None = Field(None, ge=0, lt=MAX_DAYS)
    commits: int | None = Field(None, ge=1, le=1_000_000)
    ignored: (
        Annotated[list[Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]], Field(max_length=100)] | None
    ) = None


class Explanation(Body):
    commit: str = Field(pattern=r"^[0-9a-fA-F]{7,64}$")
    note: str = Field(max_length=2000, pattern=r"^[^\x00]*[^\x00\s][^\x00]*$")


@routes("GET /shadow", "read")
def show_shadow(hub: TheHub, caller: TheCaller, repo: Text | None = None, refresh: bool = False) -> Shadow:
    return operations.show(hub, caller, repo, refresh=refresh)


@routes("PUT /shadow", "administer")
def set_shadow(hub: TheHub, caller: TheCaller, changes: ShadowChanges, repo: Text | None = None) -> Shadow:
    return operations.configure(hub, caller, repo, **changes.model_dump())


@routes("POST /shadow/notes", "run")
def explain_difference(hub: TheHub, caller: TheCaller, said: Explanation, repo: Text | None = None) -> Shadow:
    """Not for agents."""
    return operations.explain(hub, caller, repo, said.commit, said.note)
