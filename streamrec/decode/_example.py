"""The decoder of tf.Example, which also does the work for SequenceExample."""

from __future__ import annotations

import bisect
import copy
import difflib
import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from streamrec import _kernel
from streamrec._errors import LimitError
from streamrec._kernel._types import Absence, Fault, Kind, Parsed, Surveyed
from streamrec.decode._columns import Bytes, Column
from streamrec.decode._decoder import Decoder, Fitted, Misfit
from streamrec.decode._example_columns import STORED_DTYPES, ColumnReader, FeatureReader
from streamrec.decode._example_parser import ExampleParser
from streamrec.decode._kinds import Kinds
from streamrec.decode._specs import Spec, VarLen

MAX_SPARSE_CELLS = 1 << 24
"""With no spec, rows times features of one batch, unless its records have as many bytes."""

_SCREENED_ROWS = 4096
_NAMES_DOUBTED = 20
_NAMES_COMPARED = 1000

Specs: TypeAlias = Mapping[str, Spec]
_Kinds: TypeAlias = tuple[tuple[bytes, int], ...]


class _Plan(Decoder):
    """Decodes features that are all known."""

    def __init__(self, features: Specs, lists: Specs, sequences: bool) -> None:
        self._readers: list[ColumnReader] = []
        self._features: list[FeatureReader] = []
        for specs, stepped in (features, False), (lists, True):
            for name, spec in specs.items():
                self._readers.append(ColumnReader(name, spec, stepped, len(self._features)))
                self._features += self._readers[-1].features
        self._names = [name for reader in self._readers for name in reader.column_names]
        self._numbers = [reader.first for reader in self._readers for _ in reader.column_names]
        self._unfinished = [reader for reader in self._readers if not reader.features[0].is_plain]
        self._parser = ExampleParser(self._features, sequences=sequences)
        # The steps that stand in for absent ones share a limit with the rest of their batch.
        self._is_rowwise = not any(
            feature.spec._shares_limit or (feature.wanted.stepped and feature.wanted.absence > Absence.EMPTY)
            for feature in self._features
        )

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        parsed = self._parser.parse(payloads)
        try:
            columns = self._columns(parsed)  # A row before the fault may have a bad value, and comes first.
        except Misfit as misfit:
            del parsed
            if misfit.row:
                self._decode(payloads[: misfit.row])  # An earlier row may fail a check that comes later.
            raise
        if parsed.faults:
            raise self.explain(parsed.faults[0], payloads)
        return columns

    def _decode_fitting(self, payloads: Bytes, keep_going: bool) -> Fitted:
        if self._is_rowwise:
            parsed = self._parser.parse(payloads, keep_going)
            try:
                return Fitted(self._columns(parsed), [self.explain(f, payloads) for f in parsed.faults])
            except Misfit:  # A value that the kernel does not judge, such as one too large for its dtype.
                del parsed
        return super()._decode_fitting(payloads, keep_going)

    def _doubts(self, payloads: Bytes) -> list[str]:
        optional = [reader for reader in self._features if reader.wanted.absence != Absence.REFUSE]
        if not optional:
            return []
        found = _kernel.survey(payloads._buffers, payloads._spans, context=True, lists=True)
        stored = {name.decode() for name, _ in (*found.features, *found.lists)}
        absent = [reader.name for reader in optional if reader.name not in stored]
        unread = stored.difference(reader.name for reader in self._features)
        spare = {name.lower(): name for name in sorted(unread)[:_NAMES_COMPARED]}
        return [
            f"none of the first {len(payloads)} records has the feature {name!r}."
            f" The nearest name that they have is {spare[nearest]!r}"
            for name in absent[:_NAMES_DOUBTED]
            for nearest in difflib.get_close_matches(name.lower(), spare, 1)
        ]

    def _columns(self, parsed: Parsed) -> dict[str, Column]:
        columns = dict(zip(self._names, map(parsed.values.__getitem__, self._numbers), strict=True))
        misfits = []
        for reader in self._unfinished:
            try:
                reader.read(parsed, columns)
            except Misfit as misfit:
                misfits.append(misfit.with_traceback(None))
        if misfits:
            raise _take_first(misfits)
        return columns

    def explain(self, fault: Fault, payloads: Bytes) -> Misfit:
        from streamrec.decode._example_faults import explain  # It needs protobuf, which good data does not.

        return explain(fault, payloads[fault.row], self._parser.reader_of(fault, payloads))

    def _misfits(self, payloads: Bytes) -> list[Misfit]:
        found = []
        step = max(1, min(_SCREENED_ROWS, MAX_SPARSE_CELLS // (8 * len(self._features) + 1)))
        for start in range(0, len(payloads), step):
            part = payloads if step >= len(payloads) else payloads[start : start + step]
            try:
                self._decode(part)
            except Misfit:
                for misfit in super()._misfits(part):
                    misfit.row += start
                    found.append(misfit)
        return found

    def _describe(self) -> dict[str, Any]:
        return {"features": {reader.name: reader.spec._to_json() for reader in self._readers}}


class ExampleDecoder(Decoder):
    """Decodes the features that have a spec; with None, every feature that has a kind, as `VarLen`."""

    _sequences = False

    def __init__(self, features: Specs | None, lists: Specs | None = None) -> None:
        self._features = features
        self._lists = lists if self._sequences else {}
        self._plan_for = functools.lru_cache(8)(
            functools.partial(_plan, features, self._lists, self._sequences)
        )
        self._plan = None if features is None or self._lists is None else self._plan_for((), ())
        self._is_rowwise = self._plan is not None and self._plan._is_rowwise
        self._learns_kinds = self._plan is None
        self._kinds: Kinds | None = None

    def _for_read(self, kinds: Mapping[str, str]) -> Decoder:
        if self._plan is not None:
            return self
        own = copy.copy(self)
        own._kinds = Kinds(self._survey_freely, kinds)
        return own

    def _learn(self, payloads: Bytes) -> None:
        if self._kinds is not None:
            self._kinds.learn(payloads)

    def _doubts(self, payloads: Bytes) -> list[str]:
        return self._plan_for((), ())._doubts(payloads)

    def _decode_fitting(self, payloads: Bytes, keep_going: bool) -> Fitted:
        if self._plan is None:
            return super()._decode_fitting(payloads, keep_going)
        return self._plan._decode_fitting(payloads, keep_going)

    def _decode(self, payloads: Bytes) -> dict[str, Column]:
        if self._plan is not None:
            return self._plan._decode(payloads)
        found = self._survey(payloads)
        misfit = self._clash(payloads, found) or _too_sparse(payloads, found)
        if misfit is None or (found.faults and found.faults[0].row <= misfit.row):
            plan = self._plan_for(found.features, found.lists)
            if not found.faults:
                return plan._decode(payloads)
            misfit = plan.explain(found.faults[0], payloads)
        if misfit.row:
            self._decode(payloads[: misfit.row])  # An earlier row may be bad in a way that a survey misses.
        raise misfit

    def _misfits(self, payloads: Bytes) -> list[Misfit]:
        if self._plan is not None:
            return self._plan._misfits(payloads)
        found = self._survey(payloads)
        if self._shared_names(found):
            return super()._misfits(payloads)
        # All rows are held to the kinds that came first, so that those which are left decode together.
        plan = self._plan_for(found.features, found.lists)
        misfits = [plan.explain(fault, payloads) for fault in found.faults]
        if not misfits:
            return plan._misfits(payloads)
        rest = sorted(set(range(len(payloads))) - {misfit.row for misfit in misfits})
        for misfit in plan._misfits(payloads.take(rest)):
            misfit.row = rest[misfit.row]
            misfits.append(misfit)
        return sorted(misfits, key=lambda misfit: misfit.row)

    def _survey(self, payloads: Bytes) -> Surveyed:
        return self._survey_freely(payloads) if self._kinds is None else self._kinds.survey(payloads)

    def _survey_freely(self, payloads: Bytes) -> Surveyed:
        lists = self._lists is None if self._sequences else None
        return _kernel.survey(payloads._buffers, payloads._spans, context=self._features is None, lists=lists)

    def _shared_names(self, found: Surveyed) -> set[str]:
        if not self._sequences:
            return set()
        return _specs(self._features, found.features).keys() & _specs(self._lists, found.lists).keys()

    def _clash(self, payloads: Bytes, found: Surveyed) -> Misfit | None:
        def shared_up_to(row: int) -> set[str]:
            return self._shared_names(self._survey(payloads[: row + 1]))

        if not self._shared_names(found):
            return None
        row = bisect.bisect(range(len(payloads)), False, key=lambda row: bool(shared_up_to(row)))
        name = min(shared_up_to(row))
        return Misfit(
            row, name, f"{name!r} is both a feature and a feature list; give specs that name one of them"
        )

    def _describe(self) -> dict[str, Any]:
        return {"decoder": "example", "features": describe_specs(self._features)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._features, self._lists)

    def __repr__(self) -> str:
        return f"ExampleDecoder({self._features!r})"


def _take_first(misfits: list[Misfit]) -> Misfit:
    """Empties the list, or the exception and its frame would hold each other, and the columns."""
    first = min(misfits, key=lambda misfit: misfit.row)
    misfits.clear()
    return first


def describe_specs(specs: Specs | None) -> dict[str, Any] | None:
    return None if specs is None else {name: spec._to_json() for name, spec in specs.items()}


_VAR_LEN = {kind.value: VarLen(STORED_DTYPES[kind]) for kind in Kind}


def _specs(given: Specs | None, found: _Kinds) -> Specs:
    return {name.decode(): _VAR_LEN[kind] for name, kind in found} if given is None else given


def _plan(
    features: Specs | None, lists: Specs | None, sequences: bool, found_features: _Kinds, found_lists: _Kinds
) -> _Plan:
    return _Plan(_specs(features, found_features), _specs(lists, found_lists), sequences)


def _too_sparse(payloads: Bytes, found: Surveyed) -> Misfit | None:
    """Each feature costs a row split in every row, also where it is absent."""
    width = len(found.features) + len(found.lists)
    if width * len(payloads) <= MAX_SPARSE_CELLS or width * len(payloads) <= payloads.nbytes:
        return None
    reason = (
        f"{len(payloads)} rows of {width} features, nearly all absent, are more than {MAX_SPARSE_CELLS}"
        " cells; name the features that you want in a spec, or lower batch_size"
    )
    return Misfit(MAX_SPARSE_CELLS // width, None, reason, LimitError, MAX_SPARSE_CELLS, "batch_size")
