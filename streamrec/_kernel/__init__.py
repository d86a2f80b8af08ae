"""The loops that touch every byte: compiled where a compiler was found, else their plain twin."""

from __future__ import annotations

from typing import NamedTuple

from streamrec._kernel import _plain as _chosen
from streamrec._kernel._types import Buffer, ScanStatus, Spans

__all__ = ["Buffer", "KernelInfo", "ScanStatus", "Spans", "kernel_info"]

allocate = _chosen.allocate
crc32c = _chosen.crc32c
masked_crc32c = _chosen.masked_crc32c
scan_frames = _chosen.scan_frames
find_header = _chosen.find_header
gather = _chosen.gather
write_frames = _chosen.write_frames
first_invalid_utf8 = _chosen.first_invalid_utf8


class KernelInfo(NamedTuple):
    """`kernel` is "compiled" or "python"; `cpu` is "avx2", "sse4.2", "armv8" or "portable"."""

    kernel: str
    cpu: str


def kernel_info() -> KernelInfo:
    """Say which kernel and CPU path this process uses."""
    return KernelInfo("python", _chosen.cpu_path())
