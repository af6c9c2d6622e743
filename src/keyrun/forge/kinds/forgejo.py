"""Forgejo, which has Gitea's API."""

from keyrun.forge.http import Connection
from keyrun.forge.kinds import gitea


def _is_at(site: Connection) -> bool:
    return gitea.KIND.is_at(site) and gitea.tells_version(site.probe("/api/forgejo/v1/version"))


KIND = gitea.KIND._replace(title="Forgejo", is_at=_is_at)
