"""`Protobuf`: the columns of each kind of field, bad records, limits and descriptor sets."""

import json
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, struct_pb2

import streamrec as sr
from streamrec._kernel import _message_types
from streamrec.decode._columns import describe_column
from tests.support import kernels
from tests.support.messages import (
    assert_equals_library,
    class_of,
    exactly,
    file_of,
    message_class,
    write_descriptor_set,
)
from tests.support.wire_forms import field, varint

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCENE_FILE = file_of(
    {
        "Scene": [
            "string id = 1",
            "repeated Track tracks = 2",
            "Point origin = 3",
            "map<string, Point> marks = 4",
            "oneof source string camera = 5",
            "oneof source Point lidar = 6",
            "optional uint64 stamp = 7",
            "Scene previous = 8",
            "Empty reviewed = 9",
        ],
        "Track": ["Kind kind = 1", "repeated Point states = 2"],
        "Point": ["double x = 1", "repeated sint32 tags = 2"],
        "Empty": [],
    },
    enums={"Kind": [0, 1, 2]},
)
Scene = class_of(SCENE_FILE)
SCENES = [
    Scene(
        id="first",
        tracks=[{"kind": 2, "states": [{"x": 1.5, "tags": [-1, 2]}, {}]}, {}],
        marks={"stop": {"x": 4}},
        camera="front",
        stamp=2**64 - 1,
        reviewed={},
    ).SerializeToString(),
    Scene(origin={"tags": [7]}, lidar={"x": 3}, previous={"id": "first"}).SerializeToString(),
]


@pytest.fixture(params=[kernels.KERNELS[0], "python"])
def kernel(request):
    """This parser is the same on every CPU path."""
    with kernels.use_kernel(request.param):
        yield


@pytest.fixture
def write(tmp_path):
    def write(payloads):
        with sr.RecordWriter(tmp_path / "data.tfrecord") as writer:
            writer.write_many(payloads)
        return tmp_path / "data.tfrecord"

    return write


@pytest.fixture
def read(write):
    def read(decoder, payloads, **options):
        with sr.read_batches(write(payloads), decoder, **options) as batches:
            (batch,) = batches
        return batch

    return read


def lists(batch):
    return {name: column.tolist() for name, column in batch.items()}


def joined(*messages):
    return b"".join(message.SerializeToString() for message in messages)


def test_each_leaf_is_a_column(kernel, read):
    batch = read(sr.Protobuf(Scene), SCENES)
    assert [(name, describe_column(column), column.tolist()) for name, column in batch.items()] == [
        ("id", "string", ["first", ""]),
        ("tracks/kind", "ragged int32", [[2, 0], []]),
        ("tracks/states/x", "ragged ragged float64", [[[1.5, 0.0], []], []]),
        ("tracks/states/tags", "ragged ragged ragged int32", [[[[-1, 2], []], []], []]),
        ("origin/x", "nullable float64", [None, 0.0]),
        ("origin/tags", "ragged int32", [[], [7]]),
        ("marks/key", "ragged string", [["stop"], []]),
        ("marks/value/x", "ragged float64", [[4.0], []]),
        ("marks/value/tags", "ragged ragged int32", [[[]], []]),
        ("camera", "nullable string", ["front", None]),
        ("lidar/x", "nullable float64", [None, 3.0]),
        ("lidar/tags", "ragged int32", [[], []]),
        ("stamp", "nullable uint64", [2**64 - 1, None]),
        ("previous", "nullable bytes", [None, b"\n\x05first"]),
        ("reviewed", "nullable bytes", [b"", None]),
    ]


def test_every_scalar_type_keeps_its_extremes(kernel, read):
    integers = {
        "int32": ("int32", "sint32", "sfixed32"),
        "int64": ("int64", "sint64", "sfixed64"),
        "uint32": ("uint32", "fixed32"),
        "uint64": ("uint64", "fixed64"),
    }
    extremes = {
        kind: np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        for dtype, kinds in integers.items()
        for kind in kinds
    }
    extremes["float"] = np.array([np.finfo("float32").min, np.inf], "float32")
    extremes["double"], extremes["bool"] = np.array([5e-324, -np.inf]), np.array([False, True])
    lines = [f"repeated {kind} {kind}s = {number}" for number, kind in enumerate(extremes, 1)]
    for syntax in ("proto2", "proto3"):  # Only the second packs them.
        message = message_class({"All": lines}, syntax)
        record = message(**{f"{kind}s": values.tolist() for kind, values in extremes.items()})
        batch = read(sr.Protobuf(message), [joined(record)])
        for kind, values in extremes.items():
            np.testing.assert_array_equal(batch[f"{kind}s"].values, values, strict=True)


def test_joined_records_merge(kernel, read):
    record = joined(
        Scene(id="a", origin={"x": 1, "tags": [1]}, lidar={"x": 5, "tags": [5]}, previous={"id": "p"}),
        Scene(camera="rear", marks={"a": {"x": 1, "tags": [1]}}, previous={"stamp": 1}),
        Scene(marks={"b": {"tags": [2, 2]}}, origin={"tags": [2]}, previous={"id": "q"}),
        Scene(id="b", lidar={"tags": [6]}, marks={"a": {"tags": [3]}}),
    )
    row = {name: values[0] for name, values in lists(read(sr.Protobuf(Scene), [record])).items()}
    assert (row["id"], row["origin/x"], row["origin/tags"]) == ("b", 1, [1, 2])
    assert (row["camera"], row["lidar/x"], row["lidar/tags"]) == (None, 0, [6])
    assert (row["marks/key"], row["marks/value/x"], row["marks/value/tags"]) == (
        ["b", "a"],
        [0, 0],
        [[2, 2], [3]],
    )
    assert Scene.FromString(row["previous"]) == Scene(id="q", stamp=1)


def test_a_large_map_keeps_the_last_of_each_key(kernel, read):
    message = message_class({"Counts": ["map<int64, int32> counts = 1"]})
    record = joined(*(message(counts={number % 700: number}) for number in range(2000)))
    batch = read(sr.Protobuf(message, ["counts/value"]), [record, b"", record])
    assert lists(batch) == {"counts/value": [list(range(1300, 2000)), [], list(range(1300, 2000))]}


def test_a_map_entry_with_an_unknown_field_is_kept(kernel, read):
    batch = read(sr.Protobuf(Scene, ["marks/key"]), [field(4, field(1, b"stop"), field(3, b"new"))])
    assert lists(batch) == {"marks/key": [["stop"]]}


def test_defaults_lie_under_the_mask_and_a_closed_enum_drops_other_numbers(kernel, read):
    lines = [
        "required int32 size = 1 default -3",
        "string unit = 2 default cm",
        "Kind kind = 3",
        "repeated Kind all = 4",
    ]
    message = message_class({"Old": lines}, "proto2", {"Kind": [4, 5]})
    batch = read(
        sr.Protobuf(message), [b"\x18\x09" + field(4, b"\x04\x09\x05"), joined(message(size=0, unit=""))]
    )
    assert lists(batch) == {"size": [None, 0], "unit": [None, ""], "kind": [None, None], "all": [[4, 5], []]}
    assert [batch[name].values[0] for name in ("size", "unit", "kind")] == [-3, "cm", 4]


def test_padding_fills_absent_values(read):
    types = {"Line": ["repeated Point points = 1"], "Point": ["float x = 1 default 5", "string name = 2"]}
    line = message_class(types, "proto2")
    batch = read(sr.Protobuf(line), [joined(line(points=[{"x": 1}, {"name": "b"}])), b""])
    assert batch["points/x"].to_padded(-1).tolist() == [[1, -1], [-1, -1]]
    assert batch["points/name"].to_padded().tolist() == [["", "b"], ["", ""]]
    assert batch["points/x"].values.values.tolist() == [1, 5]


def test_large_strings_stay_in_the_buffers_beside_defaults_and_joined_messages(kernel):
    message = message_class({"Frame": ["bytes image = 1 default none", "Frame next = 2"]}, "proto2")
    part = message(image=b"x" * 50_000, next={"image": b"y" * 50_000})
    records = [joined(part), b"", joined(part, part)]
    payloads = sr.Bytes._concat([sr.Bytes([record]) for record in records])
    columns = sr.Protobuf(message)._decode(payloads)
    assert_equals_library(columns, message, records)
    is_shared = any(buffer is payloads._buffers[0] for buffer in columns["image"].values._buffers)
    assert is_shared == (sr._kernel.MessageParser.__module__ != "streamrec._kernel._plain._messages")


def test_fields_choose_the_columns_and_their_order(kernel, read):
    batch = read(sr.Protobuf(Scene.DESCRIPTOR, ["stamp", "origin/x", "tracks/states", "origin"]), SCENES)
    assert list(batch) == ["stamp", "origin/x", "tracks/states/x", "tracks/states/tags", "origin/tags"]


def test_fields_reach_into_a_message_that_recurs(kernel, read):
    batch = read(sr.Protobuf(Scene, ["previous/id", "previous/previous"]), SCENES)
    assert lists(batch) == {"previous/id": [None, "first"], "previous/previous": [None, None]}


def test_what_is_not_wanted_is_not_looked_at(kernel, read):
    record = field(1, b"\xff") + field(2, b"\xff\xff") + field(5, b"\xff") + joined(Scene(lidar={"x": 2}))
    assert lists(read(sr.Protobuf(Scene, ["lidar/x"]), [record])) == {"lidar/x": [2.0]}


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (("test.Scene",), TypeError, "generated message class.*from_descriptor_set"),
        ((Scene, "id"), TypeError, "list of paths"),
        ((Scene, [1]), TypeError, "list of paths"),
        ((Scene, []), ValueError, "at least one"),
        ((Scene, ["tracks/state/x"]), ValueError, "no field 'tracks/state'; the nearest is 'tracks/states'"),
        ((Scene, ["tracks.kind"]), ValueError, "joined by '/'"),
        ((Scene, ["origin/height"]), ValueError, "the fields there are x, tags"),
        ((Scene, ["id/first"]), ValueError, "'id' has no fields"),
        ((class_of(SCENE_FILE, "Empty"),), ValueError, "test.Empty has no fields"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        sr.Protobuf(*arguments)


@pytest.mark.parametrize(
    ("record", "path", "text"),
    [
        (field(2, field(2, b"\x09\x00\x00")), "tracks/states/x", "malformed or cut short at byte 4 "),
        (field(2, field(2, field(2, b"\x01\x80"))), "tracks/states/tags", "at byte 4 "),
        (field(1, b"a") + b"\x12\x05\x08", "tracks", "at byte 3 "),
        (b"\x12" + varint(2**63), "tracks", "at byte 0 "),
        (field(3, b"\x00\x00"), "origin", "at byte 2 "),
        (b"\x38" + b"\x80" * 10 + b"\x01", "stamp", "at byte 0 "),
        (b"\x0f", None, "not a valid test.Scene: it is malformed"),
        (b"\x7b" * 101 + b"\x7c" * 101, None, "malformed"),
        (field(4, field(1, b"\xed\xa0\x80")), "marks/key", "not UTF-8 at byte 2 "),
    ],
)
def test_a_bad_record_is_named_with_its_place_and_field(kernel, write, record, path, text):
    file = write([SCENES[0], record, SCENES[1]])
    with (
        pytest.raises(sr.DecodeError, match=text) as caught,
        sr.read_batches(file, sr.Protobuf(Scene)) as batches,
    ):
        list(batches)
    error = caught.value
    assert (error.path, error.index, error.offset, error.feature) == (str(file), 1, len(SCENES[0]) + 16, path)
    assert path is None or repr(path) in str(error)


def test_skipping_keeps_every_other_record(kernel, read):
    skips = []
    payloads = [SCENES[0][:-1], SCENES[0], SCENES[0] + b"\xff", SCENES[1], b"\x00"]
    batch = read(sr.Protobuf(Scene), payloads, on_error="skip", on_skip=skips.append, provenance=True)
    assert [skip.error.index for skip in skips] == [0, 2, 4]
    assert exactly(batch) | {"_path": 0, "_offset": 0} == exactly(read(sr.Protobuf(Scene), SCENES)) | {
        "_path": 0,
        "_offset": 0,
    }
    assert batch["_offset"].tolist() == [skips[0].end, skips[1].end]


def test_records_of_another_type_draw_a_warning(kernel, read, caplog):
    read(sr.Protobuf(Scene), SCENES)
    assert not caplog.text
    read(sr.Protobuf(Scene), [b"\x08\x01" + field(2, field(1, b"text"))])
    assert "may not be test.Scene messages: they store 'id', 'tracks/kind' as another type" in caplog.text


def wide(columns):
    cells = [f"double c{number} = {number}" for number in range(1, columns + 1)]
    return file_of({"Table": ["repeated Row rows = 1", "int32 id = 2"], "Row": cells})


def test_types_that_multiply_into_too_many_columns_are_refused_unless_fields_are_named(read):
    types = {f"M{level}": [f"M{level + 1} a = 1", f"M{level + 1} b = 2"] for level in range(60)}
    message = message_class({**types, "M60": ["int32 n = 1"]})
    with pytest.raises(ValueError, match=r"limit of 10000 columns; name .* `fields`"):
        sr.Protobuf(message)
    assert len(read(sr.Protobuf(message, ["a/" * 58 + "b"]), [b""])) == 2


def test_messages_nest_up_to_the_limit(kernel, read):
    record = field(1, b"deep")
    for _ in range(100):
        record = field(8, record)
    assert lists(read(sr.Protobuf(Scene, [path := "previous/" * 100 + "id"]), [record])) == {path: ["deep"]}
    with pytest.raises(ValueError, match="deeper than the limit of 100"):
        sr.Protobuf(Scene, ["previous/" * 5000 + "id"])


def test_a_small_record_cannot_fill_the_memory(kernel, read):
    table, skips = class_of(wide(2000)), []
    hostile = b"\x0a\x00" * 100_000  # It stands for 1.8 GB.
    payloads = [hostile, joined(table(id=7, rows=[{"c9": 1}] * 50))]
    batch = read(sr.Protobuf(table), payloads, on_error="skip", on_skip=skips.append)
    assert batch["id"].tolist() == [7]
    (error,) = (skip.error for skip in skips)
    assert isinstance(error, sr.LimitError) and "'rows'" in error.reason
    assert (error.limit, error.option, error.index) == ((1 << 20) + 256 * len(hostile), "fields", 0)
    assert len(read(sr.Protobuf(table, ["rows/c1"]), [hostile])["rows/c1"].values) == 100_000


def test_switching_between_wide_members_of_a_oneof_is_bounded_too(kernel, read):
    cells = [f"double c{number} = {number}" for number in range(1, 1001)]
    message = message_class({"Either": ["oneof kind Row a = 1", "oneof kind Row b = 2"], "Row": cells})
    with pytest.raises(sr.LimitError):
        read(sr.Protobuf(message), [b"\x0a\x00\x12\x00" * 10_000])


def test_many_tiny_records_share_a_limit(kernel, write, monkeypatch):
    monkeypatch.setattr(_message_types, "BATCH_ALLOWANCE", 100_000)
    decoder, file = sr.Protobuf(class_of(wide(1000), "Row")), write([b""] * 64)

    def sizes(**options):
        with sr.read_batches(file, decoder, **options) as batches:
            return [batch.num_rows for batch in batches]

    with pytest.raises(sr.LimitError, match="lower batch_size") as caught:
        sizes()
    assert (caught.value.index, caught.value.option) == (20, "batch_size")
    assert sizes(batch_size=16) == [16] * 4
    assert sum(sizes(on_error="skip")) == 64


def test_the_kernel_keeps_no_objects_between_calls():
    kernels.require_compiled()
    decoder, payloads = sr.Protobuf(Scene), sr.Bytes([*SCENES, b"\xff"])
    decoder._decode_fitting(payloads, True)
    references = sys.getrefcount(payloads._buffers[0])
    tracemalloc.start()
    try:
        for _ in range(1000):
            decoder._decode_fitting(payloads, True)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    gained = sys.getrefcount(payloads._buffers[0]) - references
    assert kept < 30_000 and not gained


def test_a_shuffle_moves_whole_rows(write):
    payloads = [
        joined(Scene(stamp=n, tracks=[{"states": [{"x": n}] * (n % 4)}] * (n % 3))) for n in range(500)
    ]
    with sr.read_batches(write(payloads), sr.Protobuf(Scene), batch_size=32, shuffle=True, seed=0) as batches:
        rows = [
            row
            for b in batches
            for row in zip(b["stamp"].tolist(), b["tracks/states/x"].tolist(), strict=True)
        ]
    assert rows != sorted(rows) == [(n, [[n] * (n % 4)] * (n % 3)) for n in range(500)]


@pytest.mark.parametrize("kind", ["Parquet", "Safetensors"])
def test_a_sink_stores_every_column(kind, write, read, tmp_path):
    if kind == "Parquet":
        parquet = pytest.importorskip("pyarrow.parquet")
    expected = lists(read(sr.Protobuf(Scene), SCENES))
    sr.ingest_blocking(write(SCENES), getattr(sr.sinks, kind)(tmp_path / "out"), sr.Protobuf(Scene))
    (part,) = (tmp_path / "out").glob("part-*")
    stored = (
        parquet.read_table(part).to_pydict() if kind == "Parquet" else lists(sr.sinks.read_safetensors(part))
    )
    assert stored == expected


def test_a_table_has_every_column(write, read):
    pytest.importorskip("pyarrow")
    expected = lists(read(sr.Protobuf(Scene), SCENES))
    assert sr.read_table(write(SCENES), sr.Protobuf(Scene), batch_size=1).to_pydict() == expected


def test_pytorch_takes_every_column(write, read):
    pytest.importorskip("torch")
    from streamrec.torch import Dataset

    expected = read(sr.Protobuf(Scene), SCENES)
    (batch,) = Dataset(write(SCENES), sr.Protobuf(Scene), batch_size=len(SCENES))
    assert list(batch) == list(expected)
    for name in "tracks/kind", "tracks/states/x", "tracks/states/tags":
        assert batch[name].to_padded().tolist() == expected[name].to_padded().tolist()
    assert batch["stamp"].values[0].item() == 2**64 - 1
    assert batch["stamp"].valid.tolist() == [True, False]
    assert batch["marks/key"] == [["stop"], []]


def test_a_destination_takes_a_message_that_gained_a_field_but_not_one_that_changed(write, tmp_path):
    def ingest(*lines):
        decoder = sr.Protobuf(message_class({"Row": lines}))
        sr.ingest_blocking(file, sr.sinks.Safetensors(tmp_path / "out"), decoder)

    file = write([b"\x08\x01"])
    ingest("int32 id = 1")
    ingest("int32 id = 1", "string name = 2")
    with pytest.raises(sr.SinkError, match='\'id\' was "int32" and is now "int64"'):
        ingest("int64 id = 1", "string name = 2")


def test_a_descriptor_set_may_be_in_any_order_and_lack_the_well_known_files(tmp_path, read):
    log = file_of({"Log": ["Scene scene = 1", ".google.protobuf.Timestamp at = 2"]}, name="log.proto")
    log.dependency.extend(["test.proto", "google/protobuf/timestamp.proto"])
    path = write_descriptor_set(tmp_path / "all.binpb", log, SCENE_FILE, SCENE_FILE)
    record = field(1, SCENES[0]) + field(2, b"\x08\x05")
    for name in ("test.Log", ".test.Log", "Log"):
        decoder = pickle.loads(
            pickle.dumps(sr.Protobuf.from_descriptor_set(path, name, ["at/seconds", "scene/id"]))
        )
        assert lists(read(decoder, [record])) == {"at/seconds": [5], "scene/id": ["first"]}


def test_a_wrong_descriptor_set_is_explained(tmp_path):
    def refused(text, *files, name="Scene", data=None):
        path = write_descriptor_set(tmp_path / "set.binpb", *files)
        if data is not None:
            path.write_bytes(data)
        with pytest.raises(ValueError, match=rf"set\.binpb: {text}"):
            sr.Protobuf.from_descriptor_set(path, name)

    def file(name, imports=(), package="test", lines=()):
        made = file_of({"Scene": lines}, name=name)
        made.package = package
        made.dependency.extend(imports)
        return made

    refused("not a descriptor set; `protoc --include_imports", data=b'syntax = "proto3";\n')
    refused("not a descriptor set", data=b"")
    refused("there is no message 'Sene'; the set has test.Scene, test.Track", SCENE_FILE, name="Sene")
    refused("several messages are named 'Scene': a.Scene, b.Scene", file("a", (), "a"), file("b", (), "b"))
    refused("the set lacks 'b.proto', which 'a.proto' imports", file("a.proto", ["b.proto"]))
    refused("the descriptor set is not valid", file("a.proto", ["a.proto"]))
    refused("the descriptor set is not valid", file("a.proto", lines=["Missing part = 1"]))
    refused("a descriptor set is at most", data=bytes((32 << 20) + 1))


def test_what_protoc_writes_for_an_edition(tmp_path, read):
    pytest.importorskip("grpc_tools")
    (tmp_path / "trip.proto").write_text(
        """edition = "2023";
        option features.field_presence = IMPLICIT;
        option features.message_encoding = DELIMITED;
        message Trip {
          message Stop { string name = 1; }
          int32 seats = 1;
          int32 fare = 2 [features.field_presence = EXPLICIT, default = 9];
          map<int32, Stop> stops = 3;
          Stop end = 4;
          extensions 100 to 199;
        }
        extend Trip { int32 tip = 100; }"""
    )
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "trip.proto"]
    subprocess.run(
        [*protoc, "--include_imports", "--descriptor_set_out=trip.binpb"], cwd=tmp_path, check=True
    )
    text = b'stops { key: 1 value { name: "a" } } end { name: "b" } [tip]: 3'
    record = subprocess.check_output([*protoc, "--encode=Trip"], input=text, cwd=tmp_path)
    assert lists(read(sr.Protobuf.from_descriptor_set(tmp_path / "trip.binpb", "Trip"), [record])) == {
        "seats": [0], "fare": [None], "stops/key": [[1]], "stops/value/name": [["a"]], "end/name": ["b"],
    }  # fmt: skip


def test_generated_classes_of_the_library_itself(kernel):
    nested = struct_pb2.Struct()
    nested.update({"a": [1, {"b": None}], "c": {"d": "e"}, "f": True})
    own = descriptor_pb2.FileDescriptorProto.FromString(descriptor_pb2.DESCRIPTOR.serialized_pb)
    for message in (nested, own):
        decoder, payloads = pickle.loads(pickle.dumps(sr.Protobuf(type(message)))), [joined(message)]
        assert_equals_library(decoder._decode(sr.Bytes(payloads)), type(message), payloads)


def test_the_stored_schema_file_and_pickle_open(read):
    stored = FIXTURES / "protobuf-v1"
    for decoder in (
        sr.load_schema(stored / "schema.json"),
        pickle.loads((stored / "decoder.pickle").read_bytes()),
    ):
        assert lists(read(decoder, SCENES)) == {"id": ["first", ""], "tracks/kind": [[2, 0], []]}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"message": None}, '"message" must be a string'),
        ({"descriptor_set": "scene.binpb"}, "not base64"),
        ({"fields": "id"}, "list of paths"),
        ({"fields": [3]}, "list of paths"),
        ({"fields": ["name"]}, "no field 'name'"),
        ({"feilds": []}, "unknown key 'feilds'"),
    ],
)
def test_a_wrong_schema_file_is_explained(tmp_path, change, text):
    document = json.loads((FIXTURES / "protobuf-v1/schema.json").read_text())
    (tmp_path / "schema.json").write_text(json.dumps(document | change))
    with pytest.raises(ValueError, match=rf"schema\.json: .*{text}"):
        sr.load_schema(tmp_path / "schema.json")
