"""Datasets resume exactly, and a job goes on with any number of shards."""

import json
import pickle
import random
from collections import Counter

import numpy as np
import pytest

import streamrec as sr
from tests.support.corpora import SPECS, as_rows, ids_of, read, tokens_in, write_corpus
from tests.support.frames import flip

SHUFFLED = {"shuffle": True, "seed": 3, "shuffle_bytes": 1500}
TUNINGS = [
    {"workers": 1},
    {"workers": 4, "buffer_size": 64, "memory_limit": 2000, "max_open_files": 1},
    {"workers": 2, "buffer_size": 300},
]


def without_thirds(batch):
    return batch.take(batch["id"] % 3 != 0)


def with_noise(batch):
    return {**batch, "noise": np.random.default_rng(batch.seed).integers(1 << 30, size=batch.num_rows)}


def twice(payloads):
    ids = np.array([sum(payload) for payload in payloads])
    return {"tokens": np.repeat(ids, 2) * 2 + np.tile([1, 2], len(ids))}


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    write_corpus(folder / "web", [25, 0, 1, 20])
    write_corpus(folder / "code", [9, 14, 4], first=1000, layout="gzip")
    return sr.dataset(folder / "web", SPECS), sr.dataset(folder / "code", SPECS), folder


RECIPES = {
    "records": lambda web, code, _: web,
    "gzip slice": lambda web, code, _: code.slice(3, -2),
    "map": lambda web, code, _: web.slice("10%", "90%").map(without_thirds),
    "flatten": lambda web, code, _: code.flatten("tokens"),
    "mix": lambda web, code, _: sr.mix([web, code], [0.7, 0.3]),
    "mix and pack": lambda web, code, _: sr.mix([web, code], [0.7, 0.3]).pack("tokens", 7),
    "whole documents": lambda web, code, _: sr.mix([web, code]).pack("tokens", 16, split=False),
    "mix of packs": lambda web, code, _: sr.mix(
        [web.map(without_thirds).pack("tokens", 5), code.pack("tokens", 5)]
    ),
    "mix of steps": lambda web, code, _: sr.mix([web.flatten("tokens"), code.flatten("tokens")]).map(dict),
    "function": lambda web, code, folder: sr.dataset(folder / "web", twice).map(dict),
}


CASES = [
    *((recipe, SHUFFLED) for recipe in RECIPES),
    *((recipe, {}) for recipe in ("gzip slice", "flatten", "whole documents", "function")),
]


@pytest.mark.parametrize(("recipe", "order"), CASES)
def test_resuming_after_every_batch_matches_the_unbroken_run(corpora, recipe, order):
    data = RECIPES[recipe](*corpora)
    size = 6 if recipe == "mix and pack" else data.count() // 3 + 1
    options = {"batch_size": size, "repeat": 2, **order}
    with sr.read_batches(data, **options) as stream:
        cursors, batches = [stream.cursor], list(stream)
        cursors += [batch.cursor for batch in batches]
    whole = [row for batch in batches for row in as_rows(batch)]
    assert {batch.num_rows for batch in batches[:-1]} == {size}
    for number, cursor in enumerate(cursors):
        resume = sr.Cursor.from_json(cursor.to_json())
        rest, _ = read(pickle.loads(pickle.dumps(data)), resume=resume, **options, **TUNINGS[number % 3])
        assert rest == whole[number * size :]
        assert cursor.records == min(number * size, len(whole))


def test_a_chain_of_resumed_runs_keeps_a_maps_random_choices_at_any_batch_size(corpora):
    web, code, _ = corpora
    data = sr.mix([web.map(with_noise), code.map(with_noise)]).flatten("tokens").map(with_noise)
    whole, _ = read(data, repeat=True, limit=900, **SHUFFLED)
    rows, cursor = [], None
    for number in range(9):
        size = (100, 50, 20)[number % 3]
        options = {"batch_size": size, "batches": 100 // size, **TUNINGS[number % 3], **SHUFFLED}
        more, cursor = read(data, repeat=True, resume=cursor, **options)
        rows += more
    assert rows == whole
    assert len({row["noise"] for row in rows}) > 890
    assert len(cursor.to_json()) < 4000


def run_job(data, shards, resume, rng, most, **options):
    """Each shard reads a few batches, or with no `most` to its end."""
    rows, cursors = [], []
    for index in range(shards):
        batches = most and rng.randrange(most)
        its, cursor = read(data, shard=(index, shards), resume=resume, batches=batches, **options)
        rows, cursors = rows + its, [*cursors, cursor]
    rng.shuffle(cursors)
    return rows, pickle.loads(pickle.dumps(sr.Cursor.merge(cursors)))


@pytest.mark.parametrize(
    ("recipe", "order", "ranks", "repeat"),
    [
        *((*case, (2, 3, 1), 1) for case in CASES),
        ("mix and pack", SHUFFLED, (3, 1, 4, 4, 2, 3), 3),
        ("flatten", SHUFFLED, (3, 1, 4, 4, 2, 3), 3),
        ("map", {}, (3, 1, 4, 4, 2, 3), 3),
    ],
)
def test_every_token_comes_once_an_epoch_across_changes_of_ranks(corpora, recipe, order, ranks, repeat):
    data, rng = RECIPES[recipe](*corpora), random.Random(recipe)
    once = tokens_in(read(data)[0])
    options = {"batch_size": data.count() // 20 + 1, "repeat": repeat, **order}
    seen, merged = [], None
    for shards in ranks[:-1]:
        rows, merged = run_job(data, shards, merged, rng, 6 // shards + repeat + 1, **options)
        seen += rows
        assert merged.records == len(seen)
    rest, merged = run_job(data, ranks[-1], merged, rng, None, **options)
    assert seen and rest
    assert Counter(tokens_in(seen + rest)) == Counter(once * repeat)
    assert run_job(data, 2, merged, rng, None, **options)[0] == []


@pytest.mark.parametrize("order", [{}, SHUFFLED], ids=["in order", "shuffled"])
@pytest.mark.parametrize(
    ("layout", "sizes"), [("plain", [240]), ("indexed", [100, 140]), ("gzip", [20] * 12)]
)
def test_plain_reads_merge_too_and_the_new_shards_get_equal_shares(tmp_path, layout, sizes, order):
    write_corpus(tmp_path, sizes, layout=layout)
    old = [read(tmp_path, SPECS, shard=(n, 2), batches=1, batch_size=30, **order) for n in range(2)]
    merged = sr.Cursor.merge(cursor for _, cursor in old)
    new = [ids_of(tmp_path, SPECS, shard=(n, 3), resume=merged, **order) for n in range(3)]
    assert sorted(sum(new, [row["id"] for rows, _ in old for row in rows])) == list(range(240))
    assert all(35 <= len(ids) <= 85 for ids in new)
    if not order:
        assert sr.count_records(tmp_path, shard=(1, 3), resume=merged) == len(new[1])


@pytest.mark.parametrize("recipe", ["records", "mix and pack", "mix of steps"])
def test_a_resharded_run_resumes_exactly_and_the_same_shard_count_keeps_the_order(corpora, recipe):
    data, options = RECIPES[recipe](*corpora), {"batch_size": 2, **SHUFFLED}
    cursors = [read(data, shard=(n, 3), batches=2 + n, **options)[1] for n in range(3)]
    merged = sr.Cursor.merge(cursors)
    for n, cursor in enumerate(cursors):
        own = read(data, shard=(n, 3), resume=cursor, **options)[0]
        assert read(data, shard=(n, 3), resume=merged, **options)[0] == own
    whole, _ = read(data, shard=(1, 2), resume=merged, **options)
    rows, cursor = [], merged
    for _ in range(8):
        more, cursor = read(data, shard=(1, 2), resume=cursor, batches=1, **options)
        rows += more
    assert rows + read(data, shard=(1, 2), resume=cursor, **options)[0] == whole


def test_a_merge_forgets_the_past_once_its_epochs_are_over(corpora):
    data, merged = RECIPES["mix and pack"](*corpora), None
    for shards in 2, 3, 2, 3:
        options = {"resume": merged, "repeat": True, "batches": 1, "batch_size": 150, **SHUFFLED}
        merged = sr.Cursor.merge(read(data, shard=(n, shards), **options)[1] for n in range(shards))
    assert len(json.loads(merged.to_json())["past"]) == 1


@pytest.mark.parametrize("order", [{}, SHUFFLED], ids=["in order", "shuffled"])
def test_a_small_dataset_stays_in_a_mix_though_an_old_shard_had_none_of_it(corpora, order):
    web, code, _ = corpora
    data, options = sr.mix([web.slice(0, 1), code]), {"repeat": True, "batches": 1, **order}
    merged = sr.Cursor.merge(read(data, shard=(n, 2), batch_size=150, **options)[1] for n in range(2))
    assert ids_of(data, resume=merged, batch_size=20, **options).count(0) in (9, 10, 11)


def test_a_new_shard_waits_out_the_epochs_in_which_nothing_is_left_for_it(corpora):
    data, options = corpora[0].slice(0, 2), {"repeat": True, "batches": 1, "shuffle": True}
    cursors = [read(data, shard=(n, 2), batch_size=size, **options)[1] for n, size in enumerate([1, 70])]
    merged = sr.Cursor.merge(cursors)
    counts = [len(ids_of(data, shard=(n, 3), resume=merged, batch_size=5, **options)) for n in range(3)]
    assert counts == [5, 5, 0]


def test_records_that_a_shard_had_yet_to_skip_are_not_dealt_to_other_shards(corpora):
    web, options = corpora[0], {"skip": 3, "batch_size": 2}
    with sr.read_batches(web, shard=(1, 2), **options) as not_begun:
        merged = sr.Cursor.merge([read(web, shard=(0, 2), batches=1, **options)[1], not_begun.cursor])
    assert ids_of(web, shard=(1, 2), resume=merged, **options) == ids_of(web, shard=(1, 2))[3:]
    with pytest.raises(sr.CursorError, match="shard 1 had not got past"):
        ids_of(web, shard=(0, 3), resume=merged, **options)


def test_incomplete_and_mismatched_sets_of_cursors_are_refused(corpora):
    web, code, _ = corpora

    def cursor(index, count, data=web, **options):
        return read(data, shard=(index, count), batches=1, batch_size=2, **options)[1]

    merged = sr.Cursor.merge([cursor(0, 2), cursor(1, 2)])
    for cursors, message in [
        ([], "no cursors"),
        ([cursor(0, 3), cursor(2, 3)], "there is none for shard 1"),
        ([cursor(0, 2), cursor(0, 2), cursor(1, 2)], "there are 2 for shard 0"),
        ([cursor(0, 2), cursor(1, 3)], "one has 2 shards, and one 3"),
        ([cursor(0, 2), cursor(1, 2, code)], "files was 4 .* in shard 0 and 3 .* in shard 1"),
        ([cursor(0, 2, shuffle=True), cursor(1, 2, shuffle=True, seed=1)], "seed was 0 in shard 0 and 1"),
        ([cursor(0, 3), cursor(1, 3, resume=merged), cursor(2, 3)], "not resumed from the same merged"),
        ([merged, cursor(0, 2)], "stands for a whole job"),
    ]:
        with pytest.raises(sr.CursorError, match=message):
            sr.Cursor.merge(cursors)
    with pytest.raises(TypeError, match="from_json"):
        sr.Cursor.merge([merged.to_json()])


def test_a_cursor_of_another_dataset_is_refused(corpora):
    web, code, _ = corpora
    _, cursor = read(sr.mix([web, code], [7, 3]).pack("tokens", 8), batches=1, batch_size=2)
    assert read(sr.mix([web, code], [0.7, 0.3]).pack("tokens", 8), resume=cursor)[0]
    for other in web, sr.mix([web, code]).pack("tokens", 8), sr.mix([web, code], [7, 3]).pack("tokens", 9):
        with pytest.raises(sr.CursorError, match="dataset was mix"):
            read(other, resume=cursor)
    with pytest.raises(sr.CursorError, match="slices"):
        read(web.slice(1), resume=read(web.slice(2), batches=1, batch_size=2)[1])
    with pytest.raises(sr.CursorError, match="function differ"):
        read(web.map(dict), resume=read(web.map(without_thirds), batches=1, batch_size=2)[1])
    with pytest.raises(sr.CursorError, match=r"resume from Cursor\.merge"):
        read(web, shard=(0, 3), resume=read(web, shard=(0, 2), batches=1, batch_size=2)[1])
    with pytest.raises(sr.CursorError, match="needs repeat=2"):
        read(web, resume=read(web, repeat=True, batches=1, batch_size=50)[1])


@pytest.mark.parametrize("order", [{}, SHUFFLED], ids=["in order", "shuffled"])
@pytest.mark.parametrize("recipe", ["map", "mix and pack", "mix of steps"])
def test_each_skip_is_reported_once_across_resumed_runs(tmp_path, recipe, order):
    write_corpus(tmp_path / "web", [20, 20])
    write_corpus(tmp_path / "code", [9], first=1000)
    for path, number in (tmp_path / "web/part-001", 7), (tmp_path / "code/part-000", 8):
        offset = list(sr.read_records(path))[number].offset
        path.write_bytes(flip(path.read_bytes(), offset + 14))
    data = RECIPES[recipe](sr.dataset(tmp_path / "web", SPECS), sr.dataset(tmp_path / "code", SPECS), None)
    unbroken, resumed = [], []
    whole, _ = read(data, on_error="skip", on_skip=unbroken.append, **order)
    rows, more, cursor = [], True, None
    options = {"on_error": "skip", "on_skip": resumed.append, "batch_size": len(whole) // 9, **order}
    while more:
        more, cursor = read(data, resume=cursor, batches=1, **options)
        rows += more
    assert rows == whole
    assert sorted(map(str, resumed)) == sorted(map(str, unbroken))
    assert len(unbroken) == (1 if recipe == "map" else 2)
    with pytest.raises(sr.CorruptError):
        read(data, **order)
