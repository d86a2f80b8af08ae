"""When a new version of an op can run the graphs that were written for an old one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from streamrec import _proto
from streamrec._errors import DecodeError, Error, LimitError
from streamrec.decode._tensor_proto import tensor_to_array
from streamrec.ops._describe import list_items, show_value, type_name

MAX_ARGUMENTS = 65_536

_Attrs = Mapping[str, Any]


class IncompatibleOpError(Error):
    """A change to an op would break existing graphs. `reason` says which rule it breaks."""


def check_compatible(old: _proto.OpDef | Sequence[_proto.OpDef], new: _proto.OpDef) -> None:
    """Raise `IncompatibleOpError` unless `new` can take the place of `old`.

    With one OpDef, this is TensorFlow's `OpDefCompatible`, which ignores default values. With the list of an
    op's versions, oldest first, `new` must suit every one, and must also keep their defaults.
    """
    if isinstance(old, Mapping) or not hasattr(new, "input_arg"):
        raise TypeError("check_compatible takes the OpDefs of one op; check_history takes a whole history")
    problems = pair_problems(old, new) if hasattr(old, "input_arg") else history_problems(old, new)
    for problem in problems:
        raise IncompatibleOpError(f"op {new.name}: {problem}")


def history_problems(versions: Sequence[_proto.OpDef], new: _proto.OpDef) -> Iterator[str]:
    for number, version in enumerate(versions, 1):
        for problem in pair_problems(version, new):
            yield f"{problem} (against version {number} of {len(versions)})"
    if versions:
        yield from changed_defaults(versions[-1], new)
        yield from changed_added_defaults(versions[0], versions[-1], new)


def pair_problems(old: _proto.OpDef, new: _proto.OpDef) -> Iterator[str]:
    """The rules that the change breaks, in the order in which TensorFlow tries them."""
    if old.name != new.name:
        yield f"its name differs from {old.name!r}"
    before, after = _attrs(old), _attrs(new)
    for attr in old.attr:
        for problem in _attr_problems(attr, after.get(attr.name)):
            yield f"attr {attr.name!r} {problem}"
    for attr in new.attr:
        if attr.name not in before and not attr.HasField("default_value"):
            yield f"attr {attr.name!r} was added without a default"
    for side in "input", "output":
        was, now = (_signature(op, side, before, after) for op in (old, new))
        old_text, new_text = (", ".join(text for text, _ in items) for items in (was, now))
        if old_text != new_text:
            yield f"{side}s changed from ({old_text}) to ({new_text})"
            continue
        for position, ((_, was_ref), (_, is_ref)) in enumerate(zip(was, now, strict=False)):
            if side == "input" and is_ref and not was_ref:
                yield f"input {position} became a reference"
            if side == "output" and was_ref and not is_ref:
                yield f"output {position} is no longer a reference"


def changed_defaults(old: _proto.OpDef, new: _proto.OpDef) -> Iterator[str]:
    """Graphs are saved without the attrs that have their default value, so a default is for ever."""
    after = _attrs(new)
    for attr in old.attr:
        if attr.name in after and attr.HasField("default_value"):
            yield from _default_problems(attr, after[attr.name])


def changed_added_defaults(oldest: _proto.OpDef, newest: _proto.OpDef, new: _proto.OpDef) -> Iterator[str]:
    """The oldest graphs lack the attrs that came later, and depend on their defaults."""
    original, after = _attrs(oldest), _attrs(new)
    for attr in newest.attr:
        if attr.name in original:
            continue
        if attr.name not in after:
            yield f"attr {attr.name!r} was removed"
        elif not attr.HasField("default_value"):
            yield f"attr {attr.name!r} came after the first version, and has no default in the history"
        else:
            yield from _default_problems(attr, after[attr.name])


def _attrs(op: _proto.OpDef) -> _Attrs:
    return {attr.name: attr for attr in op.attr}


def _attr_problems(old: Any, new: Any | None) -> Iterator[str]:
    if new is None:
        yield "was removed"
        return
    if old.type != new.type:
        yield f"changed type from {old.type} to {new.type}"
    if new.HasField("allowed_values"):
        was, now = old.allowed_values.list, new.allowed_values.list
        lost = _proto.AttrValue(
            list={"type": sorted(set(was.type) - set(now.type)), "s": sorted(set(was.s) - set(now.s))}
        )
        if not old.HasField("allowed_values"):
            yield f"no longer allows anything but {show_value(new.allowed_values)}"
        elif items := list_items(lost):
            yield f"no longer allows {', '.join(items)}"
    if new.has_minimum and not (old.has_minimum and new.minimum <= old.minimum):
        yield f"raised its minimum from {old.minimum if old.has_minimum else 'none'} to {new.minimum}"


def _default_problems(old: Any, new: Any) -> Iterator[str]:
    was = show_value(old.default_value)
    if not new.HasField("default_value"):
        yield f"attr {old.name!r} lost its default of {was}"
    elif _comparable(old.default_value) != _comparable(new.default_value):
        yield f"attr {old.name!r} changed its default from {was} to {show_value(new.default_value)}"


def _comparable(value: _proto.AttrValue) -> object:
    """Tensors count by value, however they are stored. All else counts by its bits, so NaN equals NaN."""
    if value.HasField("func"):
        return value.func.name, {key: _comparable(item) for key, item in value.func.attr.items()}
    if value.HasField("tensor"):
        try:
            array = tensor_to_array(value.tensor)
        except DecodeError:
            pass
        else:
            return (
                value.tensor.dtype,
                array.shape,
                array.tolist() if array.dtype == object else array.tobytes(),
            )
    return value.SerializeToString(deterministic=True)


def _signature(op: _proto.OpDef, side: str, known: _Attrs, added: _Attrs) -> list[tuple[str, bool]]:
    """Each tensor or list that the op takes or gives in an old graph, and whether it is a reference.

    An old graph sets the `known` attrs, which stay symbols. Those added since have their default there.
    Graphs refer to outputs by name, and to inputs by position.
    """

    def default(name: str) -> Any | None:
        return added[name].default_value if name not in known and name in added else None

    items: list[tuple[str, bool]] = []
    for arg in getattr(op, f"{side}_arg"):
        kinds: Any
        if arg.type_list_attr:
            value = default(arg.type_list_attr)
            kinds = [arg.type_list_attr] if value is None else map(type_name, value.list.type)
        else:
            value, count = default(arg.type_attr), default(arg.number_attr)
            kind = (
                type_name(arg.type) if arg.type else arg.type_attr if value is None else type_name(value.type)
            )
            if count is not None:
                kinds = itertools.repeat(kind, count.i)
            else:
                kinds = [f"{arg.number_attr} * {kind}" if arg.number_attr else kind]
        label = f"{arg.name}: " if side == "output" else ""
        items += [(label + kind, arg.is_ref) for kind in itertools.islice(kinds, MAX_ARGUMENTS + 1)]
        if len(items) > MAX_ARGUMENTS:
            raise LimitError(
                f"op {op.name} is past the limit of {MAX_ARGUMENTS} {side}s", limit=MAX_ARGUMENTS
            )
    return items
