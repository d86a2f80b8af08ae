"""One file of a listing."""

from __future__ import annotations

import os
from typing import NamedTuple

Samples = tuple[tuple[int, bytes], ...]  # Offsets in a file, and the bytes that stand there.


class Entry(NamedTuple):
    """A file as it was when listed. `size` is a hint: the data ends where a read says so."""

    path: str  # To show: a local path, a URL without secrets, or a label such as "<stdin>".
    name: str  # Unique in its listing and relative to the source's root: the cursor's key.
    size: int | None = None
    version: str = ""  # Changes when the content may have.
    inode: int | None = None
    mtime: float | None = None
    replayable: bool = True  # It can be opened again.
    location: str | None = None  # What `_blocking` accepts. None for pipes and objects in memory.
    handle: object = None  # What `open_input` reads where there is no location.
    device: int | None = None  # Of a file at a path.
    # Set for a file that is opened many times and read in parts, which must all be of the listed content.
    # A URL needs no samples for that, since its version tells.
    pinned_by: Samples | None = None
    records: int | None = None  # How many it must have, where a dataset knows that.

    def __repr__(self) -> str:  # The location may hold a signature, and the handle a gigabyte.
        return f"Entry(path={self.path!r}, name={self.name!r}, size={self.size}, version={self.version!r})"


def local_version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def changed_at(entry: Entry) -> float:
    """When the file got its content and its name. Copying tools set the mtime back, but cannot the ctime."""
    ctime = 0 if entry.device is None else int(entry.version.split("-")[-2]) / 1e9
    return max(entry.mtime or 0, ctime)


def local_entry(path: str, name: str, status: os.stat_result) -> Entry:
    return Entry(
        path,
        name,
        status.st_size,
        local_version(status),
        status.st_ino,
        status.st_mtime,
        True,
        path,
        None,
        status.st_dev,
    )
