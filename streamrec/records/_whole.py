"""The usual small file, which needs no `FrameReader`."""

from __future__ import annotations

import numpy as np

from streamrec import _kernel
from streamrec.records._bundle import Bundle, Position

_START = Position()


def whole_plain_file(content: bytes, verify: bool, max_record_size: int) -> Bundle | None:
    """The frames of a file, if it is nothing but good frames."""
    spans, stop, _ = _kernel.scan_frames(
        content, 0, len(content), verify=verify, max_record_size=max_record_size
    )
    if not 0 < stop == len(content):
        return None
    return Bundle(np.frombuffer(content, np.uint8), spans, 0, _START, Position(stop, len(spans)))
