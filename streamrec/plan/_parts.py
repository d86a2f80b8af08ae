"""Parts of files, which is what a dataset's slices come down to."""

from __future__ import annotations

from typing import NamedTuple

from streamrec.plan._place import Place
from streamrec.plan._split import Split
from streamrec.storage._entry import Entry


class Part(NamedTuple):
    """A file's records from number `first` up to `stop`. They lie between the offsets `start` and `end`.

    The entry of a file that is cut always has the number of its records.
    """

    entry: Entry
    first: int = 0
    start: int = 0
    stop: int | None = None  # None is the file's end.
    end: int | None = None

    @property
    def records(self) -> int | None:
        stop = self.entry.records if self.stop is None else self.stop
        return None if stop is None else stop - self.first

    def as_split(self) -> Split:
        entry, size = self.entry, self.entry.size
        if size is not None and entry.records and self.records is not None:
            size = size * self.records // entry.records
        return Split(entry, size=size, place=Place(self.start, self.first), start=self.start, end=self.end)
