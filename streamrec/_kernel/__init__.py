"""The loops that touch every byte: compiled where a compiler was found, else their plain twin."""

from __future__ import annotations

import importlib
import math
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from streamrec._kernel._types import Buffer, Footers, ScanStatus, Spans

__all__ = ["Buffer", "Footers", "KernelInfo", "ScanStatus", "Spans", "kernel_info"]


def _choose() -> ModuleType:
    wanted = os.environ.get("STREAMREC_KERNEL", "")
    if wanted not in ("", "compiled", "python"):
        raise ValueError(f"STREAMREC_KERNEL must be 'compiled' or 'python', not {wanted!r}")
    if wanted != "python":
        try:
            compiled = importlib.import_module("streamrec._kernel._compiled")
        except ImportError as error:
            if wanted == "compiled":
                raise
            warnings.warn(
                f"streamrec's compiled kernel is missing ({error}), so its much slower Python twin runs."
                " Install streamrec again with a C compiler present,"
                " or set STREAMREC_KERNEL=python to silence this.",
                RuntimeWarning,
                stacklevel=1,
            )
        else:
            compiled.use_cpu_path(os.environ.get("STREAMREC_CPU") or compiled.cpu_path())
            return compiled
    return importlib.import_module("streamrec._kernel._plain")


if TYPE_CHECKING:
    from streamrec._kernel import _compiled as _chosen
else:
    _chosen = _choose()

allocate = _chosen.allocate
keep_more = _chosen.keep_more
crc32c = _chosen.crc32c
masked_crc32c = _chosen.masked_crc32c
scan_frames = _chosen.scan_frames
find_header = _chosen.find_header
read_ranges = _chosen.read_ranges
read_cached = _chosen.read_cached
gather = _chosen.gather
join_spans = _chosen.join_spans
write_frames = _chosen.write_frames
first_invalid_utf8 = _chosen.first_invalid_utf8
Parser = _chosen.Parser
narrow = _chosen.narrow
MessageParser = _chosen.MessageParser
survey = _chosen.survey
encode_examples = _chosen.encode_examples
resize = _chosen.resize
Views = _chosen.Views


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`np.empty` on the free list's memory. Fresh pages would cost more than filling them."""
    return np.ndarray(shape, dtype, allocate(math.prod(shape) * np.dtype(dtype).itemsize))


class KernelInfo(NamedTuple):
    """`kernel` is "compiled" or "python"; `cpu` is "avx2", "sse4.2", "armv8" or "portable"."""

    kernel: str
    cpu: str


def kernel_info() -> KernelInfo:
    """Say which kernel and CPU path this process uses."""
    return KernelInfo("compiled" if _chosen.__name__.endswith("_compiled") else "python", _chosen.cpu_path())
