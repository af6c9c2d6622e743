"""Opening, merging and commenting on pull requests. These calls are alike on GitHub, Gitea and Forgejo."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from keyrun.forge import fields, texts
from keyrun.forge.api import Api
from keyrun.forge.http import Refused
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
        return self._find(f"/pulls/{number}", read_pull)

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
        return self._api.create(f"{self._path}/pulls", wanted, read_pull, needs=self.needs)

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


def read_pull(body: object) -> Pull:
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
