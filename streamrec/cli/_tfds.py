"""What the commands do when their source is a TFDS folder."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Annotated, Any

import typer

import streamrec
from streamrec.cli._output import WRONG_CALL, emit, emit_table, fail
from streamrec.storage._urls import checked_location

if TYPE_CHECKING:
    from streamrec.tfds import Info

SplitFlag = Annotated[
    str | None,
    typer.Option("--split", metavar="SPLIT", help="Of a TFDS folder: such as train, or 'train[:10%]+test'."),
]

# Whoever passes one of these is thinking of files.
_OPTIONS_OF_FILES = ("include", "exclude", "allow_missing_shards", "offset", "follow", "proto")
_LABELS_SHOWN = 10


@dataclasses.dataclass(frozen=True)
class TfdsSource:
    """A folder that is read by its metadata, and the value of `--split`."""

    location: str
    split: str | None

    def info(self) -> Info:
        return streamrec.tfds.info(self.location)

    def with_one_split(self) -> TfdsSource:
        """For the commands whose result would be wrong if training and test records ran together."""
        if self.split is None and len(splits := self.info().splits) > 1:
            choices = ", ".join(f"{name} ({records:,} records)" for name, records in splits.items())
            fail(f"this TFDS folder has several splits, so pass --split: {choices}, or all", WRONG_CALL)
        return self

    @property
    def expression(self) -> str:
        return "all" if self.split is None else self.split

    def dataset(self, decoder: Any = None) -> streamrec.Dataset:
        """A decoder replaces the specs of the metadata."""
        dataset = streamrec.tfds.load(self.location, self.expression)
        return dataset if decoder is None else dataset._with_decoder(decoder)


def tfds_source(
    sources: list[str], split: str | None, options: dict[str, Any], proto: str | None = None
) -> TfdsSource | None:
    """None if the sources are to be read as plain files."""
    from streamrec.tfds._folder import is_tfds_folder

    given = {**options, "proto": proto}
    flags = [f"--{name.replace('_', '-')}" for name in _OPTIONS_OF_FILES if given.get(name)]
    if len(sources) > 1 or sources == ["-"] or flags:
        if split is not None:
            problem = f"cannot go with {flags[0]}" if flags else "needs one source, which is a TFDS folder"
            fail(f"--split {problem}", WRONG_CALL)
        return None
    location = checked_location(sources[0], options.get("storage_options"))
    return TfdsSource(location, split) if split is not None or is_tfds_folder(location) else None


def for_dataset(options: dict[str, Any]) -> dict[str, Any]:
    """A dataset's files carry their storage options."""
    return {name: value for name, value in options.items() if name != "storage_options"}


def emit_info(info: Info) -> None:
    name = "/".join(filter(None, (info.name, info.config, info.version)))
    emit(f"{name}: a TFDS folder ({info.file_format})")
    emit()
    emit_table(["split", "records"], [[name, records] for name, records in info.splits.items()])
    if info.labels:
        emit()
        rows = [
            [name, len(names), ", ".join(names[:_LABELS_SHOWN]) + ", ..." * (len(names) > _LABELS_SHOWN)]
            for name, names in info.labels.items()
        ]
        emit_table(["feature", "classes", "names"], rows)
    emit()


def with_label_names(value: Any, names: list[str] | None) -> Any:
    """The numbers of classes, alone or in lists, as text such as `3 (cat)`."""
    if names and isinstance(value, list):
        return [with_label_names(item, names) for item in value]
    return _Label(value, names[value]) if names and type(value) is int and 0 <= value < len(names) else value


@dataclasses.dataclass(frozen=True)
class _Label:
    number: int
    name: str

    def __repr__(self) -> str:
        return f"{self.number} ({self.name})"
