"""The places that a watcher lists, and what it remembers of each.

Looking runs on an I/O thread and only reads this state: it yields findings, which the watcher applies once
the whole poll has succeeded. So a failed or abandoned poll changes nothing.
"""

from __future__ import annotations

import itertools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from streamrec.discovery._left_out import LeftOut
from streamrec.discovery._overlap import overlapped
from streamrec.discovery._paths import PathSource, Tree
from streamrec.discovery._steps import Steps, patiently
from streamrec.discovery._versions import CHUNK, IGNORED, Packed, Recall, Tally, Versions, number_of
from streamrec.discovery._walk import Folder, file_status, is_folder
from streamrec.storage._backends import backend_for
from streamrec.storage._entry import Entry, local_entry, local_version
from streamrec.storage._files import COARSEST_MTIME_SECONDS
from streamrec.storage._urls import join


class Seen(NamedTuple):
    """A file is new or has changed, or with no entry, has gone."""

    node: Node
    name: str
    entry: Entry | None


class Listed(NamedTuple):
    node: Node
    children: dict[object, Node]
    size: int
    mtime_ns: int | None = None  # None: a change might not show in it.
    left_out: frozenset[LeftOut] = frozenset()


class Repacked(NamedTuple):
    """All the files of a node. With nothing `included`, they are recalled, and have not been looked at."""

    node: Node
    packed: Packed
    included: dict[str, int] | None = None


Findings = Steps[Seen | Listed | Repacked]


class Node(ABC):
    remote = False
    has_defaults = False  # Whether the default exclusions apply to its files.

    def __init__(self, stem: str) -> None:
        self.stem = stem  # The name of each of its files is this, or lies under it.
        self.versions = Versions()
        self.listed = Listed(self, {}, 0)
        self.listed_at: float | None = None
        self.changed_at = time.monotonic()
        self.dropped = False

    @abstractmethod
    def scan(self, recall: Recall | None = None) -> Findings:
        """List it, and the folders under it that are new. Files that are recalled are not reported."""

    def check_recalled(self, name: str) -> Seen | None:
        """Look at a known file, which the patterns of this run may not take."""
        return self.check(name)

    def _packing(self, tally: Tally) -> Findings:
        if tally.recalled:
            yield Repacked(self, Packed(tally.recalled))
        elif self.versions.is_loose:
            yield Repacked(self, *self.versions.repacked())

    def _is_known_in(self, name: str, version: str) -> bool:
        return self.versions.get(name) in (number_of(version), IGNORED)

    @abstractmethod
    def check(self, name: str) -> Seen | None:
        """Look at one known file."""

    @abstractmethod
    def looks_changed(self) -> bool:
        """A cheap hint. Bucket mounts do not give it, so everything is also listed in its turn."""


class FolderNode(Node):
    def __init__(self, folder: Folder, prefix: str) -> None:
        super().__init__((prefix + folder.under_root).removesuffix("/"))
        self._folder = folder
        self._prefix = prefix
        self._names_start = prefix + folder.under_root
        self.has_defaults = folder.selector.has_defaults

    def _mtime_ns(self) -> int:
        try:
            return os.stat(self._folder.path or ".").st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            return -1

    def looks_changed(self) -> bool:
        return self._mtime_ns() != self.listed.mtime_ns

    def scan(self, recall: Recall | None = None) -> Findings:
        mtime_ns = self._mtime_ns()
        settled = abs(time.time() - mtime_ns / 1e9) > COARSEST_MTIME_SECONDS
        folder, start, known = self._folder, self._names_start, self.listed.children
        tally, items = Tally(self.versions, recall), folder.items()
        children: dict[object, Node] = {}
        new, size = [], 0
        left_out: list[LeftOut | None] = []
        while some := list(itertools.islice(items, CHUNK)):
            size += len(some)
            unknown = []
            if recall is not None:  # Folders and links get the closer look.
                unknown = [item for item in some if not item.is_file(follow_symlinks=False)]
                some = [item for item in some if item.is_file(follow_symlinks=False)] if unknown else some
            versions = tally.meet([start + item.name for item in some])
            if not all(versions):
                unknown += [item for item, version in zip(some, versions, strict=True) if not version]
            for item in unknown:
                if not is_folder(item) and folder.takes(item):
                    new.append(start + item.name)
                elif is_folder(item) and (child := folder.child(item)):
                    children[child] = known.get(child) or FolderNode(child, self._prefix)
                else:
                    left_out.append(folder.left_out(item))
            yield None
        yield from self._packing(tally)
        yield Listed(self, children, size, mtime_ns if settled else None, frozenset(filter(None, left_out)))
        for name in tally.missing():
            yield Seen(self, name, None)
        yield from overlapped(self.check, new)
        for key, node in children.items():
            if key not in known:
                yield from node.scan(recall)

    def check_recalled(self, name: str) -> Seen | None:
        folder = self._folder
        is_taken = folder.selector.takes(folder.state, folder.under_root, name[len(self._names_start) :])
        return self.check(name) if is_taken else Seen(self, name, None)

    def check(self, name: str) -> Seen | None:
        path = self._folder.path + name[len(self._names_start) :]
        if (status := file_status(path)) is None:
            return Seen(self, name, None) if name in self.versions else None
        if self._is_known_in(name, local_version(status)):
            return None
        return Seen(self, name, local_entry(path, name, status))


class SourceNode(Node):
    """One path of a source. It holds a file, the root of a local tree, or every object under a URL."""

    def __init__(self, source: PathSource) -> None:
        super().__init__(source.names_start)
        self.source = source
        self.remote = source.remote

    def looks_changed(self) -> bool:
        return False

    def scan(self, recall: Recall | None = None) -> Findings:
        found = (yield from patiently(self.source.resolve)) if self.remote else self.source.resolve()
        self.has_defaults = isinstance(found, Tree) and found.selector.has_defaults
        children: dict[object, Node] = {}
        steps: Steps[Entry | LeftOut] = iter(())
        if isinstance(found, Entry):
            if not found.replayable:
                raise ValueError(f"{found.path} is a pipe, which cannot be followed: read it without follow")
            steps = iter([found])
        elif self.remote:
            steps = found.walk(missing_ok=True)
        else:
            root = Folder.root(found.root, found.selector)
            children[root] = self.listed.children.get(root) or FolderNode(root, found.prefix)
        tally, size, left_out = Tally(self.versions, recall if self.remote else None), 0, set()
        entries: list[Entry] = []
        for step in steps:
            size += isinstance(step, Entry | LeftOut)
            if isinstance(step, Entry):
                entries.append(step)
            elif isinstance(step, LeftOut):
                left_out.add(step)
            else:
                yield step
            if len(entries) == CHUNK:
                yield from self._changed(entries, tally)
                entries = []
        yield from self._changed(entries, tally)
        yield from self._packing(tally)
        for name in tally.missing():
            yield Seen(self, name, None)
        yield Listed(self, children, size, None, frozenset(left_out))
        for node in children.values():
            if node.listed_at is None:
                yield from node.scan(recall)

    def _changed(self, entries: list[Entry], tally: Tally) -> Findings:
        for entry, version in zip(entries, tally.meet([entry.name for entry in entries]), strict=True):
            if version not in (number_of(entry.version), IGNORED):
                yield Seen(self, entry.name, entry)
        yield None

    def check(self, name: str) -> Seen | None:
        entry = find(self.source, name)
        is_same = self._is_known_in(name, entry.version) if entry else name not in self.versions
        return None if is_same else Seen(self, name, entry)


def find_among(sources: Iterable[PathSource], name: str) -> Entry | None:
    return next(filter(None, (find(source, name) for source in sources)), None)


def find(source: PathSource, name: str) -> Entry | None:
    """The file that `source` would list as `name`."""
    found = source.resolve() if source.may_hold(name) else None
    if not isinstance(found, Tree):
        return found if found and found.name == name else None
    under_root = name[len(found.prefix) :]
    if not (name.startswith(found.prefix) and found.selector.takes_path(under_root)):
        return None
    location = join(found.root, under_root)
    entry = backend_for(location).file(location, name)
    return entry if entry and entry.replayable else None
