"""Services: started inside the task's sandbox, waited for, and ended with it."""

import math
import shlex
from collections.abc import Sequence

from keyrun.model.task import Service

# A service may put itself in the background and exit 0, as `pg_ctl start` does.
_FUNCTIONS = """\
serve() {
  local number=$1; shift
  (exec -- "$@") || { local status=$?; echo "keyrun: service $number exited with status $status" >&2; exit $status; }
}
await() {
  local number=$1 seconds=$2 service=$3 deadline=$((SECONDS + $2)) said=/tmp/.keyrun-ready check= last; shift 3
  while true; do
    if [ -z "$check" ] || ! kill -0 $check 2>/dev/null; then
      [ -n "$check" ] && wait $check && return
      [ -n "$check" ] && last=$(<$said)
      (exec -- "$@") >$said 2>&1 & check=$!
    fi
    if [ -n "$service" ] && ! kill -0 $service 2>/dev/null; then
      wait $service || exit 1
      service=
    fi
    if [ $SECONDS -gt $deadline ]; then
      echo "keyrun: service $number was not ready after ${seconds}s. Its check said: ${last-nothing}" >&2; exit 1
    fi
    sleep 0.05
  done
}
"""


def with_services(services: Sequence[Service], command: Sequence[str]) -> Sequence[str]:
    """Each service starts once the one before it is ready."""
    if not services:
        return command
    lines = [_FUNCTIONS]
    for number, service in enumerate(services, 1):
        lines.append(f"serve {number} {shlex.join(service.command)} &")
        if service.ready:
            lines.append(f"await {number} {math.ceil(service.timeout_ms / 1000)} $! {shlex.join(service.ready)}")
    # The command is not their parent, which could leave it waiting for them.
    lines.append('(exec -- "$@"); exit $?')
    return ("bash", "-c", "\n".join(lines), "keyrun", *command)
