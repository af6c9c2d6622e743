"""A secret for a running job, in exchange for its OIDC token."""

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller, Forbidden
from keyrun.auth.secrets import Binding
from keyrun.ci import policy
from keyrun.ci.cache_sessions import issuer_for
from keyrun.ci.hub import Hub
from keyrun.ci.repositories import own_url_for
from keyrun.model.errors import UsageError
from keyrun.pools.hosts import runner_of
from keyrun.pools.messages import Secret
from keyrun.pools.rows import JOBS, POOLS
from keyrun.pools.sources import require_connected

_EVENTS = ("push", "schedule", "workflow_dispatch")


def secret_for(hub: Hub, caller: Caller, runner_id: str, name: str, token: str) -> Secret:
    """The host alone cannot get one, and neither can a token that has left its job."""
    runner = runner_of(hub, caller, runner_id)
    if runner.state != "running" or not runner.job:
        raise Forbidden("this runner has no job", "Ask from a step.")
    job, link = JOBS.get(hub.db, runner.job), require_connected(hub, runner.repository)
    repo, cause, pool = link.repo, job.cause, POOLS.find(hub.db, job.pool)
    is_protected = cause.ref == f"refs/heads/{cause.branch}" and policy.is_protected(repo, cause.branch)
    if not (pool and pool.settings.is_trusted and is_protected and cause.event in _EVENTS and not cause.is_fork):
        hint = "It must be started by a push, a schedule or by hand."
        raise Forbidden("secrets go only to jobs of protected branches, on a trusted pool", hint)
    if link.source.system != "github" or not (issuer := issuer_for(hub, repo)):
        raise Forbidden("secrets go only to GitHub's jobs", "Use the system's own secrets.")
    claims = hub.issuers.verified(token, issuer, own_url_for(hub, repo.name))
    said = claims["repository"].lower(), claims.get("run_id"), claims["ref"], claims["event_name"]
    if said != (link.source.project.lower(), job.run, cause.ref, cause.event):
        raise Forbidden("the OIDC token is another run's", "Let `keyrun-secret` get it.")
    binding = Binding(repo.name, name, job.workflow, cause.branch, policy.lane_after_merge(repo, cause.branch))
    if (value := hub.secrets.value_for(binding)) is None:
        hint = f"Set it with `keyrun secret set NAME --task {job.workflow}`."
        raise UsageError("unknown_secret", f'no secret "{name}" is bound to {job.workflow} on {cause.branch}', hint)
    note(hub.db, caller, "secret.read", f"{name} for {job.id}", repo.name)
    return Secret(value)
