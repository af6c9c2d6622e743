"""Repositories, tokens, secrets, budgets and the audit log."""

from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field

from keyrun.admission.budgets import Account, AccountKind, Period
from keyrun.api.routing import About, Body, Dollars, LongText, OwnUrl, RepoName, Routes, Text, TheCaller, TheHub, Url
from keyrun.auth import people
from keyrun.auth.roles import Role
from keyrun.ci import (
    access,
    budget_preview,
    expiry,
    external,
    github_setup,
    invitations,
    repositories,
    repository_setup,
    secret_bindings,
    spending,
    values,
)
from keyrun.ci.revoking import revoke_token as revoke

routes = Routes("administration")

Patterns = Annotated[list[Text], Field(max_length=100)]
Credential = Annotated[str, Field(max_length=2000, pattern=r"^[!-~]+$")]


class Rules(Body):
    protected: Patterns | None = None
    release: Patterns | None = None
    ignored: Patterns | None = None
    agent_accounts: Patterns | None = None
    agent_branches: Patterns | None = None
    submodules: Patterns | None = None
    token: Credential | None = None
    verified: bool | None = None
    batches: int | None = Field(default=None, ge=0, le=100)
    reverts: values.Reverts | None = None
    reverts_per_day: int | None = Field(default=None, ge=1, le=1000)
    rechecks: bool | None = None
    comments: bool | None = None
    rounds: int | None = Field(default=None, ge=1, le=100)


class NewRepository(Rules):
    name: RepoName
    url: LongText
    forge: values.SourceKind | None = None
    insights_only: bool = Field(default=False, description="Read its GitHub Actions, and run nothing.")
    pools_only: bool = Field(default=False, description="Only serve its jobs from pools. On GitHub, as insights_only.")


class RepositoryChanges(Rules):
    default_branch: Text | None = None


class NewCheck(Body):
    name: Text
    url: Url
    required: bool = False
    post_merge: bool = False


class NewToken(Body):
    role: Role
    name: Text | None = None
    tier: Literal["untrusted", "shared", "protected"] | None = None
    repositories: Annotated[list[RepoName], Field(min_length=1, max_length=100)] | None = None
    session: Text | None = None
    campaign: Text | None = None
    pool: Text | None = None
    expires_in_s: float | None = Field(default=None, gt=0, le=100 * 365 * 86_400)


class NewSecret(Body):
    name: Text
    value: str = Field(max_length=50_000)
    task: Text
    branch: Text | None = None
    lane: Literal["main", "release"] | None = None


class NewBudget(Body):
    kind: AccountKind
    name: Text
    period: Period
    usd: float | None = Field(ge=0, le=1e9, description="Null takes the budget away.")


class NewApp(Body):
    url: Url = "https://github.com"
    organization: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")] | None = None
    name: Text | None = None
    for_pools: bool = Field(default=False, description="It may also register runners.")


@routes("GET /repos", "read")
def list_repositories(hub: TheHub, caller: TheCaller) -> values.Repositories:
    return repositories.list_repos(hub, caller)


@routes("POST /repos", "administer")
def add_repository(hub: TheHub, caller: TheCaller, new: NewRepository, own_url: OwnUrl) -> values.AddedRepository:
    given = new.model_dump(include=set(values.Policy._fields), exclude_none=True)
    policy = values.Policy(**{field: tuple(patterns) for field, patterns in given.items()})
    automation = values.Automation(**new.model_dump(include=set(values.Automation._fields), exclude_none=True))
    only = {"is_insights_only": new.insights_only, "is_pools_only": new.pools_only}
    return repository_setup.add(
        hub, caller, new.name, new.url, new.forge, new.token, policy, automation, own_url, **only
    )


@routes("PATCH /repos", "administer")
def set_repository(hub: TheHub, caller: TheCaller, repo: Text, changes: RepositoryChanges) -> values.RepositoryInfo:
    return repository_setup.configure(hub, caller, repo, changes.model_dump(exclude_none=True))


@routes("DELETE /repos", "administer")
def remove_repository(hub: TheHub, caller: TheCaller, repo: Text) -> values.RepositoryInfo:
    return repository_setup.remove(hub, caller, repo)


@routes("PUT /checks", "administer")
def add_check(hub: TheHub, caller: TheCaller, repo: Text, new: NewCheck, own_url: OwnUrl) -> values.AddedCheck:
    """A check that another CI system carries out. `secret` signs the requests that it gets."""
    return external.add_check(
        hub, caller, repo, new.name, new.url, own_url, required=new.required, post_merge=new.post_merge
    )


@routes("DELETE /checks", "administer")
def remove_check(hub: TheHub, caller: TheCaller, repo: Text, name: Text) -> values.Done:
    external.remove_check(hub, caller, repo, name)
    return values.Done()


@routes("GET /token", None)
def own_token(caller: TheCaller) -> values.TokenInfo:
    return access.token_info(caller)


@routes("GET /tokens", "administer")
def list_tokens(hub: TheHub, caller: TheCaller) -> values.Tokens:
    return access.list_tokens(hub, caller)


@routes("POST /tokens", "administer")
def create_token(hub: TheHub, caller: TheCaller, new: NewToken) -> values.CreatedToken:
    return access.create_token(hub, caller, **new.model_dump())


@routes("DELETE /tokens/{token}", "administer")
def revoke_token(hub: TheHub, caller: TheCaller, token: Text, keep_results: bool = False) -> values.RevokedToken:
    """By its ID, or by that of a worker. Its workers' results are revoked too, unless `keep_results`."""
    return revoke(hub, caller, token, keep_results=keep_results)


@routes("GET /secrets", "administer")
def list_secrets(hub: TheHub, caller: TheCaller, repo: Text) -> values.SecretList:
    return secret_bindings.list_secrets(hub, caller, repo)


@routes("PUT /secrets", "administer")
def set_secret(hub: TheHub, caller: TheCaller, repo: Text, new: NewSecret) -> values.SecretList:
    return secret_bindings.set_secret(hub, caller, repo, new.name, new.value, new.task, new.branch, new.lane)


@routes("DELETE /secrets", "administer")
def delete_secret(
    hub: TheHub, caller: TheCaller, repo: Text, name: Text, task: Text | None = None, branch: Text | None = None
) -> values.SecretList:
    return secret_bindings.delete_secret(hub, caller, repo, name, task, branch)


@routes("GET /budgets", "read")
def show_budgets(hub: TheHub, caller: TheCaller, which: About) -> values.Budgets:
    return spending.show(hub, caller, which)


@routes("PUT /budgets", "administer")
def set_budget(hub: TheHub, caller: TheCaller, new: NewBudget) -> values.Budgets:
    return spending.set_budget(hub, caller, Account(new.kind, new.name), new.period, new.usd)


@routes("GET /budgets/preview", "administer")
def preview_budget(
    hub: TheHub, caller: TheCaller, kind: AccountKind, name: Text, period: Period, usd: Dollars | None = None
) -> values.BudgetPreview:
    """What this cap would release. With no `usd`, what taking the budget away would."""
    return budget_preview.preview(hub, caller, Account(kind, name), period, usd)


@routes("GET /sign-ins", "administer")
def list_sign_ins(hub: TheHub, caller: TheCaller) -> values.SignIns:
    """People's sessions in the console, and links that have not been used."""
    return invitations.list_sign_ins(hub, caller)


@routes("DELETE /sign-ins/{sign_in}", "administer")
def end_sign_in(hub: TheHub, caller: TheCaller, sign_in: Text) -> values.Done:
    people.end(hub.db, caller, hub.config.sign_in, sign_in)
    return values.Done()


@routes("GET /settings", "administer")
def server_settings(hub: TheHub, caller: TheCaller) -> values.ServerSettings:
    return invitations.server_settings(hub, caller)


@routes("GET /workers", "read")
def list_workers(hub: TheHub, caller: TheCaller) -> values.Fleet:
    """Those that may take the tasks of a repository that the token sees."""
    return access.list_workers(hub, caller)


@routes("GET /audit-log", "administer")
def audit_log(
    hub: TheHub,
    caller: TheCaller,
    before: Annotated[int, Query(ge=1, le=2**62, description="The last `number` of the previous page.")] = 2**62,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
) -> values.AuditLog:
    return access.audit_log(hub, caller, before, limit)


@routes("POST /expire", "administer")
def expire(hub: TheHub, caller: TheCaller) -> values.Expired:
    """Does now what the server does once a day."""
    caller.require_every_repository("expire blobs")
    return expiry.expire(hub)


@routes("POST /github/app", "own")
def set_up_github_app(hub: TheHub, caller: TheCaller, new: NewApp, own_url: OwnUrl) -> values.SetupLink:
    return github_setup.begin(hub, caller, new.url, new.organization, new.name, own_url, new.for_pools)
