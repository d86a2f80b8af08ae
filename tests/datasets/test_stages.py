"""What map, flatten, mix, pack and repeat give, against plain Python."""

import itertools
import threading
from collections import Counter

import numpy as np
import pytest

import streamrec as sr
from tests.support.corpora import SPECS, as_rows, ids_of, ragged, read, tokens_in, write_corpus
from tests.support.frames import flip


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    documents = write_corpus(folder, [150, 50, 100])
    return sr.dataset(folder, SPECS), documents


def written(path, specs, **columns):
    with sr.RecordWriter(path) as writer:
        writer.write_many(sr.encode_examples(columns))
    return sr.dataset(path, specs)


def numbers(path, start, stop):
    return written(path, {"id": sr.Fixed("int64")}, id=np.arange(start, stop))


def test_map_runs_on_the_workers_and_may_change_columns_and_drop_rows(tmp_path):
    threads = set()

    def odd_squares(batch):
        threads.add(threading.current_thread())
        return {"square": batch["id"][batch["id"] % 2 == 1] ** 2}

    data = numbers(tmp_path / "a", 0, 5000).map(odd_squares)
    batches = list(sr.read_batches(data, batch_size=700))
    assert [batch.num_rows for batch in batches] == [700, 700, 700, 400]
    assert np.concatenate([batch["square"] for batch in batches]).tolist() == [
        n * n for n in range(1, 5000, 2)
    ]
    assert data.count() == 2500
    assert threading.current_thread() not in threads


def test_a_failing_map_raises_after_the_rows_before_it(tmp_path):
    def fails_late(batch):
        return batch if batch["id"][0] < 2000 else 1 / 0

    seen = []
    with pytest.raises(ZeroDivisionError):
        for batch in sr.read_batches(numbers(tmp_path / "a", 0, 5000).map(fails_late), batch_size=300):
            seen += batch["id"].tolist()
    assert seen == list(range(2048))


def test_skip_limit_drop_remainder_and_transform_apply_to_the_rows_of_the_last_stage(corpus):
    data = corpus[0].flatten("tokens")
    whole = tokens_in(read(data)[0])
    options = {"skip": 7, "limit": 25, "batch_size": 10}
    assert tokens_in(read(data, **options)[0]) == whole[7:32]
    assert tokens_in(read(data, drop_remainder=True, **options)[0]) == whole[7:27]
    assert tokens_in(read(data, resume=read(data, batches=1, **options)[1], **options)[0]) == whole[17:32]
    negated, _ = read(data, transform=lambda batch: {"tokens": -batch["tokens"]}, **options)
    assert tokens_in(negated) == [-token for token in whole[7:32]]


@pytest.fixture
def episodes(tmp_path):
    lengths = [3, 0, 1, 5]
    actions = [[10 * episode + step for step in range(length)] for episode, length in enumerate(lengths)]
    columns = {
        "name": ["a", "b", "c", "d"],
        "tags": ragged([[1], [], [2, 3], []]),
        "steps/action": ragged([[value for action in row for value in (action, -action)] for row in actions]),
        "steps/image": sr.Ragged([b"%d" % n for row in actions for n in row], np.cumsum([0, *lengths])),
    }
    specs = {
        "name": sr.Fixed("string"),
        "tags": sr.VarLen("int64"),
        "steps/action": sr.VarLen("int32", (2,)),
        "steps/image": sr.VarLen("bytes"),
    }
    return written(tmp_path / "episodes", specs, **columns), actions


@pytest.mark.parametrize("shuffle", [False, True])
def test_flatten_gives_each_step_with_its_windows(episodes, shuffle):
    data, actions = episodes
    expected = []
    for name, tags, row in zip("abcd", [[1], [], [2, 3], []], actions, strict=True):
        for step in range(len(row)):
            ahead, behind = range(step, step + 3), [step - 1, step]
            expected.append(
                {
                    "name": name,
                    "tags": tags,
                    "steps/action": [[row[min(n, len(row) - 1)] * sign for sign in (1, -1)] for n in ahead],
                    "steps/action_mask": [n < len(row) for n in ahead],
                    "steps/image": [b"%d" % row[max(n, 0)] for n in behind],
                    "steps/image_mask": [n >= 0 for n in behind],
                }
            )
    steps = data.flatten("steps", windows={"steps/action": range(3), "steps/image": [-1, 0]})
    rows, _ = read(steps, shuffle=shuffle, batch_size=4)
    assert (rows == expected) != shuffle
    assert sorted(rows, key=lambda row: row["steps/action"]) == expected
    assert steps.count() == 9


def test_flatten_says_what_does_not_fit(episodes):
    data, _ = episodes
    for wrong, message in [
        (data.flatten("step"), "no ragged column is under 'step'. The columns are 'name'"),
        (data.flatten(""), "1 steps in 'tags' and 3 in 'steps/action'"),
        (data.flatten("steps", {"action": [0]}), "windows names 'action'"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(wrong)


def test_shuffled_steps_come_from_many_episodes_and_stay_in_their_epoch(corpus):
    data, documents = corpus
    tokens = sorted(itertools.chain(*documents.values()))
    rows, _ = read(data.flatten("tokens"), shuffle=True, repeat=2)
    first, second = tokens_in(rows[: len(tokens)]), tokens_in(rows[len(tokens) :])
    assert sorted(first) == sorted(second) == tokens
    assert first != second
    assert len({row["id"] for row in rows[:50]}) > 40


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_keeps_its_proportions(tmp_path, shuffle):
    parts = [
        numbers(tmp_path / str(n), 1000 * n, 1000 * n + size) for n, size in enumerate([700, 30, 500, 9])
    ]
    data = sr.mix(parts, [6, 3, 1, 0])
    once = ids_of(data, shuffle=shuffle)
    assert sorted(once) == [*range(700), *range(1000, 1030), *range(2000, 2500)]
    assert data.count() == len(once)
    assert shuffle or [id for id in once if id < 1000] == list(range(700))
    endless = np.array(ids_of(data, shuffle=shuffle, repeat=True, limit=2000)) // 1000
    for stretch in endless.reshape(-1, 100):
        assert np.abs(np.bincount(stretch) - [60, 30, 10]).max() <= 2
    assert Counter(ids_of(data, shuffle=shuffle, repeat=2)) == Counter(once * 2)


def test_mixing_datasets_whose_columns_differ_says_how(tmp_path, corpus):
    other = written(
        tmp_path / "a", {"tokens": sr.VarLen("int64"), "x": sr.Fixed("int64")}, tokens=[[1]], x=[1]
    )
    with pytest.raises(ValueError) as caught:
        read(sr.mix([corpus[0], other]))
    assert (
        "only dataset 0 has 'id'; only dataset 1 has 'x'; 'tokens' is ragged int32 in dataset 0 and ragged"
        " int64 in dataset 1"
    ) in str(caught.value)


def packed(documents, length, split):
    rows = [[]]
    for document in filter(None, documents):
        if not split and sum(map(len, rows[-1])) + len(document) > length:
            rows.append([])
        rest = document
        while rest:
            if not (room := length - sum(map(len, rows[-1]))):
                rows.append([])
                continue
            rows[-1].append(rest[:room])
            rest = rest[room:]
    for row in rows:
        padding = [0] * (length - sum(map(len, row)))
        yield {
            "tokens": [token for part in row for token in part] + padding,
            "segment_ids": [n for n, part in enumerate(row, 1) for _ in part] + padding,
            "positions": [n for part in row for n in range(len(part))] + padding,
        }


@pytest.mark.parametrize("tuning", [{}, {"buffer_size": 50, "memory_limit": 3000}])
@pytest.mark.parametrize(("length", "split"), [(1, True), (5, True), (9000, True), (12, False), (50, False)])
def test_pack_matches_plain_python(corpus, length, split, tuning):
    data, documents = corpus
    rows, _ = read(data.pack("tokens", length, split), batch_size=7, **tuning)
    assert rows == list(packed(documents.values(), length, split))


def test_several_columns_are_packed_together_and_keep_their_types(corpus):
    def with_weights(batch):
        tokens = batch["tokens"]
        return {
            "tokens": tokens,
            "weights": sr.Ragged(tokens.values.astype("float64") / 2, tokens.row_splits),
        }

    (batch,) = sr.read_batches(corpus[0].map(with_weights).pack(["tokens", "weights"], 64))
    assert np.array_equal(batch["weights"] * 2, batch["tokens"])
    assert [str(column.dtype) for column in batch.values()] == ["int32", "float64", "int32", "int32"]


def test_pack_says_what_does_not_fit(corpus):
    data, _ = corpus
    with pytest.raises(sr.LimitError, match=r"has 12 values, .* row of 11"):
        read(data.pack("tokens", 11, split=False))
    with pytest.raises(ValueError, match="'id' is int64, and must be ragged"):
        read(data.pack("id", 8))
    with pytest.raises(ValueError, match="no column 'text', only 'id', 'tokens'"):
        read(data.pack("text", 8))


def test_repeat_gives_the_epochs_one_after_the_other_in_full_batches(tmp_path):
    write_corpus(tmp_path, [20, 13])
    options = {"shuffle": True, "seed": 5, "batch_size": 8}
    epochs = [id for epoch in (2, 3, 4) for id in ids_of(tmp_path, SPECS, epoch=epoch, **options)]
    batches = list(sr.read_batches(tmp_path, SPECS, repeat=3, epoch=2, **options))
    assert [row["id"] for batch in batches for row in as_rows(batch)] == epochs
    assert [batch.num_rows for batch in batches] == [8] * 12 + [3]
    assert len({batch.seed for batch in batches}) == 13
    assert ids_of(tmp_path, SPECS, repeat=True, skip=40, limit=50, epoch=2, **options) == epochs[40:90]
    _, cursor = read(tmp_path, SPECS, batches=2, epoch=2, **options)
    assert ids_of(tmp_path, SPECS, repeat=3, resume=cursor, epoch=2, **options) == epochs[16:]


def test_repeating_nothing_ends(tmp_path):
    data = numbers(tmp_path / "a", 0, 1)
    assert ids_of(data.slice(0, 0), repeat=True) == []
    assert ids_of(sr.mix([data.slice(1), data]), repeat=True, limit=3) == [0, 0, 0]


def test_a_stage_that_gives_nothing_does_not_repeat_for_ever(tmp_path):
    write_corpus(tmp_path, [3], longest=0)
    data = sr.dataset(tmp_path, SPECS)
    for barren, message in [
        (data.map(lambda batch: batch.take(batch["id"] < 0)), "kept no row"),
        (data.flatten("tokens"), "no row has had a step"),
        (sr.mix([data, data]).pack("tokens", 4), "no row has had a value in 'tokens'"),
    ]:
        assert read(barren, repeat=2)[0] == []
        with pytest.raises(ValueError, match=message):
            read(barren, repeat=True)


def test_a_quarantined_file_gives_its_good_records_in_every_epoch(tmp_path):
    write_corpus(tmp_path, [6, 2])
    path = tmp_path / "part-000"
    path.write_bytes(flip(path.read_bytes(), list(sr.read_records(path))[3].offset + 14))
    assert ids_of(tmp_path, SPECS, repeat=3, on_error="skip_file", on_skip=id) == [0, 1, 2, 6, 7] * 3


def test_stages_do_not_run_far_ahead_of_the_consumer(tmp_path):
    data = written(tmp_path / "a", {"t": sr.VarLen("int32")}, t=np.ones((2000, 500), "int64"))
    made = []

    def counted(batch):
        made.append(batch.nbytes)
        return batch

    options = {"repeat": True, "batch_size": 8, "memory_limit": 8 << 20, "workers": 2}
    with sr.read_batches(sr.mix([data.map(counted)] * 2).pack("t", 500), **options) as stream:
        taken = sum(batch["t"].nbytes for batch in itertools.islice(stream, 1000))
    assert taken <= sum(made) < taken + (16 << 20)


def test_a_maps_crop_does_not_keep_the_whole_rows_alive(tmp_path):
    data = written(tmp_path / "a", {"x": sr.Fixed("int64", (1000,))}, x=np.arange(20_000).reshape(20, -1))

    def cropped(batch):
        crop = batch["x"][:, :3]
        return {"array": crop, "ragged": sr.Ragged(crop, np.arange(21)), "arrays": sr.Arrays(crop)}

    (batch,) = sr.read_batches(data.map(cropped))
    for array in batch["array"], batch["ragged"].values, batch["arrays"][0]:
        assert array.ravel()[:3].tolist() == [0, 1, 2]
        assert getattr(array.base, "nbytes", 0) <= array.nbytes


def test_ingest_takes_a_dataset_and_a_second_run_adds_nothing(tmp_path, corpus):
    data, documents = corpus
    for source, column, expected in [
        (data.slice(10, 20), "id", list(range(10, 20))),
        (data.flatten("tokens"), "tokens", list(itertools.chain(*documents.values()))),
    ]:
        out = tmp_path / column
        for _ in range(2):
            sr.ingest_blocking(source, sr.sinks.TFRecord(out), batch_size=100)
        assert [row[column] for row in read(out, {column: sr.Fixed("int64")})[0]] == expected


def test_a_dataset_is_read_as_a_table_and_has_its_schema_inferred(tmp_path):
    pytest.importorskip("pyarrow", reason="needs the arrow extra")
    write_corpus(tmp_path, [20, 9])
    data = sr.dataset(tmp_path, SPECS).slice(3, -2)
    for each in data, sr.mix([data, data]).pack("tokens", 4):
        assert sr.read_table(each).to_pylist() == read(each)[0]
    assert sr.infer_schema(data).keys() == SPECS.keys()
