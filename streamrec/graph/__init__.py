"""TensorFlow graphs: load them, read their constants, and move them between text and binary."""

from streamrec.graph._attrs import element_count, get_dtype_attr, get_tensor_attr, has_attr
from streamrec.graph._constants import constants, pack, unpack
from streamrec.graph._load import load
from streamrec.graph._print import to_json, to_text

__all__ = [
    "constants",
    "element_count",
    "get_dtype_attr",
    "get_tensor_attr",
    "has_attr",
    "load",
    "pack",
    "to_json",
    "to_text",
    "unpack",
]
