import gc
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import streamrec as sr
from streamrec import _kernel
from streamrec.engine import _reader
from streamrec.plan._listing import ListingState
from streamrec.plan._seeds import batch_seed, permutation
from streamrec.stages import _shuffle
from tests.support.frames import flip, frames
from tests.support.shards import ID, TIGHT, ids_of, numbered, read_all, read_ids, stored, write_shards

SHUFFLE = {"shuffle": True, "seed": 3, "shuffle_bytes": 4000, "batch_size": 16}
COUNTS = [60, 0, 5, 90, 1, 24, 30, 30, 12, 7, 40]


def test_the_generator_is_splitmix64():
    # Its published first outputs for seed 1234567.
    outputs = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    assert permutation(4, 1234567).tolist() == sorted(range(4), key=outputs.__getitem__)
    assert [batch_seed(1234567, start) for start in range(4)] == [output >> 32 for output in outputs]


def test_the_order_depends_on_seed_and_epoch_and_on_no_tuning(tmp_path):
    ids = write_shards(tmp_path, COUNTS, "mixed")
    order = read_ids(tmp_path, **SHUFFLE)
    assert sorted(order) == ids != order
    for tuning in (TIGHT, {"workers": 1}, {"workers": 5, "ordered": False}, {"max_open_files": 8}):
        assert read_ids(tmp_path, **SHUFFLE | tuning) == order
    for other in ({"seed": 4}, {"epoch": 1}):
        different = read_ids(tmp_path, **SHUFFLE | other)
        assert sorted(different) == ids
        assert different != order
    assert read_ids(tmp_path, skip=70, limit=100, **SHUFFLE) == order[70:170]


def test_files_are_mixed_from_the_first_batch(tmp_path):
    write_shards(tmp_path, [500] * 8)
    first = read_ids(tmp_path, shuffle=True, shuffle_bytes=20_000, limit=100)
    assert len({i // 500 for i in first}) == 8
    assert 0.35 < np.mean(np.diff(first) > 0) < 0.65


def test_a_window_over_many_small_files(tmp_path):
    ids = write_shards(tmp_path, [2] * 300)
    assert sorted(read_ids(tmp_path, shuffle=True, batch_size=64)) == ids


@pytest.mark.parametrize("choice", [{}, {"shard": (1, 3), "skip": 5}, {"on_error": "skip"}])
def test_resuming_at_every_step_gives_the_unbroken_batches(tmp_path, choice):
    write_shards(tmp_path, COUNTS, "mixed")
    if "on_error" in choice:
        path = tmp_path / "part-0000"
        path.write_bytes(flip(path.read_bytes(), 1500))

    def run(**resume):
        return read_all(
            tmp_path, transform=lambda b: {**b, "seed": [b.seed] * b.num_rows}, **SHUFFLE | choice | resume
        )

    def content(batches):
        return [(batch["id"].tolist(), batch["seed"][0]) for batch in batches]

    batches = run()
    assert len({batch.seed for batch in batches}) == len(batches)
    for taken, batch in enumerate(batches, 1):
        assert content(run(resume=stored(batch.cursor), **TIGHT)) == content(batches[taken:])


def test_resuming_rereads_only_the_current_window(tmp_path):
    write_shards(tmp_path, [50] * 40)
    cursor = read_all(tmp_path, **SHUFFLE)[-3].cursor
    stats = sr.Stats()
    read_all(tmp_path, resume=cursor, stats=stats, **SHUFFLE)
    assert stats.files <= 8


def test_a_cursor_for_another_seed_is_refused(tmp_path):
    write_shards(tmp_path, COUNTS)
    cursor = read_all(tmp_path, **SHUFFLE)[2].cursor
    with pytest.raises(sr.CursorError, match="seed was 3 and is now 4"):
        read_all(tmp_path, **SHUFFLE | {"seed": 4, "resume": cursor})


def test_damage_comes_after_the_records_before_it_and_the_read_can_go_on(tmp_path):
    write_shards(tmp_path, [100])
    path = tmp_path / "part-0000"
    whole = path.read_bytes()
    path.write_bytes(flip(whole, len(frames(numbered(range(99)))) + 14))
    got = []
    with pytest.raises(sr.CorruptError), sr.read_batches(path, ID, **SHUFFLE) as batches:
        got.extend(batches)
    skips, seen, rest = [], ids_of(got[:-2]), ids_of(got[-2:])
    options = SHUFFLE | {"resume": got[-3].cursor}
    skipping = read_ids(path, on_error="skip", on_skip=skips.append, **options)
    assert (skipping[: len(rest)], sorted(seen + skipping), len(skips)) == (rest, list(range(99)), 1)
    path.write_bytes(whole)
    mended = read_ids(path, **options)
    assert (mended[: len(rest)], sorted(seen + mended)) == (rest, list(range(100)))


def located(source, **options):
    batches = read_all(source, provenance=True, **SHUFFLE | {"shuffle_bytes": 20_000} | options)
    return [(batch["id"].tolist(), batch["_offset"].tolist(), batch.cursor.to_json()) for batch in batches]


def test_blocks_that_are_loaded_together_give_what_single_blocks_give(tmp_path, monkeypatch):
    ids, whole, after_whole = write_shards(tmp_path, [400, 300]), [], ListingState.after_whole
    monkeypatch.setattr(
        ListingState,
        "after_whole",
        lambda *given: whole.append(given[2]) or after_whole(*given),
    )
    together = located(tmp_path, buffer_size=2048)
    assert sum(whole) > 200 and sorted(i for batch, _, _ in together for i in batch) == ids
    monkeypatch.setattr(_reader, "load_blocks", lambda *given: None)
    assert located(tmp_path) == together


@pytest.mark.parametrize("failing", [0, 1])
def test_a_block_whose_first_read_fails_keeps_its_own_records(tmp_path, monkeypatch, failing):
    write_shards(tmp_path, [400, 300])
    expected, read_ranges, failed = located(tmp_path), _kernel.read_ranges, []

    def flaky(ranges, **options):
        if len(ranges) > failing:  # A read that fails gives no frames, as an empty range does.
            path, start, _, size, guess = ranges[failing]
            ranges = [*ranges[:failing], (path, start, start, size, guess), *ranges[failing + 1 :]]
            failed.append(start)
        return read_ranges(ranges, **options)

    monkeypatch.setattr(_kernel, "read_ranges", flaky)
    assert located(tmp_path) == expected and failed


def test_batches_that_are_kept_do_not_keep_the_buffers_of_their_window(tmp_path, monkeypatch):
    ids, buffers, read_ranges = write_shards(tmp_path, [3000, 2000]), [], _kernel.read_ranges

    def noting(*arguments, **keywords):
        found = read_ranges(*arguments, **keywords)
        buffers.extend(map(weakref.ref, found[0]))
        return found

    monkeypatch.setattr(_kernel, "read_ranges", noting)
    with sr.read_batches(tmp_path, ID, shuffle=True, shuffle_bytes=100_000, buffer_size=8000) as stream:
        batches = list(stream)
    del stream
    gc.collect()
    assert buffers and not any(buffer() is not None for buffer in buffers)
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == ids


def test_shuffles_give_back_the_memory_that_they_kept_for_another_epoch(tmp_path, monkeypatch):
    ids, changes, may_end, sleeps = write_shards(tmp_path, [50, 50]), [], threading.Event(), []
    with _shuffle._lingering:  # Once the shuffle of an earlier test has given its memory back.
        monkeypatch.setattr(_kernel, "keep_more", changes.append)
        monkeypatch.setattr(
            _shuffle, "time", SimpleNamespace(sleep=lambda _: sleeps.append(may_end.wait(60)))
        )
    for _ in range(5):
        assert sorted(read_ids(tmp_path, **SHUFFLE | {"shuffle_bytes": 4001})) == ids
    assert changes.count(8002) == 5 and changes.count(-8002) == 4
    may_end.set()
    with _shuffle._lingering:
        assert changes.count(-8002) == 5 and sleeps == [True]


def test_a_shuffle_that_is_dropped_starts_no_thread_and_lets_python_exit(tmp_path):
    write_shards(tmp_path, [5000])
    script = """
import gc, sys, streamrec as sr
from streamrec.stages import _shuffle
_shuffle._LINGER_SECONDS = 600
options = {"shuffle": True, "shuffle_bytes": 1000, "batch_size": 1, "workers": 1}
with sr.read_batches(sys.argv[1], **options) as batches:
    next(batches)
del batches
gc.collect()
assert not _shuffle._lingering.locked()
next(still_open := iter(sr.read_batches(sys.argv[1], **options)))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)


def test_a_child_that_is_forked_just_after_a_shuffle_keeps_buffers_too(tmp_path):
    write_shards(tmp_path, [50])
    script = """
import os, sys, streamrec as sr
from streamrec.stages import _shuffle
_shuffle._LINGER_SECONDS = 600
list(sr.read_batches(sys.argv[1], shuffle=True))
if not (child := os.fork()):
    os._exit(_shuffle._lingering.locked())
assert _shuffle._lingering.locked() and os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=120)
