"""Any payload can be shown, and the decoders of tensors and events refuse it only as a misfit."""

import contextlib
import json

import numpy as np

import streamrec as sr
from streamrec import _proto
from streamrec.cli._output import jsonable
from streamrec.cli._render import payload_json, payload_rows
from streamrec.decode._decoder import Misfit
from streamrec.decode._identify import identify
from streamrec.decode._infer import Survey
from tests.support.datasets import example, sequence_example


def check(data):
    found = identify(data)
    list(payload_rows(*found))
    json.dumps(jsonable(payload_json(*found)), allow_nan=False)
    survey = Survey()
    survey.add(sr.Bytes([data]), "path")
    survey.decoder()
    for decoder in (sr.Tensors(max_tensor_size=1 << 16), sr.Events(max_tensor_size=1 << 16)):
        with contextlib.suppress(Misfit):
            assert sr.Batch(decoder._decode(sr.Bytes([data]))).num_rows >= 1


def seeds():
    tensors = [sr.array_to_tensor(array) for array in (np.eye(2), np.complex64(1), [b"a", b""])]
    values = [{"tag": "a", "simple_value": 1}, {"histo": {"bucket": [1], "bucket_limit": [2]}}]
    yield example(a=[1, -2], b=[0.5], c=[b"\xff"], d=None)
    yield sequence_example({"a": [1]}, b=[[1.0], None])
    for tensor in tensors:
        yield tensor.SerializeToString()
        yield _proto.Event(wall_time=1, summary={"value": [*values, {"tensor": tensor}]}).SerializeToString()
