"""Small corpora for the tests of datasets. Every token of a corpus has a number of its own."""

import itertools

import numpy as np

import streamrec as sr

SPECS = {"id": sr.Fixed("int64"), "tokens": sr.VarLen("int32")}
LAYOUTS = {
    "plain": {},
    "indexed": {"index": True},
    "gzip": {"compression": "gzip", "index": False},
}


def write_corpus(folder, sizes, *, first=0, longest=12, layout="plain"):
    """Files of `sizes` documents, whose ids count from `first`. It gives the documents by their id."""
    folder.mkdir(exist_ok=True)
    rng, ids, documents = np.random.default_rng(first), itertools.count(first), {}
    for number, size in enumerate(sizes):
        its = {
            n: [n * 100 + k + 1 for k in range(rng.integers(longest + 1))]
            for n in itertools.islice(ids, size)
        }
        with sr.RecordWriter(folder / f"part-{number:03}", **LAYOUTS[layout]) as writer:
            for id, tokens in its.items():
                writer.write_many(sr.encode_examples({"id": [id], "tokens": ragged([tokens])}))
        documents |= its
    return documents


def ragged(rows):
    values = np.array(list(itertools.chain(*rows)), np.int64)
    return sr.Ragged(values, np.cumsum([0, *map(len, rows)]))


def as_rows(batch):
    columns = {name: column.tolist() for name, column in batch.items()}
    return [{name: values[row] for name, values in columns.items()} for row in range(batch.num_rows)]


def read(source, *decoder, batches=None, **options):
    """The rows of so many batches, and the cursor behind them after a trip through JSON."""
    with sr.read_batches(source, *decoder, **options) as stream:
        rows = [row for batch in itertools.islice(stream, batches) for row in as_rows(batch)]
        cursor = sr.Cursor.from_json(stream.cursor.to_json())
        assert cursor == stream.cursor
    return rows, cursor


def ids_of(source, *decoder, **options):
    return [row["id"] for row in read(source, *decoder, **options)[0]]


def tokens_in(rows):
    return [token for row in rows for token in np.ravel(row["tokens"]).tolist() if token]
