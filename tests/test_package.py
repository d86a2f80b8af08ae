"""The package as a whole: its front door, its layers, and what importing it does."""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import streamrec as sr

PACKAGE = Path(sr.__file__).parent
ROOT = Path(__file__).parent.parent
LAYERS = [
    {"_kernel", "_proto", "_errors", "_extras", "_threads", "_pages", "_checks", "_stats", "_options"},
    {"storage"},
    {"discovery"},
    {"records"},
    {"decode"},
    {"plan"},
    {"engine"},
    {"stages"},
    {"pipeline"},
    {"commit"},
    {"ingestion", "shards"},
    {"sinks", "tables", "tfds", "checkpoint", "graph", "ops", "_adapters"},
    {"cli", "daemon", "torch", "grain", "ray", "testing", "__main__", "__init__"},
]
LAYER_OF = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_names(path):
    tree = ast.parse(path.read_text())
    # The table of options serves every layer, and imports the types of its values only when it checks them.
    for node in tree.body if path == PACKAGE / "_options.py" else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level <= 1, f"{path} has a relative import that leaves its package"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_never_at_tensorflow():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        own = LAYER_OF[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for name in imported_names(path):
            top, part, *_ = [*name.split("."), "__init__"]
            is_higher = top == "streamrec" and LAYER_OF.get(part, LAYER_OF["__init__"]) > own
            if is_higher or top in ("tensorflow", "tensorflow_datasets"):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert wrong == []


def test_storage_and_discovery_have_no_import_cycles():
    """An import inside a function counts too."""
    paths = [*PACKAGE.glob("storage/_*.py"), *PACKAGE.glob("discovery/_*.py")]
    modules = {f"streamrec.{path.parent.name}.{path.stem}": path for path in paths}
    imports = {
        module: {".".join(name.split(".")[:3]) for name in imported_names(path)} & modules.keys()
        for module, path in modules.items()
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("streamrec.storage._bucket") < order.index("streamrec.discovery._source")


@pytest.mark.parametrize("name", ["", ".sinks", ".checkpoint", ".graph", ".ops", ".testing", ".tfds"])
def test_every_public_name_is_there_and_documented(name):
    module = importlib.import_module("streamrec" + name)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [public for public in module.__all__ if not getattr(module, public).__doc__] == []
    assert [public for public in module.__all__ if not re.search(rf"\b{public}\b", manual)] == []


@pytest.mark.parametrize("name", ["", ".sinks", ".checkpoint", ".graph", ".ops", ".torch", ".testing"])
def test_public_classes_show_nothing_that_the_manual_leaves_out(name):
    if name == ".torch":
        pytest.importorskip("torch", reason="needs the torch extra")
    module = importlib.import_module("streamrec" + name)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    classes = [found for public in module.__all__ if isinstance(found := getattr(module, public), type)]
    ours = {base for found in classes for base in found.__mro__ if base.__module__.startswith("streamrec")}
    shown = {member for base in ours for member in vars(base) if not member.startswith("_")}
    assert {member for member in shown if not re.search(rf"\b{member}\b", manual)} == set()
    undocumented = [
        f"{base.__name__}.{name}"
        for base in ours
        for name, member in vars(base).items()
        if name in shown and (inspect.isfunction(member) or isinstance(member, property))
        if not inspect.getdoc(member)
    ]
    assert undocumented == []


def test_every_required_package_is_imported():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    imported = {
        name.removeprefix("google.") for path in PACKAGE.rglob("*.py") for name in imported_names(path)
    }
    assert names - {name.partition(".")[0] for name in imported} == set()


@pytest.mark.parametrize("client", ["cli", "daemon", "torch", "grain", "ray"])
def test_clients_know_nothing_of_how_a_read_or_a_commit_works(client):
    """They may share the table of options, and helpers for paths and formats."""
    names = {name for path in PACKAGE.glob(f"{client}/*.py") for name in imported_names(path)}
    inner = [name.split(".") for name in names if name.startswith("streamrec.") and name.count(".") > 1]
    assert [name for name in inner if name[1] in ("engine", "stages", "plan", "commit")] == []
    assert [name for name in inner if name[1] != client and name[-1] in sr.__all__] == []


def test_the_daemon_does_not_import_the_command_line():
    names = [name for path in PACKAGE.glob("daemon/*.py") for name in imported_names(path)]
    assert [name for name in names if name.startswith(("streamrec.cli", "typer"))] == []


def test_reading_starts_nothing_at_import_and_loads_no_heavy_module():
    code = """if True:
        import sys, threading, streamrec as sr
        sr.read_batches, sr.read_records, sr.ingest, sr.sinks.Safetensors
        heavy = {"tensorflow", "torch", "pyarrow", "obstore", "rich"}
        print(threading.active_count(), *heavy & set(sys.modules))
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1\n"
