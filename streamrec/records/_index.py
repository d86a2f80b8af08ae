"""The offset index and its sidecar file. docs/files.md gives the format."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import CorruptError, Error, printable
from streamrec.records._codecs import CODECS, PLAIN
from streamrec.records._header import FRAME_OVERHEAD
from streamrec.storage import _blocking
from streamrec.storage._blocking import RandomFile
from streamrec.storage._replace import remove_file
from streamrec.storage._urls import Location, beside, split_query

MAGIC = b"\x89SRINDEX"

_SUFFIX = ".srindex"
_VERSION = 1
_HEADER = struct.Struct("<8sQ16sQIIQQ")
_SAMPLES = 8
_SAMPLE_SIZE = 16 << 10
_READ_SIZE = 4 << 20


class Stamp(NamedTuple):
    """What ties an index to its file's content: the stored size, and CRCs of samples and of all of it."""

    size: int
    sampled_crc: int
    whole_crc: int


@dataclass(frozen=True, eq=False)
class Index:
    """`offsets` has each frame's start, then the end. A row of `members` is (stored, inflated) offset."""

    codec: str
    offsets: NDArray[np.int64]
    members: NDArray[np.int64]
    stamp: Stamp

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def uncompressed_size(self) -> int:
        return int(self.offsets[-1])

    @property
    def seekable(self) -> bool:
        """Whether a record can be reached without inflating all that precedes it."""
        return self.codec == PLAIN or len(self.members) > 1

    def frame(self, number: int) -> tuple[int, int]:
        """A frame's offset and size."""
        start, end = self.offsets[number : number + 2].tolist()
        return start, end - start

    def first_from(self, offset: int) -> int:
        """The number of the first frame that starts at or after `offset`, or `len()`."""
        return int(self.offsets.searchsorted(min(offset, self.uncompressed_size)))

    def number_at(self, offset: int) -> int | None:
        """The number of the frame that starts at `offset`, if one does."""
        number = self.first_from(offset)
        return number if self.offsets[number] == offset else None

    def member_at(self, offset: int) -> tuple[int, int]:
        """The stored and the inflated offset of the member that holds inflated byte `offset`."""
        row = int(self.members[:, 1].searchsorted(min(offset, self.uncompressed_size), "right")) - 1
        stored, inflated = self.members[row].tolist() if row >= 0 else (0, 0)
        return stored, inflated

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(MAGIC, _VERSION, self.codec.encode(), *self.stamp, len(self), len(self.members))
        body = b"".join([header, self.offsets.astype("<i8").tobytes(), self.members.astype("<i8").tobytes()])
        return body + _kernel.masked_crc32c(body).to_bytes(4, "little")


def parse_index(data: bytes | memoryview, path: str) -> Index:
    """Read a sidecar's content. Raises CorruptError, or Error for a newer version."""
    if len(data) < _HEADER.size + 4 or data[: len(MAGIC)] != MAGIC:
        raise CorruptError("not a streamrec index", path=path)
    _, version, name, size, sampled_crc, whole_crc, records, member_count = _HEADER.unpack_from(data)
    if version > _VERSION:
        raise Error(f"the index has version {version}; this streamrec reads up to {_VERSION}", path=path)
    body = memoryview(data)[:-4]
    codec = name.rstrip(b"\0").decode("latin-1")
    if (
        len(body) == _HEADER.size + 8 * (records + 1) + 16 * member_count
        and _kernel.masked_crc32c(body) == int.from_bytes(data[-4:], "little")
        and codec in (PLAIN, *CODECS)
    ):
        numbers = np.frombuffer(body, "<i8", offset=_HEADER.size).astype(np.int64, copy=False)
        offsets, members = numbers[: records + 1], numbers[records + 1 :].reshape(-1, 2)
        if (
            numbers.min() == offsets[0] == 0
            and np.diff(offsets).min(initial=FRAME_OVERHEAD) >= FRAME_OVERHEAD
            and (np.diff(members, axis=0) >= 0).all()
            and members[:, 0].max(initial=0) <= size
            and (codec != PLAIN or offsets[-1] == size)
        ):
            return Index(codec, offsets, members, Stamp(size, sampled_crc, whole_crc))
    raise CorruptError("the index is damaged", path=path)


def sampled_crc(file: RandomFile) -> int:
    """The CRC of evenly spaced samples that include both ends, or of all of a small file."""
    if file.size <= _SAMPLES * _SAMPLE_SIZE:
        return _kernel.crc32c(file.read_at(0, file.size))
    starts = ((file.size - _SAMPLE_SIZE) * step // (_SAMPLES - 1) for step in range(_SAMPLES))
    return _kernel.crc32c(b"".join(file.read_at(start, _SAMPLE_SIZE) for start in starts))


def whole_crc(file: RandomFile) -> int:
    crc, buffer = 0, _kernel.allocate(min(file.size, _READ_SIZE))
    for start in range(0, file.size, _READ_SIZE):
        crc = _kernel.crc32c(buffer[: file.readinto_at(start, buffer.data)], crc)
    return crc


def _may_be_edited(location: Location, sidecar: Location) -> bool:
    """Whether a local file changed after its index did. Samples can miss such an edit."""
    if _blocking.is_url(location) or _blocking.is_url(sidecar):
        return False
    file, index = os.stat(location), os.stat(sidecar)
    # `cp -p` and rsync put the mtime back, but nothing can put back the ctime.
    lead = max(file.st_mtime_ns - index.st_mtime_ns, file.st_ctime_ns - index.st_ctime_ns)
    # File times are coarse. A tie is usual after writing, so it is only worth one read.
    return lead > 0 or (lead == 0 and file.st_size <= _READ_SIZE)


def check_belongs(index: Index, sidecar: Location, file: RandomFile, location: Location) -> None:
    """Raise CorruptError unless `file` has the content that was indexed."""
    stamp = index.stamp
    if (
        file.size != stamp.size
        or sampled_crc(file) != stamp.sampled_crc
        or (_may_be_edited(location, sidecar) and whole_crc(file) != stamp.whole_crc)
    ):
        reason = f"the index is stale, or belongs to another file than {file.path}"
        raise CorruptError(reason, path=_blocking.display(sidecar))


def index_location(location: Location) -> str:
    """Where a file's index is written: `.NAME.srindex`, hidden so that no pattern for shards matches it."""
    base, query = split_query(os.fspath(location))
    folder, slash, name = base.rpartition("/")
    return beside(location, f"{folder}{slash}.{name}{_SUFFIX}{query}")


def _index_locations(location: Location) -> tuple[str, str]:
    """Where a file's index is looked for. Release 0.1.0 wrote the second name."""
    return index_location(location), _blocking.with_suffix(location, _SUFFIX)


def remove_index(path: Location) -> None:
    """Remove the index of a file whose content is being replaced."""
    for sidecar in _index_locations(path):
        with contextlib.suppress(OSError):  # One that stays is found to be stale.
            remove_file(sidecar)


def load_index(location: Location) -> Index | None:
    """The sidecar index of a record file. None if there is none; a warning too if it cannot be trusted."""
    problem: Error | None = None
    for sidecar in _index_locations(location):
        try:
            return _load_sidecar(sidecar, location)
        except Error as error:
            problem = problem or error
        except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
            pass  # Buckets answer "forbidden" for what is absent, and a signed URL covers one object.
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
    if problem:
        logging.getLogger("streamrec").warning(
            "%s. It is not used: `streamrec index` writes a new one", printable(str(problem))
        )
    return None


def _load_sidecar(sidecar: str, location: Location) -> Index:
    with _blocking.open_random(sidecar) as stored:
        is_index = stored.read_at(0, len(MAGIC)) == MAGIC  # Anything else may be huge.
        buffer = _kernel.allocate(stored.size if is_index else 0).data
        index = parse_index(buffer[: stored.readinto_at(0, buffer)], stored.path)
    with _blocking.open_random(location) as file:
        check_belongs(index, sidecar, file, location)
    return index
