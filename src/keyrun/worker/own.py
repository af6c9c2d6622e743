"""The worker that `keyrun serve` starts for itself. It reads its instructions from the server, and dies with it."""

import json
import os
import sys
import threading

from keyrun.remote.client import Client
from keyrun.store.settings import read_settings
from keyrun.worker.loop import Options, work


def _die_with_the_server() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main() -> int:
    url, token, home, options = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_die_with_the_server, daemon=True).start()
    return work(Client(url, token, is_direct=True), read_settings()._replace(home=home), Options(*options))


if __name__ == "__main__":
    sys.exit(main())
