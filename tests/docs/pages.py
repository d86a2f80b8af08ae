"""Reads the manual's pages, and checks and runs their snippets.

`python -m tests.docs.pages PAGE` runs the snippets of one page in the current folder, which must be empty.
"""

import ast
import asyncio
import builtins
import contextlib
import inspect
import io
import os
import re
import shlex
import sys
import types
from pathlib import Path
from typing import NamedTuple

import streamrec as sr
from tests.docs.setups import SETUPS
from tests.support import commands

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
# These make their own files, so their commands run too, and what they print is held against the page.
WALKTHROUGHS = ("README.md", "tutorial.md")
# Waits and loops that would take long or never end are cut short.
SHORTENED = {
    "follow=True": "follow=False",
    'files="immutable"': 'files="immutable", settle=0',
    "range(10)": "range(2)",
    "100_000": "2",
    "step % 1000 == 999": "step == 1",
}
_FENCE_OR_HEADING = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]+)", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    text: str
    line: int
    anchor: str  # Of the heading above it.


def _anchor(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def anchors(path):
    return {_anchor(match[3]) for match in _FENCE_OR_HEADING.finditer(path.read_text()) if match[3]}


def links(path):
    prose = re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose)


def blocks(path):
    text, anchor = path.read_text(), ""
    for match in _FENCE_OR_HEADING.finditer(text):
        if match[3]:
            anchor = _anchor(match[3])
        else:
            yield Block(match[1], match[2], text.count("\n", 0, match.start(2)), anchor)


def command_lines(block):
    """The arguments of each `streamrec` command in a block of shell."""
    lines = re.findall(r"^(?:\$ )?streamrec (.*)", block.text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if block.language in ("sh", "console")]


def check_names(tree, names):
    """Raise unless each name is known, each of streamrec's attributes exists, and each call of one fits."""
    nodes = list(ast.walk(tree))
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}

    def ours(node):
        if isinstance(node, ast.Attribute):
            owner = ours(node.value)
            return getattr(owner, node.attr) if isinstance(owner, type | types.ModuleType) else None
        if not isinstance(node, ast.Name) or node.id in bound:
            return None
        if node.id not in names and not hasattr(builtins, node.id):
            raise NameError(f"{node.id} on line {node.lineno}")
        value = names.get(node.id)
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
        return value if str(home).startswith("streamrec") else None

    for node in nodes:
        ours(node)
        if isinstance(node, ast.Call) and (function := ours(node.func)):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(function).bind(*node.args, **keywords)


def run_snippet(code, names, filename="<snippet>", line=0):
    """Gives what it printed. One that names a URL is checked, and only its imports run."""
    theirs, _, code = code.rpartition("# After\n")  # What comes before is for another library.
    ast.parse(theirs)
    for long, short in SHORTENED.items():
        code = code.replace(long, short)
    tree = ast.parse("\n" * (line + theirs.count("\n") + bool(theirs)) + code, filename)
    program = compile(tree, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), filename, "exec"), names)
    check_names(tree, names)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if "://" not in code and inspect.iscoroutine(result := eval(program, names)):
            asyncio.run(result)
    return printed.getvalue()


def run_page(name):
    """Run the snippets in order and with shared names. A section that has a setup starts afresh."""
    top, path, setups = Path.cwd(), PAGES[name], dict(SETUPS)
    names, printed = {}, None
    for block in blocks(path):
        for key in (name, f"{name}#{block.anchor}"):
            if setup := setups.pop(key, None):
                (top / key).mkdir()
                os.chdir(top / key)
                names = {"sr": sr} | setup()
        if block.language == "python":
            names.setdefault("sr", sr)
            printed = run_snippet(block.text, names, str(path), block.line)
        elif name in WALKTHROUGHS and block.language == "text":
            assert printed == block.text, f"{name}:{block.line} prints:\n{printed}"
        elif name in WALKTHROUGHS:
            printed = "".join(commands.run(*arguments).stdout for arguments in command_lines(block))
    assert not [key for key in setups if key.partition("#")[0] == name], "a setup has no snippet"


if __name__ == "__main__":
    run_page(sys.argv[1])
