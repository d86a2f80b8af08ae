"""Dead letters, `max_error_rate` and replay: each record is in the output or the letters, and only once."""

import gzip
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from tests.support.faults import Crash, Faults
from tests.support.frames import flip, frame, frames
from tests.support.sinks import FEATURES, append, committed_ids, example, make_sink, tree

pytestmark = pytest.mark.anyio
dead_letters = sr.sinks.dead_letters
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["safetensors", "parquet", "tfrecord", "delta"])
def format(request):
    if module := {"parquet": "pyarrow", "delta": "deltalake"}.get(request.param):
        pytest.importorskip(module, reason="needs the arrow and delta extras")
    return request.param


async def ingest(source, dest, format="safetensors", decoder=FEATURES, sink_options=None, **options):
    sink = make_sink(format, dest, **sink_options or {})
    return await sr.ingest(source, sink, decoder, **{"on_error": "dead_letter", **options})


def refusing(*bad):
    def transform(batch):
        if found := set(bad) & set(batch["id"].tolist()):
            raise KeyError(min(found))
        return batch

    return transform


def payloads(dest):
    return [letter.payload for letter in dead_letters(dest)]


def ids(dest):
    return sorted(committed_ids(dest))


async def test_each_kind_of_bad_record_is_a_letter_and_the_rest_flows(format, tmp_path, dest):
    records = [example(id=1.5 if n == 3 else n) for n in range(10)]
    records[8] = example(id=8, padding=bytes(500))
    starts = [0, *itertools.accumulate(len(frame(record)) for record in records)]
    (source := tmp_path / "a\x1b\udcff").write_bytes(flip(frames(records), starts[5] + 14))
    options = {"transform": refusing(7), "max_record_size": 100}

    stats = await ingest(source, dest, format, **options)
    letters = sorted(dead_letters(dest), key=lambda letter: letter.offset)
    assert ids(dest) == [0, 1, 2, 4, 6, 9]
    assert [(each.path, each.offset, each.end, each.kind, each.payload) for each in letters] == [
        (str(source), starts[n], starts[n + 1], kind, records[n] if n in (3, 7) else None)
        for n, kind in ((3, "misfit"), (5, "damage"), (7, "exception"), (8, "limit"))
    ]
    assert "expected int64" in letters[0].reason and "KeyError(7)" in letters[2].reason
    assert (stats.dead_letters, stats.dead_letter_kinds["damage"], stats.uncommitted_records) == (4, 1, 0)
    before = tree(dest)
    await ingest(source, dest, format, **options)
    assert tree(dest) == before


async def test_a_batch_in_which_every_row_raises_becomes_letters(source, dest):
    await ingest(source, dest, batch_size=10, transform=refusing(*range(10, 20)))
    assert ids(dest) == [*range(10), *range(20, 30)]
    assert payloads(dest) == [example(id=n) for n in range(10, 20)]


async def test_a_decoding_function_that_raises(tmp_path, dest):
    (tmp_path / "a").write_bytes(frames([b"1", b"x", b"3"]))
    await ingest(tmp_path / "a", dest, decoder=lambda records: {"id": np.array(list(map(int, records)))})
    assert (ids(dest), payloads(dest)) == ([1, 3], [b"x"])


async def test_a_cut_record_is_awaited_and_is_no_letter(tmp_path, dest, caplog):
    data = frames(example(id=n) for n in range(3))
    for name, content in (("a", data), ("b.gz", gzip.compress(data))):
        (tmp_path / name).write_bytes(content[:-12])
        await ingest(tmp_path / name, dest / name)
        assert sr.sinks.stored_cursor(dest / name).files[name].state == "unfinished" and name in caplog.text
        (tmp_path / name).write_bytes(content)
        await ingest(tmp_path / name, dest / name)
        assert (ids(dest / name), dead_letters(dest / name)) == ([0, 1, 2], [])


async def test_a_file_with_no_way_on_is_one_letter_and_is_quarantined(source, dest):
    (source.parent / "b").write_bytes(gzip.compress(frame(example(id=99))))
    await ingest(source.parent, dest, compression="none")
    assert [(letter.offset, letter.end) for letter in dead_letters(dest)] == [(0, None)]
    assert ids(dest) == list(range(30)) and sr.sinks.stored_cursor(dest).files["b"].state == "quarantined"


async def test_a_value_that_no_partition_can_take_is_a_letter(tmp_path, dest):
    pytest.importorskip("pyarrow", reason="needs the arrow extra")
    keys = [b"a", b"\xff", b"x" * 300, b"b"]
    (tmp_path / "a").write_bytes(frames(example(id=n, key=key) for n, key in enumerate(keys)))
    features = FEATURES | {"key": sr.Fixed("bytes")}
    await ingest(tmp_path / "a", dest, "parquet", features, {"partition_by": "key"})
    assert ids(dest) == [0, 3] and [letter.kind for letter in dead_letters(dest)] == ["misfit"] * 2


def values(dest):
    return [
        row
        for part in sr.sinks.committed_parts(dest)
        for row in sr.sinks.read_safetensors(part)["id"].tolist()
    ]


async def test_with_no_spec_an_odd_first_record_is_the_letter(tmp_path, dest):
    await ingest(append(tmp_path / "a", [0.5, 1, 2, 3]), dest, decoder=None)
    assert (values(dest), payloads(dest)) == ([[1], [2], [3]], [example(id=0.5)])


@pytest.mark.parametrize(("first", "other"), [(1, 0.5), (0.5, b"x"), (b"x", 1)])
async def test_with_no_spec_the_destination_chooses_the_kinds(tmp_path, dest, first, other):
    await ingest(append(tmp_path / "in/a", [first]).parent, dest, decoder=None)
    late = append(tmp_path / "in/b", [other, other, other, first])
    with pytest.raises(sr.DecodeError) as raised:
        await ingest(late.parent, dest, decoder=None, on_error="raise")
    assert raised.value.path == str(late)
    await ingest(late.parent, dest, decoder=None)
    assert (values(dest), payloads(dest)) == ([[first]] * 2, [example(id=other)] * 3)


async def test_what_a_transform_stored_does_not_choose_the_kinds(tmp_path, dest):
    def to_float(batch):
        return {"id": batch["id"].values.astype("float32")}

    for number in (1, 2):
        await ingest(append(tmp_path / "a", [number]), dest, decoder=None, transform=to_float)
    assert values(dest) == [1.0, 2.0]


@pytest.mark.parametrize("on_error", ["skip", "dead_letter"])
@pytest.mark.parametrize("batch_size", [10, 1024])
async def test_a_renamed_feature_stops_the_job_and_restarts_get_no_further(
    tmp_path, dest, on_error, batch_size
):
    source = append(tmp_path / "in/a", range(1024)).parent
    (source / "b").write_bytes(frames(example(key=n) for n in range(1100)))
    cursors = []
    for _ in range(3):
        with pytest.raises(
            sr.LimitError, match=r"in/b: .* max_error_rate=0.5 .* 'id': required, but missing"
        ):
            await ingest(source, dest, on_error=on_error, batch_size=batch_size, on_skip=lambda _: None)
        cursors.append(sr.sinks.stored_cursor(dest))
    assert ids(dest) == list(range(1024)) and cursors[0] == cursors[2]
    assert "b" not in cursors[0].files or cursors[0].files["b"].records <= 500
    await ingest(source, dest, on_error=on_error, max_error_rate=1, on_skip=lambda _: None)
    assert len(dead_letters(dest)) == (1100 if on_error == "dead_letter" else 0)


async def test_the_rate_is_of_recent_records(tmp_path, dest):
    source = append(tmp_path / "a", [0.5 if n % 20 == 0 else n for n in range(5000)])
    assert (await ingest(source, dest, max_error_rate=0.06, batch_size=100)).error_rate == 0.05
    append(source, [*range(5000), *[0.5] * 100])
    with pytest.raises(sr.LimitError, match="100 of the latest 1,000"):
        await ingest(source, dest, max_error_rate=0.06, batch_size=100)


async def test_wrong_uses_are_refused(source, dest):
    async def sink(batch):
        pass

    with pytest.raises(ValueError, match="only ingest"):
        sr.read_batches(source, on_error="dead_letter")
    with pytest.raises(ValueError, match="state="):
        await sr.ingest(source, sink, on_error="dead_letter")
    with pytest.raises(ValueError, match="from 0 to 1"):
        await ingest(source, dest, max_error_rate=5)
    with pytest.raises(sr.SinkError, match="no commit"):
        await ingest(sr.Replay(), dest)
    assert not dest.exists()


async def at_each_step(monkeypatch, tmp_path, job, prepare=None):
    """Give a folder for each step at which the machine died during `job`, after the job has run again."""
    faults = Faults(monkeypatch)
    for number in itertools.count(step=2):
        folder = tmp_path / str(number)
        if prepare:
            shutil.copytree(prepare, folder)
        hit = faults.fail_step(number, crash=True)
        try:
            await job(folder)
        except Crash:
            faults.power_off()
            faults.fail_step(-1, crash=False)
            await job(folder)
        faults.fail_step(-1, crash=False)
        yield folder
        if not hit:
            assert number > 20
            return


class Transactional(sr.Sink):
    """It stores the cursor with its rows, and keeps them when the job dies."""

    def __init__(self):
        self.rows, self.cursor, self._written = [], None, []

    async def open(self, context):
        self._written = []
        return self.cursor and sr.Cursor.from_json(self.cursor)

    async def write(self, batch):
        self._written += batch["id"].tolist()

    async def commit(self, cursor):
        self.rows, self.cursor, self._written = self.rows + self._written, cursor.to_json(), []


async def test_a_sink_with_its_own_cursor_gets_each_letter_once(tmp_path, monkeypatch):
    source, sinks = append(tmp_path / "a", [0, 0.5, 1, 1.5]), {}

    def job(state):
        options = {"on_error": "dead_letter", "batch_size": 2, "commit_interval": 0}
        return sr.ingest(source, sinks.setdefault(state, Transactional()), FEATURES, state=state, **options)

    async for state in at_each_step(monkeypatch, tmp_path, job):
        assert (sinks[state].rows, payloads(state)) == ([0, 1], [example(id=0.5), example(id=1.5)])
        assert not (state / "_streamrec/promise").exists()


async def test_a_function_has_its_letters_in_the_state_folder_and_can_replay_them(source, tmp_path):
    got, options = [], {"state": tmp_path / "state", "on_error": "dead_letter"}

    async def sink(batch):
        got.extend(batch["id"].tolist())

    await sr.ingest(source, sink, FEATURES, transform=refusing(4), **options)
    assert payloads(tmp_path / "state") == [example(id=4)]
    await sr.ingest(sr.Replay(), sink, FEATURES, **options)
    assert (sorted(got), payloads(tmp_path / "state")) == (list(range(30)), [])


async def test_replay_stores_what_now_passes_and_keeps_the_rest(format, source, dest):
    source.write_bytes(flip(source.read_bytes(), 14))
    options = {"batch_size": 10, "commit_interval": 0}
    await ingest(source, dest, format, transform=refusing(4, 15, 25), **options)
    cursor, before = sr.sinks.stored_cursor(dest), {(x.path, x.offset, x.kind) for x in dead_letters(dest)}
    for rows in (2, 0):
        assert (await ingest(sr.Replay(), dest, format, transform=refusing(15))).rows_written == rows
        assert ids(dest) == [n for n in range(1, 30) if n != 15] and payloads(dest) == [None, example(id=15)]
    assert {(x.path, x.offset, x.kind) for x in dead_letters(dest)} < before
    assert sr.sinks.stored_cursor(dest) == cursor and len(list(dest.glob("_rejected/*"))) == 1
    await ingest(append(source, [30]), dest, format)
    assert ids(dest) == [n for n in range(1, 31) if n != 15]


async def test_a_replay_that_dies_at_any_step_stores_each_letter_once(source, dest, tmp_path, monkeypatch):
    await ingest(source, dest, transform=refusing(4, 15, 16), batch_size=10, commit_interval=0)

    def job(folder):
        return ingest(sr.Replay(), folder, transform=refusing(16), commit_interval=0)

    async for folder in at_each_step(monkeypatch, tmp_path, job, dest):
        assert (ids(folder), payloads(folder)) == ([n for n in range(30) if n != 16], [example(id=16)])


async def test_replayed_rows_have_their_first_place_and_its_partition(tmp_path, dest):
    pq = pytest.importorskip("pyarrow.parquet", reason="needs the arrow extra")
    source = append(tmp_path / "in/day=1/a", [1, 2])
    options = {"format": "parquet", "sink_options": {"partition_by": "day"}, "provenance": True}
    await ingest(tmp_path / "in", dest, transform=refusing(2), **options)
    await ingest(sr.Replay(), dest, **options)
    last = pq.read_table(dest).sort_by("id").to_pylist()[1:]
    assert last == [{"id": 2, "_path": str(source), "_offset": len(frame(example(id=1))), "day": 1}]


async def test_a_named_file_is_replayed_in_one_commit_even_if_the_answer_is_lost(source, dest, tmp_path):
    await ingest(source, dest)
    other, cursor = append(tmp_path / "other", [30, 0.5, 31, 32]), sr.sinks.stored_cursor(dest)
    with pytest.raises(sr.DecodeError):
        await ingest(sr.Replay(other), dest, on_error="raise", batch_size=1, commit_interval=0)
    assert ids(dest) == list(range(30))

    class LosesAnswers(sr.sinks.Safetensors):
        async def commit(self, cursor):
            await super().commit(cursor)
            raise TimeoutError

    await sr.ingest(sr.Replay(other), LosesAnswers(dest), FEATURES, on_error="dead_letter", batch_size=1)
    assert (ids(dest), payloads(dest)) == (list(range(33)), [example(id=0.5)])
    assert sr.sinks.stored_cursor(dest) == cursor


@pytest.mark.parametrize("versioned", [False, True])
async def test_letters_and_replay_in_a_bucket(bucket, versioned, source):
    bucket.versioned, dest = versioned, f"{bucket.url}/out"
    await ingest(source, dest, transform=refusing(4))
    assert payloads(dest) == [example(id=4)]
    await ingest(sr.Replay(), dest)
    assert (ids(dest), payloads(dest)) == (list(range(30)), [])


async def test_the_shards_of_a_delta_table_each_replay_their_own(tmp_path, dest):
    pytest.importorskip("deltalake", reason="needs the delta extra")
    for number in range(12):
        append(tmp_path / f"in/{number}", [number])
    for shard in ((0, 2), (1, 2)):
        await ingest(tmp_path / "in", dest, "delta", shard=shard, transform=refusing(*range(12)))
    own = payloads(dest / "_streamrec/writer-1-of-2")
    assert len(payloads(dest)) == 12 > len(own) > 0
    await ingest(sr.Replay(), dest, "delta", shard=(0, 2))
    assert payloads(dest) == own and len(ids(dest)) == 12 - len(own)


async def test_stored_letters_of_version_1_open_and_replay(tmp_path):
    dest = shutil.copytree(FIXTURES / "dead-letters-v1", tmp_path / "out")
    assert [(x.path, x.offset, x.kind, x.payload) for x in dead_letters(dest)] == [
        ("<bytes>", len(frame(example(id=0))), "exception", example(id=1))
    ]
    await ingest(sr.Replay(), dest)
    assert ids(dest) == [0, 1, 2]


async def test_a_damaged_file_of_letters_is_named(source, dest):
    await ingest(source, dest, transform=refusing(4))
    [file] = dest.glob("_rejected/*")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(sr.SinkError, match=rf"{file.name}: line 1 is not a dead letter"):
        await ingest(sr.Replay(), dest)
