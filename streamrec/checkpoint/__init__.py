"""TensorFlow checkpoints, V1 and V2: list, read, stream and export their tensors."""

from streamrec.checkpoint._catalog import TensorInfo, TensorNotFoundError
from streamrec.checkpoint._export import ExportReport, export_safetensors
from streamrec.checkpoint._reader import CheckpointReader
from streamrec.checkpoint._source import Source
from streamrec.checkpoint._stream import TensorStream, read_tensors

__all__ = [
    "CheckpointReader",
    "ExportReport",
    "Source",
    "TensorInfo",
    "TensorNotFoundError",
    "TensorStream",
    "export_safetensors",
    "read_tensors",
]
