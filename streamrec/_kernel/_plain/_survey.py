"""Which features some records have, in Python."""

from __future__ import annotations

from collections.abc import Sequence

from streamrec._kernel._plain._frames import values_of
from streamrec._kernel._plain._wire import Malformed, has_unknown_fields, layer, read_feature, read_map
from streamrec._kernel._types import MAX_FEATURES, Buffer, Fault, Problem, Spans, Surveyed

_Kinds = dict[bytes, int]


def survey(buffers: Sequence[Buffer], spans: Spans, *, context: bool, lists: bool | None) -> Surveyed:
    known: tuple[_Kinds, _Kinds] = ({}, {})
    faults = []
    for row, payload in enumerate(list(values_of(buffers, spans))):
        try:
            fault = _add_record(row, payload, known, context, lists)
        except (Malformed, UnicodeDecodeError):
            fault = Fault(row, Problem.MALFORMED)
        if fault:
            faults.append(fault)
    features, stepped = (tuple(sorted(item for item in kinds.items() if item[1])) for kinds in known)
    return Surveyed(features, stepped, faults)


def _kind_of_steps(parts: list[bytes]) -> int:
    return next(filter(None, (read_feature([step])[0] for step in layer(*parts).first)), 0)


def _add_record(
    row: int, payload: memoryview, known: tuple[_Kinds, _Kinds], context: bool, lists: bool | None
) -> Fault | None:
    record = layer(payload)
    features, steps = read_map(record.first), read_map(() if lists is None else record.second)
    if lists is None and any(record.second):
        return Fault(row, Problem.HAS_LISTS)
    found = (
        {name: read_feature(parts)[0] for name, parts in features.entries.items() if context},
        {name: _kind_of_steps(parts) for name, parts in steps.entries.items() if lists},
    )
    for kinds, new in zip(known, found, strict=True):
        if len(kinds) + sum(name not in kinds for name in new) > MAX_FEATURES:
            return Fault(row, Problem.TOO_MANY_FEATURES)
    looks_foreign = features.looks_foreign or steps.looks_foreign or has_unknown_fields(record)
    if looks_foreign and not (features.has_values or steps.has_values):
        return Fault(row, Problem.FOREIGN)
    for name in (*found[0], *found[1]):
        name.decode()
    for stepped, (kinds, new) in enumerate(zip(known, found, strict=True)):
        for name, kind in new.items():
            if kind and kinds.get(name, 0) not in (0, kind):
                return Fault(row, Problem.WRONG_KIND, name, bool(stepped), kind)
    for kinds, new in zip(known, found, strict=True):
        kinds.update({name: kind or kinds.get(name, 0) for name, kind in new.items()})
    return None
