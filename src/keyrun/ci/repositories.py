"""Finding the repositories that a caller may see, and describing them."""

from urllib.parse import urlsplit

from keyrun.auth.roles import Caller
from keyrun.ci.hub import Hub
from keyrun.ci.policy import is_protected
from keyrun.ci.rows import EXTERNAL_CHECKS, REPOS, RUNS, Repo, RunRow
from keyrun.ci.sources import active_repo
from keyrun.ci.values import (
    ExternalCheck,
    Repositories,
    RepositoryInfo,
)
from keyrun.ci.versions import current
from keyrun.model.errors import UsageError, did_you_mean
from keyrun.model.times import timestamp


def visible(hub: Hub, caller: Caller) -> list[Repo]:
    return [repo for repo in REPOS.select(hub.db, "is_active = 1 ORDER BY name") if caller.sees(repo.name)]


def find_repo(hub: Hub, caller: Caller, name: str | None) -> Repo:
    """With no name, the only one. One that the caller may not see does not exist."""
    if name and caller.sees(name) and (repo := active_repo(hub, name)):
        return repo
    known = visible(hub, caller)
    if not name and len(known) == 1:
        return known[0]
    hint = did_you_mean(name or "", [repo.name for repo in known], "`keyrun repo list` shows them.")
    raise UsageError("unknown_repository", f'there is no repository "{name}"' if name else "name a repository", hint)


def names_meant(hub: Hub, caller: Caller, name: str | None) -> list[str]:
    """With no name, all that the caller sees."""
    return [find_repo(hub, caller, name).name] if name else [repo.name for repo in visible(hub, caller)]


def list_repos(hub: Hub, caller: Caller) -> Repositories:
    return Repositories([info(hub, repo) for repo in visible(hub, caller)])


def info(hub: Hub, repo: Repo) -> RepositoryInfo:
    rows = EXTERNAL_CHECKS.select(hub.db, "repository = ? ORDER BY name", repo.name)
    # An address may hold a secret in its path.
    checks = [ExternalCheck(c.name, urlsplit(c.url).netloc.rpartition("@")[2], *c[4:]) for c in rows]
    synced_at = timestamp(repo.synced_at) if repo.synced_at else None
    own = repo.name, repo.url, repo.forge, repo.default_branch, repo.policy
    state = synced_at, repo.error, repo.hits_rerun, repo.wrong_hits, _notes(hub, repo)
    return RepositoryInfo(*own, checks, *state, is_insights_only=repo.is_insights_only, automation=repo.automation)


def _notes(hub: Hub, repo: Repo) -> list[str]:
    if repo.is_insights_only:
        what = (
            "its GitHub Actions are read, and pools can serve it" if repo.forge == "github" else "only pools serve it"
        )
        return [f"{what}; to run its tasks too, remove it and add it again"]
    if repo.default_branch is None:
        return ["it has no default branch yet; the first that it gets will be taken"]
    if not is_protected(repo, repo.default_branch):
        return [f"its default branch, {repo.default_branch}, is not protected, so no post_merge check runs on it"]
    head = current(hub, repo.name, f"refs/heads/{repo.default_branch}")
    if head and head.is_prepared and not RUNS.first(hub.db, "change = ?", head.id):
        return [f'nothing runs on {head.branch}: add check("merged", tasks = tasks(), post_merge = True)']
    return []


def run_page(hub: Hub, run: RunRow) -> str:
    return f"{own_url_for(hub, run.repository)}/runs/{run.id}"


def own_url_for(hub: Hub, repository: str) -> str:
    """With no `public_url`, the address by which the repository was added, like its webhook's."""
    return str(hub.url or hub.setting(f"own-url {repository}") or hub.home.url)
