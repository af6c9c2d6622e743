"""From whatever identity a job has to its cache token: one of the API's, one of the cache's, or a forge's."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from keyrun.auth.roles import Caller, Forbidden
from keyrun.cache.rule import TokenClass, narrowed
from keyrun.cache.server import oidc, writers
from keyrun.cache.server.writers import WRITERS, Writer, unauthorized
from keyrun.cache.values import Session
from keyrun.ci import policy
from keyrun.ci.config import CachedRepository
from keyrun.ci.forges import forge_of
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import find_repo, own_url_for, visible
from keyrun.ci.rows import REPOS, Repo
from keyrun.forge.clients import split_url
from keyrun.model.errors import MachineError
from keyrun.model.ids import digest_of
from keyrun.remote.naming import identity_of


class Asked(NamedTuple):
    repo: str | None
    remotes: Sequence[str]
    token_class: TokenClass | None
    job: str | None
    scope: str | None = None
    replaces: str | None = None
    """The job's earlier session."""


class _Earned(NamedTuple):
    repository: str
    token_class: TokenClass
    scope: str
    name: str
    made_by: str
    parent: str | None = None
    proof: str | None = None


def open_session(hub: Hub, caller: Caller | None, credential: str, asked: Asked) -> Session:
    """What is asked for can only narrow what the identity has earned."""
    if (earlier := asked.replaces and WRITERS.find(hub.db, asked.replaces)) and earlier.state != "expired":
        raise unauthorized(f"its session {earlier.id} is {earlier.state}, and only one that has lapsed is replaced")
    if caller:
        earned = _of_caller(hub, caller, asked)
    elif given := writers.alive(hub.db, "hash", writers.hash_of(credential)):
        if given.kind != "for-jobs" and asked.token_class in (None, given.token_class):
            return _session(hub, given, None)
        label = f"{given.name} ({given.id})"
        # One token may serve all pull requests, which must not meet in an overlay.
        scope = given.scope if given.scope != given.id else _below(given.id, asked) if asked.scope else ""
        earned = _Earned(given.repository, given.token_class, scope, asked.job or given.name, label, given.id)
    else:
        earned = _of_forge(hub, credential, asked)
    if not (token_class := narrowed(earned.token_class, asked.token_class)):
        raise Forbidden(f"this identity is of the class {earned.token_class}, and cannot act as {asked.token_class}")
    with hub.db.transaction():
        if earned.proof and WRITERS.first(hub.db, "proof = ?", earned.proof):
            raise unauthorized("this OIDC token has been exchanged already")
        token, writer = writers.create(
            hub.db, earned.repository, token_class, "session", name=earned.name[:250], made_by=earned.made_by[:250],
            expires_at=time.time() + hub.cache.lease_s, scope=earned.scope, parent=earned.parent, proof=earned.proof,
        )  # fmt: skip
    return _session(hub, writer, token)


def _session(hub: Hub, writer: Writer, token: str | None) -> Session:
    site, grant = hub.cache, writer.grant
    reads = [space for space in grant.reads if space == grant.destination or space != grant.writes]
    return Session(
        writer.id, writer.repository, writer.token_class, token, [*reads, *grant.downloads], grant.writes is not None,
        site.quotas.max_entry(grant.writes) if grant.writes else 0, site.signer.public_key.hex(),
        hub.downloads.upstreams(writer), site.lease_s,
    )  # fmt: skip


def _of_caller(hub: Hub, caller: Caller, asked: Asked) -> _Earned:
    """A laptop or an agent. Only an admin, who could make such a token anyway, may ask to be protected."""
    caller.require("read", "use the cache")
    by_address = {identity_of(repo.url): repo.name for repo in visible(hub, caller)}
    name = asked.repo or next((by_address[remote] for remote in asked.remotes if remote in by_address), None)
    if not name and caller.repositories and len(caller.repositories) == 1:
        name = caller.repositories[0]
    if not name or not caller.sees(name) or not (caller.may("administer") or _has_a_cache(hub, caller, name)):
        name = find_repo(hub, caller, name).name
    token_class: TokenClass = "pull-request" if caller.may("run") else "fork"
    if asked.token_class == "protected" and caller.may("administer"):
        token_class = "protected"
    scope = _below(f"token {caller.id}", asked)
    return _Earned(name, token_class, scope, asked.job or caller.name, caller.label, caller.id)


def _below(scope: str, asked: Asked) -> str:
    return f"{scope} {asked.scope}" if asked.scope else scope


def _has_a_cache(hub: Hub, caller: Caller, name: str) -> bool:
    """Each name brings a quota, so it must be one that an admin has used."""
    is_named = name in hub.config.cache.repos or name in (caller.repositories or ())
    return is_named or bool(WRITERS.first(hub.db, "repository = ?", name))


def _of_forge(hub: Hub, token: str, asked: Asked) -> _Earned:
    issuer, slug = oidc.unverified(token)
    if not issuer:
        raise unauthorized("the token is unknown, revoked or expired" if token else "this needs a token")
    repos = [
        repo
        for repo in REPOS.select(hub.db, "is_active = 1 ORDER BY name")
        if issuer_for(hub, repo) == issuer
        and (repo.slug or (split_url(repo.url) or ("", ""))[1]).lower() == slug.lower()
    ]
    if not (repo := next((each for each in repos if each.name == asked.repo), repos[0] if repos else None)):
        raise unauthorized("no repository here takes OIDC tokens of that issuer and repository")
    claims = hub.issuers.verified(token, issuer, own_url_for(hub, repo.name))
    with hub.db.transaction():
        # A name that was given up can be taken by a stranger. The ID cannot.
        if hub.setting(setting := f"oidc-id {repo.name}") not in (None, claims["repository_id"]):
            raise unauthorized(f"{slug} is now another repository than it was; if that is right, remove and add it")
        hub.set_setting(setting, claims["repository_id"])
    branches = oidc.Branches(
        partial(policy.is_protected, repo),
        lambda branch: policy.lane_after_merge(repo, branch) == "release",
        partial(_is_members, hub, repo),
        _settings(hub, repo).prebuilds,
    )
    run = f"run {claims.get('run_id', '?')}.{claims.get('run_attempt', '1')}"
    name = f"{claims.get('workflow', '')} {run}: {claims['event_name']} on {claims['ref']}".strip()
    made_by, proof = f"{claims.get('actor', '?')} through OIDC", digest_of(f"{issuer} {claims['jti']}".encode())
    return _Earned(repo.name, oidc.class_of(claims, branches), claims["ref"], name, made_by, proof=proof)


def _settings(hub: Hub, repo: Repo) -> CachedRepository:
    return hub.config.cache.repos.get(repo.name, CachedRepository())


def issuer_for(hub: Hub, repo: Repo) -> str | None:
    of_forge = oidc.issuer_of(repo.api_url) if repo.forge == "github" and repo.api_url else None
    return _settings(hub, repo).oidc_issuer or of_forge


def _is_members(hub: Hub, repo: Repo, number: int) -> bool:
    """No claim says where a pull request comes from. In doubt it is a fork's."""
    with suppress(MachineError):
        forge = forge_of(hub, repo)
        pull = forge.pull_request(number) if forge else None
        return pull is not None and not pull.is_fork
    return False
