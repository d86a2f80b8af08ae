"""Reading a model file whole, within a limit that the caller can raise, and naming one of another kind."""

from __future__ import annotations

from streamrec._errors import LimitError
from streamrec.storage import _blocking
from streamrec.storage._urls import Location

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the real file",
    b"\x89HDF": "an HDF5 file, as Keras writes",
    b"PK\x03\x04": "a zip archive, as Keras and PyTorch write",
}


def other_format(head: bytes) -> str | None:
    """What a file is, if it is one that people often take for a checkpoint or a graph."""
    return next((name for start, name in _OTHER_FORMATS.items() if head.startswith(start)), None)


def read_whole(location: Location, max_file_size: int) -> bytes:
    try:
        return _blocking.read_bytes(location, max_file_size)
    except LimitError:
        raise too_large(_blocking.display(location), max_file_size) from None


def too_large(path: str, limit: int) -> LimitError:
    reason = f"the content is larger than the limit of {limit} bytes; max_file_size raises it"
    return LimitError(reason, limit=limit, option="max_file_size", path=path)
