"""The manual: its snippets run, its commands exist, and its links lead somewhere."""

import importlib.util
import os
import subprocess
import sys

import pytest
import typer

import streamrec as sr
from streamrec.cli._main import app
from tests.docs.pages import PAGES, ROOT, anchors, blocks, command_lines, links, run_page, run_snippet
from tests.support.sinks import duckdb_connection

OPTIONAL = {"deltalake", "duckdb", "pandas", "polars", "pyarrow", "torch"}
WITH_SNIPPETS = [name for name, path in PAGES.items() if "```python" in path.read_text()]


@pytest.mark.parametrize("name", [name for name in WITH_SNIPPETS if name != "training.md"])
def test_the_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    if "import duckdb" in PAGES[name].read_text():
        pytest.importorskip("duckdb").set_default_connection(duckdb_connection())
    try:
        run_page(name)
    except sr.MissingExtraError as error:
        pytest.skip(str(error))
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL:
            raise
        pytest.skip(f"the rest of the page needs {error.name}")


def test_the_training_snippets_run(tmp_path):
    """They have a process of their own, since the frameworks keep global state."""
    for package in ("accelerate", "grain", "jax", "ray", "torch"):
        if not importlib.util.find_spec(package):
            pytest.skip(f"needs {package}")
    variables = {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.docs.pages", "training.md"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("sr.read_batches('s3://bucket/a', worker=1)", TypeError),
        ("sr.sinks.Parkay('s3://bucket/a')", AttributeError),
        ("sr.read_batches('s3://bucket/a', features)", NameError),
        ("await sr.ingest('absent', print)", FileNotFoundError),
    ],
)
def test_a_wrong_snippet_fails(code, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error):
        run_snippet(code, {"sr": sr})


def test_the_commands_and_their_flags_exist():
    lines = [line for path in PAGES.values() for block in blocks(path) for line in command_lines(block)]
    assert lines
    for arguments in lines:
        command, words = typer.main.get_command(app), iter(arguments)
        while hasattr(command, "get_command"):
            command = command.get_command(None, next(words))
            assert command, arguments
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if word.startswith("-") and word != "-"} <= flags, arguments


def test_links_lead_to_files_and_headings():
    found = [(path, link) for path in PAGES.values() for link in links(path)]
    assert found
    broken = []
    for path, link in found:
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path.name}: {link}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0].removeprefix("docs/") for link in links(PAGES["README.md"])}
    assert PAGES.keys() - linked == {"README.md"}
