"""Sample arrays of every TensorFlow dtype."""

import math

import numpy as np

from streamrec.decode._dtypes import TENSOR_TYPES

VALUE_TYPES = [kind for kind in TENSOR_TYPES if kind.has_values]


def sample(kind, shape, seed=0):
    """Random values over the type's whole range, without NaNs."""
    rng, count = np.random.default_rng(seed), math.prod(shape)
    if kind.is_string:
        items = [rng.bytes(rng.choice([0, 1, 5, 200])) + b"\0" * (n % 2) for n in range(count)]
        return np.fromiter(items, object, count).reshape(shape)
    bits = 1 if kind.name == "bool" else 2 if kind.name.endswith("int2") else 8
    bits = 4 if kind.name in ("int4", "uint4", "float4_e2m1fn") else bits
    values = rng.integers(0, 1 << bits, count * kind.dtype.itemsize, np.uint8).view(kind.dtype)
    with np.errstate(invalid="ignore"):
        values[values != values] = 1
    return values.reshape(shape)


def assert_same(found, wanted):
    """Equal in dtype, shape and every bit."""
    found, wanted = (np.asarray(x, object if isinstance(x, bytes) else None) for x in (found, wanted))
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype == object or wanted.dtype.name.endswith(
        ("int4", "int2")
    ):  # Their unused bits may differ.
        assert found.tolist() == wanted.tolist()
    else:
        assert found.tobytes() == wanted.tobytes()
