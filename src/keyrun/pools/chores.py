"""All that a server does for its pools unasked."""

from keyrun.ci.durable import Chore
from keyrun.ci.hub import Hub
from keyrun.ci.wakes import Kind
from keyrun.pools import following, incidents, tidying, watchdog
from keyrun.pools.rows import SOURCES

CHORES: dict[Kind, Chore] = {
    "pool_poll": Chore("sources", following.poll),
    "pool_run": Chore("sources", following.look_at_run),
    "pool_tidy": Chore("reports", tidying.tidy),
    "pool_watch": Chore("timers", watchdog.watch),
    "pool_alert": Chore("reports", incidents.alert),
}


def start(hub: Hub) -> None:
    with hub.db.transaction():
        for source in SOURCES.select(hub.db):
            hub.wakes.wake("pool_poll", source.repository)
            hub.wakes.wake("pool_watch")
