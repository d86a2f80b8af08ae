"""The names of files in a ledger, and their shards. Neither depends on which other sources there are.

A name is a file's path from the ledger's base, which is fixed at the first run. A source that is added
outside the base gets names that start with "../". A shard goes by the path under the file's own source.

Folders are absolute paths or URLs here, and end in a slash. A source that is one file is written as a folder.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from streamrec.discovery._paths import path_from
from streamrec.plan._place import stored
from streamrec.plan._shard import by_name


class Names(NamedTuple):
    base: str
    anchor: str  # The folder that the sources of the latest run shared.
    sources: tuple[str, ...]  # Those of the latest run.
    roots: tuple[str, ...] = ()  # Of a sharded read: every source so far that did not lie in an earlier one.

    @classmethod
    def from_json(cls, fields: Any) -> Names:
        base, anchor, *lists = fields
        sources, roots = (tuple(stored(item, str) for item in stored(items, list)) for items in lists)
        return cls(stored(base, str), stored(anchor, str), sources, roots)

    def path_of(self, name: str) -> str:
        folder = self.base
        while name.startswith("../"):
            folder, name = _parent(folder), name[3:]
        return folder + name

    def source_finder(self) -> Callable[[str], str | None]:
        """A function from a name to the source that holds it."""
        sources = frozenset(self.sources)
        return lambda name: _innermost(sources, self.path_of(name))

    def shard_test(self, index: int, count: int) -> Callable[[str], bool]:
        is_mine, roots = by_name(index, count), frozenset(self.roots)
        if count == 1 or roots == {self.base}:
            return is_mine

        def test(name: str) -> bool:
            path = self.path_of(name)
            return is_mine(path[len(_innermost(roots, path) or "") :] or path.rpartition("/")[2])

        return test

    def moved_to(self, anchor: str, sources: tuple[str, ...]) -> Names | None:
        """The names under which the same sources go on in another place, if that is what they look like."""
        old, new = frozenset(self.sources), frozenset(sources)
        is_near = any(_innermost(old, path[:-1]) for path in new) or any(
            _innermost(new, path[:-1]) for path in old
        )
        layouts = [{path[len(at) :] for path in paths} for at, paths in ((self.anchor, old), (anchor, new))]
        if is_near or (len(old) + len(new) > 2 and layouts[0] != layouts[1]):
            return None
        there = Names(anchor, anchor, sources)
        base, *roots = (there.path_of(path_from(self.anchor, path)) for path in (self.base, *self.roots))
        return Names(base, anchor, sources, tuple(roots))

    def with_sources(self, anchor: str, sources: tuple[str, ...], *, is_sharded: bool) -> Names:
        """The base moves only if a source now lies above it, since a listing names files from the top."""
        base = min((path for path in (self.base, *sources) if self.base.startswith(path)), key=len)
        roots = set(self.roots)
        for path in sorted(sources, key=len):
            if not _innermost(roots, path[:-1]):
                roots.add(path)
        return Names(base, anchor, sources, tuple(sorted(roots)) if is_sharded else ())

    def renamer(self, other: Names) -> Callable[[str], str]:
        """A function from a name to the one that `other` gives the same file."""
        return lambda name: path_from(other.base, self.path_of(name))


def shared_folder(folders: Iterable[str]) -> str:
    common = os.path.commonprefix(list(folders))  # noqa: RUF071
    return common[: common.rfind("/") + 1]


def folders_up_from(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = _parent(folder)


def _parent(folder: str) -> str:
    return folder[: folder.rfind("/", 0, -1) + 1]


def _innermost(folders: set[str] | frozenset[str], path: str) -> str | None:
    return next((folder for folder in folders_up_from(path + "/") if folder in folders), None)
