"""Ordinary use that could give a wrong result in silence: changing files, odd records, misspelt names."""

import logging
import os

import numpy as np
import pytest

import streamrec as sr
from tests.support.frames import flip, frames
from tests.support.shards import CODECS, ID, example, ids_of, numbered, read_all, write_ids

TUNINGS = [
    {},
    {"buffer_size": 4096},
    {"buffer_size": 512, "memory_limit": 8192},
    {"workers": 1},
    {"batch_size": 1},
]


@pytest.mark.parametrize("codec", CODECS)
def test_a_cursor_at_the_end_of_a_file_notices_that_the_file_changed(tmp_path, codec):
    first, second = (
        write_ids(tmp_path / name, range(n, n + 10), codec, 0) for name, n in [("a", 0), ("b", 10)]
    )
    cursor = read_all(tmp_path, batch_size=10)[0].cursor
    first.rename(tmp_path / "was a"), second.rename(first), (tmp_path / "was a").rename(second)
    with pytest.raises(sr.CursorError):
        read_all(tmp_path, resume=cursor)


@pytest.mark.parametrize("tuning", TUNINGS)
def test_one_odd_first_record_does_not_choose_a_features_kind(tmp_path, tuning):
    floats = sr.encode_examples({"x": np.arange(999, dtype="float32")})
    (tmp_path / "a").write_bytes(frames([example(x=1), *floats]))
    skips = []
    batches = read_all(tmp_path, None, on_error="skip", on_skip=skips.append, **tuning)
    assert np.concatenate([batch["x"].values for batch in batches]).tolist() == list(range(999))
    assert [skip.start for skip in skips] == [0]


@pytest.mark.parametrize("spec", [sr.VarLen("int64"), sr.Nullable("int64")])
def test_a_misspelt_optional_feature_gets_one_warning_with_the_nearest_name(tmp_path, caplog, spec):
    (tmp_path / "a").write_bytes(frames(example(tokens=n, label=n) for n in range(3000)))
    with caplog.at_level(logging.WARNING, "streamrec"):
        batches = read_all(tmp_path, {"Token": spec, "weight": spec, "label": spec}, batch_size=100)
    assert sum(batch.num_rows for batch in batches) == 3000
    [warning] = caplog.messages
    assert "'Token'" in warning and "'tokens'" in warning


@pytest.mark.parametrize("count", [20, 6000])  # Small files are loaded whole, and large ones in ranges.
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_file_that_is_cut_at_a_frame_after_the_listing_is_an_error(tmp_path, count, on_error, shuffle):
    for number in range(40):
        write_ids(tmp_path / f"a{number:02}", range(50))
    last = write_ids(tmp_path / "b", range(count))
    options = {"on_error": on_error, "shuffle": shuffle, "shuffle_bytes": 1 << 15, "memory_limit": 1 << 16}
    with sr.read_batches(tmp_path, ID, batch_size=16, **options) as batches:
        os.truncate(last, len(frames(numbered(range(count // 2)))))
        try:
            ids = ids_of(batches)
        except OSError as error:
            assert str(last) in str(error)
        else:  # It had been read already.
            assert shuffle and len(ids) == 2000 + count


@pytest.mark.parametrize("on_error", ["skip", "skip_file"])
def test_a_count_that_skips_damage_does_not_trust_the_index(tmp_path, on_error):
    path = tmp_path / "a"
    with sr.RecordWriter(path, index=True) as writer:
        writer.write_many([b"x" * 100] * 1000)
    status = path.stat()
    path.write_bytes(flip(path.read_bytes(), 116 * 500 + 50))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sr.count_records(path, on_error=on_error) == {"skip": 999, "skip_file": 500}[on_error]


@pytest.mark.anyio
async def test_ingest_cuts_batches_of_large_records_by_bytes(tmp_path):
    with sr.RecordWriter(tmp_path / "a") as writer:
        writer.write_many([bytes(512 << 10)] * 64)
    rows = []

    async def sink(batch):
        rows.append(batch.num_rows)

    await sr.ingest(tmp_path / "a", sink, sr.Payloads(), memory_limit=16 << 20)
    assert (sum(rows), max(rows)) == (64, 2)
