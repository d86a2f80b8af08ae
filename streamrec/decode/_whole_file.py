"""Reading a file that is one message, within a limit that the caller can raise."""

from __future__ import annotations

from streamrec._errors import LimitError
from streamrec.storage import _blocking
from streamrec.storage._urls import Location


def read_whole(location: Location, max_file_size: int) -> bytes:
    try:
        return _blocking.read_bytes(location, max_file_size)
    except LimitError:
        raise too_large(_blocking.display(location), max_file_size) from None


def too_large(path: str, limit: int) -> LimitError:
    reason = f"the content is larger than the limit of {limit} bytes; max_file_size raises it"
    return LimitError(reason, limit=limit, option="max_file_size", path=path)
