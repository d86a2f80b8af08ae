"""Log lines on stderr, plain or JSON, that name their pipeline."""

from __future__ import annotations

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from streamrec._errors import printable
from streamrec.daemon._variables import hide

current_pipeline: ContextVar[str | None] = ContextVar("current_pipeline", default=None)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "pipeline": current_pipeline.get(),
            "message": hide(record.getMessage()),
        }
        trace = hide(self.formatException(record.exc_info)) if record.exc_info else ""
        if self._as_json:
            return json.dumps({**fields, "traceback": trace} if trace else fields)
        if fields["pipeline"]:
            fields["pipeline"] = f"[{fields['pipeline']}]"
        # Indented, so that no line of an error's text can pass for a log entry.
        lines = [" ".join(filter(None, fields.values())), *(f"    {line}" for line in trace.splitlines())]
        return "\n".join(map(printable, lines))


def set_up_logs(log_format: str, level: str) -> None:
    """For the whole process, so that the lines of a user's sink and warnings have the same form."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format == "json"))
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    # At any level: that a destination is new may be the only sign of a missing mount.
    logging.getLogger("streamrec.destinations").setLevel(logging.INFO)
    logging.captureWarnings(True)
