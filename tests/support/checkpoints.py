"""Checkpoints written without TensorFlow, for the forms and the damage that it will not write."""

import struct
from pathlib import Path

import cramjam
import numpy as np

from streamrec import _proto
from streamrec.checkpoint._slices import slice_key
from streamrec.decode._dtypes import type_of_dtype
from streamrec.decode._tensor_proto import list_values
from streamrec.decode._varint import write_varint
from tests.support.frames import masked_crc

MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)


def block(items):
    entries = (
        b"\0" + write_varint(len(key)) + write_varint(len(value)) + key + value for key, value in items
    )
    return b"".join(entries) + struct.pack("<II", 0, 1)


def table_of_blocks(blocks):
    """From the separator, stored bytes and compression type of each data block."""
    file = bytearray()

    def append(stored, kind=0):
        handle = write_varint(len(file)) + write_varint(len(stored))
        file.extend(stored + bytes([kind]) + masked_crc(stored + bytes([kind])))
        return handle

    index = [(separator, append(stored, kind)) for separator, stored, kind in blocks]
    footer = append(block([])) + append(block(index))
    return bytes(file) + footer.ljust(40, b"\0") + MAGIC


def table(items, *, snappy=False, per_block=3):
    items = sorted(items.items())
    groups = [items[start : start + per_block] for start in range(0, len(items), per_block)]
    store = (lambda data: bytes(cramjam.snappy.compress_raw(data))) if snappy else bytes
    return table_of_blocks([(group[-1][0], store(block(group)), int(snappy)) for group in groups])


def shape_proto(shape):
    return {"dim": [{"size": size} for size in shape]}


def slice_proto(box):
    return _proto.TensorSliceProto(extent=[{"start": start, "length": stop - start} for start, stop in box])


def bundle(tensors, *, slices=None, big_endian=False):
    """The index's entries by key, and the data. `slices` gives boxes for the names that are partitioned."""
    entries = {
        b"": _proto.BundleHeaderProto(num_shards=1, endianness=int(big_endian), version={"producer": 1})
    }
    data = bytearray()

    def add(key, array):
        stored, summed = _stored(array, ">" if big_endian else "<")
        entries[key] = _proto.BundleEntryProto(
            dtype=type_of_dtype(array.dtype).number,
            shape=shape_proto(array.shape),
            offset=len(data),
            size=len(stored),
            crc32c=int.from_bytes(masked_crc(summed), "little"),
        )
        data.extend(stored)

    for name, array in tensors.items():
        key = name.encode(errors="surrogateescape")
        if boxes := (slices or {}).get(name):
            entries[key] = _proto.BundleEntryProto(
                dtype=type_of_dtype(array.dtype).number,
                shape=shape_proto(array.shape),
                slices=map(slice_proto, boxes),
            )
            for box in boxes:
                add(slice_key(key, slice_proto(box)), array[tuple(slice(*span) for span in box)])
        else:
            add(key, array)
    return entries, bytes(data)


def write_bundle(prefix, tensors, *, edit=None, snappy=False, **options):
    """`edit` may change the entries before they are written. Gives the prefix."""
    entries, data = bundle(tensors, **options)
    if edit:
        edit(entries)
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.index").write_bytes(table(serialized(entries), snappy=snappy))
    data_file(prefix).write_bytes(data)
    return str(prefix)


def data_file(prefix):
    return Path(f"{prefix}.data-00000-of-00001")


def v1_entries(tensors):
    entries = {b"": _proto.SavedTensorSlices()}
    for name, array in tensors.items():
        kind, whole = type_of_dtype(array.dtype), _proto.TensorSliceProto(extent=[{}] * array.ndim)
        entries[b""].meta.tensor.add(
            name=name, shape=shape_proto(array.shape), type=kind.number, slice=[whole]
        )
        stored = entries[slice_key(name.encode(), whole)] = _proto.SavedTensorSlices(
            data={"name": name, "slice": whole}
        )
        list_values(stored.data.data, array, kind)
    return entries


def write_v1(path, tensors, *, edit=None, **options):
    entries = v1_entries(tensors)
    if edit:
        edit(entries)
    Path(path).write_bytes(table(serialized(entries), **options))
    return str(path)


def serialized(entries):
    return {
        key: entry if isinstance(entry, bytes) else entry.SerializeToString()
        for key, entry in entries.items()
    }


def _stored(array, order):
    if array.dtype != object:
        word = array.dtype.itemsize // (2 if array.dtype.kind == "c" else 1)
        stored = np.ascontiguousarray(array).reshape(-1).view(f"u{word}").astype(f"{order}u{word}").tobytes()
        return stored, stored
    lengths = [len(item) for item in array.flat]
    summed = np.array(lengths, f"{order}u4").tobytes()
    rest = masked_crc(summed)[:: -1 if order == ">" else 1] + b"".join(array.flat)
    return b"".join(map(write_varint, lengths)) + rest, summed + rest
