import pickle
import threading

import numpy as np
import pytest

import streamrec as sr
from streamrec.engine import _batch, _cut
from tests.support.frames import flip, frame, frames
from tests.support.shards import ID, TIGHT, example, ids_of, numbered, read_all, read_ids, write_shards

COUNTS = [37, 0, 5, 120, 1, 64]
DIGITS = [b"%d" % number for number in range(99)]


@pytest.mark.parametrize("options", [{}, TIGHT, {"workers": 1, "max_open_files": 1, "memory_limit": 1}])
@pytest.mark.parametrize("batch_size", [1, 16, 1000])
def test_batches_are_full_across_files(tmp_path, options, batch_size):
    ids = write_shards(tmp_path, COUNTS, "mixed")
    batches = read_all(tmp_path, batch_size=batch_size, **options)
    assert ids_of(batches) == ids
    assert {batch.num_rows for batch in batches[:-1]} <= {batch_size}
    whole = len(ids) - len(ids) % batch_size
    assert read_ids(tmp_path, batch_size=batch_size, drop_remainder=True, **options) == ids[:whole]


def test_unordered_keeps_the_order_within_each_file(tmp_path):
    ids = write_shards(tmp_path, [300] * 5, "mixed")
    got = read_ids(tmp_path, ordered=False, batch_size=50, buffer_size=512)
    assert sorted(got, key=lambda i: i // 300) == ids


@pytest.mark.parametrize("ordered", [True, False])
def test_many_small_files(tmp_path, ordered):
    ids = write_shards(tmp_path, [n % 4 for n in range(400)], "mixed")
    stats = sr.Stats()
    got = read_ids(tmp_path, ordered=ordered, batch_size=100, stats=stats)
    assert (got if ordered else sorted(got)) == ids
    assert (stats.files_done, stats.batches, stats.stored_bytes_read) == (400, 6, stats.stored_bytes)


def test_records_far_larger_than_the_budget_pass(tmp_path):
    big = [example(id=i, pad=bytes([i]) * 300_000) for i in range(12)]
    for number in range(4):
        (tmp_path / str(number)).write_bytes(frames(big[3 * number : 3 * number + 3]))
    for ordered in (True, False):
        assert sorted(read_ids(tmp_path, batch_size=2, ordered=ordered, **TIGHT)) == list(range(12))


def test_batches_stay_valid_and_writable_and_pickle(tmp_path):
    ids = write_shards(tmp_path, [500, 500])
    batches = read_all(tmp_path, sr.Payloads(), batch_size=10, **TIGHT)
    assert [payload for batch in batches for payload in batch["payload"]] == numbered(ids)
    batch = read_all(tmp_path, batch_size=10)[3]
    batch["id"][0] = -1
    copy = pickle.loads(pickle.dumps(batch))
    assert (copy["id"].tolist(), copy.cursor) == ([-1, *range(31, 40)], batch.cursor)


def test_good_records_come_before_a_misfit_and_its_place(tmp_path):
    path = tmp_path / "a"
    good = numbered(range(25))
    path.write_bytes(frames([*good, example(id=b"text"), *good]))
    got = []
    with pytest.raises(sr.DecodeError) as caught, sr.read_batches(path, ID, batch_size=10) as batches:
        got.extend(batches)
    assert [batch.num_rows for batch in got] == [10, 10, 5]
    error = caught.value
    assert (error.feature, error.path, error.index, error.offset) == ("id", str(path), 25, len(frames(good)))
    assert read_ids(path, resume=got[-1].cursor, on_error="skip") == list(range(25))


def test_good_records_come_before_damage_in_a_short_batch():
    got = []
    with pytest.raises(sr.TruncatedError), sr.read_batches(frames(numbered(range(25)))[:-1], ID) as batches:
        got.extend(batches)
    assert ids_of(got) == list(range(24))


@pytest.mark.parametrize("options", [{}, TIGHT])
def test_skipped_records_leave_batches_full_and_every_byte_accounted_for(options):
    parts = [frame(payload) for payload in numbered(range(100))]
    parts[0] = frame(b"\xff junk")
    parts[17] = flip(parts[17], 14)
    parts[18] = frame(example(other=1))
    parts[99] = frame(example(id=b"text"))
    data, skips = b"".join(parts), []
    with sr.read_batches(data, ID, batch_size=8, on_error="skip", on_skip=skips.append, **options) as stream:
        batches = list(stream)
    assert ids_of(batches) == [i for i in range(100) if i not in (0, 17, 18, 99)]
    assert {batch.num_rows for batch in batches} == {8}
    assert [data[skip.start : skip.end] for skip in skips] == [parts[i] for i in (0, 17, 18, 99)]
    assert stream.stats.bytes + stream.stats.skipped_bytes == len(data)


def test_a_skip_in_a_dropped_remainder_is_still_reported():
    skips = []
    data = frames([*numbered(range(5)), b"\xff"])
    got = read_ids(data, batch_size=4, drop_remainder=True, on_error="skip", on_skip=skips.append)
    assert (got, len(skips)) == ([0, 1, 2, 3], 1)


@pytest.mark.parametrize("on_error", ["skip", "skip_file"])
def test_a_limit_that_ends_in_a_dropped_remainder_ends_the_read(on_error):
    options = {"batch_size": 4, "drop_remainder": True, "limit": 10, "on_error": on_error}
    assert read_ids(frames(DIGITS), decoder=decode_ids, **options) == list(range(8))


def test_rejected_records_do_not_count_towards_a_limit_with_a_dropped_remainder():
    payloads = list(DIGITS)
    payloads[1] = payloads[6] = b"\xff"
    options = {"batch_size": 4, "drop_remainder": True, "limit": 10, "on_error": "skip"}
    assert read_ids(frames(payloads), decoder=decode_ids, **options) == [0, 2, 3, 4, 5, 7, 8, 9, 10, 11]


def decode_ids(payloads):
    return {"id": [int(payload) for payload in payloads]}


@pytest.mark.parametrize("options", [{}, TIGHT])
def test_a_skip_behind_a_short_last_batch_is_reported_once_across_a_resume(options):
    data, skips = frames([*numbered(range(5)), b"\xff", *numbered([5]), b"\xff"]), []
    options = {"batch_size": 4, "on_error": "skip", "on_skip": skips.append, **options}
    with sr.read_batches(data, ID, **options) as stream:
        assert ids_of([next(stream), next(stream)]) == list(range(6))
    assert read_ids(data, resume=stream.cursor, **options) == []
    assert [skip.error.index for skip in skips] == [5, 7]


@pytest.mark.parametrize("options", [{}, {"on_error": "skip"}])
def test_small_batches_that_are_views_of_stacked_columns_have_their_own_rows(monkeypatch, options):
    pairs = np.arange(6002).reshape(-1, 2)
    stacks, stacked = [], _batch._stacked
    monkeypatch.setattr(_batch, "_stacked", lambda *given: stacks.append(stacked(*given)) or stacks[-1])
    monkeypatch.setattr(_cut, "TASK_SECONDS", 1e6)  # So that a slow machine makes no smaller cuts.
    data = frames(sr.encode_examples({"pair": pairs}))
    batches = read_all(data, {"pair": sr.Fixed("int64", (2,))}, batch_size=3, workers=1, **options)
    assert [batch["pair"].tolist() for batch in batches] == [
        pairs[start : start + 3].tolist() for start in range(0, len(pairs), 3)
    ]
    assert any(stacks)


def test_a_file_that_disagrees_on_a_kind_is_reported_under_skip():
    sources, skips = [frames([example(a=1), example(a=2)]), frames([example(a=b"x")])], []
    batches = read_all(sources, None, on_error="skip", on_skip=skips.append)
    assert [batch["a"].tolist() for batch in batches] == [[[1], [2]]]
    assert ["expected int64 values, found bytes" in skip.reason for skip in skips] == [True]


def test_a_transform_may_drop_every_row_and_the_cursor_moves_on(tmp_path):
    write_shards(tmp_path, [30])
    batches = read_all(tmp_path, batch_size=10, transform=lambda batch: batch.take(batch["id"] >= 15))
    assert [batch.num_rows for batch in batches] == [0, 5, 10]
    assert read_ids(tmp_path, resume=batches[0].cursor) == list(range(10, 30))


def test_workers_run_in_parallel_within_one_file(tmp_path):
    ids = write_shards(tmp_path, [60])
    meeting = threading.Barrier(3, timeout=30)

    def transform(batch):
        meeting.wait()
        return {"id": batch["id"]}

    assert read_ids(tmp_path, batch_size=10, workers=3, transform=transform) == ids


def test_a_transform_can_read_another_stream(tmp_path):
    write_shards(tmp_path, [40])
    batches = read_all(tmp_path, batch_size=5, transform=lambda batch: {"id": read_ids(tmp_path, limit=1)})
    assert ids_of(batches) == [0] * 8


@pytest.mark.parametrize("error", [KeyError("mine"), ExceptionGroup("mine", [ValueError()])])
def test_a_users_exception_passes_unchanged(error):
    def fail(_):
        raise error

    for options in ({"transform": fail}, {"decoder": fail, "on_error": "skip"}):
        with pytest.raises(type(error)) as caught:
            read_all(frames(numbered(range(3))), **options)
        assert caught.value is error


@pytest.mark.anyio
@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
async def test_a_users_stop_does_not_pass_for_the_end(error):
    def fail(_):
        raise error

    with pytest.raises(RuntimeError, match=error.__name__):
        async for _ in sr.read_batches(frames(numbered(range(3))), fail):
            pass


def test_a_callable_decodes(tmp_path):
    ids = write_shards(tmp_path, COUNTS)
    batches = read_all(tmp_path, lambda payloads: {"size": [len(p) for p in payloads]}, batch_size=50)
    assert np.concatenate([batch["size"] for batch in batches]).tolist() == list(map(len, numbered(ids)))


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "shuffle_bytes": 3000}, {"shard": (1, 9)}])
def test_provenance_leads_back_to_each_record(tmp_path, options):
    write_shards(tmp_path, COUNTS, "mixed")
    with sr.read_records(tmp_path) as records:
        id_at = {(record.path, record.offset): i for i, record in enumerate(records)}
    batches = read_all(tmp_path, batch_size=50, provenance=True, **options)
    places = [place for batch in batches for place in zip(batch["_path"], batch["_offset"], strict=True)]
    assert [id_at[place] for place in places] == ids_of(batches) != []


@pytest.mark.parametrize("spec", [sr.Fixed("int64"), sr.VarLen("int64")])
def test_a_transform_that_changes_its_batch_and_raises_spoils_no_other_row(spec):
    def shifted(batch):
        values = batch["n"] if isinstance(spec, sr.Fixed) else batch["n"].values
        values += 1000
        if (values == 1037).any():
            raise ValueError("not this one")
        return {"n": values}

    data = frames(sr.encode_examples({"n": np.arange(100)}))
    with sr.read_batches(data, {"n": spec}, batch_size=64, transform=shifted, on_error="skip") as batches:
        assert [n for batch in batches for n in batch["n"]] == [n + 1000 for n in range(100) if n != 37]
