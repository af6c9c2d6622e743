"""Which of a server's repositories a command is about."""

import os
import re
from contextlib import suppress

from keyrun.model.errors import UsageError
from keyrun.remote.client import Client
from keyrun.source.repository import Repository


def repository_name(client: Client, folder: str | None, given: str | None = None) -> str:
    """The one that is named, that a remote of this clone points at, or that is the only one."""
    if given := given or os.environ.get("KEYRUN_REPO"):
        return given
    known = {each["name"]: identity_of(each["url"]) for each in client.get("/repos")["repositories"]}
    if len(known) == 1:
        return str(next(iter(known)))
    for address in remote_addresses(folder) if folder else ():
        if name := next((name for name, identity in known.items() if identity == identity_of(address)), None):
            return str(name)
    hint = (
        f"Give --repo, or set KEYRUN_REPO. It has: {', '.join(known)}." if known else "Add one with `keyrun repo add`."
    )
    raise UsageError("unknown_repository", "it is not clear which of the server's repositories is meant", hint)


def remote_addresses(folder: str) -> list[str]:
    with suppress(UsageError):
        repository = Repository(folder)
        remotes = sorted((name != "remote.origin.url", url) for name, url in repository.config.items() if _is_url(name))
        return [*(url for _, url in remotes), repository.folder]
    return []


def _is_url(setting: str) -> bool:
    return setting.startswith("remote.") and setting.endswith(".url")


def identity_of(address: str) -> str:
    """The same for a repository's HTTP and SSH addresses."""
    place = re.sub(r"^(?:[a-z+]+://)?(?:[^/@]*@)?([^/:]*)(?::\d+(?=/))?[:/]", r"\1/", address)
    return re.sub(r"/*(\.git)?/*$", "", place).lower()
