"""`keyrun notify`."""

import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from keyrun.auth.audit_log import note
from keyrun.auth.roles import Caller
from keyrun.ci.hub import Hub
from keyrun.ci.notices.rows import LISTENERS, NOTICES, SENDINGS, Listener, Notice
from keyrun.ci.notices.values import AddedListener, ListenerInfo, NoticeInfo, Notices, SendingInfo
from keyrun.ci.repositories import find_repo
from keyrun.model.errors import UsageError
from keyrun.model.times import timestamp

_FORGET = "DELETE FROM listeners WHERE repository = ? AND name = ? RETURNING 1"


def add(
    hub: Hub,
    caller: Caller,
    repo_name: str | None,
    name: str,
    url: str | None,
    agents: Sequence[str],
    mention: str | None,
) -> AddedListener:
    repo, secret = find_repo(hub, caller, repo_name), secrets.token_hex(32) if url else None
    if not (url or mention) or (mention and not agents):
        hint = "Give a URL, or for an agent that reads comments, --agent ACCOUNT with --mention TEXT."
        raise UsageError("usage", "this would tell nobody", hint)
    sealed = (each and hub.vault.seal(each, "listener", repo.name, name) for each in (url, secret))
    listener = Listener(repo.name, name, tuple(agents), mention, *sealed)
    with hub.db.transaction():
        hub.db.value(_FORGET, repo.name, name)
        LISTENERS.insert(hub.db, listener)
        note(hub.db, caller, "notify.add", name, repo.name)
    return AddedListener(name, secret)


def remove(hub: Hub, caller: Caller, repo_name: str | None, name: str) -> None:
    repo = find_repo(hub, caller, repo_name)
    with hub.db.transaction():
        if not hub.db.value(_FORGET, repo.name, name):
            raise UsageError("unknown_listener", f'{repo.name} has no listener "{name}"', "See `keyrun notify list`.")
        note(hub.db, caller, "notify.remove", name, repo.name)


def show(hub: Hub, caller: Caller, repo_name: str | None, limit: int) -> Notices:
    name = find_repo(hub, caller, repo_name).name
    listeners = LISTENERS.select(hub.db, "repository = ? ORDER BY name", name)
    notices = NOTICES.select(hub.db, "repository = ? ORDER BY number DESC LIMIT ?", name, limit)
    return Notices([_listener(hub, each) for each in listeners], [_notice(hub, each) for each in notices])


def _listener(hub: Hub, each: Listener) -> ListenerInfo:
    """An address may hold a secret in its path."""
    url = each.url and hub.vault.open(each.url, "listener", each.repository, each.name)
    return ListenerInfo(each.name, url and urlsplit(url).netloc.rpartition("@")[2], list(each.agents), each.mention)


def _notice(hub: Hub, each: Notice) -> NoticeInfo:
    sendings = [
        SendingInfo(s.listener, s.state, s.tries, s.error)
        for s in SENDINGS.select(hub.db, "notice = ? ORDER BY id", each.id)
    ]
    return NoticeInfo(
        each.id,
        each.event,
        each.recipient,
        each.pull_request,
        each.text,
        each.url,
        timestamp(each.created_at),
        sendings,
    )
