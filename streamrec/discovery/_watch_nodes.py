"""The places that a watcher lists, and what it remembers of each.

Looking runs on an I/O thread and only reads this state: it yields findings, which the watcher applies once
the whole poll has succeeded. So a failed or abandoned poll changes nothing.
"""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from typing import NamedTuple

from streamrec.discovery._left_out import LeftOut
from streamrec.discovery._overlap import overlapped
from streamrec.discovery._paths import PathSource, Tree
from streamrec.discovery._steps import Steps, patiently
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


Findings = Steps[Seen | Listed]


class Node(ABC):
    remote = False
    has_defaults = False  # Whether the default exclusions apply to its files.

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}  # By the name in the listing.
        self.listed = Listed(self, {}, 0)
        self.listed_at: float | None = None
        self.changed_at = time.monotonic()
        self.dropped = False

    @abstractmethod
    def scan(self) -> Findings:
        """List it, and the folders under it that are new."""

    @abstractmethod
    def check(self, name: str) -> Seen | None:
        """Look at one known file."""

    @abstractmethod
    def looks_changed(self) -> bool:
        """A cheap hint. Bucket mounts do not give it, so everything is also listed in its turn."""


class FolderNode(Node):
    def __init__(self, folder: Folder, prefix: str) -> None:
        super().__init__()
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

    def scan(self) -> Findings:
        mtime_ns = self._mtime_ns()
        settled = abs(time.time() - mtime_ns / 1e9) > COARSEST_MTIME_SECONDS
        folder, missing, known = self._folder, set(self.versions), self.listed.children
        children: dict[object, Node] = {}
        new, size = [], 0
        left_out: list[LeftOut | None] = []
        for size, item in enumerate(folder.items(), 1):
            name = self._names_start + item.name
            if name in missing:
                missing.remove(name)
            elif is_folder(item):
                if child := folder.child(item):
                    children[child] = known.get(child) or FolderNode(child, self._prefix)
                else:
                    left_out.append(folder.left_out(item))
            elif folder.takes(item):
                new.append(name)
            else:
                left_out.append(folder.left_out(item))
            if size % 128 == 0:
                yield None
        yield Listed(self, children, size, mtime_ns if settled else None, frozenset(filter(None, left_out)))
        for name in missing:
            yield Seen(self, name, None)
        yield from overlapped(self.check, new)
        for key, node in children.items():
            if key not in known:
                yield from node.scan()

    def check(self, name: str) -> Seen | None:
        path = self._folder.path + name[len(self._names_start) :]
        status = file_status(path)
        if (status and local_version(status)) == self.versions.get(name):
            return None
        return Seen(self, name, status and local_entry(path, name, status))


class SourceNode(Node):
    """One path of a source. It holds a file, the root of a local tree, or every object under a URL."""

    def __init__(self, source: PathSource) -> None:
        super().__init__()
        self.source = source
        self.remote = source.remote

    def looks_changed(self) -> bool:
        return False

    def scan(self) -> Findings:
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
        missing, size, left_out = set(self.versions), 0, set()
        for step in steps:
            size += isinstance(step, Entry | LeftOut)
            if isinstance(step, Entry):
                missing.discard(step.name)
                yield Seen(self, step.name, step) if step.version != self.versions.get(step.name) else None
            elif isinstance(step, LeftOut):
                left_out.add(step)
            else:
                yield step
        for name in missing:
            yield Seen(self, name, None)
        yield Listed(self, children, size, None, frozenset(left_out))
        for node in children.values():
            if node.listed_at is None:
                yield from node.scan()

    def check(self, name: str) -> Seen | None:
        entry = find(self.source, name)
        return None if (entry and entry.version) == self.versions.get(name) else Seen(self, name, entry)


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
