"""The one interface over every kind of storage: disks, buckets, web servers and streams."""

from __future__ import annotations

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TypedDict

from anyio.abc import TaskGroup

from streamrec.storage._buffered import FetchBudget, Input
from streamrec.storage._entry import Entry
from streamrec.storage._random import RandomFile
from streamrec.storage._retry import Policy
from streamrec.storage._urls import display


class Buffering(TypedDict):
    """How an input reads ahead. `open_input` says what each of these means."""

    buffer_size: int
    read_ahead: int
    tasks: TaskGroup
    budget: FetchBudget | None


class Backend(ABC):
    """One kind of storage. `backend_for` chooses it by a location.

    Every method but `open_input` blocks and tries once: callers set the deadlines, and retry. The defaults
    are those of storage that has no folders and no names.
    """

    def unforkable(self) -> set[str]:
        """For a backend that is an entry's `handle`, what `unforkable_libraries` gives."""
        return set()

    def file(self, location: str, name: str) -> Entry | None:
        """The file at `location`, if there is one, as an entry that is called `name`."""
        return None

    def is_folder(self, location: str) -> bool:
        return False

    def names(self, location: str) -> Iterable[str]:
        """The names of the files and folders directly under `location`, in no order."""
        raise NotADirectoryError(errno.ENOTDIR, "it cannot be listed", display(location))

    def head(self, location: str, size: int) -> bytes:
        """The first `size` bytes of a regular file."""
        raise OSError(errno.ESPIPE, os.strerror(errno.ESPIPE), display(location))

    def open_random(self, location: str) -> RandomFile:
        raise OSError(errno.ESPIPE, os.strerror(errno.ESPIPE), display(location))

    @abstractmethod
    async def open_input(self, entry: Entry, policy: Policy, buffering: Buffering, *, fresh: range) -> Input:
        """Open `entry` for reading forward. The bytes in `fresh` come from the storage, not from a cache."""
