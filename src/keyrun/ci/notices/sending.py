"""Sending a notice, until it is taken. A webhook may arrive twice, with one ID. A comment never does."""

import time

from keyrun.ci.forges import forge_of
from keyrun.ci.hub import Hub
from keyrun.ci.notices.rows import LISTENERS, NOTICES, SENDINGS, Notice, Sending
from keyrun.ci.rows import CHANGES
from keyrun.ci.signed_posts import post_signed
from keyrun.ci.sources import active_repo
from keyrun.ci.versions import current
from keyrun.forge.http import Refused
from keyrun.model.errors import MachineError

_TRIED_FOR_S = 24 * 3600


def send(hub: Hub, sending_id: str) -> None:
    sending = SENDINGS.get(hub.db, sending_id)
    if sending.state != "due":
        return
    notice = NOTICES.get(hub.db, sending.notice)
    SENDINGS.update(hub.db, sending.id, tries=sending.tries + 1)
    try:
        is_sent = _is_news(hub, notice) and (_post if sending.listener else _comment)(hub, notice, sending)
    except MachineError as error:
        is_over = isinstance(error, Refused) or time.time() > notice.created_at + _TRIED_FOR_S
        SENDINGS.update(
            hub.db, sending.id, state="failed" if is_over else "due", error=f"{error.message}. {error.hint}"
        )
        if not is_over:
            raise
    else:
        SENDINGS.update(hub.db, sending.id, state="sent" if is_sent else "dropped", error=None)


def _is_news(hub: Hub, notice: Notice) -> bool:
    """A re-check replaces a change too, and leaves its commit."""
    change = CHANGES.get(hub.db, notice.change) if notice.change else None
    return not change or getattr(current(hub, change.repository, change.ref), "commit_id", None) == change.commit_id


def _post(hub: Hub, notice: Notice, sending: Sending) -> bool:
    listener = LISTENERS.first(hub.db, "repository = ? AND name = ?", notice.repository, sending.listener)
    if not (listener and listener.url and listener.secret):
        return False
    url, secret = (
        hub.vault.open(each, "listener", notice.repository, listener.name) for each in (listener.url, listener.secret)
    )
    body = {"notice": notice.id, "event": notice.event, "repo": notice.repository, "recipient": notice.recipient}
    about = {"pull_request": notice.pull_request, "text": f"{notice.text} {notice.url}", "url": notice.url}
    if problem := post_signed(url, secret, notice.event, (notice.data or {}) | body | about):
        raise MachineError(
            "listener_unreachable", f'"{listener.name}" did not take it: {problem}', "Check its address."
        )
    return True


def _comment(hub: Hub, notice: Notice, sending: Sending) -> bool:
    repo = active_repo(hub, notice.repository)
    if not (repo and (forge := forge_of(hub, repo)) and notice.pull_request):
        return False
    marker = f"<!-- keyrun {notice.id} -->"
    if not sending.tries or marker not in forge.pulls.comments_begin(notice.pull_request):
        heading = " ".join(filter(None, [sending.mention, notice.text, f"[Details]({notice.url})"]))
        forge.pulls.comment(notice.pull_request, f"{marker}\n\n{heading}\n\n{notice.details}")
    return True
