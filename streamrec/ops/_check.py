"""A whole list of ops, held against the history."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from streamrec import _proto
from streamrec._errors import DecodeError
from streamrec.ops._rules import history_problems


@dataclass(frozen=True)
class HistoryReport:
    """What `check_history` found. Each op is in one of these, and all are sorted by name."""

    unchanged: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    """Ops that differ from their newest version in a compatible way."""
    added: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    """Ops that were removed or that break old graphs, and why."""

    @property
    def compatible(self) -> bool:
        """Whether no op has a problem."""
        return not self.problems


def check_history(
    history: Mapping[str, Sequence[_proto.OpDef]],
    current: Iterable[_proto.OpDef] | _proto.OpList,
    *,
    stable: Iterable[str] | None = None,
) -> HistoryReport:
    """Check the current ops against the history, as TensorFlow's backwards compatibility test does.

    `current` may be in any order. Documentation, and internal ops (named `_...`), are ignored. With `stable`,
    only those ops are checked, and each has to exist. Every op with a problem is reported.
    """
    if isinstance(current, str | os.PathLike | Mapping):
        raise TypeError(f"current is a list of OpDefs, as read_ops gives, not {type(current).__name__}")
    ops = {}
    for op in getattr(current, "op", current):
        if op.name in ops:
            raise DecodeError(f"the current ops define {op.name} twice: is that list a history?")
        ops[op.name] = op
    if stable is None:
        names = {name for name in (*ops, *history) if not name.startswith("_")}
    else:
        names = {stable} if isinstance(stable, str) else set(stable)
    report = HistoryReport()
    for name in sorted(names):
        if name not in ops:
            report.problems[name] = "the op was removed" if name in history else "there is no such op"
        elif not history.get(name):
            report.added.append(name)
        elif _without_docs(ops[name]) == _without_docs(history[name][-1]):
            report.unchanged.append(name)
        elif problem := next(history_problems(history[name], ops[name]), None):
            report.problems[name] = problem
        else:
            report.changed.append(name)
    return report


def _without_docs(op: _proto.OpDef) -> bytes:
    op = copy.deepcopy(op)
    op.ClearField("summary")
    for part in op, *op.input_arg, *op.output_arg, *op.attr:
        part.ClearField("description")
    if op.HasField("deprecation"):
        op.deprecation.ClearField("explanation")
    return bytes(op.SerializeToString(deterministic=True))
