"""`--proto`, `--message` and `--fields`, and the daemon's keys of those names."""

import sys

import pytest

import streamrec as sr
from streamrec.daemon._config import load_config
from tests.support.commands import run, strict_json
from tests.support.frames import frames
from tests.support.messages import class_of, file_of, write_descriptor_set

FILE = file_of(
    {
        "Trip": ["string id = 1", "repeated Stop stops = 2", "optional int64 fare = 3"],
        "Stop": ["double x = 1", "optional string name = 2"],
    }
)
Trip = class_of(FILE)
TRIPS = [Trip(id="a\x1b[2J", stops=[{"x": 1.5, "name": "née"}, {}], fare=7), Trip(id="b")]
COLUMNS = {
    "id": ["a\x1b[2J", "b"],
    "stops/x": [[1.5, 0.0], []],
    "stops/name": [["née", None], []],
    "fare": [7, None],
}
PROTO = ("--proto", "trip.binpb", "--message", "Trip")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_descriptor_set(tmp_path / "trip.binpb", FILE)
    (tmp_path / "trips").write_bytes(frames([trip.SerializeToString() for trip in TRIPS]))


def lists(batch):
    return {name: column.tolist() for name, column in batch.items()}


def read(decoder):
    with sr.read_batches("trips", decoder) as batches:
        return lists(next(batches))


def printed(*arguments):
    rows = [strict_json(line)["features"] for line in run(*arguments).stdout.splitlines()]
    return {name: [row[name] for row in rows] for name in rows[0]}


def test_head_and_cat_show_names():
    assert printed("cat", "trips", *PROTO) == printed("head", "trips", "--json", *PROTO) == COLUMNS
    assert list(printed("cat", "trips", *PROTO, "--fields", "fare, stops/x", "--fields", "id")) == [
        "fare", "stops/x", "id",
    ]  # fmt: skip
    table = run("head", "trips", "-n", 1, *PROTO).stdout
    assert 'stops/name ragged nullable string ["née", null]' in " ".join(table.split())
    assert "\x1b" not in table


def test_schema_counts_each_column_and_prints_the_decoder():
    assert "--proto DESCRIPTOR_SET" in run("schema", "trips").stderr
    text, names = run("schema", "trips", *PROTO, "--fields", "stops,fare").stdout, {"sr": sr}
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert lines[0] == "2 records (test.Trip)"
    assert {"stops/x ragged float64 2 0", "stops/name ragged nullable string 1 1"} < set(lines)
    exec(lines[-1], names)
    assert read(names["decoder"]) == {name: COLUMNS[name] for name in ("stops/x", "stops/name", "fare")}
    assert run("schema", "trips", *PROTO, "--sample", 1).stdout.startswith("The first 1 record ")


def test_the_schema_file_needs_no_descriptor_set(tmp_path):
    text = run("schema", "trips", *PROTO, "--json").stdout
    assert strict_json(text)["observed"]["columns"]["fare"] == {
        "type": "nullable int64", "values": 1, "missing": 1,
    }  # fmt: skip
    (tmp_path / "schema.json").write_text(text)
    (tmp_path / "trip.binpb").unlink()
    assert printed("cat", "trips", "--schema", "schema.json") == COLUMNS


def test_ingest_stores_the_columns_once(tmp_path):
    assert "--proto" in run("ingest", "trips", "--to", "other", status=1).stderr
    assert run("ingest", "trips", "--to", "out", *PROTO).stdout.startswith("2 new records")
    assert run("ingest", "trips", "--to", "out", *PROTO).stdout.startswith("0 new records")
    (part,) = (tmp_path / "out").glob("part-*")
    assert lists(sr.sinks.read_safetensors(part)) == COLUMNS


@pytest.mark.parametrize("command", [["head"], ["cat"], ["schema"], ["ingest", "--to", "out"]])
def test_a_malformed_record_is_named(command, tmp_path):
    (tmp_path / "trips").write_bytes(frames([b"", b"\x12\x02\x09\x00"]))
    error = run(*command, "trips", *PROTO, status=1).stderr
    assert "'stops/x' is malformed" in error and "offset 16" in error


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--message", "Trip"], "only with --proto"),
        (["--fields", "id"], "only with --proto"),
        (["--proto", "trip.binpb"], "the set has test.Trip, test.Stop (--message NAME chooses one)"),
        (["--proto", "gone.binpb", "--message", "Trip"], "--proto gone.binpb: "),
        (["--proto", "trips", "--message", "Trip"], "not a descriptor set; `protoc"),
        ([*PROTO, "--fields", "stop"], "the nearest is 'stops'"),
        ([*PROTO, "--raw"], "cannot go together"),
        ([*PROTO, "--schema", "schema.json"], "cannot go together"),
    ],
)
def test_a_wrong_call_is_explained(flags, text):
    assert text in run("head", "trips", *flags, status=2).stderr


@pytest.fixture
def config(tmp_path, monkeypatch):
    pytest.importorskip("prometheus_client", reason="needs the daemon extra")
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def write(*lines):
        (path := tmp_path / "etc/config.toml").parent.mkdir(exist_ok=True)
        path.write_text("\n".join(["[pipelines.a]", 'source = "in"', 'to = "out"', *lines]))
        return path

    return write


def test_the_daemon_finds_the_descriptor_set_from_its_config(config):
    (job,) = load_config(config('proto = "../trip.binpb"', 'message = "Trip"', 'fields = ["fare"]')).jobs
    assert read(job.decoder) == {"fare": [7, None]}


@pytest.mark.parametrize(
    ("lines", "text"),
    [
        (['message = "Trip"'], "pipelines.a.message: goes only with the key proto"),
        (['proto = "../trip.binpb"'], "no message is named; the set has test.Trip"),
        (['proto = "../trip.binpb"', 'message = "Trip"', "fields = [1]"], "list of paths"),
        (['proto = "../trip.binpb"', 'decoder = "streamrec:Events"'], "only one of decoder and proto"),
        (['decoder = "google.protobuf.timestamp_pb2:Timestamp"'], "the decoder is Protobuf(message_class)"),
    ],
)
def test_a_wrong_config_is_explained(config, lines, text):
    assert text in run("serve", "--check", config(*lines), status=2).stderr
