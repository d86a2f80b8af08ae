"""The table of options, and the public functions, flags and config keys that draw on it."""

import asyncio
import inspect
import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec import _threads
from streamrec._options import TABLE, Options, names_in

ID = {"id": sr.Fixed("int64")}
INGEST_ARGUMENTS = {
    "sink",
    "decoder",
    "state",
    "state_storage_options",
    "start_from",
    "start_from_storage_options",
    "stop",
}
FUNCTIONS = {
    sr.read_records: (["read"], set()),
    sr.count_records: (["read"], set()),
    sr.read_batches: (["read", "batch", "repeat"], {"decoder"}),
    sr.ingest: (["read", "batch", "ingest"], INGEST_ARGUMENTS),
    sr.ingest_blocking: (["read", "batch", "ingest"], INGEST_ARGUMENTS),
}


def write_ids(path, ids):
    with sr.RecordWriter(path) as writer:
        writer.write_many(sr.encode_examples({"id": np.array(ids, "int64")}))
    return path


async def discard(batch):
    pass


def call(function, source, **options):
    sink = [discard] if "ingest" in function.__name__ else []
    result = function(source, *sink, **options)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@pytest.mark.parametrize("function", FUNCTIONS)
def test_signatures_and_help_agree_with_the_table(function):
    scopes, own = FUNCTIONS[function]
    parameters = inspect.signature(function).parameters
    defaults = {name: each.default for name, each in parameters.items() if name not in {"source", *own}}
    assert defaults == {name: TABLE[name].default for name in names_in(*scopes)}
    assert {parameters[name].kind for name in defaults} == {inspect.Parameter.KEYWORD_ONLY}
    assert [name for name in defaults if f"  {name}: " not in function.__doc__] == []


@pytest.mark.parametrize("function", [sr.checkpoint.read_tensors, sr.checkpoint.export_safetensors])
def test_checkpoint_functions_have_the_defaults_of_the_table(function):
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    shared = {name: TABLE[name].default for name in defaults if name in TABLE}
    assert "memory_limit" in shared
    assert {name: defaults[name] for name in shared} == shared


def test_the_ray_function_shows_the_options_that_it_takes():
    pytest.importorskip("ray.data")
    from streamrec.ray._datasource import _REFUSED, read_tfrecords

    defaults = {name: each.default for name, each in inspect.signature(read_tfrecords).parameters.items()}
    unused = {*_REFUSED, "poll_interval", "tail_timeout", "max_latency"}
    expected = {name: TABLE[name].default for name in names_in("read", "batch") if name not in unused}
    expected |= {"batch_size": None, "workers": 1}
    assert {name: default for name, default in defaults.items() if name in TABLE} == expected


def test_the_torch_dataset_shows_the_options_that_it_takes():
    pytest.importorskip("torch")
    from streamrec.torch._dataset import _REFUSED, Dataset

    defaults = {name: each.default for name, each in inspect.signature(Dataset).parameters.items()}
    expected = {
        name: TABLE[name].default for name in names_in("read", "batch", "repeat") if name not in _REFUSED
    }
    assert {name: value for name, value in defaults.items() if name in TABLE} == expected | {"epoch": None}
    with pytest.raises(TypeError, match="Did you mean 'shuffle'"):
        Dataset("data", shufle=True)


def test_the_manual_names_every_option():
    manual = "".join(page.read_text() for page in Path(__file__).parent.parent.glob("docs/*.md"))
    assert [name for name in TABLE if f"`{name}" not in manual] == []


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_misspelt_keyword_gets_a_suggestion(function):
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) .* 'worker'. Did you mean 'workers'\?"):
        call(function, b"", worker=1)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_option_refuses_a_value_of_another_type(function):
    for name in names_in(*FUNCTIONS[function][0]):
        wrong = [object(), *([None, "false", 0] if isinstance(TABLE[name].default, bool) else [True])]
        for value in wrong:
            with pytest.raises((TypeError, ValueError), match=name):
                call(function, b"", **{name: value})


def test_numpy_scalars_and_iterators_are_good_values(tmp_path):
    write_ids(tmp_path / "a", [1, 2, 3]), write_ids(tmp_path / "b", [4])
    stats = call(sr.ingest, tmp_path, verify=np.True_, skip=np.int32(1), include=iter(["a"]))
    assert stats.records == 2


def test_ingest_refuses_to_shuffle_before_it_stores_anything(tmp_path):
    with pytest.raises(ValueError, match="cannot shuffle"):
        call(sr.ingest, write_ids(tmp_path / "a", [1]), state=tmp_path / "state", shuffle=True)
    assert not (tmp_path / "state").exists()


def test_blocking_ingest_goes_on_from_its_last_commit_even_under_a_running_loop(tmp_path):
    (source := tmp_path / "in").mkdir()
    got = []

    def run():
        return sr.ingest_blocking(source, lambda batch: got.extend(batch["id"]), ID, state=tmp_path / "state")

    async def as_in_a_notebook():
        return run()

    write_ids(source / "a", [1, 2])
    assert run().records == 2
    write_ids(source / "b", [3])
    assert asyncio.run(as_in_a_notebook()).records == 1
    assert got == [1, 2, 3]


def test_blocking_ingest_commits_when_it_is_stopped_or_interrupted(tmp_path):
    source, stop = write_ids(tmp_path / "a", [1, 2]), threading.Event()
    options = {"follow": True, "commit_interval": None, "max_latency": 0}
    sr.ingest_blocking(source, lambda _: stop.set(), stop=stop, state=tmp_path / "stopped", **options)
    with pytest.raises(KeyboardInterrupt):
        sr.ingest_blocking(
            source, lambda _: os.kill(os.getpid(), signal.SIGINT), state=tmp_path / "interrupted", **options
        )
    assert [sr.sinks.stored_cursor(tmp_path / name).records for name in ("stopped", "interrupted")] == [2, 2]


def test_blocking_ingest_raises_the_error_of_its_sink(tmp_path):
    with pytest.raises(KeyError, match="absent"):
        sr.ingest_blocking(write_ids(tmp_path / "a", [1]), lambda batch: batch["absent"], ID)


V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "workers"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "12800000 100000\n"}, 64),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000\n", "pod/box/cpu.max": "max 100000\n"}, 4),
        ("5:cpuset:/x\n4:cpu,cpuacct:/docker/ab\n0::/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 2),
        ("4:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64),
    ],
)
def test_the_default_number_of_workers_respects_a_cpu_quota(
    tmp_path, monkeypatch, membership, files, workers
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership + "\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(_threads, "_SYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert Options().workers == workers


GRAPH = b'node { name: "a" op: "NoOp" }'


@pytest.mark.parametrize(
    ("function", "arguments", "wrong"),
    [
        (sr.graph.load, [GRAPH], {"max_file_size": None}),
        (sr.graph.constants, [sr.graph.load(GRAPH)], {"functions": "no", "max_tensor_size": True}),
        (sr.graph.pack, [sr.graph.load(GRAPH)], {"strings": "no", "max_tensor_size": None}),
        (sr.graph.to_text, [sr.graph.load(GRAPH)], {"lossy": "false"}),
        (sr.graph.to_json, [sr.graph.load(GRAPH)], {"lossy": "false"}),
        (sr.ops.read_ops, ["ops"], {"max_file_size": "1MB"}),
        (sr.ops.read_history, ["ops"], {"max_file_size": "1MB"}),
        (sr.RecordFile, ["a"], {"verify": None, "max_record_size": True}),
        (sr.RecordWriter, ["a", "gzip"], {"index": "no", "level": True}),
        (sr.write_index, ["a"], {"max_record_size": None, "on_progress": True}),
        (sr.tensor_to_array, [b""], {"max_tensor_size": None}),
        (sr.sinks.Safetensors, ["out"], {"part_size": 1.5, "spool_dir": 3, "lease_timeout": "9"}),
        (sr.checkpoint.export_safetensors, ["a", "b"], {"max_shard_size": 1.5, "rename": {}, "workers": "2"}),
    ],
)
def test_the_rest_of_the_api_refuses_values_of_another_type(
    tmp_path, monkeypatch, function, arguments, wrong
):
    monkeypatch.chdir(tmp_path)
    for name, value in wrong.items():
        with pytest.raises(TypeError, match=name):
            function(*arguments, **{name: value})


@pytest.mark.parametrize(("typed", "meant"), [("partsize", "part_size"), ("compresion", "compression")])
def test_a_sink_suggests_a_keyword(tmp_path, typed, meant):
    with pytest.raises(TypeError, match=rf"TFRecord\(\) .* Did you mean '{meant}'"):
        sr.sinks.TFRecord(tmp_path, **{typed: 1})
