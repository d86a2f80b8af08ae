"""Any bytes are refused as an index, or give one with which a reader finds true records or an Error."""

from pathlib import Path

import streamrec as sr
from streamrec.records._frames import Position
from streamrec.records._index import parse_index
from streamrec.records._reader import FrameReader
from streamrec.records._text_index import parse_text_index
from tests.support.frames import masked_crc
from tests.support.reading import MemoryInput, drain, pass_over

_FIXTURES = Path(__file__).parents[1] / "fixtures" / "index-v1"
_FILE = (_FIXTURES / "records.gz").read_bytes()
_RECORDS = [b"record %d" % number for number in range(6)]


def seeds():
    return [(_FIXTURES / "records.gz.srindex").read_bytes()[:-4], b"0 24\n24 24\r\n\n96 24"]


def check(data):
    """The input gets a right checksum, so that what lies behind it is reached."""
    try:
        rows = parse_text_index(data, "index")
        assert (rows[:, 0] >= 0).all() and (rows[:, 1] >= 16).all()
    except sr.CorruptError as error:
        assert str(error).isprintable()
    try:
        index = parse_index(data + masked_crc(data), "index")
        assert (parse_index(index.to_bytes(), "index").offsets == index.offsets).all()
        for start, target in ((0, 2), (0, 5), (0, 9), (3, 5)):
            reader = FrameReader(MemoryInput(_FILE), "file", index=index, start=Position(24 * start, start))
            pass_over(reader, records=target)
            found = drain(reader).payloads
            assert found == _RECORDS[len(_RECORDS) - len(found) :]
    except sr.Error as error:
        assert str(error).isprintable()
