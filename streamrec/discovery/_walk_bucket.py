"""Walking the objects under a bucket's URL."""

from __future__ import annotations

import errno
import functools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from streamrec.discovery._left_out import LeftOut
from streamrec.discovery._select import Selector, State
from streamrec.discovery._steps import Setback, Steps, patiently
from streamrec.storage import _bucket
from streamrec.storage._backends import backend_for
from streamrec.storage._entry import Entry
from streamrec.storage._urls import join


def walk_bucket(root: str, selector: Selector, prefix: str) -> Steps[Entry | LeftOut]:
    """The objects that `selector` takes under `root`, in no order, their names starting with `prefix`."""
    states: dict[str, State] = {"": selector.start}
    empty: list[Entry] = []
    left_out: dict[str, LeftOut] = {}

    def state_at(folder: str) -> State:
        if folder not in states:
            above, slash, name = folder[:-1].rpartition("/")
            outer = state_at(above + slash)
            states[folder] = selector.enter(outer, above + slash, name)
            if not states[folder] and (reason := selector.why_not_entered(outer, above + slash, name)):
                left_out[folder] = LeftOut(join(root, folder), reason)
        return states[folder]

    for page in _pages(root, lambda folder: bool(state_at(folder))):
        if isinstance(page, Setback):
            yield page
            continue
        for entry in page:
            assert entry.location
            name = entry.name.rpartition("/")[2]
            folder = entry.name[: len(entry.name) - len(name)]
            if not selector.takes(state := state_at(folder), folder, name):
                if reason := selector.why_not_taken(state, folder, name):
                    left_out[entry.name] = LeftOut(entry.location, reason)
            elif entry.size:
                yield entry._replace(name=prefix + entry.name) if prefix else entry
            else:
                empty.append(entry)
        yield None
    yield from (item for name, item in left_out.items() if name + "/" not in states)
    for entry in empty:
        if entry.name + "/" not in states and (yield from patiently(partial(_is_file, entry))):
            yield entry._replace(name=prefix + entry.name)
        yield None


@functools.lru_cache(maxsize=4096)  # A followed bucket would otherwise ask again at every poll.
def _is_file(entry: Entry) -> bool:
    """Whether an empty object is there under its listed name, and is not the marker of an empty folder."""
    assert entry.location
    return backend_for(entry.location).file(entry.location, entry.name) is not None


def _pages(root: str, is_wanted: Callable[[str], bool]) -> Iterator[list[Entry] | Setback]:
    """One flat listing, which takes the fewest requests. After a failure it goes on from its last name."""
    listed: set[str] = set()
    last: str | None = None
    pages: Iterator[list[Entry]] | None = None

    def next_page() -> list[Entry] | None:
        nonlocal pages
        current, pages = pages or _bucket.pages(root, after=last), None  # One that has failed is over.
        page = next(current, None)
        pages = current
        return page

    def new(entries: Iterable[Entry]) -> list[Entry]:
        entries = [entry for entry in entries if entry.name not in listed]
        listed.update(entry.name for entry in entries)
        return entries

    is_sorted = True
    try:
        while (page := (yield from patiently(next_page))) is not None:
            # An empty object may be a marker, which sorts by a slash that its name has lost.
            names = [last or "", *(entry.name for entry in page if entry.size)]
            is_sorted = is_sorted and names == sorted(names)  # S3's directory buckets are not.
            last = (names[-1] or None) if is_sorted else None
            yield new(page)
        return
    except OSError as error:
        if error.errno != errno.EILSEQ:
            raise

    # One key has failed its whole page. Going a folder at a time gets past it, if its folder is not wanted.
    folders = [""]
    while folders:
        folder = folders.pop()
        names, entries = yield from patiently(partial(_bucket.level, join(root, folder)))
        folders += [f"{folder}{name}/" for name in names if is_wanted(f"{folder}{name}/")]
        yield new(entry._replace(name=folder + entry.name) for entry in entries)
