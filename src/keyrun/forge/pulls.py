"""Opening, merging and commenting on pull requests. GitHub, Gitea and Forgejo differ in three calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import quote

from keyrun.forge import fields, texts
from keyrun.forge.http import Api, Refused
from keyrun.model.ids import GitId

T = TypeVar("T")

_MAX_TITLE, _MAX_BODY = 250, 60_000


class Pull(NamedTuple):
    number: int
    state: Literal["open", "merged", "closed"]
    title: str
    url: str
    branch: str
    target: str
    author: str
    author_is_bot: bool
    merged_as: GitId | None


class Pulls(ABC):
    needs: str

    def __init__(self, api: Api, slug: str) -> None:
        self._api, self._slug, self._path = api, slug, f"/repos/{slug}"

    def get(self, number: int) -> Pull | None:
        return self._find(f"/pulls/{number}", _read_pull)

    @abstractmethod
    def from_branch(self, branch: str, target: str) -> Pull | None:
        """In any state."""

    @abstractmethod
    def merged_with(self, commit: GitId, target: str) -> Pull | None:
        """The one that brought this commit to the target."""

    @abstractmethod
    def merge(self, number: int, head: GitId) -> None:
        """It is refused if the pull request has another head, or may not be merged."""

    def open(self, branch: str, target: str, title: str, body: str) -> Pull:
        wanted = {
            "head": branch,
            "base": target,
            "title": texts.line(title, _MAX_TITLE),
            "body": texts.block(body, _MAX_BODY),
        }
        return self._api.create(f"{self._path}/pulls", wanted, _read_pull, needs=self.needs)

    def close(self, number: int) -> None:
        self._api.write("PATCH", f"{self._path}/pulls/{number}", {"state": "closed"}, needs=self.needs)

    def comment(self, number: int, body: str) -> None:
        said = {"body": texts.block(body, _MAX_BODY)}
        self._api.write("POST", f"{self._path}/issues/{number}/comments", said, needs=self.needs)

    def comments_begin(self, number: int) -> list[str]:
        """The first line of each."""

        def read(body: object) -> str:
            return (fields.optional(body, "body", str) or "")[:200].partition("\n")[0].strip()

        return self._api.pages(f"{self._path}/issues/{number}/comments?per_page=100", read, needs=self.needs)

    def _find(self, path: str, read: Callable[[object], T]) -> T | None:
        """Never remembered, since others read these paths in their own way."""
        try:
            found = self._api.if_changed(self._path + path, "", read, needs=self.needs)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None
        return found[0] if found else None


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


class GiteaPulls(Pulls):
    needs = "write:repository and write:issue, as a user who may push"

    def from_branch(self, branch: str, target: str) -> Pull | None:
        return self._find(f"/pulls/{quote(target, safe='')}/{quote(branch)}", _read_pull)

    def merged_with(self, commit: GitId, target: str) -> Pull | None:
        return self._find(f"/commits/{commit}/pull", _read_pull)

    def merge(self, number: int, head: GitId) -> None:
        way = self._find("", lambda body: fields.text(body, "default_merge_style"))
        wanted = {"Do": way if way in ("rebase", "rebase-merge", "squash", "fast-forward-only") else "merge"}
        self._api.write(
            "POST", f"{self._path}/pulls/{number}/merge", wanted | {"head_commit_id": head}, needs=self.needs
        )


def _read_pulls(body: object) -> list[Pull]:
    return [_read_pull(each) for each in fields.required({"list": body}, "list", list)]


def _read_pull(body: object) -> Pull:
    is_merged, is_open = bool(fields.optional(body, "merged_at", str)), fields.text(body, "state") == "open"
    # Once the branch is deleted, only Gitea's label still names it.
    branch, url = fields.text(body, "head.ref"), fields.text(body, "html_url")
    return Pull(
        fields.number(body, "number", bits=31),
        "merged" if is_merged else "open" if is_open else "closed",
        fields.text(body, "title"),
        url if url.startswith(("https://", "http://")) else "",
        fields.text(body, "head.label") if branch.startswith("refs/pull/") else branch,
        fields.text(body, "base.ref"),
        *fields.account(body, "user"),
        fields.commit(body, "merge_commit_sha") if is_merged and fields.text(body, "merge_commit_sha") else None,
    )
