import pytest
from google.protobuf import text_format

import streamrec as sr
from streamrec import _proto, ops


def op(text):
    return text_format.Parse(text, _proto.OpDef())


def listing(*names):
    return "".join(
        f'op {{\n  name: "{name}"\n  summary: "{number}"\n}}\n' for number, name in enumerate(names)
    )


def summaries(history):
    return [(name, [version.summary for version in versions]) for name, versions in history.items()]


def test_corpus(corpus, expected):
    folders = {}
    for path, facts in expected["ophistory"].items():
        history = ops.read_history(None, corpus / path)
        assert {"ops": len(history), "versions": sum(map(len, history.values()))} == facts, path
        if "ops_history_v" in path:
            folders.setdefault((corpus / path).parent, {}).update(history)
    assert len(folders) == 2
    for folder, history in folders.items():
        assert list(ops.read_history(folder).items()) == sorted(history.items())
        for versions in history.values():
            ops.check_compatible(versions[:-1], versions[-1])
        assert len(ops.check_history(history, [each[-1] for each in history.values()]).unchanged) == len(
            history
        )


def test_the_directory_wins_and_the_file_is_the_fallback(tmp_path):
    folder, file = tmp_path / "history", tmp_path / "history.pbtxt"
    file.write_text(listing("B", "B", "A"))
    from_file = [("B", ["0", "1"]), ("A", ["2"])]
    assert summaries(ops.read_history(folder, file)) == summaries(ops.read_history(file)) == from_file
    folder.mkdir()
    (folder / "BUILD").write_text("not an op")
    (folder / "._A.pbtxt").write_bytes(b"\0\5")
    assert summaries(ops.read_history(folder, file)) == from_file
    with pytest.raises(FileNotFoundError, match=r"no \.pbtxt files"):
        ops.read_history(folder)
    (folder / "b.pbtxt").write_text(listing("b"))
    (folder / "X>Y.pbtxt").write_bytes(b"\xef\xbb\xbf" + listing("X>Y", "X>Y").replace("\n", "\r\n").encode())
    assert summaries(ops.read_history(folder, file)) == [("X>Y", ["0", "1"]), ("b", ["0"])]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (listing("B"), r"holds op B, which belongs in B\.pbtxt"),
        (listing("A", "B"), "holds op B"),
        ("# nothing\n", "holds no ops"),
        (listing("A") + "op {\n  nam: 1\n}", 'line 6: .*no field named "nam"'),
        ("op {}", "op number 1 has no name"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, reason):
    (tmp_path / "A.pbtxt").write_text(text)
    with pytest.raises(sr.CorruptError, match=rf"A\.pbtxt: .*{reason}"):
        ops.read_history(tmp_path)


def test_scattered_versions_and_the_size_limit(tmp_path):
    (tmp_path / "h").write_text(listing("A", "B", "A"))
    with pytest.raises(sr.CorruptError, match="op A are not next to each other"):
        ops.read_history(tmp_path / "h")
    with pytest.raises(sr.LimitError, match="max_file_size"):
        ops.read_history(tmp_path / "h", max_file_size=10)


def test_check_history_sorts_each_op_into_its_class():
    attr = 'attr {{ name: "n" type: "int" default_value {{ i: {} }} }}'.format
    history = {
        name: [op(f'name: "{name}"'), op(f'name: "{name}" {attr(1)}')]
        for name in ("Same", "Grown", "Broken", "Gone")
    }
    current = [
        op(f'name: "Same" summary: "now documented" {attr(1)}'),
        op(f'name: "Grown" is_stateful: true {attr(1)}'),
        op(f'name: "Broken" {attr(2)}'),
        op('name: "New"'),
        op('name: "_Internal"'),
    ]
    problems = {"Broken": "attr 'n' changed its default from 1 to 2", "Gone": "the op was removed"}
    assert ops.check_history(history, current) == ops.HistoryReport(["Same"], ["Grown"], ["New"], problems)
    assert ops.check_history(history, _proto.OpList(op=current), stable=["Same", "New"]).compatible
    assert list(ops.check_history(history, current, stable=["Same", "Typo"]).problems) == ["Typo"]
    with pytest.raises(sr.DecodeError, match="define Same twice"):
        ops.check_history(history, current * 2)
    ops.check_compatible(history["Broken"][-1], current[2])
    with pytest.raises(ops.IncompatibleOpError, match="op Broken: attr 'n' changed its default"):
        ops.check_compatible(history["Broken"], current[2])


def test_a_huge_default_count_meets_a_limit():
    new = op(
        'name: "A" input_arg { type: DT_INT8 number_attr: "N" }'
        ' attr { name: "N" default_value { i: 9000000000 } }'
    )
    with pytest.raises(sr.LimitError, match="65536 inputs"):
        ops.check_compatible(op('name: "A"'), new)


def test_summary_and_changes():
    old = op("""name: "A" input_arg { name: "x" type_attr: "T" number_attr: "N" }
        attr { name: "N" type: "int" }
        attr { name: "T" type: "type" allowed_values { list { type: [DT_HALF, DT_INT8] } } }""")
    new = op("""name: "A" input_arg { name: "x" type_attr: "T" is_ref: true }
        is_stateful: true deprecation { version: 9 }
        attr { name: "T" type: "type" allowed_values { list { type: [DT_HALF, DT_FLOAT] } } }
        attr { name: "s" type: "string" default_value { s: "a" } }""")
    assert ops.summarize(old) == "A(x: N * T) -> (); N: int; T: type in [half, int8]"
    assert ops.describe_changes(old, old) == []
    assert ops.describe_changes(old, new) == [
        "attr N removed",
        "attr T: also allows float; drops int8",
        "attr s added: string = 'a'",
        "inputs: (x: N * T) -> (x: Ref(T))",
        "deprecated: no -> since graph version 9",
        "is_stateful: False -> True",
    ]


def test_a_file_in_place_of_the_directory_and_two_ops_run_together(tmp_path):
    (tmp_path / "h").write_text('op { name: "A" }')
    history = ops.read_history(tmp_path / "h", tmp_path / "absent")
    assert list(history) == ["A"]
    with pytest.raises(TypeError, match="check_history"):
        ops.check_compatible(history, history["A"])
    (tmp_path / "h").write_text('op { name: "A"\nname: "B" }')
    with pytest.raises(sr.CorruptError, match="line 2"):
        ops.read_history(tmp_path / "h")


def test_a_misspelt_stable_op_and_a_path_in_place_of_the_ops():
    history = {"A": [op('name: "A"')]}
    problems = ops.check_history(history, [], stable=["A", "a"]).problems
    assert problems == {"A": "the op was removed", "a": "there is no such op"}
    for wrong in "ops.pbtxt", history:
        with pytest.raises(TypeError, match="read_ops"):
            ops.check_history(history, wrong)
