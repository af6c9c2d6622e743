"""GitHub and GitHub Enterprise Server."""

import re
from urllib.parse import quote

from keyrun.forge import fields
from keyrun.forge.actions import Actions
from keyrun.forge.api import Api
from keyrun.forge.catalog import Kind
from keyrun.forge.check_runs import CheckRuns
from keyrun.forge.credentials import Token
from keyrun.forge.github_app import App, Installation, api_url_of, is_hosted, quotas_of
from keyrun.forge.http import Connection
from keyrun.forge.protocol import PullRequest, Report
from keyrun.forge.pulls import Pull, Pulls, read_pull
from keyrun.forge.statuses import status_of
from keyrun.model.ids import GitId

MERGE_QUEUE = re.compile(r"gh-readonly-queue/(?P<target>.+)/pr-(?P<number>\d{1,10})-[0-9a-f]+")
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
        return list({pull.number: pull for pull in self.api.pages(path, _read_request, needs=_READ_PULLS)}.values())

    def pull_request(self, number: int) -> PullRequest | None:
        return self.api.find(f"{self._path}/pulls/{number}", _read_request, needs=_READ_PULLS)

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


class GitHubPulls(Pulls):
    needs = "Contents (write) and Pull requests (write)"

    def get(self, number: int) -> Pull | None:
        """From its version 2026-03-10, the API names the merge only among the events."""

        def read(body: object) -> GitId | None:
            return fields.commit(body, "commit_id") if fields.text(body, "event") == "merged" else None

        if not (pull := super().get(number)) or pull.state != "merged" or pull.merged_as:
            return pull
        merges = self._api.pages(f"{self._path}/issues/{number}/events?per_page=100", read, needs=self.needs)
        return pull._replace(merged_as=next(filter(None, merges), None))

    def from_branch(self, branch: str, target: str) -> Pull | None:
        head = quote(f"{self._slug.partition('/')[0]}:{branch}", safe="")
        listed = self._find(f"/pulls?state=all&head={head}", _read_pulls)
        return next((pull for pull in listed or () if pull.branch == branch), None)

    def merged_with(self, commit: GitId, target: str) -> Pull | None:
        listed = self._find(f"/commits/{commit}/pulls?per_page=100", _read_pulls) or []
        return next((pull for pull in listed if (pull.state, pull.target) == ("merged", target)), None)

    def merge(self, number: int, head: GitId) -> None:
        def allowed(body: object) -> str:
            flags = {"squash": "allow_squash_merge", "merge": "allow_merge_commit", "rebase": "allow_rebase_merge"}
            return next((way for way, flag in flags.items() if fields.optional(body, flag, bool)), "merge")

        wanted = {"sha": head, "merge_method": self._find("", allowed) or "merge"}
        self._api.write("PUT", f"{self._path}/pulls/{number}/merge", wanted, needs=self.needs)


def _read_pulls(body: object) -> list[Pull]:
    return [read_pull(each) for each in fields.required({"list": body}, "list", list)]


def _read_request(body: object) -> PullRequest:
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


def _is_at(site: Connection) -> bool:
    meta = site.probe("/api/v3/meta")
    # The header is there even when the server wants a sign-in.
    return "x-github-enterprise-version" in meta.headers or b'"verifiable_password_authentication"' in meta.data


KIND = Kind("GitHub", api_url_of, GitHub, _is_at, is_hosted, open_as_app=GitHub, merge_queue=MERGE_QUEUE)
