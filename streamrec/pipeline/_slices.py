"""Slicing a dataset: counting the records of its files, and finding where a record starts."""

from __future__ import annotations

import re
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeAlias

from streamrec import _checks
from streamrec._errors import DataLossError
from streamrec._options import Options
from streamrec.discovery._overlap import overlapped
from streamrec.engine._accept import Trail
from streamrec.engine._bundle import Step
from streamrec.pipeline._source_stream import SourceStream
from streamrec.plan._parts import Part
from streamrec.records._index import load_index
from streamrec.stages import _read
from streamrec.storage._apart import apart
from streamrec.storage._entry import Entry

Bound: TypeAlias = int | str | None

_WALKS_AT_ONCE = 8
_ALL = (1 << 62) - 1


class Counts(dict[Entry, int]):
    """The numbers of records of the files that have been counted."""

    def known(self, part: Part) -> Part:
        count = self.get(part.entry)
        return part if count is None else part._replace(entry=part.entry._replace(records=count))

    def learn(self, parts: Sequence[Part]) -> list[Part]:
        """Blocking. The parts, each with its count."""
        if entries := [part.entry for part in parts if self.known(part).records is None]:
            found = apart(entries, partial(_count_files, entries))
            self.update(zip(entries, found, strict=True))
        return list(map(self.known, parts))


def checked_bound(name: str, bound: Any) -> Bound:
    if not isinstance(bound, str):
        return None if bound is None else _checks.integer(name, bound, -_ALL)
    if not re.fullmatch(r"-?([0-9]+\.?[0-9]*|\.[0-9]+) ?%", bound.strip()) or abs(_percent(bound)) > 100:
        raise ValueError(
            f"{name} must be a record's number, or a share from '-100%' to '100%'; not {bound!r}"
        )
    return bound


def _percent(bound: str) -> float:
    return float(bound.strip().removesuffix("%"))


def count_parts(parts: Sequence[Part], counts: Counts) -> int:
    return sum(part.records or 0 for part in counts.learn(parts))


def sliced(parts: Sequence[Part], start: Bound, stop: Bound, counts: Counts) -> tuple[Part, ...]:
    """Blocking. Files are counted only as far as the bounds need it."""

    def number(bound: int | str) -> int:
        if isinstance(bound, int) and bound >= 0:
            return bound
        total = count_parts(parts, counts)
        if isinstance(bound, int):
            return max(0, bound + total)
        # A share that counts from the end does so even if it rounds to no record.
        return round(_percent(bound) * total / 100) + (total if _percent(bound) < 0 else 0)

    first, last = number(start or 0), None if stop is None else number(stop)
    chosen: list[Part] = []
    for index, each in enumerate(parts):
        if last is None and first <= 0:
            return *chosen, *map(counts.known, parts[index:])
        if last is not None and last <= max(first, 0):
            break
        if counts.known(each).records is None:
            counts.learn(parts[index : index + min(index + 1, _WALKS_AT_ONCE)])
        part = counts.known(each)
        size = part.records or 0
        if first < size:
            chosen.append(_cut(part, max(first, 0), size if last is None else min(last, size)))
        first, last = first - size, None if last is None else last - size
    return tuple(chosen)


def _cut(part: Part, start: int, stop: int) -> Part:
    """The part's own records from `start` up to `stop`."""
    entry, first = part.entry, part.first
    offset_of = partial(apart, entry)
    if stop < (part.records or 0):
        part = part._replace(stop=first + stop, end=offset_of(partial(_offset_of, entry, first + stop)))
    if start:
        part = part._replace(first=first + start, start=offset_of(partial(_offset_of, entry, first + start)))
    return part


class _Walk(SourceStream[Step]):
    """Passes `skip` records by their headers, and gives the steps that it makes."""

    def __init__(self, entries: list[Entry], skip: int) -> None:
        options = Options(skip=skip, limit=1, verify=False, max_record_size=_ALL, memory_limit=32 << 20)
        super().__init__(options.make_source(entries), options)
        self.ends: list[int] = []  # The number of records of each file that has been passed.
        advance = self._plan.advance

        def note(step: Step) -> None:
            if step.ending:
                self.ends.append(step.place.records)
            advance(step)

        self._plan.advance = note  # type: ignore[method-assign,assignment]

    def _read(self) -> Coroutine[Any, Any, None]:
        return _read.read_records(self._scheduler, self._plan, keeps_payloads=False)

    def _unpack(self, result: tuple[None, Trail, range]) -> Iterator[Step]:
        return (step for step, *_ in result[1].steps)


def _count_files(entries: list[Entry]) -> list[int]:
    def from_index(entry: Entry) -> int | None:
        index = load_index(entry.location) if entry.location else None
        return None if index is None else len(index)

    def walk(files: list[Entry]) -> list[int]:
        with _Walk(files, _ALL) as stream:
            next(stream, None)
        return stream.ends

    counts = dict(zip(entries, overlapped(from_index, entries), strict=True))
    others = [entry for entry, count in counts.items() if count is None]
    lists = [others[n::_WALKS_AT_ONCE] for n in range(min(len(others), _WALKS_AT_ONCE))]
    with ThreadPoolExecutor(_WALKS_AT_ONCE) as pool:
        for files, found in zip(lists, pool.map(walk, lists), strict=True):
            counts.update(zip(files, found, strict=True))
    return [counts[entry] or 0 for entry in entries]


def _offset_of(entry: Entry, number: int) -> int:
    if entry.location and (index := load_index(entry.location)) is not None and len(index) == entry.records:
        return int(index.offsets[number])
    with _Walk([entry], number) as stream:
        for step in stream:
            return step.locate(0)[1]
    raise DataLossError(f"the file has no record {number}", path=entry.path)
