"""Services: started inside the task's sandbox, waited for, and ended with it."""

import math
import shlex
from collections.abc import Sequence

from keyrun.model.task import Service

# A service may put itself in the background and exit 0, as `pg_ctl start` does.
_AWAIT = """\
await() {
  local number=$1 seconds=$2 pid=$3 deadline=$((SECONDS + $2)) said=/tmp/.keyrun-ready; shift 3
  until "$@" >$said 2>&1 </dev/null; do
    if [ -n "$pid" ] && ! kill -0 "$pid" 2>/dev/null; then
      wait "$pid" || { echo "keyrun: service $number exited with status $? before it was ready" >&2; exit 1; }
      pid=
    fi
    if [ $SECONDS -gt $deadline ]; then
      echo "keyrun: service $number was not ready after ${seconds}s. Its check said: $(<$said)" >&2; exit 1
    fi
    sleep 0.05
  done
}
"""


def with_services(services: Sequence[Service], command: Sequence[str]) -> Sequence[str]:
    """Each service starts once the one before it is ready."""
    if not services:
        return command
    lines = [_AWAIT]
    for number, service in enumerate(services, 1):
        lines.append(f"(exec -- {shlex.join(service.command)}) &")
        if service.ready:
            lines.append(f"await {number} {math.ceil(service.timeout_ms / 1000)} $! {shlex.join(service.ready)}")
    # The command is not their parent, which could leave it waiting for them.
    lines.append('(exec -- "$@"); exit $?')
    return ("bash", "-c", "\n".join(lines), "keyrun", *command)
