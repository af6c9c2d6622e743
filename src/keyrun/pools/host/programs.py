"""Starting a system's runner for one job."""

from collections.abc import Mapping

from keyrun.forge.queues.catalog import Launch, Program, system_named
from keyrun.pools.host.tools import OWN, WORK
from keyrun.pools.messages import Order

_ONCE_ADMITTED = f". {OWN}/call.sh\ncall started || exit\n"


def program_for(order: Order, settings: Mapping[str, str], gate: str) -> Program:
    about = order.name, order.label, order.timeout_s, settings, gate
    return system_named(order.system).program(Launch(*about, OWN, WORK, f"{OWN}/job-started.sh", _ONCE_ADMITTED))
