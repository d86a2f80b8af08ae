"""Any text is a cursor that survives being stored again, or a CursorError."""

from pathlib import Path

import streamrec as sr

FIXTURES = Path(__file__).parent.parent / "fixtures" / "cursors-v1"


def seeds():
    return [path.read_bytes() for path in sorted(FIXTURES.glob("*.json"))]


def check(data):
    base = sr.Cursor.from_json((FIXTURES / "ledger.json").read_bytes())
    try:
        cursor = sr.Cursor.from_json(data, base)
    except sr.CursorError:
        return
    text = cursor.to_json()
    assert sr.Cursor.from_json(text).to_json() == text
    assert dict(sr.Cursor.from_json(cursor.to_json(since=base), base).files) == dict(cursor.files)
