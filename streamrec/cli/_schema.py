"""`schema`."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

import streamrec
from streamrec._options import Options
from streamrec.cli._options import FOLLOWING, Sources, reader_flags
from streamrec.cli._output import counted, emit, emit_json, emit_table, note
from streamrec.cli._progress import reading_progress
from streamrec.cli._protobuf import FieldsFlag, MessageFlag, ProtoFlag, protobuf_from, report_columns
from streamrec.cli._tfds import SplitFlag, TfdsSource, emit_info, tfds_source

if TYPE_CHECKING:
    from streamrec.decode._infer import FeatureSurvey, Origin, Survey


@reader_flags(without=(*FOLLOWING, "limit"))
def schema(
    sources: Sources,
    options: dict[str, Any],
    sample: Annotated[
        int | None,
        typer.Option("--sample", "--limit", min=1, metavar="N", help="Look at only the first N records."),
    ] = None,
    split: SplitFlag = None,
    proto: ProtoFlag = None,
    message: MessageFlag = None,
    fields: FieldsFlag = None,
    decode: Annotated[
        bool, typer.Option("--decode", help="Give Image and Serialized specs where the bytes are such.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the file that --schema takes.")] = False,
) -> None:
    """List the features, with their types, lengths and missing counts, and the spec that reads them."""
    from streamrec.decode._choose import make_decoder
    from streamrec.decode._schema import schema_document
    from streamrec.tables._read import survey_records

    protobuf = protobuf_from(proto, message, fields)
    if tfds := tfds_source(sources, split, options, proto):
        _report_tfds(tfds, as_json)
        return
    if proto is not None:
        report_columns(sources, {**options, "limit": sample}, protobuf, proto, as_json)
        return
    with reading_progress("Scanning", options["stats"]):
        survey = survey_records(sources, Options.among({**options, "limit": sample}), looks_inside_bytes=True)
    sampled = survey.records == sample
    decoder = survey.decoder(decode)
    if as_json:
        observed = {"records": survey.records, "sampled": sampled, **_observed(survey)}
        emit_json({**schema_document(make_decoder(decoder)._describe()), "observed": observed})
    else:
        _report(survey, decoder, sampled, decode)
    if "message" in survey.types:
        note(
            "note: --proto DESCRIPTOR_SET --message NAME reads another type of message, by its fields' names"
        )
    if len({name.removeprefix("sequence_") for name in survey.types}) > 1:
        note(f"warning: the records differ in type: {_origins(survey.types)}")
    for name in sorted(survey.features().keys() & survey.sequences().keys()):
        note(f"warning: {name!r} is both a feature and a feature list, and the spec reads only the list")
    for name, seen in (*survey.features().items(), *survey.sequences().items()):
        if len(seen.dtypes) > 1:
            note(f"warning: feature {name!r} differs in kind, so no spec fits: {_origins(seen.dtypes)}")


def _report_tfds(tfds: TfdsSource, as_json: bool) -> None:
    from streamrec.decode._choose import make_decoder
    from streamrec.decode._schema import schema_document

    info = tfds.info()
    records = sum(info.splits.values()) if tfds.split is None else tfds.dataset().count()
    if as_json:
        observed = {"records": records, "sampled": False, "splits": info.splits, "labels": info.labels}
        emit_json({**schema_document(make_decoder(info.features)._describe()), "observed": observed})
        return
    emit_info(info)
    if tfds.split is not None:
        emit(f"{tfds.split} has {counted(records, 'record')}")
        emit()
    _emit_specs("features", info.features, info.features)


def _origins(found: dict[str, Origin]) -> str:
    return "; ".join(f"{name} in {', '.join(origin.files)}" for name, origin in found.items())


def _observed(survey: Survey) -> dict[str, Any]:
    def feature(seen: FeatureSurvey, rows: int) -> dict[str, Any]:
        lengths = {"min_length": seen.shortest, "max_length": seen.longest}
        kinds = {dtype: origin.files for dtype, origin in seen.dtypes.items()}
        conflict = {"conflict": kinds} if len(kinds) > 1 else {}
        item = seen.contents and seen.contents.spec()
        content = {"content": item._to_json()} if item else {}
        return {"dtype": seen.dtype, **lengths, "missing": rows - seen.filled, **conflict, **content}

    return {
        "types": {name: origin.count for name, origin in survey.types.items()},
        "features": {name: feature(seen, survey.examples) for name, seen in survey.features().items()},
        "sequence": {
            name: {**feature(seen, seen.steps), "steps": seen.steps, "records": seen.records}
            for name, seen in survey.sequences().items()
        },
    }


def _report(survey: Survey, decoder: Any, sampled: bool, decode: bool) -> None:
    def cells(name: str, seen: FeatureSurvey, rows: int) -> list[object]:
        lengths = f"{seen.shortest}..{seen.longest}" if seen.shortest < seen.longest else str(seen.longest)
        return [name, " or ".join(seen.dtypes), lengths, rows - seen.filled]

    types = ", ".join(f"{name} {origin.count:,}" for name, origin in survey.types.items())
    first = "The first " if sampled else ""
    emit(f"{first}{counted(survey.records, 'record')}{f' ({types})' if types else ''}")
    if features := survey.features():
        emit()
        rows = [cells(name, seen, survey.examples) for name, seen in features.items()]
        emit_table(["feature", "type", "length", "missing"], rows)
    if sequences := survey.sequences():
        emit()
        rows = [
            [*cells(name, seen, seen.steps), seen.steps, seen.records] for name, seen in sequences.items()
        ]
        emit_table(["feature list", "type", "step length", "empty steps", "steps", "records"], rows)
    if decoder is None:
        return
    emit()
    if isinstance(decoder, dict):
        _emit_specs("features", decoder, survey.feature_specs(True))
    elif isinstance(decoder, streamrec.SequenceExample):
        _emit_specs("context", survey.feature_specs(decode), survey.feature_specs(True))
        _emit_specs("sequence", survey.sequence_specs(decode), survey.sequence_specs(True))
        emit("decoder = sr.SequenceExample(context, sequence)")
    else:
        emit(f"decoder = sr.{decoder!r}")


def _emit_specs(variable: str, specs: dict[str, Any], decoding: dict[str, Any]) -> None:
    emit(f"{variable} = {{")
    for name, spec in specs.items():
        other = "" if decoding[name] == spec else f"  # With --decode: {_code(decoding[name])}"
        emit(f"    {json.dumps(name, ensure_ascii=False)}: {_code(spec)},{other}")
    emit("}")


def _code(spec: Any) -> str:
    """A spec that holds another has it as its first argument."""
    text = re.sub(r"(?<=default=)-?inf\b", r'float("\g<0>")', repr(spec))
    return re.sub(r"^(?:[A-Z]\w+\()+", lambda start: re.sub(r"\w+", r"sr.\g<0>", start[0]), text)
