"""Carries a batch from a DataLoader worker to its parent in one piece.

PyTorch sends each tensor as its own shared-memory segment, and each segment costs a connection between the
two processes. For a batch of many small columns that takes far longer than reading it.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_ALIGNMENT = 64
_SHARED_FROM = 1 << 20  # Below this size, the queue's pipe is quicker than a new segment.


class TensorBatch(dict[str, Any]):
    """A whole batch of tensors. It comes out of a DataLoader as a plain dict."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __copy__(self) -> dict[str, Any]:  # The DataLoader's default conversion copies what it is given.
        return for_loader(self)


def for_loader(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The tensors of a batch, in the form that leaves this process most cheaply."""
    return dict(tensors) if get_worker_info() is None else TensorBatch(tensors)


class _TensorSplitter(pickle.Pickler):
    """Pickles everything but the content of plain tensors, which it lays out for one buffer."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[tuple[int, torch.Tensor]] = []
        self.size = 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.requires_grad or value.is_quantized or value.is_nested:
            return None
        if not value.is_cpu or value.layout != torch.strided or not value.numel():
            return None
        start = self.size
        self.tensors.append((start, value))
        self.size += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return start, value.dtype, tuple(value.shape), value.numel()


class _TensorJoiner(pickle.Unpickler):
    def __init__(self, outline: bytes, content: Any) -> None:
        super().__init__(io.BytesIO(outline))
        self._content = content

    def persistent_load(self, place: Any) -> torch.Tensor:
        return _tensor_at(self._content, *place)


def _tensor_at(content: Any, start: int, dtype: torch.dtype, shape: Any, count: int) -> torch.Tensor:
    flat = torch.frombuffer(content, dtype=dtype, count=count, offset=start)
    return flat if len(shape) == 1 else flat.view(shape)


def _pack(batch: TensorBatch) -> tuple[Any, ...]:
    outline = io.BytesIO()
    splitter = _TensorSplitter(outline)
    splitter.dump(dict(batch))
    parcel: Any
    if splitter.size < _SHARED_FROM:
        parcel = content = bytearray(splitter.size)
    else:
        parcel = torch.empty(splitter.size, dtype=torch.uint8, device="cpu")
        parcel.share_memory_()
        content = parcel.numpy()
    for start, tensor in splitter.tensors:
        _tensor_at(content, start, tensor.dtype, tensor.shape, tensor.numel()).copy_(tensor)
    return _unpack, (outline.getvalue(), parcel)


def _unpack(outline: bytes, parcel: Any) -> Any:
    content = parcel.numpy() if isinstance(parcel, torch.Tensor) else np.frombuffer(parcel, np.uint8)
    return _TensorJoiner(outline, content).load()


ForkingPickler.register(TensorBatch, _pack)
