"""Built-in sinks. Each writes `part-*` files and a commit log, and gets every record exactly once."""

from streamrec.commit._commit_log_reader import committed_parts, dead_letters, stored_cursor
from streamrec.commit._dead_letters import DeadLetter
from streamrec.sinks._delta import Delta
from streamrec.sinks._parquet import Parquet, arrow_schema
from streamrec.sinks._safetensors import Safetensors
from streamrec.sinks._safetensors_layout import read_safetensors
from streamrec.sinks._status import FileStatus, Reason, Status, status
from streamrec.sinks._tfrecord import TFRecord

__all__ = [
    "DeadLetter", "Delta", "FileStatus", "Parquet", "Reason", "Safetensors", "Status", "TFRecord",
    "arrow_schema", "committed_parts", "dead_letters", "read_safetensors", "status", "stored_cursor",
]  # fmt: skip
