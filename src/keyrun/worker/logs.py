"""The logs of servers and workers: one JSON object to a line, on standard error."""

import json
import logging
from datetime import UTC, datetime

from keyrun.model.observer import Observer

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class Logged(Observer):
    def warning(self, message: str) -> None:
        logging.getLogger(__name__).warning(message)

    def prepared(self, label: str) -> None:
        logging.getLogger(__name__).info(f"done {label}")


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"at": at, "level": record.levelname.lower(), "message": record.getMessage()}
        line |= {name: value for name, value in vars(record).items() if name not in _STANDARD}
        return json.dumps(
            line | ({"error": self.formatException(record.exc_info)} if record.exc_info else {}), default=str
        )


def log_as_json() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_AsJson())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("keyrun").setLevel(logging.INFO)
    # DBOS adds a handler of its own, unless it finds one.
    engine = logging.getLogger("dbos")
    engine.handlers, engine.propagate = [handler], False
