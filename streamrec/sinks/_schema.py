"""What may change between the runs and batches of one destination: columns may be added, and no more."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from streamrec._errors import SinkError
from streamrec.commit._commit_log_format import LogState
from streamrec.decode._batch import Batch
from streamrec.decode._columns import Column, Masked, concat_columns, is_untyped
from streamrec.ingestion._sink import BatchRefused
from streamrec.sinks._forms import Form, form_of

_SPEC_GROUPS = ("features", "context", "sequence")


def declared_columns(schema: Mapping[str, Any]) -> set[str]:
    """The columns that a decoder's spec names."""
    return {name for group in _SPEC_GROUPS for name in schema.get(group) or ()}


def stored_forms(state: LogState, path: str) -> dict[str, Form]:
    try:
        return {name: Form.from_json(fields) for name, fields in state.columns.items()}
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise SinkError(f"its commit log has a malformed column ({error!r})", path=path) from error


def stored_kinds(forms: Mapping[str, Form]) -> dict[str, str]:
    """The dtype of each column's values, with "bytes" for text too."""
    kinds = {}
    for name, form in forms.items():
        while form.values is not None:
            form = form.values
        kinds[name] = "bytes" if form.dtype is None else form.dtype.name
    return kinds


def check_schema(stored: Mapping[str, Any], schema: Mapping[str, Any], path: str) -> None:
    """Raise SinkError unless `schema` is `stored` with features added or made optional."""
    if differences := list(_differences(stored, schema)):
        raise SinkError(
            f"it was written with another schema: {'; '.join(differences)}. Only adding columns,"
            " adding a default and making a feature Nullable are accepted."
            " To change more, write to a new destination with start_from (--start-from) set to this one",
            path=path,
        )


def _differences(stored: Mapping[str, Any], schema: Mapping[str, Any]) -> Iterator[str]:
    for key in {"decoder": None, **stored, **schema}:
        old, new = stored.get(key), schema.get(key)
        if old == new:
            continue
        if key not in _SPEC_GROUPS:
            yield f"the {key} was {_show(old)} and is now {_show(new)}"
            if key == "decoder":
                return
        elif isinstance(old, dict) and isinstance(new, dict):
            for name, spec in old.items():
                if name not in new:
                    yield f"{name!r} is missing"
                elif not _may_follow(spec, new[name]):
                    yield f"{name!r} was {_show(spec)} and is now {_show(new[name])}"
        else:
            yield "it had no spec and now has one" if old is None else "it had a spec and now has none"


def _may_follow(old: Any, new: Any) -> bool:
    """Whether two specs differ only in what a record that lacks the feature gets: a default, or a null."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return bool(old == new)
    if old.get("spec") == "Fixed" and new.get("spec") == "Nullable":
        old, new = {**old, "default": None}, {**new, "spec": "Fixed"}
    if old.get("default") is None:
        old, new = {**old, "default": None}, {**new, "default": None}
    return bool(old == new)


def _show(value: Any) -> str:
    if isinstance(value, dict) and "spec" in value:
        return f"{value['spec']}({', '.join(f'{k}={_show(v)}' for k, v in value.items() if k != 'spec')})"
    return json.dumps(value, ensure_ascii=False)


class ColumnSet:
    """Every column that a destination has seen. It checks each batch before the sink takes it."""

    def __init__(
        self,
        forms: dict[str, Form],
        path: str,
        check_new: Callable[[Mapping[str, Form]], None],
    ) -> None:
        self.forms = forms  # Replaced and never changed, so that a thread may keep it.
        self._path = path
        self._check_new = check_new

    def admit(self, batch: Batch) -> Batch:
        """Learn the columns of `batch`, and return it as it is to be stored. Raises BatchRefused."""
        columns, changed = {}, {}
        for name, column in batch.items():
            known = self.forms.get(name)
            if is_untyped(column):
                if known is None:
                    continue
                column = known.typed(column)
            if (form := form_of(column)) != known:
                if known is not None and form.without_masks() != known.without_masks():
                    raise BatchRefused(
                        f"column {name!r} was {known} and is now {form}. A column keeps its type:"
                        " leave it out with a spec, convert it in a transform, or use a new destination",
                        path=self._path,
                    )
                if known is None and not _survives_json(form):
                    raise BatchRefused(f"column {name!r} is {form}, which cannot be stored", path=self._path)
                if known is None or form.kind == "masked":
                    changed[name] = form
            columns[name] = column
        forms = {**self.forms, **changed} if changed else self.forms
        if changed:
            self._check_new(forms)
        if not forms:
            raise BatchRefused("rows without any column cannot be stored; give a spec", path=self._path)
        self.forms = forms
        return Batch(columns, batch.num_rows)


def _survives_json(form: Form) -> bool:
    """False for structured and other dtypes whose name does not say all about them."""
    try:
        return Form.from_json(form.to_json()) == form
    except (TypeError, ValueError):
        return False


def join_rows(batches: Sequence[Batch], forms: Mapping[str, Form]) -> Batch:
    """One batch with all the rows of `batches`, and every column of `forms`."""
    rows = sum(batch.num_rows for batch in batches)
    columns: dict[str, Column] = {}
    for name, form in forms.items():
        column = concat_columns([b[name] if name in b else form.absent(b.num_rows) for b in batches])
        if form.kind == "masked" and form_of(column).kind != "masked":
            column = Masked(column, np.ones(rows, bool))
        columns[name] = column
    return Batch(columns, rows)
