"""From columns of `EncodedImages` to their pixels."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import DecodeError, Error, LimitError
from streamrec.decode._bytes import splits_of
from streamrec.decode._cells import cell_of
from streamrec.decode._columns import Arrays, Bytes, Column, Masked, Ragged, leaf_of
from streamrec.decode._decoder import Misfit
from streamrec.decode._encoded_images import EncodedImages
from streamrec.decode._image import MAX_PIXELS, Image, Window
from streamrec.decode._image_codecs import decode_file
from streamrec.decode._image_headers import BrokenImage, Header, read_header

MAX_BATCH_PIXEL_BYTES = 4 << 30
"""The pixels of one batch may take this much, or `memory_limit` if that is more."""

_Shape = tuple[int, int, int]

Share = Callable[[Callable[[int], None], Sequence[int]], None]
"""Calls a function for each position in a list, perhaps on several threads, and waits for all the calls.

The list has the bytes that each call needs while it runs.
"""


class Origins(NamedTuple):
    """For each row: a seed, and its record's file, the offsets of its frame, and its payload or no bytes."""

    seeds: NDArray[np.uint64]
    paths: Bytes | None = None
    starts: NDArray[np.int64] | None = None
    ends: NDArray[np.int64] | None = None
    payloads: Bytes | None = None


class Broken(NamedTuple):
    """A row with an image that cannot be decoded, and the record that the image came from."""

    misfit: Misfit
    path: str | None
    start: int
    end: int
    payload: bytes | None  # Only if the row is the whole record, so that replaying it repeats no other row.

    def to_error(self) -> Error:
        return self.misfit.to_error(self.path, None if self.path is None else self.start, None)


def with_origins(columns: Mapping[str, Column], origins: Origins) -> dict[str, Column]:
    """Tell each image where it came from, and give it a seed of its own."""
    marked = dict(columns)
    for name, column in columns.items():
        if isinstance(images := leaf_of(column), EncodedImages):
            bounds, flat = _bounds(column), images.reshape((-1,))
            counts = np.diff(bounds)
            rows = np.repeat(np.arange(len(column)), counts)
            notes, places = flat._notes.copy(), (np.arange(len(rows)) - bounds[rows]).astype(np.uint64)
            notes["seed"] = _scrambled(_scrambled(origins.seeds)[rows] + places)
            notes["siblings"] = counts[rows]
            if origins.starts is not None and origins.ends is not None:
                notes["start"], notes["end"] = origins.starts[rows], origins.ends[rows]
            paths, records = (None if b is None else b.take(rows) for b in (origins.paths, origins.payloads))
            flat = EncodedImages(flat.files, flat._specs, notes, paths, records)
            marked[name] = _with_leaf(column, flat.reshape(images.shape))
    return marked


def _one_by_one(function: Callable[[int], None], scratch: Sequence[int]) -> None:
    for number in range(len(scratch)):
        function(number)


def decode_images(
    columns: Mapping[str, Column], share: Share = _one_by_one, memory_limit: int = 0, seed: int = 0
) -> tuple[dict[str, Column], list[Broken]]:
    """The columns with pixels in place of encoded images, and the rows that have a broken one, in order.

    Those rows are still there, with pixels that mean nothing. `seed` changes every random crop.
    Raises LimitError if the pixels would be too large.
    """
    works = [
        _Work(name, images, _bounds(column), seed)
        for name, column in columns.items()
        if isinstance(images := leaf_of(column), EncodedImages)
    ]
    if not works:
        return dict(columns), []
    limit = max(MAX_BATCH_PIXEL_BYTES, memory_limit)
    if (is_past := np.sum([work.running_bytes() for work in works], axis=0) > limit).any():
        row = int(is_past.argmax())
        reason = (
            f"the pixels of one batch would take more than the limit of {limit} bytes;"
            " lower batch_size, give Image a resize, or raise memory_limit"
        )
        work = next(work for work in works if work.bounds[row + 1] > work.bounds[row])
        crowded = Misfit(row, None, reason, LimitError, limit, "batch_size")
        raise work.report(int(work.bounds[row]), crowded).to_error()
    for work in works:
        work.allocate()
    jobs = [(work, number) for work in works for number in work.headers]
    share(lambda job: jobs[job][0].decode(jobs[job][1]), [work.scratch(number) for work, number in jobs])
    decoded = {**columns, **{work.name: _with_leaf(columns[work.name], work.pixels()) for work in works}}
    broken: dict[int, Broken] = {}
    for work in works:
        for number in sorted(work.failures):
            if (misfit := work.misfit(number)).row not in broken:
                broken[misfit.row] = work.report(number, misfit)
    return decoded, [broken[row] for row in sorted(broken)]


class _Work:
    """The images of one column, numbered in order. Any number of threads may `decode` different ones."""

    def __init__(self, name: str, images: EncodedImages, bounds: NDArray[np.int64], seed: int) -> None:
        self.name = name
        self.bounds = bounds
        self.headers: dict[int, Header] = {}  # Of the images that are worth decoding.
        self._windows: dict[int, tuple[Window, _Shape]] = {}  # Of those that are resized.
        self.failures: dict[int, BrokenImage] = {}
        self._arrangement = images.shape
        self._images = images = images.reshape((-1,))
        self._files = list(images.files._memoryviews())
        specs = [images._specs[number] for number in images._notes["spec"].tolist()]
        self._dtype = images._specs[0]._numpy_dtype
        self._shape: Any = images._specs[0]._output_shape
        # The images of a row share their crop, so that the frames of a clip stay aligned.
        totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(images._notes["seed"])])
        seeds = np.repeat(np.diff(totals[bounds]) + np.uint64(seed), np.diff(bounds)).tolist()
        for number, (file, spec) in enumerate(zip(self._files, specs, strict=True)):
            try:
                self.headers[number] = header = _checked_header(file, spec)
            except BrokenImage as failure:
                self.failures[number] = failure.with_traceback(None)
                continue
            size = header.height, header.width
            if spec.resize not in (None, size) or spec.crop == "random":
                self._windows[number] = spec._window(*size, seeds[number]), self._stored_shape(number)

    def _stored_shape(self, number: int) -> _Shape:
        if (header := self.headers.get(number)) is None:
            return 0, 0, 0
        return header.height, header.width, self._shape[2] or header.channels

    def running_bytes(self) -> NDArray[np.int64]:
        """For each row, the size of the pixels up to its end."""
        if None not in self._shape:
            return self.bounds[1:] * int(math.prod(self._shape) * self._dtype.itemsize)
        sizes = [math.prod(self._stored_shape(number)) for number in range(len(self._files))]
        return splits_of(sizes)[self.bounds[1:]] * self._dtype.itemsize

    def allocate(self) -> None:
        self._out: Any
        if None in self._shape:
            self._out = [np.empty(self._stored_shape(n), self._dtype) for n in range(len(self._files))]
        else:
            self._out = _kernel.empty((len(self._files), *self._shape), self._dtype)

    def scratch(self, number: int) -> int:
        """The bytes of an image before it is resized."""
        return math.prod(self._windows[number][1]) * self._dtype.itemsize if number in self._windows else 0

    def decode(self, number: int) -> None:
        file, header, out = self._files[number], self.headers[number], self._out[number]
        try:
            if number not in self._windows:
                decode_file(file, header, out)
            else:
                window, shape = self._windows[number]
                # It starts off a boundary, since libjpeg would write aligned rows past the CPU's cache.
                whole = np.empty(math.prod(shape) + 1, self._dtype)[1:].reshape(shape)
                decode_file(file, header, whole)
                _kernel.resize(whole, *window, out)
        except BrokenImage as failure:
            self.failures[number] = BrokenImage(failure.reason, failure.limit)  # Without the frames it holds.

    def pixels(self) -> Column:
        arrangement = self._arrangement
        if None not in self._shape:
            dense: NDArray[Any] = self._out.reshape(*arrangement, *self._shape)
            return dense
        column: Column = Arrays(self._out, self._dtype)
        for axis in range(len(arrangement) - 1, 0, -1):  # The frames of a window may differ in size.
            column = Ragged(column, np.arange(math.prod(arrangement[:axis]) + 1) * arrangement[axis])
        return column

    def misfit(self, number: int) -> Misfit:
        failure, row = self.failures[number], cell_of(self.bounds, number)
        first, stop = self.bounds[row : row + 2]
        which = f", image {number - first}" if stop - first > 1 else ""
        error_type = DecodeError if failure.limit is None else LimitError
        reason = f"feature {self.name!r}{which}: {failure.reason}"
        return Misfit(row, self.name, reason, error_type, failure.limit)

    def report(self, number: int, misfit: Misfit) -> Broken:
        images, notes = self._images, self._images._notes[number]
        is_whole = notes["siblings"] == self.bounds[misfit.row + 1] - self.bounds[misfit.row]
        payload = images._records[number] if is_whole and len(self._arrangement) == 1 else b""
        path = os.fsdecode(images._paths[number])
        return Broken(misfit, path or None, int(notes["start"]), int(notes["end"]), payload or None)


def _checked_header(file: memoryview, spec: Image) -> Header:
    header = read_header(file)
    size = header.height, header.width
    if math.prod(size) > MAX_PIXELS:
        reason = f"an image of {size[0]} by {size[1]} is past the limit of {MAX_PIXELS} pixels"
        raise BrokenImage(reason, MAX_PIXELS)
    if math.prod(size) > header.most_pixels_a_byte * len(file):
        raise BrokenImage(f"{len(file)} bytes are too few for an image of {size[0]} by {size[1]}")
    if spec.shape[0] not in (None, size[0]) or spec.shape[1] not in (None, size[1]):
        raise BrokenImage(
            f"expected an image whose height and width are {spec.shape[:2]}, found {size};"
            " None in shape takes any size, and resize gives all one size"
        )
    return header


def _with_leaf(column: Column, leaf: Column) -> Column:
    if isinstance(column, Ragged):
        return Ragged(_with_leaf(column.values, leaf), column.row_splits)
    return Masked(_with_leaf(column.values, leaf), column.valid) if isinstance(column, Masked) else leaf


def _bounds(column: Any) -> NDArray[np.int64]:
    """Where the images of each row start, among all that are inside the column."""
    if isinstance(column, Ragged):
        return _bounds(column.values)[column.row_splits]
    if isinstance(column, Masked):
        return _bounds(column.values)
    return np.arange(len(column) + 1) * int(math.prod(column.shape[1:]))


def _scrambled(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's mixing, so that sums of neighbouring keys do not coincide."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys
