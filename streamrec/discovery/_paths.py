"""A source given as text: a file, folder, glob or shard spec, local or in an object store."""

from __future__ import annotations

import errno
import glob
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from streamrec._errors import Error
from streamrec.discovery._select import Selector, has_magic
from streamrec.discovery._walk import Folder, is_folder, walk, walk_objects
from streamrec.storage._entry import Entry, local_entry
from streamrec.storage._streams import Pipe
from streamrec.storage._urls import display, is_http, is_url

_SHARD_SPEC = re.compile(r"(?P<stem>.+)@(?P<count>[0-9]{1,9})(?P<suffix>\..*)?")
_TFDS_SHARD = re.compile(r"(?P<start>.*-(?P<split>[^-/]+)\.tfrecord)-[0-9]+-of-[0-9]+")


class SeveralSplitsError(Error, ValueError):
    """A TFDS folder holds splits that should not be read as one."""


class Tree(NamedTuple):
    """The files that `selector` takes under `root`. Their names start with `prefix`."""

    root: str
    selector: Selector
    prefix: str


class PathSource:
    """One path, pattern or URL. What it is depends on what exists, so each listing decides anew."""

    def __init__(self, text: str, include: Sequence[str] | None, exclude: Sequence[str] | None) -> None:
        self.text = text
        self.path = display(text)
        self.remote = is_url(text)
        self._filters = include, exclude
        self._selectors: dict[tuple[str, ...], Selector] = {}
        self._anchor: int | None = None

        parts = (text.rstrip("/") or text).split("/")
        first = 3 if self.remote else 0  # After the scheme and the bucket.
        magic = [] if is_http(text) else [i for i in range(first, len(parts)) if has_magic(parts[i])]
        self._shards = None if is_http(text) or magic else _SHARD_SPEC.fullmatch(parts[-1])
        split = magic[0] if magic else max(len(parts) - 1, first)
        self._fixed_root = "/".join(parts[:split]) or ("/" if text.startswith("/") else "")
        self._glob = tuple(part for part in parts[split:] if part not in ("", ".")) if magic else ()
        self.is_pattern = bool(self._glob or self._shards)
        self._names_start = ""

    def root_components(self) -> list[str]:
        """The folder that holds all of this source, whatever it turns out to be."""
        return self._components(self._fixed_root)

    def anchor(self, depth: int) -> None:
        """Name files from the folder that is `depth` components deep, and not from the source's own."""
        self._anchor = depth
        self._names_start = "/".join(
            self._components(self._fixed_root if self.is_pattern else self.text)[depth:]
        )

    def may_hold(self, name: str) -> bool:
        return name.startswith(self._names_start)

    def _components(self, location: str) -> list[str]:
        return (display(location) if self.remote else os.path.abspath(location)).rstrip("/").split("/")

    def _tree(self, root: str, pattern: tuple[str, ...]) -> Tree:
        if pattern not in self._selectors:
            self._selectors[pattern] = Selector(pattern, *self._filters)
        above = [] if self._anchor is None else self._components(root)[self._anchor :]
        return Tree(root, self._selectors[pattern], "".join(f"{component}/" for component in above))

    def file_name(self) -> str:
        """The name of this source if it is one file."""
        return "/".join(self._components(self.text)[-1 if self._anchor is None else self._anchor :])

    def resolve(self) -> Entry | Tree:
        """The one file that this is, or the tree to walk, which may be empty. Blocking."""
        found = self._look()
        if isinstance(found, Entry):
            return found
        if found or not self.is_pattern:
            return self._tree(self.text, ())
        if self._shards:
            return self._tree(self._fixed_root, (self._shard_name(glob.escape, "[0-9]" * 5 + "*"),))
        return self._tree(self._fixed_root, self._glob)

    def _look(self) -> Entry | bool:
        """The file at this very path, or whether there is a folder."""
        if self.remote:
            from streamrec.storage import _objects

            entry = _objects.head(self.text, self.file_name())
            return entry or (self.is_pattern and _objects.is_prefix(self.text))
        try:
            status = os.stat(self.text)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            return False
        if stat.S_ISREG(status.st_mode):
            return local_entry(self.text, self.file_name(), status)
        if stat.S_ISDIR(status.st_mode):
            return True
        return Entry(self.text, self.file_name(), replayable=False, handle=Pipe(self.text))

    def entries(self, tree: Tree, *, missing_ok: bool) -> Iterator[Entry | None]:
        """The files of the tree that this resolved to, sorted. Blocking: None only shows progress."""
        entries = []
        for entry in walk_tree(tree, missing_ok=missing_ok):
            if entry:
                entries.append(entry)
            yield None
        entries.sort(key=lambda entry: entry.name)
        if tree.root == self.text:
            refuse_several_splits(entries)
        elif self._shards and not missing_ok and entries:
            entries = self._every_shard(entries)
        if not entries and not missing_ok:
            raise FileNotFoundError(errno.ENOENT, self._why_empty(tree), self.path)
        yield from entries

    def _why_empty(self, tree: Tree) -> str:
        if tree.root != self.text:
            return "no file matches"
        if not self.remote and os.path.isdir(self.text):
            return "the folder has no record files (include= and exclude= choose among its names)"
        return os.strerror(errno.ENOENT)

    def _shard_name(self, quote: Callable[[str], str], number: str) -> str:
        assert self._shards
        stem, count, suffix = self._shards.groups("")
        return f"{quote(stem)}-{number}-of-{int(count):05}{quote(suffix)}"

    def _every_shard(self, entries: list[Entry]) -> list[Entry]:
        assert self._shards
        by_name = {entry.name.rpartition("/")[2]: entry for entry in entries}
        shards = []
        for number in range(int(self._shards["count"])):
            name = self._shard_name(str, f"{number:05}")
            if name not in by_name:
                message = f"a shard of {self._shards[0]} is missing"
                raise FileNotFoundError(errno.ENOENT, message, os.path.join(display(self._fixed_root), name))
            shards.append(by_name[name])
        return shards

    def would_list(self, destination: str) -> bool:
        """Whether files written directly under `destination` could be taken for input. Blocking."""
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
        return any(tree.selector.takes_path(folder + name) for folder in folders for name in _PART_NAMES)


_PART_NAMES = [
    f"part-0000000000-00000000.{ending}"
    for ending in ("safetensors", "parquet", "tfrecord", "tfrecord.gz", "tfrecord.zz", "tfrecord.zst")
]


def _linked_folders(folder: Folder, target: str) -> Iterator[str]:
    """The paths under the root by which symbolic links lead to the real path `target`."""
    for item in folder.items():
        if is_folder(item) and (child := folder.child(item)):
            if target.startswith(real := child.real_paths[-1] + "/"):
                yield child.under_root + target.removeprefix(real)
            yield from _linked_folders(child, target)


def walk_tree(tree: Tree, *, missing_ok: bool) -> Iterator[Entry | None]:
    if is_url(tree.root):
        return walk_objects(*tree)
    return walk(Folder.root(tree.root, tree.selector), tree.prefix, missing_ok=missing_ok)


def refuse_several_splits(entries: Sequence[Entry]) -> None:
    from streamrec.storage._blocking import exists

    splits: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        if ".tfrecord-" in entry.name and (match := _TFDS_SHARD.fullmatch(entry.path)):
            splits[os.path.dirname(entry.path)][match["split"]] = glob.escape(match["start"]) + "-*"
    for folder, globs in splits.items():
        if len(globs) > 1 and exists(os.path.join(folder, "dataset_info.json")):
            choices = ", ".join(f"{split} is '{pattern}'" for split, pattern in globs.items())
            raise SeveralSplitsError(f"this TFDS folder has several splits; read one: {choices}", path=folder)
