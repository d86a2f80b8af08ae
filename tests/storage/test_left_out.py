"""No record file is left out of a source in silence."""

import asyncio
import gzip
import os

import pytest

import streamrec as sr
from streamrec.discovery._source import Source
from streamrec.discovery._watch import Watcher
from streamrec.storage._retry import Policy
from tests.support.commands import run
from tests.support.frames import frames
from tests.support.storage import names_of, payloads, write_files

RECORD = frames([b"x"])
UNUSUAL = [
    "__local_builder-train.tfrecord", "weather.tmp_max.tfrecord", "weather.tmp_max", "_region=eu/a.tfrecord",
    "_old/a", "_a.tfrecord", "a.tmp.tfrecord", "a.tmp-00000-of-00001", "a.incomplete_rows.tfrecord",
    "a.incomplete_rows", "README.tfrecord", "LICENSE.plates", "log.20260101", "part.00000001", "a.part.gz",
    "body.parts/a", "a.temperature", "run.3fa9c1de/a", "a.3fa9c1d", "a.txt.tfrecord", "temporary/a",
]  # fmt: skip
LEFTOVERS = [
    "a.3fA9c1De", "a.3fa9c1de", ".a.Xy12Zq", "a_.gstmp", "a.5f3c9a1b.partial", "a.TMP", "a.tmp-3f9c",
    "a.tempstate8127364", "a.incompleteX7K2QD", "a._COPYING_", "a.part", "a~", "a.inprogress.0b1c-44d2",
    "_SUCCESS", "_committed_123", "_metadata", "NOTES.TXT", "_temporary/0/a", "1.0.0.incomplete4QX8ZA/a",
    "incomplete.4QX8ZA_1.0.0/a", "_tmp.-ext-10000/a", "beam-temp-a-1f/a", "__MACOSX/a", "a.tmp123",
]  # fmt: skip
OURS = ["a.srindex", ".a.srindex", "_streamrec/a", "_rejected/a", "_delta_log/a"]


def shown(name):
    return name.partition("/")[0] + "/" * ("/" in name)


@pytest.mark.parametrize("place", ["folder", "glob", "bucket"])
def test_only_what_tools_write_is_left_out_and_it_is_counted(tmp_path, request, place):
    files = {name: frames([name.encode()]) for name in [*UNUSUAL, *LEFTOVERS, *OURS]}
    if place == "bucket":
        bucket = request.getfixturevalue("bucket")
        bucket.objects.update({f"out/{name}": data for name, data in files.items()})
        root = bucket.url
    else:
        for name, data in files.items():
            write_files(root := tmp_path, [name], data)
    stats = sr.Stats()
    assert payloads(f"{root}/**" if place == "glob" else root, stats=stats) == sorted(
        map(str.encode, UNUSUAL)
    )
    assert stats.files_left_out == len(LEFTOVERS)
    assert sorted(stats.left_out) == sorted(f"{root}/{shown(name)}" for name in LEFTOVERS)
    assert stats.left_out[f"{root}/a.3fA9c1De"] == "an unfinished file's name"


def test_what_the_user_leaves_out_or_names_is_not_counted(tmp_path):
    write_files(tmp_path, ["a.gz", "b", "c.tmp", "d.log"], RECORD)
    for source, options in [
        (tmp_path, {"include": "*.gz"}),
        (tmp_path, {"exclude": ["*.tmp", "*.log"]}),
        (tmp_path / "*.gz", {}),
        ([tmp_path, tmp_path / "c.tmp", tmp_path / "d.log"], {}),
    ]:
        sr.count_records(source, stats=(stats := sr.Stats()), **options)
        assert (stats.files_left_out, stats.left_out) == (0, {})


def test_a_pattern_that_spells_out_a_leftover_takes_it(tmp_path):
    write_files(tmp_path, ["a.3fa9c1de", "b.tmp-1", ".c"])
    assert [names_of(tmp_path / glob) for glob in ("*.????????", "*.tmp-*", ".*")] == [
        ["a.3fa9c1de"], ["b.tmp-1"], [".c"],
    ]  # fmt: skip


def test_a_left_out_file_that_holds_records_is_warned_of(tmp_path, caplog):
    write_files(tmp_path, ["a", "access.log", ".hidden"], RECORD)
    write_files(tmp_path, ["train.log", "notes.txt"], b"epoch 1, loss 0.5\n")
    os.mkfifo(tmp_path / ".pipe")
    assert sr.count_records(tmp_path) == 1
    warned = [message.partition(" starts like a record file")[0] for message in caplog.messages]
    assert warned == [f"{tmp_path}/.hidden", f"{tmp_path}/access.log"]


def test_an_error_for_an_empty_source_says_what_was_left_out(tmp_path):
    write_files(tmp_path, ["a.3fa9c1de", "b.3fa9c1df"], RECORD)
    with pytest.raises(FileNotFoundError, match=r"after leaving out a\.3fa9c1de and 1 more"):
        sr.count_records(tmp_path)


def test_the_command_line_shows_what_was_left_out(tmp_path):
    write_files(tmp_path, ["a", "_temporary/a", ".a.srindex"], RECORD)
    write_files(tmp_path, [f"{number}.json" for number in range(6)])
    for command in (["count"], ["convert", "--to", f"{tmp_path}-out"]):
        done = run(*command, tmp_path)
        assert f"note: left out {tmp_path}/0.json, {tmp_path}/1.json" in done.stderr
        assert " and 2 more." in done.stderr


@pytest.mark.anyio
async def test_following_counts_each_left_out_name_once(tmp_path):
    write_files(tmp_path, ["a", "b.tmp", "_temporary/a"])
    watcher = Watcher(Source(tmp_path, stats=(stats := sr.Stats())), Policy(), 0.001)
    for _ in range(3):
        await watcher.poll()
    assert stats.files_left_out == 2
    write_files(tmp_path, [f"{number}.tmp" for number in range(150)])
    await watcher.poll()
    assert (stats.files_left_out, len(stats.left_out)) == (152, 100)


def test_a_download_of_the_aws_command_line_is_ingested_once(tmp_path):
    got = []

    def ingest():
        sink = lambda batch: got.extend(batch["payload"].tolist())  # noqa: E731
        return sr.ingest_blocking(tmp_path / "in", sink, sr.Payloads(), state=tmp_path / "state")

    write_files(tmp_path, ["in/a"], frames([b"1"]))
    ingest()
    write_files(tmp_path, ["in/a.3fA9c1De"], frames([b"1", b"2"]))
    assert ingest().files_left_out == 1
    (tmp_path / "in/a.3fA9c1De").rename(tmp_path / "in/a")
    ingest()
    assert got == [b"1", b"2"]


def test_a_log_folder_that_holds_a_checkpoint_gives_its_events(tf, tmp_path):
    with (writer := tf.summary.create_file_writer(str(tmp_path / "train"))).as_default():
        tf.summary.write("loss", 0.5, step=7)
    writer.close()
    tf.train.Checkpoint(weight=tf.Variable([1.0] * 100)).save(tmp_path / "ckpt")
    write_files(
        tmp_path, ["model.h5", "pipeline.config", "plugins/profile/host.xplane.pb"], b"not a record file"
    )
    write_files(tmp_path, ["plugins/profile/host.trace.json.gz"], gzip.compress(b"{}"))
    for source in (tmp_path, tmp_path / "*"):
        with sr.read_batches(source, sr.Events()) as stream:
            assert [(batch["tag"].tolist(), batch["step"].tolist()) for batch in stream] == [
                (["", "loss"], [0, 7])
            ]
            assert "beside event files" in stream.stats.left_out[f"{tmp_path}/checkpoint"]


@pytest.mark.anyio
async def test_records_beside_event_files_are_read_under_any_name(tmp_path):
    write_files(tmp_path, ["events.out.tfevents.1.ab12cd34", "copy"], RECORD)
    write_files(tmp_path, ["copy.gz"], gzip.compress(RECORD))
    write_files(tmp_path, ["damaged.tfrecord", "checkpoint"], b"something else entirely")
    write_files(tmp_path, ["growing"], RECORD[:5])
    read = ["copy", "copy.gz", "damaged.tfrecord", "events.out.tfevents.1.ab12cd34"]
    assert names_of(tmp_path) == read
    assert "checkpoint" in names_of(tmp_path, exclude=[])

    async def poll():
        changes = await watcher.poll()
        return [entry.name for entry in changes.changed], changes.vanished

    watcher = Watcher(Source(tmp_path, stats=(stats := sr.Stats())), Policy(), 0.001)
    assert await poll() == (read, [])
    write_files(tmp_path, ["growing"], RECORD)
    write_files(tmp_path, ["checkpoint"], b"something else again, and longer")
    assert await poll() == (["growing"], [])
    (tmp_path / "checkpoint").unlink()
    assert (await poll(), stats.files_left_out) == (([], []), 2)


@pytest.mark.anyio
async def test_a_link_to_what_is_read_anyway_does_not_repeat_it(tmp_path):
    write_files(tmp_path, ["dt=1/a", ".store/b"], RECORD)
    for link, target in (("latest", "dt=1"), ("newest", "dt=1/a"), ("kept", ".store/b")):
        (tmp_path / link).symlink_to(target)
    assert names_of(tmp_path, stats=(stats := sr.Stats())) == names_of(tmp_path / "*") == ["dt=1/a", "kept"]
    assert sorted(stats.left_out) == [f"{tmp_path}/{name}" for name in (".store/", "latest/", "newest")]
    changes = await Watcher(Source(tmp_path), Policy(), 0.001).poll()
    assert [entry.name for entry in changes.changed] == ["dt=1/a", "kept"]
    assert (
        names_of(tmp_path / "*est") == names_of(tmp_path, exclude=["dt=*", "kept"]) == ["latest/a", "newest"]
    )
    assert len(names_of(tmp_path, exclude=[])) == 5


def shards(*numbers, name="train.tfrecord-{:05}-of-00004"):
    return [name.format(number) for number in numbers]


@pytest.mark.parametrize("pattern", ["", "*", "train*", "train.tfrecord-?????-of-00004", "train.tfrecord@4"])
def test_a_missing_shard_is_an_error_unless_allowed(tmp_path, pattern):
    write_files(tmp_path, shards(0, 1, 3), RECORD)
    with pytest.raises(FileNotFoundError, match="allow_missing_shards") as raised:
        sr.count_records(f"{tmp_path}/{pattern}")
    assert raised.value.filename == f"{tmp_path}/train.tfrecord-00002-of-00004"
    assert sr.count_records(f"{tmp_path}/{pattern}", allow_missing_shards=True) == 3


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (shards(1, 2, 3, 4), None),
        (shards(1, 3, 4), shards(2)[0]),
        (shards(1, 2, 3), shards(0)[0]),
        (shards(0, 1, 2), shards(3)[0]),
        ([*shards(0, 1, name="a/t-{}-of-4"), *shards(2, 3, name="b/t-{}-of-4")], None),
        ([*shards(0, 1, name="a/t-{}-of-2"), "b/t-0-of-2"], "b/t-1-of-2"),
        (["t-00-of-02-5f3a.gz", "t-01-of-02-9c1e.gz"], None),
        (["t-00-of-02.x", "t-01-of-02.x", "t-01-of-02.y"], "t-00-of-02.y"),
        (["t_0-of-2", "t_1-of-2.tmp"], "t_1-of-2"),
        (["t-000000-of-999999"], "t-000001-of-999999"),
    ],
)
def test_sets_of_shards_as_people_name_them(tmp_path, names, missing):
    write_files(tmp_path, names)
    if missing is None:
        assert names_of(tmp_path) == names
    else:
        with pytest.raises(FileNotFoundError) as raised:
            names_of(tmp_path)
        assert raised.value.filename == f"{tmp_path}/{missing}"


def test_a_part_of_a_set_that_is_asked_for_needs_no_others(tmp_path):
    write_files(tmp_path, shards(0, 1), RECORD)
    write_files(tmp_path / ".more", shards(2, 3), RECORD)
    assert sr.count_records(tmp_path / "*-0000[01]-of-*") == 2
    assert sr.count_records(tmp_path, exclude="*-0000[23]-of-*") == 2
    assert sr.count_records([tmp_path / name for name in shards(0, 1)]) == 2
    assert sr.count_records([tmp_path, tmp_path / ".more"]) == 4


def test_a_missing_shard_in_a_bucket_fails_a_command(bucket):
    bucket.objects.update({f"out/{name}": RECORD for name in shards(0, 2, 3)})
    done = run("verify", f"{bucket.url}/train*", status=1)
    assert f"{bucket.url}/{shards(1)[0]}" in done.stdout + done.stderr
    assert "3 good records" in run("verify", "--allow-missing-shards", bucket.url).stdout


@pytest.mark.anyio
async def test_ingest_and_following_wait_for_late_shards(tmp_path):
    async def sink(batch):
        pass

    # The shards differ, since a copy would be held back in case it is a move.
    write_files(source := tmp_path / "in", shards(0), frames([b"first"]))
    write_files(source, shards(3), frames([b"last"]))
    assert (await sr.ingest(source, sink, sr.Payloads(), state=tmp_path / "state")).records == 2
    async with asyncio.timeout(60), sr.read_records(source, follow=True, poll_interval=0.01) as records:
        await anext(records), await anext(records)
        write_files(source, shards(1), RECORD)
        assert (await anext(records)).path.endswith(shards(1)[0])
    assert (await sr.ingest(source, sink, sr.Payloads(), state=tmp_path / "state")).records == 1


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    (home / "data").mkdir(parents=True)
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    with sr.RecordWriter("~/data/a") as writer:
        writer.write_many(sr.encode_examples({"id": [1, 2]}))
    assert [sr.count_records(source) for source in ("~/data", "~/data/*", ["~/data/a"])] == [2, 2, 2]
    assert sr.write_index("~/data/a", "~/index") == sr.write_index("~/data/a") == 2
    with sr.RecordFile("~/data/a", index="~/index") as file:
        assert len(file) == 2
    (home / "schema.json").write_text(run("schema", "--json", "~/data").stdout)
    sink = sr.sinks.Safetensors("~/out", spool_dir="~")
    sr.ingest_blocking("~/data", sink, sr.load_schema("~/schema.json"))
    sr.ingest_blocking("~/data", lambda batch: None, state="~/state", start_from="~/out")
    assert sr.sinks.stored_cursor("~/out").records == sr.sinks.stored_cursor("~/state").records == 2
    (home / "graph.pbtxt").write_text('node { name: "a" op: "NoOp" }')
    assert sr.graph.load("~/graph.pbtxt").node[0].name == "a"
    for command in (
        ["convert", "~/data", "--to=~/copy"],
        ["cat", "~/data", "--resume=~/cursor"],
        ["index", "~/copy", "--to=~/copy.index"],
        ["graph", "encode", "~/graph.pbtxt", "~/graph.pb"],
    ):
        run(*command)
    assert {"copy", "cursor", "copy.index", "graph.pb"} <= set(os.listdir(home))
    assert os.listdir(work) == []

    write_files(work, ["~/data/b"], RECORD)  # A folder that really has that name.
    assert names_of("~/data") == ["b"]
