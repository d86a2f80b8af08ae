import numpy as np

import streamrec as sr
from tests.support.commands import run, strict_json
from tests.support.datasets import example, sequence_example
from tests.support.frames import frames


def inferred(tmp_path, source, *flags):
    (tmp_path / "schema.json").write_text(run("schema", source, "--json", *flags).stdout)
    return sr.load_schema(tmp_path / "schema.json")


def printed(source, variable):
    """The value that the printed Python gives."""
    text, names = run("schema", source).stdout, {"sr": sr}
    exec(text[text.rindex("\n\n") :], names)
    return names[variable]


def test_every_record_is_seen_unless_sampling(tmp_path):
    usual = {"id": [1], "pair": [0.5, 1.5], 'odd "name"\n': [b"a"], "tokens": [1]}
    last = example(**usual | {"pair": "float", "tokens": [1, 2], "late": [b"x"], "never": None})
    path = tmp_path / "f"
    path.write_bytes(frames([example(**usual)] * 5000 + [last]))
    features = {
        "id": sr.Fixed("int64"),
        "late": sr.Nullable("bytes"),
        'odd "name"\n': sr.Fixed("bytes"),
        "pair": sr.Nullable("float32", (2,)),
        "tokens": sr.VarLen("int64"),
    }
    assert inferred(tmp_path, path) == printed(path, "features") == features
    table = [line.split() for line in run("schema", path).stdout.splitlines()]
    assert ["late", "bytes", "1", "5000"] in table
    assert ["tokens", "int64", "1..2", "0"] in table
    line = strict_json(run("cat", path, "--schema", tmp_path / "schema.json", "--skip", 5000).stdout)
    assert (line["features"]["id"], line["features"]["pair"]) == (1, None)
    assert inferred(tmp_path, path, "--sample", 10)["tokens"] == sr.Fixed("int64")
    assert run("schema", path, "--sample", 10).stdout.startswith("The first 10 records")


def test_a_kind_that_differs_between_files_is_reported(tmp_path):
    (tmp_path / "a").write_bytes(frames([example(x=[1])] * 2))
    (tmp_path / "b").write_bytes(frames([example(x=[1]), example(x=[1.0])]))
    result = run("schema", tmp_path, "--json")
    conflict = strict_json(result.stdout)["observed"]["features"]["x"]["conflict"]
    assert conflict == {"int64": [str(tmp_path / "a"), str(tmp_path / "b")], "float32": [str(tmp_path / "b")]}
    assert "'x' differs in kind" in result.stderr
    assert f"float32 in {tmp_path / 'b'}" in result.stderr


def test_sequences(tmp_path):
    path = tmp_path / "f"
    records = [
        sequence_example({"id": [1], "xy": [0]}, xy=[[1.0, 2.0]], words=[[b"a"], None]),
        sequence_example({"id": [2]}, xy=[[3.0, 4.0]] * 2),
    ]
    path.write_bytes(frames(records))
    wanted = sr.SequenceExample(
        {"id": sr.Fixed("int64")}, {"words": sr.VarLen("bytes"), "xy": sr.Fixed("float32", (2,))}
    )
    assert inferred(tmp_path, path)._describe() == printed(path, "decoder")._describe() == wanted._describe()
    assert "'xy' is both a feature and a feature list" in run("schema", path).stderr


def test_other_payloads_name_their_decoder(tmp_path):
    path = tmp_path / "f"
    path.write_bytes(frames(sr.array_to_tensor(np.ones(n, np.int32)).SerializeToString() for n in (1, 2)))
    assert repr(printed(path, "decoder")) == 'Tensors("int32")'
    path.write_bytes(frames([b"text", b"more text", example(a=[1])]))
    assert repr(inferred(tmp_path, path)) == "Payloads()"
    assert "the records differ in type" in run("schema", path).stderr
    path.write_bytes(b"")
    assert run("schema", path).stdout == "0 records\n"


def test_each_inferred_schema_reads_its_file_of_the_corpus(tmp_path, corpus, expected):
    for name, facts in expected["records"].items():
        decoder = inferred(tmp_path, corpus / name)
        if "features" in facts:
            dtypes = {key: spec.dtype.replace("bytes", "string") for key, spec in decoder.items()}
            assert dtypes == {k: v["dtype"].replace("bytes", "string") for k, v in facts["features"].items()}
        assert isinstance(decoder, sr.Events) == name.startswith("events/")
        with sr.read_batches(corpus / name, decoder) as batches:
            assert sum(batch.num_rows for batch in batches) >= batches.stats.records == facts["count"]
