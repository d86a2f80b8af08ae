"""What a checkpoint holds, in terms that suit both formats."""

from __future__ import annotations

import difflib
import fnmatch
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from streamrec._errors import CorruptError, DecodeError, Error
from streamrec.checkpoint._slices import Box
from streamrec.decode._dtypes import TensorType, type_of_number
from streamrec.decode._tensor_proto import Array, require_values

Pattern: TypeAlias = str | re.Pattern[str]
Patterns: TypeAlias = Pattern | Iterable[Pattern] | None


class TensorNotFoundError(Error, KeyError):
    """The checkpoint has no tensor of that name, or none that matches that pattern."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """What the index says about one tensor."""

    name: str
    dtype: np.dtype[Any]
    """`object` for strings, resources, variants and unknown types; a plain integer for quantized types."""
    type_name: str
    """TensorFlow's name for the dtype, such as "float32", "string", "variant" or "unknown(99)"."""
    shape: tuple[int, ...]
    nbytes: int | None
    """The size of its data. None for strings in a V1 checkpoint, where only reading tells."""
    slices: int
    """The number of parts that it is stored in: more than one if it is partitioned."""
    variable_name: str = ""
    """The name that the variable had in its program, such as "dense/kernel". It is unique in the checkpoint:
    variables that share a name get their paths. Without a readable object graph it is `name`."""
    is_optimizer_state: bool = False
    """Whether it is an optimizer's slot, counter or setting. The weights that an optimizer lists are not."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class Piece(NamedTuple):
    """The stored bytes of a tensor, or of one slice of it. Pieces sort in file order."""

    shard: int
    offset: int
    size: int
    box: Box
    crc: int = 0  # V2: masked.
    key: bytes = b""  # V1: what to look for in the block at `offset`.


class UnknownType(TensorType):
    """A dtype of a newer TensorFlow. It must not keep the other tensors from being read."""

    @property
    def has_values(self) -> bool:
        return False


def stored_type(number: int) -> TensorType:
    try:
        return type_of_number(number)
    except DecodeError:
        return UnknownType(number, f"unknown({number})", "", "object")


def require_array(kind: TensorType) -> None:
    if isinstance(kind, UnknownType):
        raise DecodeError(f"unknown dtype number {kind.number}; a newer streamrec may read it")
    require_values(kind)


@dataclass(slots=True)
class StoredTensor:
    name: str
    kind: TensorType
    shape: tuple[int, ...]
    pieces: list[Piece]

    @property
    def array_size(self) -> int:
        return math.prod(self.shape) * self.kind.dtype.itemsize

    @property
    def place(self) -> tuple[int, int]:
        return min((piece.shard, piece.offset) for piece in self.pieces) if self.pieces else (0, 0)


class Load(NamedTuple):
    """The reading of one tensor: blocking steps that may run on different threads, then `finish`."""

    steps: Sequence[Callable[[], None]]
    finish: Callable[[], Array]

    def run(self) -> Array:
        for step in self.steps:
            step()
        return self.finish()


class Catalog(ABC):
    """An opened checkpoint. It holds no file open, and many threads may use it."""

    version: int

    def __init__(self, path: str) -> None:
        self.path = path  # Of the index, or of the first V1 shard.
        self.tensors: dict[str, StoredTensor] = {}  # In key order.

    @abstractmethod
    def load(self, tensor: StoredTensor, rows: range | None = None, *, check_all: bool = False) -> Load:
        """Check what the index says against the files, and only then allocate. It blocks.

        With `rows`, only those are loaded, and `check_all` has the rest of their pieces read for the
        checksums. With no rows at all, it checks every piece.
        """

    @abstractmethod
    def data_size(self, tensor: StoredTensor) -> int | None: ...

    @abstractmethod
    def memory_needed(self, tensor: StoredTensor) -> int:
        """About the most bytes that loading the tensor holds at once."""

    @abstractmethod
    def checksums(self, tensor: StoredTensor) -> object:
        """Something whose repr changes when the tensor's values do."""

    def verify(self, tensor: StoredTensor) -> Load:
        """Read and check the tensor, and keep as little of it as can be."""
        return self.load(tensor, range(0) if tensor.shape else None, check_all=True)

    def info(self, tensor: StoredTensor, variable_name: str, is_optimizer_state: bool) -> TensorInfo:
        kind = tensor.kind
        return TensorInfo(
            tensor.name,
            kind.dtype,
            kind.name,
            tensor.shape,
            self.data_size(tensor),
            len(tensor.pieces),
            variable_name,
            is_optimizer_state,
        )

    def find(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise self._not_found(f"there is no tensor {name!r}", name)
        return self.tensors[name]

    def select(self, include: Patterns = None, exclude: Patterns = None) -> list[StoredTensor]:
        """The tensors that the patterns choose, in file order. Each of `include` has to match one."""
        names = set(self.tensors if include is None else ())
        for pattern in as_patterns(include):
            if not (matched := self._matching(pattern)):
                text = pattern if isinstance(pattern, str) else pattern.pattern
                raise self._not_found(f"no tensor matches {text!r}", text)
            names.update(matched)
        for pattern in as_patterns(exclude):
            names.difference_update(self._matching(pattern))
        return sorted(
            (each for each in self.tensors.values() if each.name in names), key=lambda each: each.place
        )

    def _matching(self, pattern: Pattern) -> list[str]:
        if isinstance(pattern, re.Pattern):
            return list(filter(pattern.search, self.tensors))
        if pattern in self.tensors:  # A name is never taken for a glob.
            return [pattern]
        return [name for name in self.tensors if fnmatch.fnmatchcase(name, pattern)]

    def _not_found(self, reason: str, name: str) -> TensorNotFoundError:
        names = list(self.tensors)[:2000]  # Searching for a likeness is slow.
        alike = [each for each in names if name and name in each] or difflib.get_close_matches(
            name[:200], names, 1
        )
        return TensorNotFoundError(
            reason + (f"; did you mean {alike[0]!r}?" if alike else ""), path=self.path
        )


def as_patterns(patterns: Patterns) -> list[Pattern]:
    listed = (
        [] if patterns is None else [patterns] if isinstance(patterns, str | re.Pattern) else list(patterns)
    )
    for pattern in listed:
        if not isinstance(pattern, str | re.Pattern):
            raise TypeError(f"a name pattern is a str or a compiled regular expression, not {pattern!r}")
    return listed


@contextmanager
def naming(tensor_name: str, path: str, offset: int | None = None) -> Iterator[None]:
    """Make errors name the tensor, and the file if they name none."""
    try:
        yield
    except Error as error:
        error.reason = f"tensor {tensor_name!r}: {error.reason}"
        if error.path is None:
            error.path, error.offset = path, offset
        raise
    except OSError as error:
        cause = (
            "the shard is missing" if isinstance(error, FileNotFoundError) else error.strerror or str(error)
        )
        raise type(error)(error.errno, f"tensor {tensor_name!r}: {cause}", error.filename or path) from error


def parse(message_class: Any, data: bytes, what: str, path: str | None = None) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return message_class.FromString(data)
    except DecodeError:
        raise CorruptError(f"{what} is malformed", path=path) from None


def check_version(versions: Any, path: str) -> None:
    if versions.min_consumer > 1 or 1 in versions.bad_consumers:
        raise CorruptError(
            f"the checkpoint has format version {versions.producer}, which a reader of version 1 must refuse",
            path=path,
        )
