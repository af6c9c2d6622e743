"""The worker that `keyrun serve` starts for itself. It reads its instructions from the server, and dies with it."""

import json
import logging
import os
import sys
import threading

from keyrun.model.errors import KeyrunError
from keyrun.remote.client import Client
from keyrun.store.settings import read_settings
from keyrun.worker.logs import log_as_json
from keyrun.worker.loop import Options, Worker


def _die_with_the_server() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main() -> int:
    log_as_json()
    url, token, home, options = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_die_with_the_server, daemon=True).start()
    try:
        Worker(Client(url, token, is_direct=True), read_settings()._replace(home=home), Options(*options)).run()
    except KeyrunError as error:
        logging.error(f"the server's own worker has stopped: {error.message}", extra={"hint": error.hint})
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
