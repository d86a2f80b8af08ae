"""A disk that fills takes part of a write. A limit on file size does the same."""

import json
import os
import resource

import pytest

import streamrec as sr
from tests.support.commands import run_process
from tests.support.frames import frames

GRAPH = "".join(f'node {{ name: "n{number}" op: "NoOp" }}\n' for number in range(200))


def run_until_full(*arguments, out, room):
    with open(out, "ab") as file:
        return run_process(
            *arguments,
            status=1,
            stdout=file,
            cwd=out.parent,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        )


@pytest.mark.parametrize(
    "command",
    ["graph encode graph", "graph decode graph", "schema file --json", "convert file --to -", "--version"],
)
def test_a_short_write_to_stdout_is_an_error(tmp_path, command):
    (tmp_path / "graph").write_text(GRAPH)
    (tmp_path / "file").write_bytes(frames(sr.encode_examples({"id": [1, 2]})))
    done = run_until_full(*command.split(), out=tmp_path / "out", room=20)
    assert done.stderr == b"error: <stdout>: File too large\n"


@pytest.mark.parametrize("command", ["graph encode graph kept", "convert file --to kept --force"])
def test_a_named_output_keeps_its_old_content(tmp_path, command):
    (tmp_path / "graph").write_text(GRAPH)
    (tmp_path / "file").write_bytes(frames([bytes(100)]))
    (tmp_path / "kept").write_text("old")
    run_until_full(*command.split(), out=tmp_path / "out", room=20)
    assert (tmp_path / "kept").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["file", "graph", "kept", "out"]


def test_cat_resumes_with_the_record_that_was_cut(tmp_path):
    texts, out = [f"record {number}" for number in range(100)], tmp_path / "out"
    (tmp_path / "file").write_bytes(frames([text.encode() for text in texts]))
    command = "cat", "file", "--resume", "seen"
    run_until_full(*command, out=out, room=3000)
    cut = out.read_text().split("\n")[-1]
    assert cut
    with open(out, "ab") as file:
        run_process(*command, stdout=file, cwd=tmp_path)
    assert [json.loads(line)["data"] for line in out.read_text().splitlines() if line != cut] == texts
