"""What a watcher has seen of the files in one place, in about 25 bytes a file.

A file is a 64-bit key of its name and a 64-bit number for its version. The names themselves are needed only
to go round the files, and to say which have gone, so they are kept compressed.
"""

from __future__ import annotations

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

Keys = NDArray[np.int64]
Numbers = NDArray[np.uint64]

CHUNK = 256

# In the place of a version's number.
UNKNOWN = 0
IGNORED = 1  # Its changes are of no interest.
DOUBTED = 2  # Whatever it looks like next is news.
_NO_VERSION = 3

# Given names and their keys: the version in which an earlier run finished each file, UNKNOWN or IGNORED.
Recall = Callable[[Sequence[str], Keys], Numbers]


def version_of(text: str) -> int:
    """Ledgers store this number."""
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") if text else 0


def number_of(version: str) -> int:
    return version_of(version) or _NO_VERSION


def keys_of(names: Sequence[str]) -> Keys:
    """They hold within one process only."""
    return np.fromiter(map(hash, names), np.int64, len(names))


def places_of(keys: Keys, among: Keys) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
    """Where those of `keys` that are `among` some sorted ones stand there, and which those are."""
    places = among.searchsorted(keys)
    is_there = among.take(places, mode="clip") == keys if len(among) else np.zeros(len(keys), bool)
    return places[is_there], is_there


def place_of(name: str, among: memoryview) -> int | None:
    place = bisect.bisect_left(among, key := hash(name))
    return place if place < len(among) and among[place] == key else None


class Chunk(NamedTuple):
    names: bytes
    keys: Keys
    versions: Numbers

    @classmethod
    def of(cls, names: Iterable[str], keys: Keys, versions: Numbers) -> Chunk:
        compressed = zstandard.compress("\0".join(names).encode("utf-8", "surrogatepass"), 1)
        return cls(bytes(memoryview(compressed)), keys, versions)  # The original is as large as its input.


def names_in(chunk: bytes) -> list[str]:
    return zstandard.decompress(chunk).decode("utf-8", "surrogatepass").split("\0")


class Packed:
    """Files in the order of their keys. It never changes."""

    __slots__ = ("chunk_numbers", "chunks", "keys", "versions")

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        keys = np.concatenate([np.empty(0, np.int64), *(chunk.keys for chunk in chunks)])
        order = keys.argsort()
        self.keys = keys[order]
        self.versions = np.concatenate([np.empty(0, np.uint64), *(chunk.versions for chunk in chunks)])[order]
        sizes = [len(chunk.keys) for chunk in chunks]
        self.chunk_numbers = np.arange(len(chunks), dtype=np.uint32).repeat(sizes)[order]
        self.chunks = [chunk.names for chunk in chunks]

    def get(self, name: str) -> int:
        place = place_of(name, self.keys.data)
        return UNKNOWN if place is None else self.versions.item(place)


_NOTHING = Packed([])


class Versions:
    """Files that were packed, and the changes since. One thread changes it, and any may read it."""

    def __init__(self) -> None:
        self.packed = _NOTHING
        self.recent: dict[str, int] = {}

    def get(self, name: str) -> int:
        return self.packed.get(name) if (version := self.recent.get(name)) is None else version

    def __contains__(self, name: str) -> bool:
        return self.get(name) != UNKNOWN

    def __iter__(self) -> Iterator[str]:
        chunks, recent = self.packed.chunks, self.recent.copy()
        yield from (name for name, version in recent.items() if version)
        yield from (name for chunk in chunks for name in names_in(chunk) if name not in recent)

    def __setitem__(self, name: str, version: int) -> None:
        if version == self.packed.get(name):
            self.recent.pop(name, None)
        else:
            self.recent[name] = version

    @property
    def is_loose(self) -> bool:
        return len(self.recent) > 32 + len(self.packed.keys) // 16

    def repacked(self) -> tuple[Packed, dict[str, int]]:
        """Blocking. Everything, and the changes that have gone into it."""
        packed, recent, chunks = self.packed, self.recent.copy(), []
        older = (name for chunk in packed.chunks for name in names_in(chunk) if name not in recent)
        while names := list(itertools.islice(older, CHUNK)):
            keys = keys_of(names)
            chunks.append(Chunk.of(names, keys, packed.versions[packed.keys.searchsorted(keys)]))
        newer = (name for name, version in recent.items() if version)
        while names := list(itertools.islice(newer, CHUNK)):
            chunks.append(Chunk.of(names, keys_of(names), np.array([recent[n] for n in names], np.uint64)))
        return Packed(chunks), recent

    def replace(self, packed: Packed, included: dict[str, int]) -> None:
        later = {name: version for name, version in self.recent.items() if included.get(name) != version}
        later |= {name: self.packed.get(name) for name in included if name not in self.recent}
        self.packed = packed
        self.recent = later


class Tally:
    """One listing, held against what is known. A first listing is held against what can be recalled."""

    def __init__(self, known: Versions, recall: Recall | None) -> None:
        self._packed, self._recent, self._recall = known.packed, known.recent.copy(), recall
        self._is_met = np.zeros(len(self._packed.keys), bool)
        self._unmet = set(self._recent)
        self.recalled: list[Chunk] = []

    def meet(self, names: Sequence[str]) -> list[int]:
        """The version that each of these files is known in."""
        versions: list[int] = [UNKNOWN] * len(names)
        # Event files are always reported, since they change how the files beside them are judged.
        if self._recall is not None and "tfevents" not in "".join(names):
            numbers = self._recall(names, keys := keys_of(names))
            versions = numbers.tolist()
            if (is_known := numbers != UNKNOWN).any():
                chunk = Chunk.of(itertools.compress(names, versions), keys[is_known], numbers[is_known])
                self.recalled.append(chunk)
        elif len(self._is_met):
            places, is_known = places_of(keys_of(names), self._packed.keys)
            numbers = np.zeros(len(names), np.uint64)
            numbers[is_known], self._is_met[places] = self._packed.versions[places], True
            versions = numbers.tolist()
        if self._recent:
            self._unmet.difference_update(names)
            versions = list(map(self._recent.get, names, versions))
        return versions

    def missing(self) -> Iterator[str]:
        packed, recent = self._packed, self._recent
        yield from (name for name in self._unmet if recent[name])
        if not self._is_met.all():
            for number in np.unique(packed.chunk_numbers[~self._is_met]).tolist():
                names = names_in(packed.chunks[number])
                is_unmet = ~self._is_met[packed.keys.searchsorted(keys_of(names))]
                yield from (name for name in itertools.compress(names, is_unmet) if name not in recent)
