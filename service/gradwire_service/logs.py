"""Logs, as one JSON object a line. They hold no keys, bodies or tensor data."""

import json
import logging
import traceback
from datetime import UTC, datetime
from typing import Any

log = logging.getLogger("gradwire")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):  # Its text may quote a caller's data.
            entry["exception"] = type(error).__name__
            entry["traceback"] = [
                f"{one.filename}:{one.lineno}" for one in traceback.extract_tb(error.__traceback__)
            ]
        return json.dumps(entry)


def set_up(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(logging.DEBUG if level == "requests" else logging.INFO)
