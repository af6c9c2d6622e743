"""Gitea."""

from urllib.parse import quote

from keyrun.forge import fields
from keyrun.forge.api import Api
from keyrun.forge.catalog import Kind
from keyrun.forge.credentials import Token
from keyrun.forge.http import Answer
from keyrun.forge.protocol import PullRequest, Report
from keyrun.forge.pulls import Pull, Pulls, read_pull
from keyrun.forge.statuses import status_of
from keyrun.model.ids import GitId

_EVENTS = ["push", "delete", "pull_request", "pull_request_sync", "workflow_job"]
_READ = "read:repository"


class Gitea:
    def __init__(self, api_url: str, slug: str, token: str) -> None:
        self._token = token
        self.api = Api(api_url, Token(api_url, token))
        self._path = f"/repos/{slug}"
        self.pulls = GiteaPulls(self.api, slug)

    def git_credentials(self) -> tuple[str, str]:
        return "keyrun", self._token  # with a token, the name is ignored

    def open_pull_requests(self) -> list[PullRequest]:
        pulls = self.api.pages(f"{self._path}/pulls?state=open&sort=oldest&limit=50", _read_request, needs=_READ)
        return list({pull.number: pull for pull in pulls if pull}.values())

    def pull_request(self, number: int) -> PullRequest | None:
        return self.api.find(f"{self._path}/pulls/{number}", _read_request, needs=_READ)

    def post(self, commit: GitId, report: Report, earlier: str | None) -> str | None:
        needs = "write:repository, as a user who may push"
        self.api.write("POST", f"{self._path}/statuses/{commit}", status_of(report), needs=needs)
        return None

    def ensure_webhook(self, url: str, secret: str) -> None:
        path, needs = f"{self._path}/hooks", "write:repository, as an admin of the repository"
        hooks = self.api.numbered_pages(f"{path}?limit=50", _read_hook, needs=needs)
        # Editing a hook leaves its secret as it was. The new one is made first, so that no event is missed.
        config = {"url": url, "content_type": "json", "secret": secret}
        hook = {"type": "gitea", "active": True, "events": _EVENTS, "config": config}
        self.api.write("POST", path, hook, needs=needs)
        for number in {number for address, number in hooks if address == url}:
            self.api.write("DELETE", f"{path}/{number}", None, needs=needs)

    def close(self) -> None:
        self.api.close()


class GiteaPulls(Pulls):
    needs = "write:repository and write:issue, as a user who may push"

    def from_branch(self, branch: str, target: str) -> Pull | None:
        return self._find(f"/pulls/{quote(target, safe='')}/{quote(branch)}", read_pull)

    def merged_with(self, commit: GitId, target: str) -> Pull | None:
        return self._find(f"/commits/{commit}/pull", read_pull)

    def merge(self, number: int, head: GitId) -> None:
        way = self._find("", lambda body: fields.text(body, "default_merge_style"))
        wanted = {"Do": way if way in ("rebase", "rebase-merge", "squash", "fast-forward-only") else "merge"}
        self._api.write(
            "POST", f"{self._path}/pulls/{number}/merge", wanted | {"head_commit_id": head}, needs=self.needs
        )


def _read_request(body: object) -> PullRequest | None:
    if body is None or fields.required(body, "head.sha", str) == "":
        return None  # Gitea lists those whose commits it has lost, and one must not hide the rest
    # Whoever can read a repository can push to refs/for/BRANCH (AGit). That gives a pull request
    # from the repository itself, but from none of its branches, and it deserves no more trust than a fork.
    branch = fields.optional(body, "head.label", str)
    is_agit = not branch or fields.optional(body, "flow", int) == 1
    return PullRequest(
        fields.number(body, "number", bits=31),
        fields.required(body, "state", str) == "open",
        fields.commit(body, "head.sha"),
        fields.name(body, "head.label" if branch else "head.ref"),
        fields.name(body, "base.ref"),
        is_agit or fields.optional(body, "head.repo.id", int) != fields.number(body, "base.repo.id"),
        *fields.account(body, "user"),
    )


def _read_hook(body: object) -> tuple[str | None, int]:
    return fields.optional(body, "config.url", str), fields.number(body, "id")


def tells_version(answer: Answer) -> bool:
    """A bare 401 or 403 proves nothing, since any server behind a password gives one."""
    if answer.status == 200:
        return bool(answer.text("version"))
    return answer.status in (401, 403) and "only signed in user" in answer.text("message").lower()


KIND = Kind("Gitea", lambda site: f"{site}/api/v1", Gitea, lambda site: tells_version(site.probe("/api/v1/version")))
