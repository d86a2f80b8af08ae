"""Ops, and the differences between two versions of one, in words."""

from __future__ import annotations

from typing import Any

from streamrec import _proto

_FLAGS = (
    "is_commutative",
    "is_aggregate",
    "is_stateful",
    "allows_uninitialized_input",
    "is_distributed_communication",
)


def summarize(op: _proto.OpDef) -> str:
    """The op on one line: `Add(x: T, y: T) -> (z: T); T: type in [float, int32]; is_commutative`."""
    attrs = (f"{attr.name}: {_attr(attr)}" for attr in op.attr)
    flags = (flag for flag in _FLAGS if getattr(op, flag))
    deprecation = [f"deprecated {_deprecation(op)}"] if op.HasField("deprecation") else []
    return "; ".join(
        [f"{op.name}{_args(op.input_arg)} -> {_args(op.output_arg)}", *attrs, *flags, *deprecation]
    )


def describe_changes(old: _proto.OpDef, new: _proto.OpDef) -> list[str]:
    """One line for each difference between two versions of an op."""
    before, after = ({attr.name: attr for attr in op.attr} for op in (old, new))
    changes = [f"attr {name} removed" for name in before if name not in after]
    for name, attr in after.items():
        if name in before:
            changes += [f"attr {name}: {change}" for change in _attr_changes(before[name], attr)]
        else:
            changes.append(f"attr {name} added: {_attr(attr)}")
    aspects = [
        ("name", old.name, new.name),
        ("inputs", _args(old.input_arg), _args(new.input_arg)),
        ("outputs", _args(old.output_arg), _args(new.output_arg)),
        ("control outputs", list(old.control_output), list(new.control_output)),
        ("deprecated", _deprecation(old), _deprecation(new)),
        *((flag, getattr(old, flag), getattr(new, flag)) for flag in _FLAGS),
    ]
    changes += [f"{label}: {was} -> {now}" for label, was, now in aspects if was != now]
    if not changes and old.SerializeToString(deterministic=True) != new.SerializeToString(deterministic=True):
        return ["only documentation, order or type annotations changed"]
    return changes


def type_name(number: int) -> str:
    """A DataType as op definitions spell it: `float`, `half`, `int32`."""
    known = _proto.DataType.DESCRIPTOR.values_by_number
    return str(known[number].name.removeprefix("DT_").lower() if number in known else f"dtype({number})")


def show_value(value: _proto.AttrValue) -> str:
    kind = value.WhichOneof("value")
    if kind == "list":
        return f"[{', '.join(list_items(value))}]"
    return _item(kind, getattr(value, kind)) if kind else "nothing"


def list_items(value: _proto.AttrValue) -> list[str]:
    return [_item(field.name, item) for field, items in value.list.ListFields() for item in items]


def _item(kind: str, item: Any) -> str:
    import numpy as np
    from google.protobuf import text_format

    if kind == "type":
        return type_name(item)
    if kind == "s":
        return repr(item)[1:]
    if kind == "f":
        return str(np.float32(item))
    if kind == "shape":
        return "unknown shape" if item.unknown_rank else str([dim.size for dim in item.dim])
    if kind in ("tensor", "func"):
        return f"{{{text_format.MessageToString(item, as_one_line=True)}}}"
    return str(item).lower() if kind == "b" else str(item)


def _args(args: Any) -> str:
    return f"({', '.join(map(_arg, args))})"


def _arg(arg: Any) -> str:
    kind = arg.type_list_attr or (type_name(arg.type) if arg.type else arg.type_attr)
    kind = f"{arg.number_attr} * {kind}" if arg.number_attr else kind
    return f"{arg.name}: Ref({kind})" if arg.is_ref else f"{arg.name}: {kind}"


def _attr(attr: Any) -> str:
    allowed = f" in {show_value(attr.allowed_values)}" if attr.HasField("allowed_values") else ""
    minimum = f" >= {attr.minimum}" if attr.has_minimum else ""
    default = f" = {show_value(attr.default_value)}" if attr.HasField("default_value") else ""
    return f"{attr.type}{allowed}{minimum}{default}"


def _attr_changes(old: Any, new: Any) -> list[str]:
    def aspects(attr: Any) -> dict[str, object]:
        return {
            "type": attr.type,
            "default": show_value(attr.default_value) if attr.HasField("default_value") else "none",
            "minimum": attr.minimum if attr.has_minimum else "none",
            "allowed": show_value(attr.allowed_values) if attr.HasField("allowed_values") else "any",
        }

    before, after = aspects(old), aspects(new)
    changes = {key: f"{key} {before[key]} -> {after[key]}" for key in before if before[key] != after[key]}
    if "allowed" in changes and old.HasField("allowed_values") and new.HasField("allowed_values"):
        was, now = (dict.fromkeys(list_items(attr.allowed_values)) for attr in (old, new))
        gained, lost = ", ".join(x for x in now if x not in was), ", ".join(x for x in was if x not in now)
        parts = [f"{label} {items}" for label, items in (("also allows", gained), ("drops", lost)) if items]
        changes["allowed"] = "; ".join(parts) or "allowed values reordered"
    return list(changes.values())


def _deprecation(op: _proto.OpDef) -> str:
    return f"since graph version {op.deprecation.version}" if op.HasField("deprecation") else "no"
