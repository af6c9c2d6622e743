"""Who gets a notice, and in which way."""

import logging
import re
import time
from collections.abc import Collection

from keyrun.ci.hub import Hub
from keyrun.ci.notices.rows import LISTENERS, NOTICES, SENDINGS, Notice, Sending
from keyrun.ci.rows import REPOS, new_id

_ACCOUNT = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")

_log = logging.getLogger(__name__)


def tell(hub: Hub, notice: Notice, also_known_as: Collection[str] = ()) -> None:
    """In a transaction. The team hears only of what has no recipient, or cannot reach theirs."""
    if NOTICES.first(hub.db, "repository = ? AND key = ?", notice.repository, notice.key):
        return
    NOTICES.insert(hub.db, notice := notice._replace(id=new_id("m"), created_at=time.time()))
    repo, listeners = (
        REPOS.get(hub.db, notice.repository),
        LISTENERS.select(hub.db, "repository = ? ORDER BY name", notice.repository),
    )
    names = {name.casefold() for name in (notice.recipient, *also_known_as) if name}
    own = [each for each in listeners if not names.isdisjoint(map(str.casefold, each.agents))]
    ways: list[tuple[str | None, str | None]] = [(each.name, None) for each in own if each.url]
    mention = next((each.mention for each in own if each.mention), None)
    if notice.pull_request and (mention or (repo.automation.comments and not ways)):
        ways.append((None, mention or (f"@{notice.recipient}" if _ACCOUNT.fullmatch(notice.recipient or "") else None)))
    if not notice.recipient or (not ways and notice.event != "check_failed"):
        ways += [(each.name, None) for each in listeners if not each.agents]
        _log.warning(notice.text, extra={"notice": notice.id, "url": notice.url})
    for way in ways:
        SENDINGS.insert(hub.db, sending := Sending(new_id("s"), notice.id, *way))
        hub.wakes.wake("notice", sending.id)
