"""Stream TFRecord files into numpy tensors and async sinks, without TensorFlow."""

# Names load on first use, which keeps `import streamrec` quick.
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamrec import checkpoint, graph, ops, sinks
    from streamrec._errors import (
        CorruptError,
        CursorError,
        DataLossError,
        DecodeError,
        Error,
        LimitError,
        MissingExtraError,
        SinkError,
        TruncatedError,
    )
    from streamrec._kernel import kernel_info
    from streamrec._stats import Stats
    from streamrec.decode._batch import Batch
    from streamrec.decode._columns import Arrays, Bytes, Masked, Ragged, Strings
    from streamrec.decode._decoder import Payloads
    from streamrec.decode._encode import encode_examples
    from streamrec.decode._events import Events
    from streamrec.decode._schema import load_schema
    from streamrec.decode._sequence import SequenceExample
    from streamrec.decode._specs import Fixed, Nullable, Raw, Serialized, VarLen
    from streamrec.decode._tensor_proto import array_to_tensor, tensor_to_array
    from streamrec.decode._tensors import Tensors
    from streamrec.ingestion._ingest import ingest
    from streamrec.ingestion._sink import RetryableError, Sink, SinkContext
    from streamrec.pipeline._batches import BatchStream, read_batches
    from streamrec.pipeline._count import count_records
    from streamrec.pipeline._cursor import Cursor
    from streamrec.pipeline._records import Record, RecordStream, read_records
    from streamrec.records._bundle import Skip
    from streamrec.records._record_file import RecordFile, write_index
    from streamrec.records._writer import RecordWriter

__version__ = "0.1.0"

_SUBPACKAGES = ("checkpoint", "graph", "ops", "sinks")
_HOMES = {
    "_errors": "CorruptError CursorError DataLossError DecodeError Error LimitError MissingExtraError"
    " SinkError TruncatedError",
    "_kernel": "kernel_info",
    "decode._batch": "Batch",
    "decode._columns": "Arrays Bytes Masked Ragged Strings",
    "decode._decoder": "Payloads",
    "decode._encode": "encode_examples",
    "decode._events": "Events",
    "decode._schema": "load_schema",
    "decode._sequence": "SequenceExample",
    "decode._specs": "Fixed Nullable Raw Serialized VarLen",
    "decode._tensor_proto": "array_to_tensor tensor_to_array",
    "decode._tensors": "Tensors",
    "pipeline._batches": "BatchStream read_batches",
    "pipeline._count": "count_records",
    "pipeline._cursor": "Cursor",
    "ingestion._ingest": "ingest",
    "pipeline._records": "Record RecordStream read_records",
    "ingestion._sink": "RetryableError Sink SinkContext",
    "_stats": "Stats",
    "records._bundle": "Skip",
    "records._record_file": "RecordFile write_index",
    "records._writer": "RecordWriter",
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}

__all__ = [
    "Arrays", "Batch", "BatchStream", "Bytes", "CorruptError", "Cursor", "CursorError", "DataLossError",
    "DecodeError", "Error", "Events", "Fixed", "LimitError", "Masked", "MissingExtraError", "Nullable",
    "Payloads", "Ragged", "Raw", "Record", "RecordFile", "RecordStream", "RecordWriter", "RetryableError",
    "SequenceExample", "Serialized", "Sink", "SinkContext", "SinkError", "Skip", "Stats", "Strings",
    "Tensors", "TruncatedError", "VarLen", "array_to_tensor", "checkpoint", "count_records",
    "encode_examples", "graph", "ingest", "kernel_info", "load_schema", "ops", "read_batches",
    "read_records", "sinks", "tensor_to_array", "write_index",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBPACKAGES:
            return importlib.import_module(f"streamrec.{name}")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'streamrec' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"streamrec.{_HOME_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
