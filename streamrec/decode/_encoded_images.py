"""The column of images that have not been decoded yet.

Pixels take many times the room of their files. So an `Image` column stays in this form while rows are
shuffled, flattened, mixed or renamed, and `_pixels.py` decodes it once, into the batch that is delivered.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamrec.decode._bytes import Bytes, Rows, row_numbers

if TYPE_CHECKING:
    from streamrec.decode._image import Image

NOTES = np.dtype(
    [
        ("spec", np.int64),  # Its number among the column's specs.
        ("seed", np.uint64),  # Of the random crop.
        ("start", np.int64),  # Where the frame of the image's record lies in its file.
        ("end", np.int64),
        ("siblings", np.int64),  # The images that the record has in this column.
    ]
)
"""What travels with each image."""


class EncodedImages:
    """Images that are still JPEG or PNG files. This is how a dataset's `map` sees an `Image` column.

    `files` is their `Bytes`. `shape` is `(rows,)`, or `(rows, frames)` where a row has a window of them.
    `take` chooses rows and decodes nothing. Indexing one row, `tolist()` and `np.asarray` decode.
    """

    __slots__ = ("_notes", "_paths", "_records", "_specs", "files")

    def __init__(
        self,
        files: Bytes,
        _specs: tuple[Image, ...],
        _notes: NDArray[Any] | None = None,
        _paths: Bytes | None = None,
        _records: Bytes | None = None,
    ) -> None:
        self.files = files
        self._specs = _specs  # They may expect different files, but all give pixels of one form.
        # These three have the shape of `files`. An image's path, or its record's payload, may be empty.
        self._notes = np.zeros(files.shape, NOTES) if _notes is None else _notes
        self._paths = _blank(files.shape) if _paths is None else _paths
        self._records = _blank(files.shape) if _records is None else _records

    @classmethod
    def _concat(cls, parts: Sequence[EncodedImages]) -> EncodedImages:
        specs, notes = list(parts[0]._specs), np.concatenate([part._notes for part in parts])
        start = 0
        for part in parts:
            if part._specs != parts[0]._specs:
                specs += [spec for spec in part._specs if spec not in specs]
                numbers = np.array([specs.index(spec) for spec in part._specs])
                notes["spec"][start : start + len(part)] = numbers[part._notes["spec"]]
            start += len(part)
        files, paths, records = map(
            Bytes._concat, zip(*((part.files, part._paths, part._records) for part in parts), strict=True)
        )
        return cls(files, tuple(specs), notes, paths, records)

    def _compact(self) -> EncodedImages:
        """A copy that shares no buffer with the records, and so no longer has their payloads."""
        return EncodedImages(self.files._compact(), self._specs, self._notes.copy(), self._paths)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `files`, which has no axes for the pixels."""
        return self.files.shape

    @property
    def nbytes(self) -> int:
        """The size of the files and of their bookkeeping."""
        return self.files.nbytes + self._notes.nbytes + 2 * self._paths._spans.nbytes

    def reshape(self, shape: tuple[int, ...]) -> EncodedImages:
        """The same images in another arrangement."""
        notes = self._notes.reshape(shape)
        files, paths, records = (
            Bytes._view(part._buffers, part._spans, notes.shape)
            for part in (self.files, self._paths, self._records)
        )
        return EncodedImages(files, self._specs, notes, paths, records)

    def take(self, rows: Rows) -> EncodedImages:
        """The rows that a slice, a mask or indices choose. The files are not copied."""
        rows = rows if isinstance(rows, slice) else row_numbers(rows, len(self))
        files, paths, records = (part.take(rows) for part in (self.files, self._paths, self._records))
        return EncodedImages(files, self._specs, self._notes[rows], paths, records)

    def _decoded(self) -> Any:
        from streamrec.decode._pixels import decode_images

        columns, broken = decode_images({"image": self})
        if broken:
            raise broken[0].to_error()
        return columns["image"]

    def tolist(self) -> list[Any]:
        """The pixels of the rows, as nested lists."""
        return list(self._decoded().tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._decoded(), dtype)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int | Rows) -> Any:
        if isinstance(index, int | np.integer):
            return self.take([int(index)])._decoded()[0]
        return self.take(index)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedImages, (self.files, self._specs, self._notes, self._paths)

    def _describe(self) -> str:
        """What it decodes to, in words. Columns can be joined if these are the same."""
        spec = self._specs[0]
        return f"encoded images of {spec.dtype} {(*self.shape[1:], *spec._output_shape)}"

    def __repr__(self) -> str:
        return f"<EncodedImages: {math.prod(self.shape)} files in {len(self)} rows, {self.nbytes} bytes>"


def _blank(shape: tuple[int, ...]) -> Bytes:
    return Bytes._view((b"",), np.zeros((math.prod(shape), 3), np.int64), shape)
