"""Over generated schemas and records, the kernel, its twin and the protobuf library agree."""

import itertools
import pickle
import random

import pytest
from google.protobuf.message import DecodeError

import streamrec as sr
from tests.support.frames import frames
from tests.support.kernels import require_compiled, use_kernel
from tests.support.messages import (
    SYNTAXES,
    assert_equals_library,
    exactly,
    items_of_one_layout,
    leaf_paths,
    message_class,
    name_of,
    random_class,
    random_record,
)

SCHEMAS = 60


def cases(syntax, purpose):
    for number in range(SCHEMAS):
        rng = random.Random(f"{syntax} {purpose} {number}")
        message = random_class(rng, syntax)
        yield (
            rng,
            message,
            [random_record(rng, message.DESCRIPTOR) for _ in range(rng.choice([0, 1, 12, 40]))],
        )


def on_both(message, payloads, fields=None, keep_going=True):
    """The columns and misfits, which are the same on the kernel and on the twin."""
    require_compiled()
    with use_kernel("python"):
        twin = sr.Protobuf(message, fields)
    decoder, payloads = sr.Protobuf(message, fields), sr.Bytes(payloads)
    ours, theirs = decoder._decode_fitting(payloads, keep_going), twin._decode_fitting(payloads, keep_going)
    assert exactly(ours.columns) == exactly(theirs.columns)
    assert [misfit.args for misfit in ours.misfits] == [misfit.args for misfit in theirs.misfits]
    assert decoder._doubts(payloads) == twin._doubts(payloads)
    return ours.columns, ours.misfits


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_valid_records_equal_the_library(syntax):
    for _, message, payloads in cases(syntax, "valid"):
        columns, misfits = on_both(message, payloads)
        assert not misfits
        assert_equals_library(columns, message, payloads)


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_long_lists_of_small_messages_equal_the_library(syntax):
    kinds = ["double", "float", "bool", "int32", "uint64", "sint32", "sint64", "sfixed32", "fixed64", "Kind"]
    for number in range(8):
        rng = random.Random(f"{syntax} runs {number}")
        point = [f"{kind} f{n} = {n}" for n, kind in enumerate(rng.choices(kinds, k=6), 12)]
        types = {"Line": ["repeated Point points = 1"], "Point": [*point, "repeated string notes = 1"]}
        message = message_class(types, syntax, {"Kind": [0, 1]})
        points, noted = message.DESCRIPTOR.fields[0], message(points=[{"notes": ["a"]}]).SerializeToString()
        payloads = [
            noted.join(items_of_one_layout(rng, points, count) for count in (rng.randint(1, 9), length))
            for length in (2, 30, 400)
        ]
        columns, misfits = on_both(message, payloads)
        assert not misfits
        assert_equals_library(columns, message, payloads)
        name = f"points/f{rng.randint(12, 17)}"
        assert exactly(on_both(message, payloads, [name])[0]) == exactly({name: columns[name]})


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_chosen_fields_equal_the_same_columns_of_a_whole_read(syntax):
    for rng, message, payloads in cases(syntax, "fields"):
        chains = list(leaf_paths(message.DESCRIPTOR))
        fields = [name_of(chain[: rng.randint(1, len(chain) + 2)]) for chain in rng.choices(chains, k=3)]
        whole = exactly(sr.Protobuf(message)._decode(sr.Bytes(payloads)))
        wanted = [name for name in whole if any(f"{name}/".startswith(f"{path}/") for path in fields)]
        assert exactly(on_both(message, payloads, fields)[0]) == {name: whole[name] for name in wanted}


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_damaged_record_leaves_no_trace_in_the_others(syntax):
    refused = 0
    for rng, message, payloads in cases(syntax, "damage"):
        for row in rng.sample(range(len(payloads)), len(payloads) // 2):
            at = rng.randint(0, len(payloads[row]))
            rest = rng.choice([b"", rng.randbytes(1) + payloads[row][at + 1 :]])
            payloads[row] = payloads[row][:at] + rest
        decoder = sr.Protobuf(message)
        columns, misfits = on_both(message, payloads)
        rows = [misfit.row for misfit in misfits]
        good = [payload for row, payload in enumerate(payloads) if row not in rows]
        assert exactly(columns) == exactly(decoder._decode(sr.Bytes(good)))
        before, first = on_both(message, payloads, keep_going=False)
        assert [misfit.row for misfit in first] == rows[:1]
        assert exactly(before) == exactly(
            decoder._decode(sr.Bytes(payloads[: rows[0]] if rows else payloads))
        )
        for misfit in misfits:
            if "UTF-8" not in misfit.reason or syntax != "proto2":
                with pytest.raises(DecodeError):
                    message.FromString(payloads[misfit.row])
        refused += len(misfits)
    assert refused > SCHEMAS


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_a_pickled_decoder_reads_the_same(syntax):
    for _, message, payloads in cases(syntax, "pickle"):
        decoder, payloads = sr.Protobuf(message), sr.Bytes(payloads)
        assert exactly(pickle.loads(pickle.dumps(decoder))._decode(payloads)) == exactly(
            decoder._decode(payloads)
        )


@pytest.mark.parametrize("kind", ["Parquet", "Safetensors"])
def test_the_columns_of_any_schema_pass_through_a_sink(kind, tmp_path):
    if kind == "Parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
    for number, (_, message, payloads) in enumerate(itertools.islice(cases("proto2", "sinks"), 16)):
        file, folder, decoder = tmp_path / f"{number}.tfrecord", tmp_path / str(number), sr.Protobuf(message)
        file.write_bytes(frames([*payloads, b""]))
        sr.ingest_blocking(file, getattr(sr.sinks, kind)(folder), decoder, batch_size=7)
        (part,) = folder.glob("part-*")
        if kind == "Parquet":
            stored = parquet.read_table(part).to_pydict()
        else:
            stored = {name: column.tolist() for name, column in sr.sinks.read_safetensors(part).items()}
        for name, column in decoder._decode(sr.Bytes([*payloads, b""])).items():
            assert repr(stored[name]) == repr(column.tolist()), name  # So that NaN equals itself.
