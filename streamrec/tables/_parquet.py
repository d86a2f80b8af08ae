"""Parquet files as the input of a conversion."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from streamrec._errors import CorruptError, Error
from streamrec._extras import needs_extra
from streamrec.storage._blocking import RandomFile, open_random
from streamrec.storage._entry import Entry

with needs_extra("arrow", "Reading Parquet"):
    import pyarrow as pa
    import pyarrow.parquet as pq

_MOST_BATCH_ROWS = 1 << 16
_READ_SIZE = 1 << 20


class ParquetFiles:
    """The rows of several files in order, as record batches of about `batch_bytes`.

    `columns` chooses columns, and `casts` maps some of them to the names of Arrow types. Folders named
    `key=value` in a file's name become columns, since a partitioned table stores them nowhere else.
    """

    def __init__(
        self, entries: Sequence[Entry], columns: Sequence[str], casts: Mapping[str, str], batch_bytes: int
    ) -> None:
        self._entries, self._columns, self._batch_bytes = entries, list(columns), batch_bytes
        self._casts = {name: pa.type_for_alias(alias) for name, alias in casts.items()}
        self._partitions = _partitions([entry.name for entry in entries])
        self.rows = 0
        known = {name for values in self._partitions for name in values}
        for entry in entries:
            with _opened(entry) as file:
                self.rows += file.metadata.num_rows
                known.update(file.schema_arrow.names)
        if unknown := [name for name in (*columns, *casts) if name not in known]:
            raise ValueError(f"there is no column {unknown[0]!r}; the columns are {', '.join(sorted(known))}")

    def __iter__(self) -> Iterator[Any]:
        for entry, partition in zip(self._entries, self._partitions, strict=True):
            with _opened(entry) as file:
                stored = file.schema_arrow.names
                # pandas stores the row numbers of a filtered frame under such a name.
                wanted = self._columns or [
                    n for n in (*stored, *partition) if not n.startswith("__index_level_")
                ]
                added = {
                    key: value for key, value in partition.items() if key in wanted and key not in stored
                }
                names = [name for name in dict.fromkeys(wanted) if name in stored]
                for group in range(file.num_row_groups):
                    about = file.metadata.row_group(group)
                    rows = about.num_rows * self._batch_bytes // max(about.total_byte_size, 1)
                    for batch in file.iter_batches(min(max(rows, 1), _MOST_BATCH_ROWS), [group], names):
                        yield self._completed(batch, added)

    def _completed(self, batch: Any, added: Mapping[str, Any]) -> Any:
        for name, value in added.items():
            batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
        for name, kind in self._casts.items():
            if (number := batch.schema.get_field_index(name)) >= 0:
                try:
                    batch = batch.set_column(number, name, _cast(batch.column(number), kind))
                except pa.ArrowException as error:
                    raise ValueError(f"column {name!r}: {error}") from None
        return batch


def _cast(array: Any, kind: Any) -> Any:
    """The type of a column of lists is that of its values."""

    def inside(outer: Any) -> Any:
        is_list = isinstance(outer, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        return pa.large_list(inside(outer.value_type)) if is_list else kind

    # Rounding to a float is what the user asks for. An integer that overflows is not.
    return array.cast(inside(array.type), safe=not pa.types.is_floating(kind))


def _partitions(names: Sequence[str]) -> list[dict[str, Any]]:
    """The values in each name's `key=value` folders. They are integers if all of a key's are."""
    found: list[dict[str, Any]] = [
        {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", name)
        }
        for name in names
    ]
    for key in {key for values in found for key in values}:
        having = [values for values in found if values.get(key) is not None]
        if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", values[key]) for values in having):
            for values in having:
                values[key] = int(values[key])
    return found


@contextlib.contextmanager
def _opened(entry: Entry) -> Iterator[Any]:
    """The file as a `ParquetFile`. Damage that is found in the block becomes a CorruptError."""
    assert entry.location is not None
    with open_random(entry.location) as file:
        try:
            yield pq.ParquetFile(
                _Seekable(file), buffer_size=_READ_SIZE, pre_buffer=False, page_checksum_verification=True
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, Error | MemoryError) or getattr(error, "errno", None):
                raise
            raise CorruptError(f"it cannot be read as Parquet: {error}", path=entry.path) from None


class _Seekable(io.RawIOBase):
    """A `RandomFile` as the file object that pyarrow reads."""

    def __init__(self, file: RandomFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto_at(self._position, buffer)
        self._position += count
        return count
