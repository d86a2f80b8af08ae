"""VarLen with a shape, Raw of an unknown or stored shape, Nested and Sparse."""

import asyncio
import json
import pickle
import zlib

import numpy as np
import pytest

import streamrec as sr
from streamrec.decode import _raw
from streamrec.decode._choose import make_decoder
from streamrec.decode._schema import schema_document
from tests.support.frames import frame, frames
from tests.support.kernels import kernel  # noqa: F401
from tests.support.shards import read_all
from tests.support.wire_forms import example, floats, ints, strings

SPECS = {
    "boxes": sr.VarLen("float32", (2, 2)),
    "pairs": sr.VarLen("bytes", (2,)),
    "points": sr.Raw("int16", (-1, 3)),
    "wide": sr.Raw("int16", (3, None), values="points"),
    "tensor": sr.Raw("float32", "tensor/shape", values="tensor/value"),
    "steps": sr.VarLen(sr.Raw("uint8", (2,), compression="zlib")),
    "words": sr.Nested("bytes", "text", ["sentences", "lengths"]),
    "corners": sr.Nested("int32", "xy", "lengths", (2,)),
    "grid": sr.Sparse("float32", ["row", "column"], "weight", (5, 7)),
    "line": sr.Sparse("float32", "cell", "weight", 35),
    "weight": sr.VarLen("float32"),
}


def record(seed):
    rng = np.random.default_rng(seed)
    boxes, pairs, points, steps, entries = rng.integers(0, 4, 5)
    tensor = rng.random(rng.integers(0, 3, rng.integers(0, 4)), np.float32)
    sentences = rng.integers(0, 3, rng.integers(0, 4))
    lengths = rng.integers(0, 3, sentences.sum())
    cells = rng.choice(35, entries, replace=False)
    return {
        "boxes": floats(*rng.random(4 * boxes)),
        "pairs": strings(*(rng.bytes(3) for _ in range(2 * pairs))),
        "points": strings(rng.bytes(6 * points)),
        "tensor/shape": ints(*tensor.shape),
        "tensor/value": strings(tensor.tobytes()),
        "steps": strings(*(zlib.compress(rng.bytes(2)) for _ in range(steps))),
        "text": strings(*(rng.bytes(2) for _ in range(lengths.sum()))),
        "xy": ints(*rng.integers(-9, 9, 2 * lengths.sum()).tolist()),
        "sentences": ints(*sentences.tolist()),
        "lengths": ints(*lengths.tolist()),
        "row": ints(*(cells // 7).tolist()),
        "column": ints(*(cells % 7).tolist()),
        "cell": ints(*cells.tolist()),
        "weight": floats(*rng.random(entries)),
    }


RECORDS = [example(record(seed)) for seed in range(60)]


def read(records, specs=SPECS, **options):
    (batch,) = read_all(frames(records), specs, **options)
    return batch


def as_lists(batch):
    return {name: column.tolist() for name, column in batch.items()}


@pytest.mark.usefixtures("kernel")
def test_each_equals_its_counterpart_in_tensorflow(tf):
    io, lengths = tf.io, tf.io.RaggedFeature.RowLengths
    theirs = io.parse_example(
        RECORDS,
        {
            "boxes": io.FixedLenSequenceFeature((2, 2), tf.float32, allow_missing=True),
            "pairs": io.FixedLenSequenceFeature((2,), tf.string, allow_missing=True),
            "words": io.RaggedFeature(tf.string, "text", [lengths("sentences"), lengths("lengths")]),
            "corners": io.RaggedFeature(
                tf.int64, "xy", [lengths("lengths"), io.RaggedFeature.UniformRowLength(2)]
            ),
            "grid": io.SparseFeature(["row", "column"], "weight", tf.float32, [5, 7]),
            "line": io.SparseFeature("cell", "weight", tf.float32, 35),
            "points": io.FixedLenFeature((), tf.string),
            "tensor/value": io.FixedLenFeature((), tf.string),
            "tensor/shape": io.RaggedFeature(tf.int64),
            "steps": io.RaggedFeature(tf.string),
        },
    )
    ours = read(RECORDS)
    for name in "boxes", "pairs":
        assert ours[name].to_padded().tolist() == theirs[name].numpy().tolist()
    for name in "words", "corners":
        assert ours[name].tolist() == theirs[name].to_list()
    for name in "grid", "line":
        indices = ours[f"{name}/indices"]
        rows = np.repeat(np.arange(len(RECORDS)), indices.row_lengths())
        assert np.column_stack([rows, indices.values]).tolist() == theirs[name].indices.numpy().tolist()
        assert ours[f"{name}/values"].values.tolist() == theirs[name].values.numpy().tolist()
    for row in range(len(RECORDS)):
        points = io.decode_raw(theirs["points"][row], tf.int16).numpy()
        np.testing.assert_array_equal(ours["points"][row], points.reshape(-1, 3), strict=True)
        np.testing.assert_array_equal(ours["wide"][row], points.reshape(3, -1), strict=True)
        tensor = tf.reshape(
            io.decode_raw(theirs["tensor/value"][row], tf.float32), theirs["tensor/shape"][row]
        )
        np.testing.assert_array_equal(ours["tensor"][row], tensor.numpy(), strict=True)
        steps = io.decode_compressed(theirs["steps"][row], "ZLIB").numpy()
        assert ours["steps"][row].tolist() == [list(step) for step in steps]


def test_the_kind_of_column_follows_from_the_spec():
    batch = read(RECORDS)
    assert batch["boxes"].values.shape[1:] == batch["boxes"][0].shape[1:] == (2, 2)
    assert [type(batch[name]) for name in ("points", "wide", "tensor")] == [sr.Ragged, sr.Arrays, sr.Arrays]
    assert batch["corners"].values.values.dtype == np.int32
    empty = make_decoder(SPECS)._decode(sr.Bytes())
    assert sr.Batch(empty).num_rows == 0
    assert {name: type(column) for name, column in empty.items()} == {n: type(c) for n, c in batch.items()}


def test_each_describes_one_step_of_a_sequence():
    steps = [record(seed) for seed in range(5)]
    lists = {name: [step[name] for step in steps] for name in steps[0]}
    batch = read([example({}, lists)] * 2, sr.SequenceExample({}, SPECS))
    assert as_lists(batch) == {name: [rows] * 2 for name, rows in as_lists(read(RECORDS[:5])).items()}
    with pytest.raises(sr.DecodeError, match=r"record 1.*'text' has 5 steps, but 'lengths' has 4"):
        uneven = example({}, {**lists, "lengths": lists["lengths"][:4]})
        read([example({}, lists), uneven], sr.SequenceExample({}, {"words": SPECS["words"]}))


def test_lists_of_arrays_that_have_their_own_shapes():
    arrays = [np.arange(6, dtype="int8").reshape(2, 3), np.ones((1, 1), "int8"), np.ones((0, 4), "int8")]
    stored = {"v": strings(*map(bytes, arrays)), "s": ints(2, 3, 1, 1, 0, 4), "n": ints(1, 0, 2)}
    item = sr.Raw("int8", "s")
    batch = read([example(stored), example({})], {"v": sr.VarLen(item), "nested": sr.Nested(item, "v", "n")})
    first, second, third = (array.tolist() for array in arrays)
    assert batch["v"].tolist() == [[first, second, third], []]
    assert batch["nested"].tolist() == [[[first], [], [second, third]], []]


BAD = [
    (
        {"boxes": floats(1, 2, 3)},
        r"'boxes': expected a multiple of 4 values for items of shape \(2, 2\), found 3",
    ),
    ({"points": strings(b"1234")}, "'points': expected a multiple of 6 bytes"),
    ({"points": strings()}, "'points': expected 1 value for Raw"),
    (
        {"tensor/shape": ints(2), "tensor/value": strings(b"1234")},
        r"expected 8 bytes .* shape \(2,\), found 4",
    ),
    ({"tensor/shape": ints(-1), "tensor/value": strings(b"1234")}, "not the shape of an array"),
    ({"tensor/shape": ints(0, 2**62, 4), "tensor/value": strings(b"")}, "not the shape of an array"),
    ({"tensor/shape": ints(*[1] * 99), "tensor/value": strings(b"1234")}, "at most 31 sizes"),
    ({"steps": strings(b"no")}, "not a zlib stream"),
    ({"steps": strings(zlib.compress(b"12")[:-1])}, "cut short"),
    ({"steps": strings(zlib.compress(bytes(1 << 20)))}, "expected 2 bytes in its zlib stream, found more"),
    ({"steps": strings(zlib.compress(b"1"))}, "expected 2 bytes .* found 1"),
    ({"sentences": ints(99)}, "'sentences' add up to 99"),
    ({"text": strings(), "xy": ints(), "sentences": ints(2), "lengths": ints(1, -1)}, "holds the length -1"),
    (
        {"text": strings(), "xy": ints(), "sentences": ints(4), "lengths": ints(*[2**62] * 4)},
        "add up to 1844",
    ),
    ({"weight": floats(*[1] * 9)}, "'weight' has 9 values, but 'row' has"),
    (
        {"weight": floats(1), "row": ints(5), "column": ints(0), "cell": ints(0)},
        "index 5, .* outside the size 5",
    ),
    ({"weight": ints(1)}, "'weight': expected float32 values, found int64"),
]


@pytest.mark.parametrize(("change", "message"), BAD)
def test_a_record_that_does_not_fit_is_named(change, message):
    records = [*RECORDS[:3], example({**record(3), **change}), *RECORDS[4:6]]
    with pytest.raises(sr.DecodeError, match=message) as caught:
        read(records)
    assert (caught.value.index, caught.value.offset) == (3, len(frames(RECORDS[:3])))


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("bad", [BAD, BAD[::-1], [BAD[2], BAD[-1]]])
def test_the_first_bad_record_is_raised_and_only_bad_ones_are_skipped(bad):
    records = [*(r for n, (change, _) in enumerate(bad) for r in (RECORDS[n], example(record(n) | change)))]
    with pytest.raises(sr.DecodeError, match=bad[0][1]):
        read_all(frames(records), SPECS)
    skips = []
    batch = read(records, on_error="skip", on_skip=skips.append)
    assert as_lists(batch) == as_lists(read(records[::2]))
    assert [skip.end - skip.start for skip in skips] == [len(frame(r)) for r in records[1::2]]


def test_a_feature_that_two_specs_share_is_judged_by_each():
    specs = {"n": sr.Nested("int64", "x", ()), "x": sr.Fixed("int64", (2,))}
    assert as_lists(read([example({"x": ints(1, 2)})], specs)) == {"n": [[1, 2]], "x": [[1, 2]]}
    for order in specs, dict(reversed(specs.items())):
        with pytest.raises(sr.DecodeError, match="expected 2 values for Fixed"):
            read([example({"x": ints(1)})], order)


def test_streams_that_inflate_to_any_size_share_a_limit(monkeypatch):
    monkeypatch.setattr(_raw, "MAX_INFLATED_SIZE", 2500)
    data = frames([example({"x": strings(zlib.compress(bytes(1000)))})] * 40)
    specs = {"x": sr.Raw("uint8", -1, compression="zlib")}
    assert sum(batch["x"].values.size for batch in read_all(data, specs, batch_size=2)) == 40_000
    with pytest.raises(sr.LimitError, match=r"record 2.*lower batch_size"):
        read_all(data, specs, batch_size=3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sr.VarLen("int64", (0,)), "cannot be counted"),
        (lambda: sr.VarLen(sr.Fixed("int64")), "Raw, Serialized or Image"),
        (lambda: sr.VarLen(sr.Raw("int8", 2), (3,)), "give the shape to Raw"),
        (lambda: sr.Raw("int8", (-1, -1)), "give one -1"),
        (lambda: sr.Raw("int8", (-1, 0)), "give one -1"),
        (lambda: sr.Raw("int8", (-2,)), "0 or more"),
        (lambda: sr.Raw("int8", 2, compression="gzip"), "None or 'zlib'"),
        (lambda: sr.Nested("int8", "v", [2]), "name of a feature"),
        (lambda: sr.Sparse("int8", ["a", "b"], "v", 3), "one size"),
        (lambda: make_decoder({"s": SPECS["line"], "s/values": sr.VarLen("int8")}), "also the name"),
    ],
)
def test_wrong_specs_are_refused_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_they_survive_pickle_repr_and_the_schema_file(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(schema_document(make_decoder(SPECS)._describe())))
    assert sr.load_schema(tmp_path / "s.json") == SPECS
    assert pickle.loads(pickle.dumps(SPECS)) == SPECS
    assert (
        eval(repr(SPECS), {name: getattr(sr, name) for name in ("VarLen", "Raw", "Nested", "Sparse")})
        == SPECS
    )
    assert len(set(SPECS.values())) == len(SPECS)


def test_arrow_and_the_sinks_keep_every_value(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    (source := tmp_path / "a.tfrecord").write_bytes(frames(RECORDS))
    batch = read(RECORDS)
    assert as_lists(sr.Batch(batch.to_arrow())) == as_lists(batch)
    for sink in sr.sinks.Parquet(tmp_path / "p"), sr.sinks.Safetensors(tmp_path / "s"):
        asyncio.run(sr.ingest(source, sink, SPECS, batch_size=7))
    (part,) = (tmp_path / "p").glob("part-*")
    assert as_lists(sr.Batch(parquet.read_table(part))) == as_lists(batch)
    (part,) = (tmp_path / "s").glob("part-*")
    assert as_lists(sr.sinks.read_safetensors(part)) == as_lists(batch)


def test_the_tfrecord_sink_stores_lists_of_lists_as_tensorflow_reads_them(tmp_path, tf):
    specs = {name: SPECS[name] for name in ("words", "corners")}
    asyncio.run(sr.ingest(frames(RECORDS), sr.sinks.TFRecord(tmp_path / "out"), specs, batch_size=7))
    with sr.read_records(tmp_path / "out") as stream:
        stored = [record.data for record in stream]
    lengths = ["words/ragged_row_lengths_0", "words/ragged_row_lengths_1"]
    again = {
        "words": sr.Nested("bytes", "words/ragged_flat_values", lengths),
        "corners": sr.Nested("int32", "corners/ragged_flat_values", "corners/ragged_row_lengths_0", (2,)),
    }
    assert as_lists(read(stored, again)) == (expected := as_lists(read(RECORDS, specs)))
    partitions = list(map(tf.io.RaggedFeature.RowLengths, lengths))
    words = {"words": tf.io.RaggedFeature(tf.string, "words/ragged_flat_values", partitions)}
    assert tf.io.parse_example(stored, words)["words"].to_list() == expected["words"]
    clashing = {**specs, "words/ragged_flat_values": sr.VarLen("int64")}
    with pytest.raises(sr.SinkError, match="two columns would be stored as"):
        asyncio.run(sr.ingest(frames(RECORDS), sr.sinks.TFRecord(tmp_path / "other"), clashing))
