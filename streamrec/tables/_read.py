"""read_table and infer_schema: record files as one Arrow table, and the decoder that fits them."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from streamrec._checks import refuse_unknown
from streamrec._errors import Error
from streamrec._options import Options, names_in
from streamrec.decode._bytes import Bytes
from streamrec.decode._choose import DecoderLike
from streamrec.pipeline._batches import read_batches
from streamrec.pipeline._payloads import PayloadStream
from streamrec.pipeline._source_stream import HasStage, records_of

if TYPE_CHECKING:
    from streamrec.decode._infer import Survey

_log = logging.getLogger("streamrec")

_GROUP_RECORDS = 2048  # One record of another type sends its whole group through the slow path.
_SELECTING = ("shard", "skip", "limit", "resume")


def read_table(source: object, decoder: DecoderLike = None, **options: Any) -> Any:
    """Read all records into a `pyarrow.Table`. Blocking. Needs the `arrow` extra.

        frame = read_table("train-*.tfrecord.gz").to_pandas()

    `source`, `decoder` and `options` are those of `read_batches`. With no decoder, a first pass over the
    records finds one as `infer_schema` does, so a feature that never has several values is a column of
    scalars. A column that first appears late is kept. A `Dataset` is read with its own decoder.
    """
    from streamrec.decode._arrow_rows import to_table

    refuse_unknown(options, names_in("read", "batch"), "read_table")
    checked = Options(**options)
    _refuse_endless(checked)
    surveyed = None
    if decoder is None and not isinstance(source, HasStage):
        source = checked.make_source(source).list_blocking()
        decoder, surveyed = _decoder_for(source, checked, options)
    stream = read_batches(source, decoder, **options)
    before = stream.stats.records
    with stream:
        table = to_table(stream, stream._no_rows)
    if surveyed is not None and stream.stats.records - before > surveyed:
        raise Error(
            "the files grew after their features were inferred, so some may be missed: give a decoder"
        )
    return table


def infer_schema(source: object, **options: Any) -> Any:
    """Read the records, and return a decoder that fits all of them, as `streamrec schema` does. Blocking.

    For Examples it is a dict of specs, which you may change. Otherwise it is a `SequenceExample`, `Tensors`,
    `Events` or `Payloads`, and with no records it is None. `source` and `options` are those of
    `read_records`, so `limit` looks at only the first records.
    """
    refuse_unknown(options, names_in("read"), "infer_schema")
    return _decoder_of(survey_records(source, Options(**options)))


def survey_records(
    source: object, options: Options, *, stops_at_events: bool = False, looks_inside_bytes: bool = False
) -> Survey:
    """What the records hold. Events all have the same columns, so the first ones may stand for the rest."""
    from streamrec.decode._infer import Survey

    _refuse_endless(options)
    survey = Survey(looks_inside_bytes=looks_inside_bytes)
    with PayloadStream(records_of(source, options), options) as stream:
        for path, payloads in stream:
            for group in _groups(payloads):
                survey.add(group, path)
                if stops_at_events and _has_only_events(survey):
                    return survey
    return survey


def _groups(payloads: Bytes) -> Iterator[Bytes]:
    return (payloads[start : start + _GROUP_RECORDS] for start in range(0, len(payloads), _GROUP_RECORDS))


def _has_only_events(survey: Survey) -> bool:
    return survey.types.keys() == {"event"}


def _refuse_endless(options: Options) -> None:
    if options.follow and options.limit is None:
        raise ValueError("a followed source has no end: give a limit")


def _decoder_of(survey: Survey) -> Any:
    for name in sorted(survey.features().keys() & survey.sequences().keys()):
        _log.warning("%r is both a feature and a feature list, and only the list is read", name)
    return survey.decoder()


def _decoder_for(entries: Any, checked: Options, options: dict[str, Any]) -> tuple[Any, int | None]:
    """The decoder for a read with these options, and the number of records that it is known to fit."""
    if checked.follow:
        raise ValueError("the features of a followed source cannot be inferred: give a decoder")
    for entry in entries:
        if not entry.replayable:
            raise ValueError(
                f"{entry.path} can be read only once, and inferring its features takes a pass of its own:"
                " give a decoder, or the content as bytes"
            )
    # Where the two passes might choose different records, the first looks at all of them.
    chooses_alike = (
        checked.on_error == "raise" and checked.ordered and not (checked.shuffle or checked.resume)
    )
    names = set(names_in("read")).difference(() if chooses_alike else _SELECTING)
    quiet = {name: options[name] for name in names & options.keys()}
    quiet |= {"stats": None, "on_skip": lambda skip: None}
    survey = survey_records(entries, Options(**quiet), stops_at_events=True)
    return _decoder_of(survey), None if _has_only_events(survey) else survey.records
