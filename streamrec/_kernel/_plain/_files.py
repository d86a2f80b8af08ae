"""Many small files at a time, in Python."""

from __future__ import annotations

import time
from collections.abc import Sequence


def read_files(paths: Sequence[bytes], sizes: Sequence[int], seconds: float) -> list[bytes]:
    deadline = time.monotonic() + seconds
    contents = []
    for path, size in zip(paths, sizes, strict=True):
        if time.monotonic() >= deadline:
            break
        try:
            with open(path, "rb") as file:
                content = file.read(size + 1)
        except OSError:
            break
        if len(content) != size:
            break
        contents.append(content)
    return contents
