"""Reading one plain file on several workers gives what reading it from end to end gives."""

import os
import random

import pytest

import streamrec as sr
from streamrec import _kernel
from tests.support.frames import flip, frames


def outcome(source, **options):
    skips, records = [], []
    try:
        with sr.read_records(
            source, on_skip=lambda skip: skips.append((skip.start, skip.end)), **options
        ) as stream:
            records.extend((record.data, record.offset, record.index) for record in stream)
    except sr.Error as error:
        return records, (type(error), error.offset, error.index)
    return records, skips


@pytest.mark.parametrize("seed", range(30))
def test_nested_frames_large_records_and_damage(tmp_path, seed):
    chance = random.Random(seed)

    def payload():
        kind = chance.random()
        if kind < seed % 3 * 0.2:
            return frames(chance.randbytes(chance.randrange(20)) for _ in range(5))
        return chance.randbytes(chance.randrange(5000 if kind > 0.99 else 200))

    data = frames(payload() for _ in range(600))
    for _ in range(seed % 4):
        data = flip(data, chance.randrange(len(data)))
    data = data[: len(data) - seed % 5]
    (tmp_path / "a").write_bytes(data)
    options = {
        "on_error": chance.choice(["raise", "skip"]),
        "max_record_size": chance.choice([199, 3000, 9000]),
    }
    tuning = {
        "buffer_size": 2048,
        "memory_limit": chance.choice([1, 1 << 20]),
        "workers": chance.randint(1, 4),
    }
    assert outcome(tmp_path / "a", **options, **tuning) == outcome(data, **options)


def test_a_cached_file_is_read_in_segments(tmp_path, monkeypatch):
    segments, scan_cached = [], _kernel.scan_cached

    def watched(*arguments, **options):
        segments.append(scan_cached(*arguments, **options))
        return segments[-1]

    monkeypatch.setattr(_kernel, "scan_cached", watched)
    (tmp_path / "a").write_bytes(frames([b"x" * 100] * 1000))
    with (tmp_path / "a").open("rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
            expected = 900
        except (AttributeError, OSError):  # This file system cannot tell what is cached.
            expected = 0
    assert sr.count_records(tmp_path / "a", buffer_size=4096) == 1000
    assert expected <= sum(len(spans) for spans, _, _ in segments) <= expected + 100
