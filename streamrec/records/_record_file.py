"""Random access to the records of one file, and writing the index that makes it quick."""

from __future__ import annotations

import operator
import os
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._checks import boolean, integer, plain_function
from streamrec._errors import CorruptError, DataLossError, Error, TruncatedError
from streamrec.records import _index
from streamrec.records._codecs import PLAIN, normalize_compression
from streamrec.records._detect import PROBE_SIZE, UNKNOWN, detect_codec, sniff
from streamrec.records._frames import Frames, Position, Signal
from streamrec.records._header import FOOTER_SIZE, FRAME_OVERHEAD, HEADER_SIZE, payload_length
from streamrec.records._index import Index, Stamp
from streamrec.records._reader import DEFAULT_MAX_RECORD_SIZE, FrameReader, record_too_large
from streamrec.records._text_index import check_text_index, format_text_index, parse_text_index
from streamrec.storage import _blocking
from streamrec.storage._blocking import RandomFile
from streamrec.storage._replace import replace_file
from streamrec.storage._settings import DEFAULT_CACHE_SIZE
from streamrec.storage._urls import Location, beside, checked_cache, checked_location, with_cache

_BUNDLE_SIZE = 1 << 20


def build_index(
    file: RandomFile,
    compression: str | None = "auto",
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    *,
    verify: bool = False,
    on_progress: Callable[[int], object] | None = None,
) -> Index:
    """Walk a file's frames. The index's stamp holds only the size."""
    members = array("q")
    offsets: list[NDArray[np.int64]] = []
    reader = FrameReader(
        file.as_input(),
        file.path,
        compression=compression,
        verify=verify,
        max_record_size=max_record_size,
        on_member=lambda *pair: members.extend(pair),
    )
    while (found := reader.read(_BUNDLE_SIZE)) is not Signal.END:
        if isinstance(found, Frames):
            offsets.append(found.footers[:, 0].copy())
        if on_progress:
            on_progress(reader.input.position)
    return Index(
        reader.codec or PLAIN,
        np.concatenate([[0], *offsets]).astype(np.int64, copy=False),
        np.array(members, np.int64).reshape(-1, 2),
        Stamp(reader.input.position, 0, 0),
    )


def write_index(
    path: Location,
    to: Location | None = None,
    *,
    format: Literal["streamrec", "dali"] = "streamrec",
    compression: str | None = "auto",
    max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
    on_progress: Callable[[int], object] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Check every CRC of a record file, write its offset index, and return the number of records.

    The index goes to `to`. By default that is `.NAME.srindex`, where readers look for it, or `NAME.idx`
    in the "dali" format, which only describes uncompressed files. `on_progress` gets the stored bytes read.
    `storage_options` say how both are reached, if they are URLs.
    """
    max_record_size = integer("max_record_size", max_record_size)
    if on_progress is not None:
        plain_function("on_progress", on_progress)
    if format not in ("streamrec", "dali"):
        raise ValueError(f"format must be 'streamrec' or 'dali', not {format!r}")
    path = checked_location(path, storage_options)
    if to is not None:
        to = checked_location(to, storage_options)
    else:
        to = _blocking.with_suffix(path, ".idx") if format == "dali" else _index.index_location(path)
    if os.fspath(to) == os.fspath(path) or (
        os.path.exists(to) and os.path.exists(path) and os.path.samefile(to, path)
    ):
        raise ValueError(f"the index would overwrite its own file, {_blocking.display(path)}")
    if _holds_records(to):
        raise ValueError(f"the index would overwrite a record file, {_blocking.display(to)}")
    with _blocking.open_random(path) as file:
        if format == "dali" and (codec := detect_codec(file)) != PLAIN:
            raise ValueError(f"a DALI index needs an uncompressed file, and {file.path} is {codec}")
        index = build_index(file, compression, max_record_size, verify=True, on_progress=on_progress)
        if index.stamp.size != file.size:
            raise Error("the file changed while it was being indexed", path=file.path)
        if format == "dali":
            data = format_text_index(index.offsets)
        else:
            data = replace(
                index, stamp=Stamp(file.size, _index.sampled_crc(file), _index.whole_crc(file))
            ).to_bytes()
    replace_file(to, [data])
    return len(index)


def _holds_records(location: Location) -> bool:
    if not _blocking.is_file(location):
        return False
    with _blocking.open_random(location) as file:
        return sniff(file.read_at(0, PROBE_SIZE), final=True) != UNKNOWN


class RecordFile:
    """The records of one file or URL, by number: `len(file)`, `file[i]`, `file[a:b]` and `take`.

    It uses `index` (ours or DALI's), else `.NAME.srindex`, else an index that it builds in memory when
    first needed. A record of a plain file costs one read; of a compressed one, inflating its member up to
    it. Threads and forked children may share a RecordFile, and it pickles. `storage_options`, `cache_dir`
    and `cache_size` are those of `read_records`.
    """

    def __init__(
        self,
        path: Location,
        *,
        index: Location | None = None,
        compression: str | None = "auto",
        verify: bool = True,
        max_record_size: int = DEFAULT_MAX_RECORD_SIZE,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Location | None = None,
        cache_size: int = DEFAULT_CACHE_SIZE,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"RecordFile takes one path or URL, not {type(path).__name__}: use read_records")
        path = checked_location(path, storage_options)
        self.path = _blocking.display(path)
        location = path if _blocking.is_url(path) else beside(path, os.path.abspath(path))
        cache = checked_cache(cache_dir, cache_size)
        self._location = with_cache(location, cache)
        self._compression = normalize_compression(compression)
        self._verify = boolean("verify", verify)
        self._max_record_size = integer("max_record_size", max_record_size)
        self._index: Index | None = None
        self._listed: NDArray[np.int64] | None = None  # The (offset, size) rows of a text index.
        self._closed = False
        self._process: _Handles | None = None
        try:
            file = self._handles().file
            if index is not None:
                self._adopt(with_cache(checked_location(index, storage_options), cache), file)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._full_index() if self._listed is None else self._listed)

    @overload
    def __getitem__(self, which: SupportsIndex) -> bytes: ...
    @overload
    def __getitem__(self, which: slice) -> list[bytes]: ...
    def __getitem__(self, which: SupportsIndex | slice) -> bytes | list[bytes]:
        if isinstance(which, slice):
            return self.take(range(*which.indices(len(self))))
        return self._read(self._number(which))

    def __iter__(self) -> Iterator[bytes]:
        return map(self._read, range(len(self)))

    def take(self, indices: Iterable[SupportsIndex]) -> list[bytes]:
        """The records at `indices`, or under a mask. They are read in file order, each member once."""
        wanted = list(indices)
        if wanted and all(isinstance(which, bool | np.bool_) for which in wanted):
            if len(wanted) != len(self):
                raise IndexError(f"the mask has {len(wanted)} values, and {self.path} has {len(self)}")
            wanted = [number for number, chosen in enumerate(wanted) if chosen]
        numbers = [self._number(which) for which in wanted]
        found = {number: self._read(number) for number in sorted(set(numbers), key=self._frame)}
        return [found[number] for number in numbers]

    def close(self) -> None:
        """Close the file. Reading afterwards is a ValueError."""
        self._closed = True
        handles, self._process = self._process, None
        if handles:
            handles.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_process": None}

    def __repr__(self) -> str:
        return f"RecordFile({self.path!r})"

    def _handles(self) -> _Handles:
        if self._closed:
            raise ValueError(f"{self!r} is closed")
        handles = self._process
        if handles is None or handles.pid != os.getpid():
            handles = self._process = _Handles(_blocking.open_random(self._location))
        return handles

    def _full_index(self) -> Index:
        if self._index is None:
            handles = self._handles()
            with handles.lock:
                if self._index is None:
                    stored = _index.load_index(self._location)
                    if stored is None or self._compression not in ("auto", stored.codec):
                        stored = build_index(handles.file, self._compression, 1 << 62)
                    self._index = stored
        return self._index

    def _adopt(self, location: Location, file: RandomFile) -> None:
        data, name = _blocking.read_bytes(location), _blocking.display(location)
        if data.startswith(_index.MAGIC):
            self._index = _index.parse_index(data, name)
            _index.check_belongs(self._index, location, file, self._location)
            return
        self._listed = parse_text_index(data, name)
        if (codec := detect_codec(file)) != PLAIN:
            raise ValueError(f"a DALI index needs an uncompressed file, and {self.path} is {codec}")
        check_text_index(self._listed, name, file)

    def _number(self, which: SupportsIndex) -> int:
        number, count = operator.index(which), len(self)
        if not -count <= number < count:
            raise IndexError(f"record {number} is out of range: {self.path} has {count}")
        return number % count

    def _frame(self, number: int) -> tuple[int, int]:
        if self._listed is None:
            return self._full_index().frame(number)
        offset, size = self._listed[number].tolist()
        return offset, size

    def _read(self, number: int) -> bytes:
        offset, size = self._frame(number)
        length, handles = size - FRAME_OVERHEAD, self._handles()
        place: dict[str, Any] = {
            "path": self.path,
            "offset": offset,
            "index": number if self._listed is None else None,
        }
        if length > self._max_record_size:
            raise record_too_large(length, self._max_record_size, **place)
        if self._index is None or self._index.codec == PLAIN:
            frame = memoryview(bytearray(max(0, min(size, handles.file.size - offset))))
            frame = frame[: handles.file.readinto_at(offset, frame)]
        else:
            frame = self._inflate(handles, self._index, Position(offset, number), size)
        _, _, stop, status = _kernel.scan_frames(
            frame, 0, len(frame), verify=self._verify, max_record_size=length, max_records=1
        )
        if stop == size:
            return bytes(frame[HEADER_SIZE:-FOOTER_SIZE])
        found = payload_length(frame)
        error: DataLossError
        if found == length and status == _kernel.ScanStatus.BAD_PAYLOAD:
            error = CorruptError("the payload does not match its CRC", **place)
        elif len(frame) < size or (
            self._listed is not None and offset + FRAME_OVERHEAD + (found or 0) > handles.file.size
        ):
            error = TruncatedError("the file ends before this record does", **place)
        else:
            error = CorruptError("the header is damaged, or the index is stale or of another file", **place)
        raise error

    def _inflate(self, handles: _Handles, index: Index, frame: Position, size: int) -> memoryview:
        """Each thread keeps its reader and last frames, so that reading forward inflates the file once."""
        reader, frames = vars(handles.thread).pop("recent", (None, None))
        if not (frames and frames.start <= frame.offset < frames.stop):
            if not (reader and index.member_at(frame.offset)[1] <= reader.position.offset <= frame.offset):
                reader = FrameReader(
                    handles.file.as_input(),
                    self.path,
                    compression=index.codec,
                    verify=False,
                    max_record_size=1 << 62,
                    start=frame,
                    index=index,
                )
            while reader.pass_over(offset=frame.offset) is Signal.AGAIN:
                pass
            while (frames := reader.read(size)) is Signal.AGAIN:
                pass
            if not isinstance(frames, Frames) or frames.start != frame.offset:
                return memoryview(bytes(size))
        handles.thread.recent = reader, frames
        start = frames.spans.item(0, 1) - HEADER_SIZE + frame.offset - frames.start
        return memoryview(frames.buffers[0])[start : start + min(size, frames.stop - frame.offset)]


class _Handles:
    """What a process cannot share with its children."""

    def __init__(self, file: RandomFile) -> None:
        self.pid = os.getpid()
        self.file = file
        self.lock = threading.Lock()
        self.thread = threading.local()
