"""Repositories: first use, adding one, and its settings, secrets and approvals."""

from starlette.responses import RedirectResponse, Response

from keyrun.api.routes import admin
from keyrun.api.routing import OwnUrl, TheHub
from keyrun.ci import repositories, repository_setup, runs, secret_bindings
from keyrun.ci.values import AddedRepository, Policy
from keyrun.console.pages.lists import run_list
from keyrun.console.visit import Name, Pages, TheVisit

pages = Pages()

_RUNS = 10


@pages("GET /", "read")
def home(visit: TheVisit, hub: TheHub) -> Response:
    known = repositories.visible(hub, visit.caller)
    if known and all(repo.is_insights_only and repo.forge == "github" for repo in known):
        return visit.go_to("ci")
    return run_list(visit) if known else repository_list(visit, hub)


@pages("GET /repos", "read")
def repository_list(visit: TheVisit, hub: TheHub) -> Response:
    known = repositories.list_repos(hub, visit.caller).repositories
    latest = {
        each.name: next(iter(visit.records.runs(runs.Filter(each.name, None, each.default_branch), None, 1)), None)
        for each in known
    }
    return visit.page("repos", repositories=known, latest=latest)


@pages("GET /repo", "read")
def repository(visit: TheVisit, hub: TheHub, repo: Name) -> Response:
    return _repository(visit, hub, repo, None)


@pages("POST /add-repo", "administer", "add a repository")
def add(visit: TheVisit, hub: TheHub, own_url: OwnUrl) -> Response:
    with visit.keeping_the_form():
        guess = visit.form.get("url", "").strip().rstrip("/").removesuffix(".git").rstrip("/").rpartition("/")[2]
        named = {} if visit.form.get("name", "").strip() else {"name": guess.rpartition(":")[2]}
        added = admin.add_repository(hub, visit.caller, visit.entered(admin.NewRepository, (), **named), own_url)
        if added.is_insights_only:
            return visit.go_to("ci", repo=added.name)
        return _repository(visit, hub, added.name, added)
    return repository_list(visit, hub)


@pages("POST /set-repo", "administer", "change a repository's settings")
def configure(visit: TheVisit, hub: TheHub, repo: Name) -> Response:
    with visit.keeping_the_form():
        changes, now = (
            visit.entered(admin.RepositoryChanges, Policy._fields),
            repositories.find_repo(hub, visit.caller, repo),
        )
        # What is only shown as the default must go on following the default branch.
        shown = now.policy._replace(protected=_protected(now.policy, now.default_branch))._asdict()
        shown = {field: list(value) for field, value in shown.items()} | {"default_branch": now.default_branch}
        shown |= now.automation._asdict()
        if changed := {f: value for f, value in changes.model_dump(exclude_none=True).items() if value != shown.get(f)}:
            repository_setup.configure(hub, visit.caller, repo, changed)
        return visit.go_to("repo", repo=repo, saved=1)
    return repository(visit, hub, repo)


@pages("POST /remove-repo", "administer", "remove a repository")
def remove(visit: TheVisit, hub: TheHub, repo: Name) -> Response:
    repository_setup.remove(hub, visit.caller, repo)
    return visit.go_to("repos")


@pages("POST /set-secret", "administer", "set a secret")
def set_secret(visit: TheVisit, hub: TheHub, repo: Name) -> Response:
    with visit.keeping_the_form():
        # A browser sends each line ending as CRLF. As with `keyrun secret set`, the last is dropped.
        value = visit.form.get("value", "").replace("\r\n", "\n").removesuffix("\n")
        admin.set_secret(hub, visit.caller, repo, visit.entered(admin.NewSecret, value=value))
        return visit.go_to("repo", repo=repo, saved=1)
    return repository(visit, hub, repo)


@pages("POST /delete-secret", "administer", "delete a secret")
def delete_secret(visit: TheVisit, hub: TheHub, repo: Name, name: Name, task: Name, branch: Name) -> Response:
    secret_bindings.delete_secret(hub, visit.caller, repo, name, task, branch)
    return visit.go_to("repo", repo=repo, saved=1)


@pages("POST /github-app", "own", "set up a GitHub App")
def github_app(visit: TheVisit, hub: TheHub, own_url: OwnUrl) -> Response:
    with visit.keeping_the_form():
        link = admin.set_up_github_app(hub, visit.caller, visit.entered(admin.NewApp), own_url)
        return RedirectResponse(visit.root + link.url.removeprefix(f"{hub.url or own_url}/"), 303)
    return repository_list(visit, hub)


@pages("POST /runs/{run}/approve", "administer", "approve a change")
def approve(visit: TheVisit, hub: TheHub, run: Name) -> Response:
    runs.approve(hub, visit.caller, runs.Which(run=run))
    return visit.go_to(f"runs/{run}")


def _repository(visit: TheVisit, hub: TheHub, name: str, added: AddedRepository | None) -> Response:
    info = repositories.info(hub, repositories.find_repo(hub, visit.caller, name))
    bound = secret_bindings.list_secrets(hub, visit.caller, name).secrets if visit.caller.may("administer") else None
    return visit.page(
        "repo", repo=info, added=added, secrets=bound, runs=visit.records.runs(runs.Filter(name), None, _RUNS),
        protected=_protected(info.policy, info.default_branch),
    )  # fmt: skip


def _protected(policy: Policy, default_branch: str | None) -> tuple[str, ...]:
    return tuple(filter(None, [default_branch])) if policy.protected is None else policy.protected
