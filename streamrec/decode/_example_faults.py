"""The kernel's reasons for refusing a record, in words."""

from __future__ import annotations

import math
from collections.abc import Collection

from streamrec._errors import LimitError
from streamrec._kernel._plain import stored_names
from streamrec._kernel._types import MAX_FEATURES, MAX_RECORD_VALUES, MAX_STEP_FILL, Fault, Kind, Problem
from streamrec.decode._decoder import Misfit
from streamrec.decode._example_columns import STORED_DTYPES, FeatureReader, label
from streamrec.decode._specs import Fixed, Nullable

_NAMES_SHOWN = 20
_NAME_LENGTH_SHOWN = 80
_MAX_IDENTIFIED = 64 << 10  # A larger record is no event or small tensor, and is slow to take apart.

_USE_SEQUENCES = "read it with SequenceExample(context, sequence)"


def explain(fault: Fault, payload: bytes, reader: FeatureReader | None) -> Misfit:
    """Say what is wrong with `payload`, and what to do about it."""
    if reader is None:
        return _explain_record(fault, payload)
    what = label(reader.name, fault.stepped, fault.step)
    if fault.problem == Problem.TOO_MUCH_FILL:
        reason = f"{what}: steps with no values need more than {MAX_STEP_FILL} bytes of filling in one batch"
        return Misfit(fault.row, reader.name, f"{reason}; read it as VarLen", LimitError, MAX_STEP_FILL)
    if fault.problem == Problem.TOO_MANY_VALUES:
        reason = f"{what}: the record's values would take more than the limit of {MAX_RECORD_VALUES} bytes"
        return Misfit(fault.row, reader.name, reason, LimitError, MAX_RECORD_VALUES)
    return Misfit(fault.row, reader.name, f"{what}: {_feature_problem(fault, reader, payload)}")


def _feature_problem(fault: Fault, reader: FeatureReader, payload: bytes) -> str:
    spec, wanted = reader.spec, reader.wanted
    if fault.problem == Problem.WRONG_KIND:
        return f"expected {STORED_DTYPES[wanted.kind]} values, found {STORED_DTYPES[Kind(fault.found)]}"
    if fault.problem == Problem.WRONG_COUNT:
        count = math.prod(wanted.shape or ())
        reason = f"expected {count} value{'s' * (count != 1)} for {spec!r}, found {fault.found}"
        if not isinstance(spec, Fixed | Nullable):
            return reason
        return f"{reason}; " + ("VarLen takes any number" if fault.found else "Nullable or VarLen takes none")
    if fault.problem == Problem.IN_LISTS:
        return f"it is a feature list of a SequenceExample, not a feature of an Example: {_USE_SEQUENCES}"
    if fault.problem == Problem.MALFORMED:
        return "its value is not a valid protobuf message"
    advice = "; a default or Nullable allows that" if isinstance(spec, Fixed) else ""
    features, lists = stored_names(payload)
    if wanted.name in (lists if wanted.stepped else features):
        return f"required, but it is stored with no kind and no values{advice}"
    if not lists and not any(name.decode(errors="replace").isprintable() for name in features):
        return "required, but the record has no features" + (f". {_what_to_use(payload)}" if payload else "")
    has = [
        f"the {what} {_listed(names)}"
        for what, names in (("features", features), ("feature lists", lists))
        if names
    ]
    return f"required, but missing{advice}. The record has {' and '.join(has)}"


def _listed(names: Collection[bytes]) -> str:
    shown = [
        repr(name[:_NAME_LENGTH_SHOWN].decode(errors="replace")) for name in sorted(names)[:_NAMES_SHOWN]
    ]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def _explain_record(fault: Fault, payload: bytes) -> Misfit:
    if fault.problem == Problem.TOO_MANY_FEATURES:
        reason = f"a batch has more than {MAX_FEATURES} distinct features; name those you want in a spec"
        return Misfit(fault.row, None, reason, LimitError, MAX_FEATURES)
    if fault.problem == Problem.HAS_LISTS:
        features, lists = stored_names(payload)
        if lists and not any(name.startswith(b"\n") for name in (*features, *lists)):
            reason = f"the record is a SequenceExample, with the feature lists {_listed(lists)}"
            return Misfit(fault.row, None, f"{reason}: {_USE_SEQUENCES}")
    what = "a valid" if fault.problem == Problem.MALFORMED else "a"
    return Misfit(fault.row, None, f"the record is not {what} tf.Example. {_what_to_use(payload)}")


def _what_to_use(payload: bytes) -> str:
    from streamrec.decode._identify import identify

    found = identify(payload)[0] if len(payload) <= _MAX_IDENTIFIED else None
    if found == "event":
        return "It looks like a TensorBoard event: read it with Events()"
    if found == "tensor":
        return "It looks like a TensorProto: read it with Tensors()"
    return (
        "For another type of message use Protobuf(message), Payloads() or a function;"
        " `streamrec head` shows what a file holds"
    )
