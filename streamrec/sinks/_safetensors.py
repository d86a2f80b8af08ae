"""The safetensors sink."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np

from streamrec.commit._destination import CHUNK_SIZE, Spool
from streamrec.decode._batch import Batch
from streamrec.ingestion._sink import BatchRefused
from streamrec.sinks._drafts import PartEncoder
from streamrec.sinks._forms import Form, form_of
from streamrec.sinks._parts import PartOptions, PartSink, is_checkpoint
from streamrec.sinks._safetensors_layout import Tensor, column_map, tensors_of
from streamrec.sinks._schema import ColumnSet

_MAX_TENSORS = 50_000  # The safetensors library opens no header past 100 MB.


class Safetensors(PartSink):
    """Writes `part-*.safetensors` files under `dest`, a folder or URL, every record exactly once.

    Args:
        part_size: Commit once this many bytes of columns have been written. The default is 256 MiB.
        lock: "auto" takes `flock` on a local disk and a lease elsewhere; "lease" always takes a lease.
            "unfenced" is "auto" that also accepts an object store without conditional writes.
        lease_timeout: Seconds after which a silent writer's lease may be taken over.
        spool_dir: A local folder for unfinished parts, when `dest` is a mount or a bucket.
        storage_options: The endpoint, region and credentials for `dest`, when it is a URL.
    """

    def __init__(self, dest: str | os.PathLike[str], **options: Unpack[PartOptions]) -> None:
        super().__init__(dest, "safetensors", **options)
        self._side_by_side = False

    def _admit(self, batch: Batch, columns: ColumnSet, schema: Mapping[str, Any]) -> Batch:
        self._side_by_side = is_checkpoint(schema)
        if self._side_by_side:
            self._check_columns({name: form_of(column) for name, column in batch.items()})
            return batch
        return columns.admit(batch)

    def _check_columns(self, forms: Mapping[str, Form]) -> None:
        owners = {"__metadata__": "the file's metadata"}
        for name, form in forms.items():
            for tensor in tensors_of(name, form.blank(0)):
                if tensor.name in owners:
                    reason = f"column {name!r} and {owners[tensor.name]} both need the tensor {tensor.name!r}"
                    raise BatchRefused(f"{reason}; rename one in a transform", path=self.destination)
                owners[tensor.name] = f"column {name!r}"

    def _join(self, batches: Sequence[Batch], forms: Mapping[str, Form]) -> list[Batch]:
        return list(batches) if self._side_by_side else super()._join(batches, forms)

    def _encoder(self, spool: Spool) -> PartEncoder:
        return _Encoder(spool, self._spool_dir or self._destination.local_folder(), self._side_by_side)


@dataclass
class _Growing:
    """One tensor of the part, as pieces of the scratch file."""

    code: str
    itemsize: int
    shape: list[int]
    last_split: int = 0
    pieces: list[tuple[int, int]] = field(default_factory=list)


class _Encoder(PartEncoder):
    """The header comes first and each tensor is contiguous, so chunks wait in a scratch file."""

    def __init__(self, spool: Spool, scratch_folder: str | None, side_by_side: bool) -> None:
        self._spool = spool
        self._scratch = tempfile.SpooledTemporaryFile(1 << 20, dir=scratch_folder)  # noqa: SIM115
        self._side_by_side = side_by_side
        self._forms: dict[str, Form] = {}
        self._tensors: dict[str, _Growing] = {}
        self._rows = 0

    def accepts(self, chunk: Batch) -> bool:
        forms = {name: form_of(column) for name, column in chunk.items()}
        if not self._side_by_side:
            return forms == self._forms
        names = (tensor.name for name, form in forms.items() for tensor in tensors_of(name, form.blank(0)))
        is_new = self._tensors.keys().isdisjoint(names) and self._forms.keys().isdisjoint(forms)
        return is_new and chunk.num_rows == self._rows and len(self._tensors) < _MAX_TENSORS

    def add(self, chunk: Batch) -> None:
        self._rows = chunk.num_rows + (0 if self._side_by_side else self._rows)
        for name, column in chunk.items():
            self._forms[name] = form_of(column)
            for tensor in tensors_of(name, column):
                self._append(tensor)

    def _append(self, tensor: Tensor) -> None:
        array, growing = tensor.array, self._tensors.get(tensor.name)
        if growing is None:
            growing = self._tensors[tensor.name] = _Growing(
                tensor.code, array.itemsize, [0, *array.shape[1:]]
            )
        elif tensor.is_splits:
            array = array[1:] + growing.last_split
        if tensor.is_splits and len(array):
            growing.last_split = int(array[-1])
        growing.shape[0] += len(array)
        growing.pieces.append((self._scratch.tell(), array.nbytes))
        if self._scratch.tell() + array.nbytes > 1 << 20:
            self._scratch.rollover()
        self._scratch.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def finish(self) -> None:
        # With the widest types first, every tensor is aligned.
        tensors = sorted(self._tensors.items(), key=lambda item: -item[1].itemsize)
        header: dict[str, Any] = {"__metadata__": column_map(self._forms, self._rows)}
        end = 0
        for name, tensor in tensors:
            start, end = end, end + sum(size for _, size in tensor.pieces)
            header[name] = {"dtype": tensor.code, "shape": tensor.shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._spool.write(len(text).to_bytes(8, "little") + text)
        buffer = memoryview(bytearray(min(CHUNK_SIZE, end)))
        for _, tensor in tensors:
            for offset, size in tensor.pieces:
                self._scratch.seek(offset)
                for done in range(0, size, CHUNK_SIZE):
                    piece = buffer[: min(CHUNK_SIZE, size - done)]
                    self._spool.write(piece[: self._scratch.readinto(piece)])
        self._scratch.close()

    def discard(self) -> None:
        self._scratch.close()
