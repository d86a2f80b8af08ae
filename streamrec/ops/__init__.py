"""TensorFlow's op history: read it, and check ops against it with TensorFlow's compatibility rules."""

from streamrec.ops._check import HistoryReport, check_history
from streamrec.ops._describe import describe_changes, summarize
from streamrec.ops._history import read_history, read_ops
from streamrec.ops._rules import IncompatibleOpError, check_compatible

__all__ = [
    "HistoryReport",
    "IncompatibleOpError",
    "check_compatible",
    "check_history",
    "describe_changes",
    "read_history",
    "read_ops",
    "summarize",
]
