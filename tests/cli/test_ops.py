import json

import pytest
from typer.testing import CliRunner

from streamrec.cli._main import app

FIRST = 'op { name: "Top" input_arg { name: "x" type: DT_FLOAT } }\n'
SECOND = FIRST[:-2] + 'attr { name: "k" type: "int" default_value { i: 1 } } }\n'


@pytest.fixture
def history(tmp_path):
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / "Top.pbtxt").write_text(FIRST + SECOND)
    return tmp_path / "history"


def run(*arguments):
    return CliRunner().invoke(app, ["ops", *map(str, arguments)], catch_exceptions=False)


def test_history(history):
    assert run("history", history).stdout == "op   versions\nTop         2\n1 op, 2 versions\n"
    shown = "Top: 2 versions\n  1  Top(x: float) -> ()\n  2  attr k added: int = 1\n"
    assert run("history", history, "Top").stdout == shown
    assert run("history", history / "absent", "Top", "--file", history / "Top.pbtxt").stdout == shown
    assert json.loads(run("history", history, "--json").stdout)["Top"][1]["changes"] == [
        "attr k added: int = 1"
    ]
    assert run("history", history, "Other").exit_code == 1


def test_check(history, tmp_path):
    current = tmp_path / "ops.pbtxt"
    current.write_text(SECOND + 'op { name: "New" }')
    result = run("check", history, current)
    assert (result.exit_code, result.stdout) == (0, "compatible (1 unchanged, 0 changed, 1 added)\n")
    current.write_text(SECOND.replace("FLOAT", "HALF") + 'op { name: "New" }')
    result = run("check", history, current)
    assert result.exit_code == 1
    assert result.stdout.startswith(
        "Top: inputs changed from (float) to (half) (against version 1 of 2)\nincompatible: 1 op"
    )
    assert json.loads(run("check", history, current, "--json").stdout)["compatible"] is False
    assert run("check", history, current, "--stable", "New").exit_code == 0
