"""Sources: every way to say what to read, and their listing."""

from __future__ import annotations

import builtins
import errno
import io
import os
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from streamrec._stats import Stats
from streamrec.discovery import _left_out
from streamrec.discovery._left_out import LeftOut
from streamrec.discovery._overlap import overlapped
from streamrec.discovery._paths import PathSource, Tree
from streamrec.discovery._select import as_patterns
from streamrec.discovery._sets import WouldList, refuse_missing_shards
from streamrec.discovery._steps import Steps, collect, collect_blocking, patiently
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Policy, is_retryable
from streamrec.storage._settings import Cache, StorageOptions
from streamrec.storage._streams import FileObject, Pipe
from streamrec.storage._urls import checked_location, with_cache

_FORMS = "a path, glob, URL, '-', bytes, a binary file object, an async iterable of bytes, or a list of these"

Patterns = str | Iterable[str] | None


class Source:
    """What to read. Making one does no I/O.

    Names do not depend on which files exist. In a list they start at the folder that all its paths share,
    and a name that comes again gets "//2", which no path holds. The entries of an earlier listing are a
    source too: they keep their names, and are not listed again.

    A listing fails if a numbered set of shards is partial, unless `allow_missing_shards`. With `late_shards`
    it fails only for a set that was named as `name@N`, since the caller lists again later. What the default
    patterns leave out is counted in `stats`.
    """

    def __init__(
        self,
        source: object,
        *,
        include: Patterns = None,
        exclude: Patterns = None,
        allow_missing_shards: bool = False,
        late_shards: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        cache: Cache | None = None,
        stats: Stats | None = None,
    ) -> None:
        self._filters = as_patterns(include, "include"), as_patterns(exclude, "exclude")
        self._partial_ok = allow_missing_shards
        self._checks_sets = not (allow_missing_shards or late_shards)
        self._storage_options = StorageOptions.of(storage_options)
        self._cache = cache
        self.stats = Stats() if stats is None else stats
        self._left_out: set[LeftOut] = set()  # By the latest listing, so that another counts only news.
        self._files: dict[int, FileObject] = {}
        self._parts = [self._part(item) for item in _flatten(source)]
        self.paths = [part for part in self._parts if isinstance(part, PathSource)]
        self.followable = bool(self.paths) and len(self.paths) == len(self._parts)
        if len(self.paths) > 1:
            shared = os.path.commonprefix([part.root_components() for part in self.paths])  # noqa: RUF071
            for part in self.paths:
                part.anchor(len(shared))

    def _part(self, item: object) -> PathSource | FileObject | Entry:
        if isinstance(item, Entry):
            return item
        if isinstance(item, str) and item == "-":
            return Entry("<stdin>", "<stdin>", replayable=False, handle=Pipe(None))
        if isinstance(item, str | os.PathLike):
            return PathSource(checked_location(item, self._storage_options), *self._filters)
        if isinstance(item, bytes | bytearray | memoryview):
            data = item if isinstance(item, bytes) else bytes(item)
            return Entry("<bytes>", "<bytes>", len(data), str(len(data)), handle=data)
        if isinstance(item, io.TextIOBase):
            raise TypeError("the source is a text file: open it in binary mode, 'rb'")
        if callable(getattr(item, "read", None)):
            return self._files.setdefault(id(item), FileObject(item))
        if isinstance(item, AsyncIterable):
            return Entry("<stream>", "<stream>", replayable=False, handle=item)
        raise TypeError(f"a source is {_FORMS}; not {type(item).__name__}")

    async def list(
        self, policy: Policy, *, missing_ok: bool = False, is_needed: Callable[[Entry], bool] | None = None
    ) -> builtins.list[Entry]:
        """The files, in reading order. Unless `missing_ok`, a part that matches nothing is an error.

        To save memory, the listing may do without the files that are not needed.
        """
        for file in self._files.values():
            await file.probe()
        start = partial(self._steps, missing_ok, None if self._checks_sets else is_needed)
        if all(isinstance(part, Entry) for part in self._parts):
            return collect_blocking(start, policy, "")
        return await collect(start, policy, self._path, restart=True)

    def list_blocking(self, *, missing_ok: bool = False) -> builtins.list[Entry]:
        return collect_blocking(partial(self._steps, missing_ok), Policy(), self._path)

    @property
    def _path(self) -> str:
        return self.paths[0].path if self.paths else "<file>"

    def would_list(self, destination: str | os.PathLike[str], names: Sequence[str]) -> bool:
        """Whether files of these `names` in the folder `destination` would be read as input. Blocking."""
        return any(part.would_list(checked_location(destination), names) for part in self.paths)

    def _steps(self, missing_ok: bool, is_needed: Callable[[Entry], bool] | None = None) -> Steps[Entry]:
        """The whole listing: resolve each part, walk it, check the sets of shards, and name the files."""
        if not self._parts and not missing_ok:
            raise FileNotFoundError(errno.ENOENT, "the list of sources is empty")
        listed: builtins.list[tuple[Entry, WouldList | None]] = []
        left_out: builtins.list[LeftOut] = []
        for part, found in zip(self._parts, overlapped(_try_resolve, self._parts), strict=True):
            found = found or (yield from patiently(partial(_resolve, part)))
            if isinstance(found, Entry):
                listed.append((found, None))
                yield None
                continue
            assert isinstance(part, PathSource)
            entries, others = yield from part.listing(
                found, missing_ok=missing_ok, partial_ok=self._partial_ok, is_needed=is_needed
            )
            would_list = found.would_list
            listed += [(entry, would_list) for entry in entries]
            left_out += others
        if self._checks_sets and not missing_ok:
            refuse_missing_shards(listed)

        named = {entry.location for entry, would_list in listed if would_list is None}
        news = [item for item in left_out if item not in self._left_out and item.location not in named]
        self._left_out = set(left_out)
        _left_out.count(news, self.stats)
        yield from overlapped(_left_out.warn_if_records, _left_out.worth_opening(news))
        yield from _with_unique_names(self.cached(entry) for entry, _ in listed)

    def cached(self, entry: Entry) -> Entry:
        """`entry`, to be read through this source's cache."""
        if self._cache is None or entry.location is None:
            return entry
        return entry._replace(location=with_cache(entry.location, self._cache))


def _with_unique_names(entries: Iterable[Entry]) -> Iterator[Entry]:
    seen: dict[str, int] = {}
    pipes = set()
    for entry in entries:
        if not entry.replayable:
            pipe = entry.handle if isinstance(entry.handle, Pipe) else id(entry.handle)
            if pipe in pipes:
                raise ValueError(f"{entry.path} is given twice, and can be read only once")
            pipes.add(pipe)
        times = seen[entry.name] = seen.get(entry.name, 0) + 1
        yield entry if times == 1 else entry._replace(name=f"{entry.name}//{times}")


def glob(pattern: str | os.PathLike[str]) -> list[str]:
    """The sorted locations of the files that match, with no default exclusions."""
    return [e.location or e.path for e in Source(pattern, exclude=[]).list_blocking(missing_ok=True)]


def _flatten(source: object) -> Iterator[object]:
    if isinstance(source, list | tuple) and not isinstance(source, Entry):
        for item in source:
            yield from _flatten(item)
    else:
        yield source


def _resolve(part: PathSource | FileObject | Entry) -> Entry | Tree:
    if isinstance(part, PathSource):
        return part.resolve()
    if isinstance(part, Entry):
        return part
    part.probe_blocking()
    name = getattr(part.file, "name", None)
    path = name if isinstance(name, str) else "<file>"
    return Entry(path, "<file>", part.size, str(part.size), replayable=part.start is not None, handle=part)


def _try_resolve(part: PathSource | FileObject | Entry) -> Entry | Tree | None:
    """None if a server has failed in a way that may pass. A mount that fails starts the listing again."""
    try:
        return _resolve(part)
    except OSError as error:
        if not (isinstance(part, PathSource) and part.remote and is_retryable(error)):
            raise
        return None
