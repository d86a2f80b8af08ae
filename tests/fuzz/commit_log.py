"""Any files in a log's folder give a state or a SinkError, and recovery touches only files of its own."""

import threading
from pathlib import Path
from unittest.mock import Mock

from streamrec._errors import SinkError
from streamrec.commit._commit_log import CommitLog
from streamrec.commit._commit_log_format import LogState, decode, encode, seal
from streamrec.commit._commit_log_reader import file_name, load
from streamrec.commit._delta_log import DELTA_FORMAT
from streamrec.commit._destination import Destination
from streamrec.sinks._schema import check_schema, stored_forms

_FIXTURES = Path(__file__).parents[1] / "fixtures"
_SEPARATOR = b"\n--\n"
_LOCK = Mock(
    spec=["acquire", "release", "check", "is_certain"],
    release=lambda: None,
    acquire=lambda _: None,
    check=lambda: None,
)


class Memory(Destination):
    path = location = "memory"

    def __init__(self, files):
        self.files = files

    def prepare(self, *, create):
        pass

    def names(self, folder=""):
        return [name.rpartition("/")[2] for name in self.files if name.rpartition("/")[0] == folder]

    def exists(self, name):
        return name in self.files

    def chunks(self, name):
        if name not in self.files:
            raise FileNotFoundError(name)
        yield self.files[name]

    def create(self, name, data):
        if name in self.files:
            raise FileExistsError(name)
        self.files[name] = data

    def delete(self, name):
        assert not {"", ".."} & set(name.split("/"))
        self.files.pop(name, None)

    def spool(self, name, scratch_folder):
        raise AssertionError("recovery writes no part")

    def move(self, name, new_name):
        self.create(new_name, self.files[name])


def _latest_cursor(state):
    return state.cursor if state.proposed is None else state.proposed


def check(data):
    """Each file is a byte of flags, a byte for its number, and a body, usually given a right checksum."""
    files = {}
    for piece in data.split(_SEPARATOR):
        if len(piece) >= 2:
            name = file_name(Memory({}), piece[1], "snapshot" if piece[0] & 1 else "commit")
            files[name] = piece[2:] if piece[0] & 2 else seal(piece[2:])
    destination = Memory(files)
    try:
        state = load(destination).state
        if state.entries:
            again = decode(encode(state, LogState()), LogState(), state.entries)
            assert _latest_cursor(again) == _latest_cursor(state)
        if state.format == DELTA_FORMAT:  # Its recovery needs a real table.
            return
        log = CommitLog(destination, state.format, _LOCK)
        log.open(threading.Event())
        after = load(destination)
        assert (after.state.cursor, after.state.parts, after.torn) == (state.cursor, state.parts, False)
        for form in stored_forms(state, "memory").values():
            form.blank(0)
        check_schema(state.schema, {"decoder": "example", "features": {}}, "memory")
    except SinkError as error:
        assert str(error).isprintable()


def seeds():
    for folder in sorted(_FIXTURES.glob("sinks-v*/*/_streamrec")):
        yield _SEPARATOR.join(
            bytes([path.suffix == ".snapshot", int(path.stem)]) + path.read_bytes().partition(b"\n")[2]
            for path in sorted(folder.glob("0*"))
            if path.suffix in (".commit", ".snapshot")
        )
