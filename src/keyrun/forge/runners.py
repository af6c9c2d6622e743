"""Registering a repository's self-hosted runners, and the settings that decide who can reach them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from keyrun.forge import fields
from keyrun.forge.actions import ADMINISTRATION
from keyrun.forge.api import Api
from keyrun.forge.http import Refused

MANAGING = "Administration (write)"
_REPOSITORY_GROUP = 1


class Release(NamedTuple):
    system: str
    processor: str
    url: str
    file: str
    sha256: str | None
    token: str | None
    """An Enterprise Server's own downloads need it."""


class Registration(NamedTuple):
    id: int
    name: str
    configuration: str
    """A credential, good for one job."""


class PrivateForks(NamedTuple):
    may_run: bool
    need_approval: bool


class Runners:
    def __init__(self, api: Api, slug: str) -> None:
        self._api = api
        self._path = f"/repos/{slug}/actions"

    def releases(self) -> list[Release]:
        """The current ones."""
        return self._api.pages(f"{self._path}/runners/downloads", _release, needs=ADMINISTRATION)

    def register(self, name: str, labels: Sequence[str]) -> Registration:
        def read(body: object) -> Registration:
            return Registration(
                fields.number(body, "runner.id"), name, fields.required(body, "encoded_jit_config", str)
            )

        wanted = {"name": name, "runner_group_id": _REPOSITORY_GROUP, "labels": list(labels)}
        return self._api.create(f"{self._path}/runners/generate-jitconfig", wanted, read, needs=MANAGING)

    def deregister(self, runner: int) -> bool:
        """False if it has a job. GitHub itself forgets one whose job has ended."""
        try:
            self._api.write("DELETE", f"{self._path}/runners/{runner}", None, needs=MANAGING)
        except Refused as refusal:
            if refusal.status not in (404, 422):
                raise
            return refusal.status == 404
        return True

    def private_forks(self) -> PrivateForks:
        def read(body: object) -> PrivateForks:
            may_run = fields.required(body, "run_workflows_from_fork_pull_requests", bool)
            return PrivateForks(may_run, bool(fields.optional(body, "require_approval_for_fork_pr_workflows", bool)))

        return self._api.get(f"{self._path}/permissions/fork-pr-workflows-private-repos", read, needs=ADMINISTRATION)


def _release(body: object) -> Release:
    checksum = (fields.optional(body, "sha256_checksum", str) or "").lower()
    return Release(
        system=fields.text(body, "os"),
        processor=fields.text(body, "architecture"),
        url=fields.required(body, "download_url", str),
        file=fields.text(body, "filename"),
        sha256=checksum if re.fullmatch(r"[0-9a-f]{64}", checksum) else None,
        token=fields.optional(body, "temp_download_token", str),
    )
