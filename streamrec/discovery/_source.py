"""Sources: every way to say what to read, and their listing."""

from __future__ import annotations

import builtins
import errno
import io
import os
import time
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import TypeVar

from streamrec.discovery._overlap import overlapped
from streamrec.discovery._paths import PathSource, Tree
from streamrec.discovery._select import as_patterns
from streamrec.storage._entry import Entry
from streamrec.storage._retry import Calls, Policy, retrying, retrying_blocking
from streamrec.storage._streams import FileObject, Pipe
from streamrec.storage._urls import checked_location

_T = TypeVar("_T")

_SLICE_SECONDS = 0.05
_FORMS = "a path, glob, URL, '-', bytes, a binary file object, an async iterable of bytes, or a list of these"

Patterns = str | Iterable[str] | None


class Source:
    """What to read. Making one does no I/O.

    Names do not depend on which files exist. In a list they start at the folder that all its paths share,
    and a name that comes again gets "//2", which no path holds. The entries of an earlier listing are a
    source too: they keep their names, and are not listed again.
    """

    def __init__(self, source: object, *, include: Patterns = None, exclude: Patterns = None) -> None:
        self._filters = as_patterns(include, "include"), as_patterns(exclude, "exclude")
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
            return PathSource(checked_location(item), *self._filters)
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

    async def list(self, policy: Policy, *, missing_ok: bool = False) -> builtins.list[Entry]:
        """The files, in reading order. Unless `missing_ok`, a part that matches nothing is an error."""
        for file in self._files.values():
            await file.probe()
        if all(isinstance(part, Entry) for part in self._parts):
            return [entry for entry in self._entries(missing_ok) if entry]
        path = self.paths[0].path if self.paths else "<file>"
        calls = Calls(path, policy.timeout)
        return await retrying(lambda: collect(self._entries(missing_ok), calls), policy, path)

    def list_blocking(self, *, missing_ok: bool = False) -> builtins.list[Entry]:
        return retrying_blocking(
            lambda: [entry for entry in self._entries(missing_ok) if entry], Policy(), ""
        )

    def would_list(self, destination: str | os.PathLike[str]) -> bool:
        """Whether parts written to `destination` would be read as input. Blocking."""
        return any(part.would_list(checked_location(destination)) for part in self.paths)

    def _entries(self, missing_ok: bool) -> Iterator[Entry | None]:
        if not self._parts and not missing_ok:
            raise FileNotFoundError(errno.ENOENT, "the list of sources is empty")
        seen: dict[str, int] = {}
        pipes = set()
        for part, found in zip(self._parts, overlapped(_resolve, self._parts), strict=True):
            entries: Iterable[Entry | None]
            if isinstance(found, Entry):
                entries = [found]
                if not found.replayable:
                    pipe = found.handle if isinstance(found.handle, Pipe) else id(found.handle)
                    if pipe in pipes:
                        raise ValueError(f"{found.path} is given twice, and can be read only once")
                    pipes.add(pipe)
            else:
                assert isinstance(part, PathSource)
                entries = part.entries(found, missing_ok=missing_ok)
            for entry in entries:
                if entry and len(self._parts) > 1:
                    times = seen[entry.name] = seen.get(entry.name, 0) + 1
                    if times > 1:
                        entry = entry._replace(name=f"{entry.name}//{times}")
                yield entry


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


async def collect(items: Iterator[_T | None], calls: Calls) -> list[_T]:
    """Drain a blocking iterator on an I/O thread, in slices, so that the deadline is for making progress."""
    results: list[_T] = []

    def take_slice() -> bool:
        deadline = time.monotonic() + _SLICE_SECONDS
        for item in items:
            if item is not None:
                results.append(item)
            if time.monotonic() > deadline:
                return True
        return False

    while await calls.run(take_slice):
        pass
    return results
