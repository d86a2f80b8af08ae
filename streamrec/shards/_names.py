"""The names of an output: one file, or numbered shards such as `train-00002-of-00008.gz`."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from streamrec.storage._urls import Location, checked_location, display, is_url, join, parent

MAX_SHARDS = 99_999

SUFFIX_OF_CODEC = {"none": "", "gzip": ".gz", "zlib": ".zz", "zstd": ".zst"}
CODEC_OF_SUFFIX = {
    ".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".zz": "zlib", ".zlib": "zlib",
    ".deflate": "zlib", ".bz2": "bz2", ".xz": "xz", ".snappy": "snappy",
}  # fmt: skip


class Cuts(NamedTuple):
    """Where one file of an output ends and the next begins. With nothing set, the output is one file."""

    shards: int | None = None
    records_per_file: int | None = None
    file_size: int | None = None  # Before compression.


class Target(NamedTuple):
    """Where an output goes, and how it is cut into files."""

    folder: str  # A path, which may be empty, or a URL.
    stem: str
    suffix: str
    cuts: Cuts = Cuts()
    is_numbered: bool = True

    @classmethod
    def parse(cls, to: Location, cuts: Cuts) -> Target:
        """The target for a file's name or for `name@N`. The number goes before the name's suffixes."""
        location = checked_location(to)
        name = os.path.basename(location)
        if name in ("", ".", "..") or (is_url(location) and location.count("/") < 3):
            raise ValueError(f"{display(location)!r} is a folder, and the output needs the name of a file")
        if spec := re.fullmatch(r"(.+)@([0-9]{1,9})(\..*)?", name):
            if cuts.shards not in (None, int(spec[2])):
                raise ValueError(
                    f"the count in {name} does not agree with the {cuts.shards} shards asked for"
                )
            stem, suffix, cuts = spec[1], spec[3] or "", cuts._replace(shards=int(spec[2]))
        else:
            parts = re.fullmatch(r"(.+?)((?:\.[A-Za-z][A-Za-z0-9]*){0,2})", name, re.DOTALL)
            assert parts is not None
            stem, suffix = parts.groups()
        if cuts.shards is not None and not 0 < cuts.shards <= MAX_SHARDS:
            raise ValueError(f"the number of shards must be from 1 to {MAX_SHARDS}, not {cuts.shards}")
        given = sum(value is not None for value in cuts)
        if given > 1:
            raise ValueError("choose one of a number of shards, a number of records per file and a file size")
        return cls(parent(location), stem, suffix, cuts, is_numbered=bool(given))

    @property
    def codec(self) -> str:
        """The compression that the suffix promises."""
        return CODEC_OF_SUFFIX.get(os.path.splitext(self.stem + self.suffix)[1].lower(), "none")

    def names(self, count: int) -> list[str]:
        if not self.is_numbered:
            return [self.stem + self.suffix]
        return [f"{self.stem}-{number:05}-of-{count:05}{self.suffix}" for number in range(count)]

    def locations(self, count: int) -> list[str]:
        return [join(self.folder, name) for name in self.names(count)]

    def is_shard(self, name: str) -> bool:
        """Whether a pattern for this output's shards would match `name`, whatever the size of its set."""
        pattern = f"{re.escape(self.stem)}-[0-9]{{5}}-of-[0-9]{{5}}{re.escape(self.suffix)}"
        return self.is_numbered and re.fullmatch(pattern, name) is not None
