"""A source given as text: a file, folder, glob or shard spec, local or in an object store."""

from __future__ import annotations

import errno
import glob
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from streamrec.discovery import _left_out
from streamrec.discovery._left_out import LeftOut
from streamrec.discovery._overlap import overlapped
from streamrec.discovery._select import Selector, has_magic
from streamrec.discovery._sets import missing_shard, refuse_several_splits
from streamrec.discovery._steps import Setback, Steps, patiently
from streamrec.discovery._walk import Folder, is_folder, walk
from streamrec.storage._backends import backend_for
from streamrec.storage._entry import Entry
from streamrec.storage._urls import beside, display, is_http, is_url

_SHARD_SPEC = re.compile(r"(?P<stem>.+)@(?P<count>[0-9]{1,9})(?P<suffix>\..*)?")


class Tree(NamedTuple):
    """The files that `selector` takes under `root`. Their names start with `prefix`."""

    root: str
    selector: Selector
    prefix: str

    def walk(self, *, missing_ok: bool) -> Steps[Entry | LeftOut]:
        if is_url(self.root):
            from streamrec.discovery._walk_bucket import walk_bucket

            return iter(()) if is_http(self.root) else walk_bucket(*self)
        return walk(Folder.root(self.root, self.selector), self.prefix, missing_ok=missing_ok)

    def would_list(self, sibling: Entry, name: str) -> bool:
        """Whether a file called `name` would be taken, in the folder of one that was."""
        folder, slash, _ = sibling.name[len(self.prefix) :].rpartition("/")
        return self.selector.takes_path(folder + slash + name)


class PathSource:
    """One path, pattern or URL. What it is depends on what exists, so each listing decides anew."""

    def __init__(self, text: str, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self.text = text
        self.path = display(text)
        self.remote = is_url(text)
        self._filters = include, exclude
        self._selectors: dict[tuple[str, ...], Selector] = {}
        self._base: str | None = None  # The folder that names start from, if not the source's own.

        parts = (text.rstrip("/") or text).split("/")
        first = 3 if self.remote else 0  # After the scheme and the bucket.
        magic = [] if is_http(text) else [i for i in range(first, len(parts)) if has_magic(parts[i])]
        is_plain = is_http(text) or magic or len(parts) <= first
        self._shards = None if is_plain else _SHARD_SPEC.fullmatch(parts[-1])
        split = magic[0] if magic else max(len(parts) - 1, first)
        self.fixed_root = beside(text, "/".join(parts[:split]) or ("/" if text.startswith("/") else ""))
        self._glob = tuple(part for part in parts[split:] if part not in ("", ".")) if magic else ()
        self.is_pattern = bool(self._glob or self._shards)
        self.names_start = ""

    def root_components(self) -> list[str]:
        """The folder that holds all of this source, whatever it turns out to be."""
        return self._components(self.fixed_root)

    def anchor(self, depth: int) -> None:
        """Name files from the folder that is `depth` components deep, and not from the source's own."""
        self.name_from("".join(f"{component}/" for component in self.root_components()[:depth]))

    def name_from(self, base: str) -> None:
        """Name files by their paths from `base`, which is a folder as `folder_of` gives it."""
        self._base = base
        self.names_start = path_from(base, self.own_folder()).rstrip("/")

    def folder_of(self, location: str) -> str:
        """A location as an absolute path, or a URL without secrets, that ends in a slash."""
        return "/".join([*self._components(location), ""])

    def own_folder(self) -> str:
        """What a pattern's files lie under. For any other source it is the source, even if that is a file."""
        return self.folder_of(self.fixed_root if self.is_pattern else self.text)

    def enters(self, folder: str) -> bool:
        """Whether a walk would go into this folder under the source's root. It ends in a slash."""
        return not self._shards and bool(self._tree(self.text, self._glob).selector.state_at(folder))

    def may_hold(self, name: str) -> bool:
        return name.startswith(self.names_start)

    def _components(self, location: str) -> list[str]:
        return (display(location) if self.remote else os.path.abspath(location)).rstrip("/").split("/")

    def _tree(self, root: str, pattern: tuple[str, ...]) -> Tree:
        if pattern not in self._selectors:
            self._selectors[pattern] = Selector(pattern, *self._filters)
        prefix = "" if self._base is None else path_from(self._base, self.folder_of(root))
        return Tree(root, self._selectors[pattern], prefix)

    def file_name(self) -> str:
        """The name of this source if it is one file."""
        name = "" if self._base is None else path_from(self._base, self.folder_of(self.text))[:-1]
        return name or self._components(self.text)[-1]

    def resolve(self) -> Entry | Tree:
        """The one file that this is, or the tree to walk, which may be empty. Blocking."""
        backend = backend_for(self.text)
        if entry := backend.file(self.text, self.file_name()):
            return entry
        if not self.is_pattern or backend.is_folder(self.text):
            return self._tree(self.text, ())
        if self._shards:
            return self._tree(self.fixed_root, (self._shard_name(glob.escape, "[0-9]" * 5 + "*"),))
        return self._tree(self.fixed_root, self._glob)

    def listing(
        self, tree: Tree, *, missing_ok: bool, partial_ok: bool, is_needed: Callable[[Entry], bool] | None
    ) -> Generator[Setback | None, None, tuple[list[Entry], list[LeftOut]]]:
        """The sorted files of the tree that this resolved to, and what the defaults left out of it."""
        entries, left_out = list[Entry](), list[LeftOut]()
        for step in tree.walk(missing_ok=missing_ok):
            if isinstance(step, Entry):
                is_kept = is_needed is None or is_needed(step) or self._shards or not entries
                if is_kept or _left_out.is_event_file(step.name):  # The checks below go by those.
                    entries.append(step)
            elif isinstance(step, LeftOut):
                left_out.append(step)
            yield step if isinstance(step, Setback) else None
        if tree.selector.has_defaults and any(_left_out.is_event_file(entry.name) for entry in entries):
            strays = yield from strays_among_logs(entries)
            entries = [entry for entry in entries if entry.name not in strays]
            left_out += strays.values()
        entries.sort(key=lambda entry: entry.name)
        if tree.root == self.text:
            refuse_several_splits(entries)
        elif self._shards and not missing_ok and entries:
            entries = self._every_shard(entries, partial_ok)
        if not entries and not missing_ok:
            raise FileNotFoundError(errno.ENOENT, self._why_empty(tree, left_out), self.path)
        return entries, sorted(left_out)

    def _why_empty(self, tree: Tree, left_out: list[LeftOut]) -> str:
        note = ""
        if left_out:
            first = display(min(left_out).location).removeprefix(display(tree.root)).lstrip("/")
            others = f" and {len(left_out) - 1} more" if len(left_out) > 1 else ""
            note = f", after leaving out {first}{others}"
        if tree.root != self.text:
            return f"no file matches{note}"
        if left_out or backend_for(self.text).is_folder(self.text):
            return f"the folder has no record files{note} (include= and exclude= choose among its names)"
        return os.strerror(errno.ENOENT)

    def _shard_name(self, quote: Callable[[str], str], number: str) -> str:
        assert self._shards
        stem, count, suffix = self._shards.groups("")
        return f"{quote(stem)}-{number}-of-{int(count):05}{quote(suffix)}"

    def _every_shard(self, entries: list[Entry], partial_ok: bool) -> list[Entry]:
        assert self._shards
        if partial_ok:
            return entries
        by_name = {entry.name.rpartition("/")[2]: entry for entry in entries}
        shards = []
        for number in range(int(self._shards["count"])):
            name = self._shard_name(str, f"{number:05}")
            if name not in by_name:
                path = os.path.join(display(self.fixed_root), name)
                raise missing_shard(path, f"{self._shards[0]} has only {len(entries)} of its shards")
            shards.append(by_name[name])
        return shards

    def would_list(self, destination: str, names: Sequence[str]) -> bool:
        """Whether files of these `names` directly under `destination` could be taken for input. Blocking."""
        if is_url(destination) != self.remote or is_http(self.text):
            return False
        tree = self.resolve()
        if isinstance(tree, Entry):
            return False
        resolve = display if self.remote else os.path.realpath
        root, target = (resolve(location).rstrip("/") + "/" for location in (tree.root, destination))
        folders = [target.removeprefix(root)] if target.startswith(root) else []
        if not self.remote:
            folders += _linked_folders(Folder.root(tree.root, tree.selector), target)
        return any(tree.selector.takes_path(folder + name) for folder in folders for name in names)


def path_from(folder: str, path: str) -> str:
    """The way from `folder`, which ends in a slash, to `path`. Both are absolute."""
    up = ""
    while not path.startswith(folder):
        folder, up = folder[: folder.rfind("/", 0, -1) + 1], up + "../"
    return up + path[len(folder) :]


def _linked_folders(folder: Folder, target: str) -> Iterator[str]:
    """The paths under the root by which symbolic links lead to the real path `target`."""
    for item in folder.items():
        if is_folder(item) and (child := folder.child(item)):
            if target.startswith(real := child.real_paths[-1] + "/"):
                yield child.under_root + target.removeprefix(real)
            yield from _linked_folders(child, target)


def strays_among_logs(entries: Sequence[Entry]) -> Generator[Setback | None, None, dict[str, LeftOut]]:
    """Of the files in a source that has event files, those that hold something else, by their names."""
    doubtful = [entry for entry in entries if _left_out.is_doubtful_among_logs(entry.name)]
    strays = {}
    for entry, answer in zip(doubtful, overlapped(_try_start, doubtful), strict=True):
        assert entry.location
        if answer is None:
            answer = yield from patiently(partial(_left_out.starts_like_records, entry.location))
        if not answer:
            strays[entry.name] = LeftOut(entry.location, _left_out.NOT_A_LOG)
        yield None
    return strays


def _try_start(entry: Entry) -> bool | None:
    try:
        return _left_out.starts_like_records(entry.location or "")
    except OSError:
        return None
