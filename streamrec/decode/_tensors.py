"""Records that are TensorProtos, and the base of decoders that take one message at a time."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from streamrec import _kernel
from streamrec._errors import DecodeError, LimitError
from streamrec.decode._columns import Arrays, Bytes, Column
from streamrec.decode._convert import as_column
from streamrec.decode._decoder import Decoder, Misfit
from streamrec.decode._dtypes import type_of_dtype
from streamrec.decode._specs import Serialized
from streamrec.decode._tensor_proto import (
    MAX_TENSOR_SIZE,
    check_filled_size,
    filled_size,
    from_stored,
    parse_tensor,
    split_content,
    view_tensor,
    writable,
)

_T = TypeVar("_T")


class TensorReader:
    """Reads the tensors of one bundle. Those that repeat a value to fill their shape share one limit.

    A limit for each tensor would not do: a megabyte of records can hold 50,000 of them.
    """

    def __init__(self, max_tensor_size: int) -> None:
        self._limit = max_tensor_size
        self._filled = 0

    def read(self, message: Any) -> NDArray[Any]:
        return writable(self.view(message, message.tensor_content))

    def view(self, message: Any, content: bytes | memoryview) -> NDArray[Any]:
        """As `view_tensor`."""
        size = 0 if content else filled_size(message)
        check_filled_size(size, self._limit, "this tensor")
        check_filled_size(self._filled + size, self._limit, "this tensor and those decoded with it")
        array = view_tensor(message, content, self._limit)
        self._filled += size
        return array


class MessageDecoder(Decoder, Generic[_T]):
    """A decoder that parses each payload with protobuf."""

    def __init__(self, max_tensor_size: int) -> None:
        if type(max_tensor_size) is not int or max_tensor_size < 0:
            raise ValueError(f"max_tensor_size must be a number of bytes, not {max_tensor_size!r}")
        self.max_tensor_size = max_tensor_size

    @abstractmethod
    def _parse(self, payload: memoryview, tensors: TensorReader) -> _T:
        """Raises DecodeError or LimitError."""

    def _outcomes(self, payloads: Bytes) -> Iterator[_T | Misfit]:
        tensors = TensorReader(self.max_tensor_size)
        for row, payload in enumerate(payloads._memoryviews()):
            try:
                yield self._parse(payload, tensors)
            except (DecodeError, LimitError) as error:
                yield Misfit.from_error(row, None, error)

    def _parse_all(self, payloads: Bytes) -> list[_T]:
        parsed = []
        for outcome in self._outcomes(payloads):
            if isinstance(outcome, Misfit):
                raise outcome
            parsed.append(outcome)
        return parsed

    def _misfits(self, payloads: Bytes) -> list[Misfit]:
        return [outcome for outcome in self._outcomes(payloads) if isinstance(outcome, Misfit)]


class Tensors(MessageDecoder[NDArray[Any]]):
    """Each record is a TensorProto, as `tf.io.serialize_tensor` writes it. The column is `tensor`.

    It is `Arrays`, in which each row keeps its own shape and dtype. With `dtype`, every record must have
    that type. With `shape` too, the column is one array `(rows, *shape)`.
    """

    def __init__(
        self, dtype: Any = None, shape: Any = None, *, max_tensor_size: int = MAX_TENSOR_SIZE
    ) -> None:
        super().__init__(max_tensor_size)
        if dtype is None and shape is not None:
            raise ValueError("Tensors needs a dtype along with a shape")
        self._spec = None if dtype is None else Serialized(dtype, shape)
        self._dtype = None if self._spec is None else self._spec._numpy_dtype

    def _parse(self, payload: memoryview, tensors: TensorReader) -> NDArray[Any]:
        message, content = parse_tensor(payload, self.max_tensor_size)
        if not message.dtype:
            raise DecodeError(
                "the record is not a TensorProto: it has no dtype. `streamrec head` shows what it holds"
            )
        array = tensors.view(message, content)
        if self._spec is None:
            return array
        if array.dtype != self._dtype:
            found = "bytes" if array.dtype == object else array.dtype.name
            raise DecodeError(f"expected a tensor of {self._spec.dtype}, found one of {found}")
        if self._spec.shape is not None and array.shape != self._spec.shape:
            raise DecodeError(f"expected a tensor of shape {self._spec.shape}, found {array.shape}")
        if self._spec.dtype == "string":
            try:
                return np.fromiter(map(bytes.decode, array.flat), object, array.size).reshape(array.shape)
            except UnicodeDecodeError:
                raise DecodeError("expected UTF-8 strings, found other bytes; use dtype 'bytes'") from None
        return array

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        if self._spec is None or self._spec.shape is None:
            return {"tensor": Arrays(map(writable, self._parse_all(payloads)), self._dtype)}
        if payloads:
            alike = None if self._spec._numpy_dtype.kind == "O" else self._stack_if_alike(payloads)
            return {"tensor": as_column(np.stack(self._parse_all(payloads))) if alike is None else alike}
        dtype = str if self._spec.dtype == "string" else self._dtype
        return {"tensor": as_column(np.empty((0, *self._spec.shape), dtype))}

    def _stack_if_alike(self, payloads: Bytes) -> NDArray[Any] | None:
        """Records that differ only in their tensor_content need one parse between them."""
        buffers, spans = payloads._buffers, payloads._spans
        _, content = split_content(next(payloads._memoryviews()))
        if not content or (spans[:, 2] != spans[0, 2]).any():
            return None
        start = spans[0, 2] - len(content)
        heads = _kernel.gather(buffers, spans - (0, 0, len(content)))[0].reshape(-1, start)
        if (heads != heads[0]).any():
            return None
        (first,) = self._parse_all(payloads[:1])
        data, _ = _kernel.gather(buffers, np.add(spans, (0, start, -start)))
        return from_stored(data, type_of_dtype(first.dtype)).reshape(len(payloads), *first.shape)

    def _describe(self) -> dict[str, Any]:
        return {"decoder": "tensors", "features": self._spec and {"tensor": self._spec._to_json()}}

    def __repr__(self) -> str:
        return "Tensors()" if self._spec is None else repr(self._spec).replace("Serialized", "Tensors", 1)
