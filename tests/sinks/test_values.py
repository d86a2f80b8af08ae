"""A sink stores each value as it was given, in a form that other readers get right, or it refuses."""

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto
from tests.support.frames import frames
from tests.support.sinks import FEATURES, committed_ids, make_sink

pytestmark = pytest.mark.anyio

EACH_BATCH = {"batch_size": 1, "commit_interval": 0}


def events(*fields):
    return frames([_proto.Event(**event).SerializeToString() for event in fields])


async def test_event_times_are_not_rounded_into_examples(dest):
    with pytest.raises(sr.SinkError, match=r"'wall_time'.*1700000001.5 would become 1700000000"):
        await sr.ingest(events({"wall_time": 1700000001.5}), sr.sinks.TFRecord(dest), sr.Events())
    assert not list(dest.glob("part-*"))


@pytest.mark.parametrize("bad", [np.float64(1e300), np.uint64(2**63)])
async def test_the_rows_before_a_value_that_an_example_would_lose_are_stored(source, dest, bad):
    def transform(batch):
        return {**batch, "x": np.where(batch["id"] == 25, bad, bad.dtype.type(1))}

    with pytest.raises(sr.SinkError, match="column 'x'"):
        await sr.ingest(source, sr.sinks.TFRecord(dest), FEATURES, transform=transform, batch_size=10)
    assert committed_ids(dest) == list(range(20))


@pytest.mark.parametrize("format", ["safetensors", "parquet"], indirect=True)
async def test_a_column_of_nulls_is_in_the_first_part(format, dest):
    data = events(
        {"wall_time": 1, "file_version": "brain.Event:2"},
        {"wall_time": 2, "summary": {"value": [{"tag": "loss", "simple_value": 0.5}]}},
    )
    await sr.ingest(data, make_sink(format, dest, part_size=1), sr.Events(), **EACH_BATCH)
    parts = sr.sinks.committed_parts(dest)
    assert len(parts) == 2
    if format == "parquet":
        assert pytest.importorskip("pyarrow.parquet").read_table(dest)["value"].to_pylist() == [None, 0.5]
    else:
        assert [sr.sinks.read_safetensors(part)["value"].tolist() for part in parts] == [[None], [0.5]]


async def test_nulls_and_empty_lists_take_the_type_that_the_column_has(source, dest):
    rows = [[1], None, [], [None]]

    def transform(batch):
        return {"id": [rows[batch["id"][0]]]}

    await sr.ingest(source, sr.sinks.Safetensors(dest), FEATURES, transform=transform, limit=4, batch_size=1)
    parts = map(sr.sinks.read_safetensors, sr.sinks.committed_parts(dest))
    assert [row for part in parts for row in part["id"].tolist()] == rows


@pytest.mark.parametrize("options", [{}, {"delta_encoding": True}])
async def test_parquet_has_deltas_only_on_request(dest, options):
    pq = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
    ids = np.random.default_rng(0).integers(-(2**63), 2**63, 500)
    await sr.ingest(frames(sr.encode_examples({"id": ids})), sr.sinks.Parquet(dest, **options), FEATURES)
    (part,) = sr.sinks.committed_parts(dest)
    assert ("DELTA_BINARY_PACKED" in pq.read_metadata(part).row_group(0).column(0).encodings) == bool(options)
    assert pq.read_table(part)["id"].to_pylist() == ids.tolist()
    if not options:
        with open(part, "rb") as file:
            assert (
                pytest.importorskip("fastparquet").ParquetFile(file).to_pandas()["id"].tolist()
                == ids.tolist()
            )


def test_delta_encoding_is_a_boolean(dest):
    with pytest.raises(TypeError, match="delta_encoding"):
        sr.sinks.Parquet(dest, delta_encoding="false")
