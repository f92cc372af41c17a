"""Log set-up: one line per record, as text or JSON."""

import logging
from datetime import UTC, datetime
from pathlib import Path

import msgspec

TRACE = 5
LEVELS = ("TRACE", "DEBUG", "INFO", "WARNING", "ERROR")


class JsonFormatter(logging.Formatter):
    """Adds the keys of a record's `fields`, given as `extra`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(line).decode()


def configure_logging(level: str, *, as_json: bool = False, path: Path | None = None) -> None:
    logging.addLevelName(TRACE, "TRACE")
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if path:
        handlers.append(logging.FileHandler(path, encoding="utf-8"))
    if as_json:
        for handler in handlers:
            handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=handlers, format="%(asctime)s %(levelname)-7s %(message)s")
    # Libraries stay at WARNING: their detail would bury ours.
    logging.getLogger("ovserve").setLevel(level)
