import os
import signal

import pytest

from tests.support.commands import run, run_process, start, strict_json
from tests.support.datasets import numbered, write_numbered
from tests.support.frames import flip, frame


def ids(output):
    return [strict_json(line)["features"]["id"][0] for line in output.splitlines()]


@pytest.fixture
def call(tmp_path):
    write_numbered(tmp_path / "in", 4, 0, 6)
    return [tmp_path / "in", "--resume", tmp_path / "place", "--json"]


@pytest.mark.parametrize("decoded", [False, True])
def test_each_run_goes_on_after_the_last(call, tmp_path, decoded):
    (tmp_path / "schema").write_text('{"version": 1, "features": null}')
    call += ["--skip", 1, *(["--schema", tmp_path / "schema"] if decoded else [])]
    commands = ["head", "-n", 2], ["cat", "--limit", 3], ["cat"], ["head"]
    assert [ids(run(*command, *call).stdout) for command in commands] == [[1, 2], [3, 4, 5], [6, 7, 8, 9], []]


def test_it_goes_on_from_damage(call, tmp_path):
    path = tmp_path / "in" / "part-2.tfrecord"
    path.write_bytes(flip(path.read_bytes(), 14))
    assert ids(run("cat", *call, status=1).stdout) == [0, 1, 2, 3]
    assert ids(run("cat", *call, "--on-error", "skip").stdout) == [5, 6, 7, 8, 9]


def test_what_stdout_did_not_take_is_printed_next_time(call):
    run("head", "-n", 2, *call)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        run_process("cat", *call, stdout=closed)
    assert ids(run("cat", *call).stdout) == list(range(2, 10))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_stopped_follower_goes_on_with_new_files(call, tmp_path, how):
    with start("cat", *call, "--follow") as process:
        try:
            first = ids(b"".join(process.stdout.readline() for _ in range(10)))
        finally:
            process.send_signal(how)
        assert process.wait() == 128 + how
    (tmp_path / "in" / "z").write_bytes(frame(numbered(10)))
    assert sorted(first) == list(range(10))
    # The signal may have come between printing the last record and noting it.
    assert ids(run("cat", *call, "--follow", "--limit", 1).stdout) in ([10], first[-1:])


def test_a_file_that_is_no_cursor_is_named_and_kept(call, tmp_path):
    (tmp_path / "place").write_bytes(b"\xff notes")
    assert f"error: {tmp_path / 'place'}: " in run("cat", *call, status=1).stderr
    assert (tmp_path / "place").read_bytes() == b"\xff notes"
