"""Our verdicts against TensorFlow's C++ functions, which only ctypes can reach."""

import copy
import ctypes
import itertools
import platform
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import streamrec as sr
from streamrec import _proto, ops
from streamrec.ops._rules import changed_added_defaults, changed_defaults

# How each rule reads in TensorFlow's message, and in ours.
RULES = {
    "Name mismatch": "name differs",
    "' removed": "was removed",
    "' changed type": "changed type",
    "stricter set": "no longer allows",
    "higher minimum": "raised its minimum",
    "added without default": "added without a default",
    "Input signature": "inputs changed",
    "non-ref to ref": "became a reference",
    "Output signature": "outputs changed",
    "ref to non-ref": "no longer a reference",
}


class Oracle:
    def __init__(self, library):
        self._library = library

    def _call(self, symbol, *op_defs):
        """None for OK, else the message."""
        natives = []
        for op in op_defs:
            natives.append(native := ctypes.create_string_buffer(1024))
            self._library._ZN10tensorflow5OpDefC1EPN6google8protobuf5ArenaE(native, None)
            data = op.SerializeToString()
            assert (
                self._library._ZN6google8protobuf11MessageLite14ParseFromArrayEPKvi(native, data, len(data))
                & 1
            )
        status, text = ctypes.c_uint64(), (ctypes.c_uint64 * 4)()
        self._library[symbol](ctypes.byref(status), *natives)
        if status.value == 1:
            return None
        self._library._ZN4absl12lts_202508146Status12ToStringSlowB5cxx11EmNS0_18StatusToStringModeE(
            text, status, 0
        )
        return ctypes.string_at(text[0], text[1]).decode()

    def compatible(self, old, new):
        return self._call("_ZN10tensorflow15OpDefCompatibleERKNS_5OpDefES2_", old, new)

    def defaults(self, old, new):
        return self._call("_ZN10tensorflow26OpDefAttrDefaultsUnchangedERKNS_5OpDefES2_", old, new)

    def added_defaults(self, oldest, newest, new):
        return self._call(
            "_ZN10tensorflow27OpDefAddedDefaultsUnchangedERKNS_5OpDefES2_S2_", oldest, newest, new
        )


@pytest.fixture(scope="module")
def oracle(tf):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("calls into TensorFlow's library by the conventions of Linux on x86-64")
    return Oracle(ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_framework.so.2"))))


@pytest.fixture(scope="module")
def registered(tf):
    from tensorflow.python.client import pywrap_tf_session as session

    found = _proto.OpList.FromString(session.TF_GetBuffer(session.TF_GetAllOpList())).op
    return sorted(found, key=lambda op: op.name)


def agreed_rule(oracle, old, new):
    """Check that both name the same rule and attr, and give that rule, or None if both accept."""
    theirs = oracle.compatible(old, new)
    assert bool(oracle.defaults(old, new)) == any(changed_defaults(old, new)), (old, new)
    if theirs is None:
        return ops.check_compatible(old, new)
    theirs = theirs.partition("; old: ")[0]
    (rule,) = (rule for rule in RULES if rule in theirs)
    with pytest.raises(ops.IncompatibleOpError, match=RULES[rule]) as caught:
        ops.check_compatible(old, new)
    assert re.findall(r"Attr ('\w+')", theirs) == re.findall(r"attr ('\w+')", str(caught.value))
    return rule


def test_real_pairs(oracle, registered, corpus):
    history = ops.read_history(corpus / "ophistory/DJY160017__tensorflow/ops_history.v2.pbtxt")
    verdicts = Counter()
    for op in registered:
        for old, new in itertools.permutations([*history.get(op.name, [])[-4:], op], 2):
            verdicts[agreed_rule(oracle, old, new)] += 1
    assert verdicts[None] > 2000
    assert verdicts.total() - verdicts[None] > 1000
    report = ops.check_history(history, registered)
    assert len(report.changed) > 100
    for name in report.changed:
        (new,) = (op for op in registered if op.name == name)
        assert not any(oracle.compatible(old, new) for old in history[name])


def mutated(op, rng):
    """A random change that leaves every attr that an argument names defined, as TensorFlow assumes."""
    op = copy.deepcopy(op)
    side = rng.choice([op.input_arg, op.output_arg])
    arg = rng.choice(side) if side else side.add(name="extra", type=1)
    attr = rng.choice(op.attr) if op.attr else op.attr.add(name="spare", type="int")
    name = f"added{len(op.attr)}_{rng.randrange(1000)}"
    some_types = [1, 9][: rng.randint(0, 2)]

    def add_attr(kind, **default):
        return op.attr.add(name=name, type=kind, default_value=default or None).name

    def generalize():
        if arg.type:
            arg.type_attr = add_attr("type", type=rng.choice([arg.type, 1]))
            arg.type = 0

    def remove_attr():
        if not any(
            attr.name in (a.type_attr, a.number_attr, a.type_list_attr)
            for a in (*op.input_arg, *op.output_arg)
        ):
            op.attr.remove(attr)

    rng.choice([
        generalize,
        remove_attr,
        lambda: setattr(op, "name", op.name + "V2"),
        lambda: setattr(op, "is_stateful", not op.is_stateful),
        lambda: setattr(arg, "name", "renamed"),
        lambda: setattr(arg, "is_ref", not arg.is_ref),
        lambda: setattr(arg, "type", rng.randint(1, 33)),
        lambda: setattr(arg, "number_attr", add_attr("int", i=rng.randint(-1, 2))),
        lambda: side.add(name="more", type=3, number_attr=add_attr("int", i=rng.randint(0, 1))),
        lambda: side.add(name="rest", type_list_attr=add_attr("list(type)", list={"type": some_types})),
        side.pop,
        side.reverse,
        lambda: add_attr("int"),
        lambda: add_attr("bool", b=True),
        lambda: setattr(attr, "type", "float"),
        lambda: setattr(attr, "has_minimum", not attr.has_minimum),
        lambda: setattr(attr, "minimum", attr.minimum + rng.choice([-1, 1])),
        lambda: attr.ClearField(rng.choice(["allowed_values", "default_value"])),
        lambda: attr.allowed_values.list.type.append(rng.randint(1, 33)),
        lambda: attr.allowed_values.list.s.append(b"other"),
        lambda: attr.allowed_values.list.i.append(5),
        lambda: setattr(attr.default_value, "i", rng.randint(0, 1)),
    ])()  # fmt: skip
    return op


def test_mutated_pairs(oracle, registered):
    rng, verdicts = random.Random(4), Counter()
    for first in registered * 2:
        second = mutated(first, rng)
        third = mutated(second, rng)
        for old, new in (first, second), (second, first), (first, third):
            verdicts[agreed_rule(oracle, old, new)] += 1
        added = oracle.added_defaults(first, second, third)
        assert bool(added) == any(changed_added_defaults(first, second, third))
        refused = (
            added
            or oracle.defaults(second, third)
            or oracle.compatible(first, third)
            or oracle.compatible(second, third)
        )
        if third != second and third.name == first.name and not first.name.startswith("_"):
            assert ops.check_history({first.name: [first, second]}, [third]).compatible == (not refused)
    assert min(verdicts[rule] for rule in [None, *RULES]) > 20


def test_defaults_compare_as_in_tensorflow(oracle):
    listed = {"dtype": "DT_INT32", "tensor_shape": {"dim": [{"size": 2}]}, "int_val": [7]}
    tensors = [listed, *map(sr.array_to_tensor, [np.int32([7, 7]), np.int32([7, 8]), np.uint32([7, 7])])]
    values = [{"f": 0.0}, {"f": -0.0}, {"f": np.nan}, {"i": 0}, {"list": {}}, {}]
    values += [{"tensor": tensor} for tensor in tensors]
    values += [{"func": {"name": "f", "attr": {"a": {"tensor": tensor}}}} for tensor in tensors]
    versions = [_proto.OpDef(name="A", attr=[{"name": "a", "default_value": value}]) for value in values]
    for old, new in itertools.product(versions, repeat=2):
        assert any(changed_defaults(old, new)) == bool(oracle.defaults(old, new)), (old, new)
