"""Cursors of format version 2 go on with the rows that they were stored before. So no order may change."""

import json
from pathlib import Path

import pytest

import streamrec as sr
from tests.support.corpora import read

FIXTURES = Path(__file__).parent.parent / "fixtures"
SHUFFLED = {"shuffle": True, "seed": 5, "shuffle_bytes": 2000}


def records():
    return sr.dataset(FIXTURES / "shuffled-v1" / "data", {"id": sr.VarLen("int64")})


def stages():
    head, tail = records().slice(None, "60%"), records().slice("60%")
    steps = tail.flatten("id").map(lambda batch: {"id": sr.Ragged(batch["id"], range(batch.num_rows + 1))})
    return sr.mix([head, steps], [2, 1]).pack("id", 3)


READS = {
    "shuffle": (records, SHUFFLED),
    "repeat": (records, {"repeat": 2, **SHUFFLED}),
    "dataset": (stages, SHUFFLED),
    "merged": (stages, {"shard": (1, 3), **SHUFFLED}),
    "resharded": (stages, {"shard": (1, 3), **SHUFFLED}),
}


@pytest.mark.parametrize("name", READS)
def test_a_stored_cursor_gives_the_same_rows(name):
    case, (make, options) = json.loads((FIXTURES / "cursors-v2" / f"{name}.json").read_text()), READS[name]
    rows, _ = read(make(), resume=sr.Cursor.from_json(case["cursor"]), **options)
    assert [row["id"] for row in rows] == case["rest"]
