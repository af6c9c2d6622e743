"""GitHub and GitHub Enterprise Server."""

from keyrun.forge import fields
from keyrun.forge.actions import Actions
from keyrun.forge.check_runs import CheckRuns
from keyrun.forge.github_app import App, Installation, quotas_of
from keyrun.forge.http import Api, Token
from keyrun.forge.protocol import PullRequest, Report
from keyrun.forge.pulls import GitHubPulls
from keyrun.forge.statuses import status_of
from keyrun.model.ids import GitId

_EVENTS = ["push", "pull_request", "merge_group", "workflow_job"]
_READ_PULLS = "Pull requests (read)"


class GitHub:
    def __init__(self, api_url: str, slug: str, access: App | str) -> None:
        self._installation = None if isinstance(access, str) else Installation(access, slug)
        self._credentials = self._installation or Token(api_url, str(access), quotas_of(api_url))
        self.api = Api(api_url, self._credentials)
        self._check_runs = None if isinstance(access, str) else CheckRuns(self.api, slug, access.app_id)
        self._path = f"/repos/{slug}"
        self.actions = Actions(self.api, api_url, slug)
        self.pulls = GitHubPulls(self.api, slug)

    def git_credentials(self) -> tuple[str, str]:
        return "x-access-token", self._credentials.current().token or ""

    def open_pull_requests(self) -> list[PullRequest]:
        # Oldest first, so that a new pull request changes only the last page's ETag.
        path = f"{self._path}/pulls?state=open&sort=created&direction=asc&per_page=100"
        return list({pull.number: pull for pull in self.api.pages(path, _read_pull, needs=_READ_PULLS)}.values())

    def pull_request(self, number: int) -> PullRequest | None:
        return self.api.find(f"{self._path}/pulls/{number}", _read_pull, needs=_READ_PULLS)

    def post(self, commit: GitId, report: Report, earlier: str | None) -> str | None:
        if self._check_runs:
            return self._check_runs.post(commit, report, earlier)
        self.api.write("POST", f"{self._path}/statuses/{commit}", status_of(report), needs="Commit statuses (write)")
        return None

    def ensure_webhook(self, url: str, secret: str) -> None:
        if self._installation:
            return
        path, needs = f"{self._path}/hooks", "Webhooks (write), as an admin of the repository"
        config = {"url": url, "content_type": "json", "secret": secret, "insecure_ssl": "0"}
        hook = {"active": True, "events": _EVENTS, "config": config}
        if number := dict(self.api.pages(f"{path}?per_page=100", _read_hook, needs=needs)).get(url):
            self.api.write("PATCH", f"{path}/{number}", hook, needs=needs)
        else:
            self.api.write("POST", path, {"name": "web", **hook}, needs=needs)

    def close(self) -> None:
        self.api.close()
        if self._installation:
            self._installation.close()


def _read_pull(body: object) -> PullRequest:
    # The repository's own "fork" flag would not do: the one that we test may itself be a fork.
    is_fork = fields.optional(body, "head.repo.id", int) != fields.number(body, "base.repo.id")
    return PullRequest(
        fields.number(body, "number", bits=31),
        fields.required(body, "state", str) == "open",
        fields.commit(body, "head.sha"),
        fields.name(body, "head.ref"),
        fields.name(body, "base.ref"),
        is_fork,
        *fields.account(body, "user"),
    )


def _read_hook(body: object) -> tuple[str | None, int]:
    return fields.optional(body, "config.url", str), fields.number(body, "id")
