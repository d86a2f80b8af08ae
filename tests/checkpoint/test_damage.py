"""Bad input names the file and the tensor, and no size in it is trusted."""

import struct
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from streamrec.checkpoint import CheckpointReader, TensorNotFoundError, export_safetensors, read_tensors
from streamrec.checkpoint._slices import check_cover
from streamrec.checkpoint._strings import checksummed_lengths
from streamrec.decode._varint import write_varint
from tests.support.checkpoints import data_file, table, table_of_blocks, write_bundle, write_v1
from tests.support.frames import flip

TENSORS = {"w": np.arange(12, dtype="f4").reshape(6, 2), "s": np.array([b"ab", b"", b"c"], object)}
THIRDS = {"w": [((0, 2), (0, 2)), ((2, 4), (0, 2)), ((4, 6), (0, 2))]}


def read_all(path):
    reader = CheckpointReader(path)
    return {info.name: reader.get_tensor(info.name).tolist() for info in reader.tensors()}


def test_every_flip_and_cut_of_the_data_names_file_and_tensor(tmp_path):
    prefix = write_bundle(tmp_path / "m", TENSORS, slices=THIRDS)
    data = data_file(prefix).read_bytes()
    for position in range(len(data)):
        for damaged, error in (flip(data, position), sr.CorruptError), (data[:position], sr.TruncatedError):
            data_file(prefix).write_bytes(damaged)
            problems = {name: found for name, found in CheckpointReader(prefix).verify() if found}
            name = "w" if position < 48 else "s"
            assert isinstance(problems[name], error)
            assert problems[name].path == str(data_file(prefix))
            assert f"tensor '{name}'" in str(problems[name])
            with pytest.raises(error):
                CheckpointReader(prefix).get_tensor(name)


@pytest.mark.parametrize("snappy", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_no_flip_or_cut_of_a_table_changes_a_value(tmp_path, version, snappy):
    prefix = (write_v1 if version == 1 else write_bundle)(tmp_path / "m", TENSORS, snappy=snappy)
    path = Path(CheckpointReader(prefix).path)
    data, wanted = path.read_bytes(), read_all(prefix)
    harmless = 0
    for position in range(len(data)):
        path.write_bytes(data[:position])
        with pytest.raises(sr.DataLossError):
            read_all(prefix)
        path.write_bytes(flip(data, position))
        try:
            assert read_all(prefix) == wanted
            harmless += 1
        except sr.DataLossError as error:
            assert error.path == str(path)
    assert harmless <= 13 + 40  # The unused metaindex block, its handle and the footer's padding.


def test_a_missing_shard_is_named_and_listing_does_not_need_it(tmp_path):
    prefix = write_bundle(tmp_path / "m", TENSORS)
    data_file(prefix).unlink()
    assert CheckpointReader(prefix).get_variable_to_shape_map() == {"s": [3], "w": [6, 2]}
    with pytest.raises(FileNotFoundError, match="tensor 'w': the shard is missing") as caught:
        list(read_tensors(prefix))
    assert caught.value.filename == str(data_file(prefix))


@pytest.mark.parametrize("listed", [True, False])
def test_a_missing_slice_is_named_by_its_range(tmp_path, listed):
    def drop_middle(entries):
        if listed:
            del entries[sorted(entries)[2]]
        else:
            del entries[b"w"].slices[1]

    prefix = write_bundle(tmp_path / "m", TENSORS, slices=THIRDS, edit=drop_middle)
    with pytest.raises(sr.CorruptError, match=r"m\.index: tensor 'w': no slice holds \[2:4, 0:2\]"):
        CheckpointReader(prefix).get_tensor("w")


def test_slices_that_overlap_or_are_too_irregular():
    with pytest.raises(sr.CorruptError, match=r"\[1:3\] overlaps"):
        check_cover((4,), [((0, 2),), ((1, 3),)])
    with pytest.raises(sr.LimitError, match="cells"):
        check_cover((3,) * 20, [((1, 2),) * 20])


def resized(entry, rows, size):
    entry.shape.dim[0].size, entry.size = rows, size


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda e: resized(e[b"w"], 2**50, 48), r"'w': float32 of shape \[\d+, 2\] takes \d+ bytes, not 48"),
        (lambda e: resized(e[b"w"], 2**50, 2**53), r"00001: offset 0: tensor 'w': .* the file has only 58"),
        (lambda e: resized(e[b"s"], 2**50, 10), "'s': string of shape .* takes at least"),
        (lambda e: resized(e[b"s"], 2, 10), "'s': the lengths of its strings do not add up"),
        (lambda e: resized(e[b"w"], -1, 48), "'w': shape .* negative"),
        (lambda e: setattr(e[b"w"], "offset", -4), "'w': its offset or size is negative"),
        (lambda e: setattr(e[b"w"], "shard_id", 3), "'w': it is in shard 3"),
        (lambda e: setattr(e[b"w"], "dtype", 99), "'w': unknown dtype number 99"),
        (lambda e: e.update({b"w": b"\xff"}), "'w': its entry is malformed"),
        (lambda e: e[b"w"].slices.add(), "'w': a slice has 0 dimensions"),
        (
            lambda e: e[b"w"].slices.add(extent=[{"start": 5, "length": 2}, {}]),
            r"'w': slice \[5:7, 0:2\] lies outside",
        ),
        (lambda e: e.pop(b""), "no header"),
        (lambda e: setattr(e[b""].version, "min_consumer", 2), "version 1 must refuse"),
        (lambda e: setattr(e[b""], "endianness", 2), "unknown byte order"),
    ],
)
def test_an_index_that_lies(tmp_path, edit, reason):
    with pytest.raises(sr.Error, match=reason) as caught:
        read_all(write_bundle(tmp_path / "m", TENSORS, edit=edit))
    assert caught.value.path.startswith(str(tmp_path / "m."))


def test_a_slice_of_another_shape_and_slices_that_share_bytes(tmp_path):
    def reshape(entries):
        entries[sorted(entries)[1]].shape.dim.add(size=1)

    with pytest.raises(sr.CorruptError, match=r"slice \[0:2, 0:2\] has the wrong dtype or shape"):
        read_all(write_bundle(tmp_path / "m", TENSORS, slices=THIRDS, edit=reshape))

    def stack(entries):
        for key in sorted(entries)[1:4]:
            entries[key].offset = 0

    prefix = write_bundle(tmp_path / "m", {"w": np.zeros((6, 2), "f4")}, slices=THIRDS, edit=stack)
    data_file(prefix).write_bytes(bytes(16))
    with pytest.raises(sr.CorruptError, match="claim more bytes than the file has"):
        read_all(prefix)


@pytest.mark.parametrize("rows", [0, 2**50])
def test_v1_values_that_disagree_with_the_shape_or_are_absent(tmp_path, rows):
    def resize(entries):
        entries[b""].meta.tensor[0].shape.dim[0].size = rows

    with pytest.raises(sr.CorruptError, match=r"m: offset 0: tensor 'w': shape .* but 12 are stored"):
        read_all(write_v1(tmp_path / "m", TENSORS, edit=resize))
    with pytest.raises(sr.CorruptError, match=r"tensor 'w': no slice holds \[0:6, 0:2\]"):
        read_all(write_v1(tmp_path / "m", TENSORS, edit=lambda entries: entries.pop(max(entries))))


def growing_keys():
    entries = (write_varint(n * 50) + bytes([50, 0]) + b"k" * 50 for n in range(500))
    return b"\0\0\0" + b"".join(entries) + struct.pack("<II", 0, 1)


@pytest.mark.parametrize(
    ("stored", "kind", "reason"),
    [
        (b"anything", 7, "unknown compression 7"),
        (write_varint(2**31) + b"\0a", 1, "not valid Snappy"),
        (b"\x05\xff\xff", 1, "not valid Snappy"),
        (b"\0\0\x7f" + struct.pack("<II", 0, 1), 0, "malformed"),
        (struct.pack("<I", 2**31), 0, "malformed"),
        (b"\0\0\0" * 2 + struct.pack("<II", 0, 1), 0, "out of order"),
        (growing_keys(), 0, "keys are past the limit"),
    ],
    ids=range(7),
)
def test_blocks_that_pass_their_checksum_and_are_still_wrong(tmp_path, stored, kind, reason):
    (tmp_path / "m.index").write_bytes(table_of_blocks([(b"z", stored, kind)]))
    with pytest.raises(sr.Error, match=reason):
        CheckpointReader(tmp_path / "m")


def test_a_checkpoint_without_tensors(tmp_path):
    (tmp_path / "m.index").write_bytes(
        table({b"": _proto.BundleHeaderProto(num_shards=1).SerializeToString()})
    )
    assert CheckpointReader(tmp_path / "m").debug_string() == b""
    assert list(read_tensors(tmp_path / "m")) == []


def test_a_missing_name_is_a_key_error_with_a_suggestion(tmp_path):
    reader = CheckpointReader(write_bundle(tmp_path / "m", {"dense/kernel": np.zeros(1)}))
    with pytest.raises(KeyError, match=r"no tensor 'dense/kernal'; did you mean 'dense/kernel'\?") as caught:
        reader.get_tensor("dense/kernal")
    assert isinstance(caught.value, TensorNotFoundError)


def test_only_a_string_past_4_gib_has_its_length_summed_in_64_bits():
    assert checksummed_lengths([1, 2**32 - 1], "little") == struct.pack("<II", 1, 2**32 - 1)
    assert checksummed_lengths([1, 2**32], "little") == struct.pack("<IQ", 1, 2**32)


@pytest.mark.parametrize("version", [1, 2])
def test_a_tensor_of_unknown_dtype_fails_only_when_it_is_read(tmp_path, caplog, version):
    def retype(entries):
        if version == 1:
            entries[b""].meta.tensor[0].type = 99
        else:
            entries[b"w"].dtype = 99

    prefix = (write_v1 if version == 1 else write_bundle)(tmp_path / "m", TENSORS, edit=retype)
    reader = CheckpointReader(prefix)
    assert [(info.type_name, info.shape) for info in reader.tensors("w")] == [("unknown(99)", (6, 2))]
    assert dict(reader.verify()) == {"w": None, "s": None}
    with pytest.raises(sr.DecodeError, match="tensor 'w': unknown dtype number 99"):
        reader.get_tensor("w")
    assert [(name, array.tolist()) for name, array in read_tensors(prefix)] == [("s", [b"ab", b"", b"c"])]
    assert "left out 'w'" in caplog.text
    assert "unknown(99)" in export_safetensors(prefix, tmp_path / "out.safetensors").skipped["w"]
    stored = Path(prefix) if version == 1 else data_file(prefix)
    reader = CheckpointReader(prefix)
    stored.write_bytes(flip(stored.read_bytes(), 5))
    assert isinstance(dict(reader.verify())["w"], sr.CorruptError)
