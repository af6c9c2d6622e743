"""What a job is entitled to. That follows from what its system says started it, and never from its label."""

from functools import partial
from typing import NamedTuple

from keyrun.admission.budgets import Account
from keyrun.admission.lanes import AgentRules, Lane, is_agent
from keyrun.cache.rule import TokenClass
from keyrun.cache.server import oidc
from keyrun.ci import policy
from keyrun.ci.config import CachedRepository
from keyrun.ci.hub import Hub
from keyrun.ci.rows import Repo
from keyrun.forge.queues.protocol import Trigger
from keyrun.pools.labels import read_label
from keyrun.pools.rows import Pool

_OF_MEMBERS = ("push", "create", "schedule", "workflow_dispatch", "release")
"""Only somebody who may push can cause these."""


class Standing(NamedTuple):
    lane: Lane
    accounts: tuple[Account, ...]
    token_class: TokenClass
    refusal: str
    overclaims: bool
    """Its label names a lane that is not for it."""


def standing_of(hub: Hub, repo: Repo, pool: Pool, cause: Trigger, label: str) -> Standing:
    settings, asked = pool.settings, (read_label(label) or (None, "people"))[1]
    outsider = (
        "is from a fork" if cause.is_fork else "is on pull_request_target" * (cause.event == "pull_request_target")
    )
    if outsider and settings.is_trusted:
        # It still needs a runner, to be refused on. Left in the queue, it would take another job's.
        return Standing("agents", (), "fork", f"this job {outsider}, and the pool {pool.name} is trusted", False)
    is_members = not outsider and cause.event in _OF_MEMBERS
    is_protected = is_members and cause.ref.startswith("refs/heads/") and policy.is_protected(repo, cause.branch)
    is_merging = not outsider and cause.event == "merge_group"
    agent = None if is_protected or is_merging else _agent_of(repo, pool, cause)
    own: Lane = "agents" if agent or asked == "agents" else "people"
    is_release = is_members and cause.ref.startswith("refs/tags/") and not agent
    may = {"main": is_protected or is_merging, "release": is_protected or is_release}.get(asked)
    accounts = [Account("project", repo.name)]
    if own == "agents":
        accounts.append(Account("agent", agent or _who(cause)))
    if not (outsider or is_protected or is_merging):
        accounts += [Account("session", cause.session)] if cause.session else []
        accounts += [Account("campaign", cause.campaign)] if cause.campaign else []
    token_class = "fork" if outsider else _token_class(hub, repo, cause)
    if token_class == "protected" and not settings.is_trusted and settings.isolation != "microvm":
        token_class = "fork"  # its host shares a kernel with strangers
    return Standing(asked if may else own, tuple(accounts), token_class, "", may is False)


def _agent_of(repo: Repo, pool: Pool, cause: Trigger) -> str | None:
    own, more = policy.agent_rules(repo), pool.settings
    rules = AgentRules(own.accounts + more.agent_accounts, own.branches + more.agent_branches)
    for name in cause.accounts:
        if is_agent(rules._replace(branches=()), accounts=[name], is_bot=name in cause.bots, branch=""):
            return name
    return _who(cause) if is_agent(rules, accounts=(), is_bot=False, branch=cause.branch) else None


def _who(cause: Trigger) -> str:
    return next(iter(cause.accounts), cause.branch)


def _token_class(hub: Hub, repo: Repo, cause: Trigger) -> TokenClass:
    branches = oidc.Branches(
        partial(policy.is_protected, repo),
        lambda branch: policy.lane_after_merge(repo, branch) == "release",
        lambda _: not cause.is_fork,
        hub.config.cache.repos.get(repo.name, CachedRepository()).prebuilds,
    )
    claims = {"event_name": cause.event, "ref": cause.ref, "repository": "", "workflow_ref": cause.workflow}
    return oidc.class_of(claims, branches)
