import gzip
import tracemalloc

import numpy as np
import pytest
from google.protobuf import text_format

import streamrec as sr
from streamrec import _proto, graph
from streamrec.decode._varint import write_varint
from streamrec.graph._load import read_message
from tests.support.frames import digest

TEXT = 'node {\n  name: "é"\n  op: "NoOp"\n}\nversions { producer: 27 }\n'
GRAPH = _proto.GraphDef(node=[{"name": "é", "op": "NoOp"}], versions={"producer": 27})


def test_corpus(corpus, corpus_graphs, expected):
    assert len(expected["graphs"]) > 40
    for path, facts in expected["graphs"].items():
        if (corpus / path).stat().st_size < 100_000:
            assert read_message(corpus / path, 1 << 30)[0].DESCRIPTOR.name == facts["message"], path
        loaded = corpus_graphs[path]
        assert len(loaded.node) == facts["nodes"], path
        found = {name: [list(array.shape), digest(array)] for name, array in graph.constants(loaded).items()}
        assert found == {name: each[1:] for name, each in facts["constants"].items()}, path


def wrapped_forms():
    bare = _proto.MetaGraphDef(graph_def=GRAPH)
    described = _proto.MetaGraphDef(
        graph_def=GRAPH, meta_info_def={"stripped_op_list": {"op": [{"name": "NoOp"}]}}
    )
    models = [
        _proto.SavedModel(saved_model_schema_version=n, meta_graphs=[meta])
        for n in (0, 1)
        for meta in (bare, described)
    ]
    return [GRAPH, bare, described, *models]


@pytest.mark.parametrize("message", wrapped_forms())
def test_every_form_is_told_by_content(message, tmp_path):
    for data in message.SerializeToString(), text_format.MessageToString(message).encode():
        for stored in data, gzip.compress(data):
            (tmp_path / "model.txt").write_bytes(stored)
            assert graph.load(tmp_path / "model.txt") == graph.load(stored) == GRAPH


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        ("# old Mac\n" + TEXT).replace("\n", "\r"),
        "# a \x1b note\n\n" + TEXT,
        TEXT.replace("\n", " "),
    ],
)
def test_text_as_people_save_it(text):
    assert graph.load(text.encode()) == GRAPH


@pytest.mark.parametrize(
    "odd",
    [
        {"versions": {"producer": 3}},
        {"node": [{"name": "no op"}]},
        {"node": [{"name": "n" * 28, "op": "Add"}]},
    ],
)
def test_small_binary_graphs(odd):
    assert graph.load(_proto.GraphDef(**odd).SerializeToString()) == _proto.GraphDef(**odd)


def test_a_saved_model_directory_and_its_tags(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no saved_model\.pb"):
        graph.load(tmp_path)
    metas = [
        {"meta_info_def": {"tags": ["train"]}},
        {"meta_info_def": {"tags": ["serve", "gpu"]}, "graph_def": GRAPH},
    ]
    (tmp_path / "saved_model.pb").write_bytes(_proto.SavedModel(meta_graphs=metas).SerializeToString())
    assert graph.load(tmp_path) == graph.load(tmp_path, tags="train") == _proto.GraphDef()
    assert graph.load(tmp_path, tags=["gpu", "serve"]) == GRAPH
    with pytest.raises(sr.DecodeError, match=r"has \['train'\] and \['serve', 'gpu'\]"):
        graph.load(tmp_path, tags="serve")


def test_long_strings_keep_every_byte_and_need_little_memory():
    content = np.random.default_rng(0).choice(np.frombuffer(b"\0\\\"'#7a\xff", "u1"), 400_000).tobytes()
    long = _proto.GraphDef(node=[{"name": "#", "op": "X", "attr": {"a": {"s": content}}}])
    text = graph.to_text(long)
    for form in (
        text,
        text.replace("\n", " ") + "# it's on one line",
        text.replace(': "', ": '").replace('"\n', "'\n"),
    ):
        tracemalloc.start()
        loaded, peak = graph.load(form.encode()), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert loaded == long
        assert peak < 12 * len(form)


def test_text_may_spell_out_an_any():
    text = """collection_def { key: "assets" value { any_list { value {
        [type.googleapis.com/tensorflow.AssetFileDef] { filename: "vocabulary" } } } } }"""
    assert graph.load(f"{text} graph_def {{ {TEXT} }}".encode()) == GRAPH


@pytest.mark.parametrize(
    ("data", "error", "reason"),
    [
        (b'node {\n\n  nome: "a"\n}', sr.CorruptError, 'line 3: .*"NodeDef" has no field named "nome"'),
        (b'node {\n  name: "a"\n', sr.CorruptError, "line 2: "),
        (b'\nnode { name: "\xe9" }', sr.CorruptError, "line 2: the text is not UTF-8"),
        (b"", sr.TruncatedError, "empty"),
        (b"# only a comment\n", sr.TruncatedError, "empty"),
        (b"version: 99999999999", sr.CorruptError, "line 1: "),
        (b"hello " * 10_000, sr.CorruptError, "line 1: .{,300}$"),
        (TEXT.encode("utf-16"), sr.CorruptError, "UTF-8 text"),
        (GRAPH.SerializeToString()[:-1], sr.CorruptError, "cut or damaged"),
        (sr.array_to_tensor(np.ones(3)).SerializeToString(), sr.CorruptError, "not a GraphDef"),
        (gzip.compress(TEXT.encode())[:-3], sr.TruncatedError, "gzip"),
        (gzip.compress(TEXT.encode())[:-8] + bytes(8), sr.CorruptError, "gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n", sr.CorruptError, "Git LFS pointer"),
        (b"\x89HDF\r\n\x1a\n", sr.CorruptError, "HDF5"),
        (graph.to_json(GRAPH).encode(), sr.CorruptError, "not JSON"),
        (b'node { name: "a" op: "X"\nname: "b" op: "Y" }', sr.CorruptError, "line 2: .*multiple"),
    ],
    ids=range(16),
)
def test_bad_input_names_file_and_cause(tmp_path, data, error, reason):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(error, match=f"bad: .*{reason}"):
        graph.load(tmp_path / "bad")


def test_size_limit_counts_inflated_bytes(tmp_path):
    data = TEXT.encode() + b" " * 5000
    for stored in data, gzip.compress(data):
        (tmp_path / "g").write_bytes(stored)
        assert graph.load(tmp_path / "g", max_file_size=len(data)) == GRAPH
        with pytest.raises(sr.LimitError) as caught:
            graph.load(tmp_path / "g", max_file_size=len(data) - 1)
        assert caught.value.option == "max_file_size"


@pytest.mark.parametrize("depth", [120, 5000])
def test_nesting_limit(depth):
    binary = b""
    for tag in [0x12] * depth + [0x3A, 0x0A]:
        binary = bytes([tag]) + write_varint(len(binary)) + binary
    for data in binary, b"node { experimental_type {" + b" args {" * depth + b"}" * (depth + 2):
        with pytest.raises(sr.LimitError, match="deeper than the limit of 100"):
            graph.load(data)
