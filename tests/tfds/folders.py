"""The folders that TFDS wrote for the tests, and reading a folder into the form that the oracle gives."""

import hashlib
import json
from pathlib import Path

import streamrec as sr

FIXTURES = Path(__file__).parents[1] / "fixtures" / "tfds"
EVERY_CONNECTOR = FIXTURES / "every_connector" / "1.0.0"
LEGACY = FIXTURES / "legacy" / "1.0.0"
NUMBERS = FIXTURES / "numbers" / "1.0.0"  # The ids 0 to 36 in four shards of train, and 100 to 105 in test.
ROBOTS = FIXTURES / "robots"


def answers():
    return json.loads((FIXTURES / "answers.json").read_text())


def values_of(dataset, **options):
    """For each column its dtype by TensorFlow's name, and its rows as nested lists."""
    found = {}
    with sr.read_batches(dataset, **options) as batches:
        for batch in batches:
            for name, column in batch.items():
                found.setdefault(name, (_dtype(column), []))[1].extend(_encoded(column.tolist()))
    return found


def _dtype(column):
    while isinstance(column, sr.Ragged):
        column = column.values
    return "string" if isinstance(column, sr.Bytes) or column.dtype == object else column.dtype.name


def _encoded(value):
    if isinstance(value, list):
        return list(map(_encoded, value))
    return value.encode() if isinstance(value, str) else value


def digests(values):
    return {
        name: f"{dtype} {hashlib.sha256(repr(rows).encode()).hexdigest()[:16]}"
        for name, (dtype, rows) in values.items()
    }


def ids(dataset, **options):
    with sr.read_batches(dataset, **options) as batches:
        return [number for batch in batches for number in batch["id"].tolist()]


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
