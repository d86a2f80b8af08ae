"""Reading `features.json`: from TFDS's tree of feature connectors to a flat list of leaves.

The file comes in three forms, which may be mixed within one tree. The current one is a protobuf as JSON. The
legacy one has `type` and `content`, with keys in snake case. The hybrid one has `type` too, but its `content`
is the protobuf's. `_open` brings them all to the first form.

The Python classes that the file names are only ever compared as text. They are never imported.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

# The field of the protobuf that holds a connector's content, by its message (hybrid) or its class (legacy).
_FIELD_OF_MESSAGE = {
    "FeaturesDict": "featuresDict", "Sequence": "sequence", "TensorFeature": "tensor", "TextFeature": "text",
    "ClassLabel": "classLabel", "ImageFeature": "image", "VideoFeature": "video", "AudioFeature": "audio",
    "BoundingBoxFeature": "boundingBox", "TranslationFeature": "translation",
}  # fmt: skip
_FIELD_OF_CLASS = {
    "FeaturesDict": "featuresDict", "Sequence": "sequence", "Dataset": "sequence", "Tensor": "tensor",
    "Scalar": "tensor", "Text": "text", "ClassLabel": "classLabel", "Image": "image", "LabeledImage": "image",
    "Video": "video", "Audio": "audio", "BBoxFeature": "boundingBox", "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}  # fmt: skip
_BUILT_IN = "tensorflow_datasets.core.features."

Kind = Literal["tensor", "text", "image", "custom"]
Shape = tuple[int | None, ...]


class Leaf(NamedTuple):
    """A connector that holds values, and so becomes a column."""

    path: tuple[str, ...]
    lengths: Shape  # Of the sequences that enclose it, from the outermost.
    kind: Kind
    dtype: str = "string"
    shape: Shape = ()
    encoding: str = "none"
    is_optional: bool = False
    has_labels: bool = False

    @property
    def name(self) -> str:
        return "/".join(self.path)

    @property
    def labels_file(self) -> str:
        return "-".join(part.replace("/", ".") for part in self.path) + ".labels.txt"


def leaves(node: Mapping[str, Any], path: tuple[str, ...] = (), lengths: Shape = ()) -> Iterator[Leaf]:
    """The leaves under a connector, which is at `path` and inside sequences of `lengths`."""
    field, content = _open(node)
    if field not in ("featuresDict", "sequence") and not _is_built_in(node):
        yield Leaf(
            path, lengths, "custom"
        )  # A subclass describes itself as its base, but may store anything.
    elif field == "featuresDict":
        for name, child in sorted(content.get("features", {}).items()):
            yield from leaves(child, (*path, name), lengths)
    elif field == "sequence":
        yield from leaves(content["feature"], path, (*lengths, _size(content.get("length", 0))))
    elif field == "translation" and content.get("variableLanguagesPerExample"):
        yield from (Leaf((*path, name), (*lengths, None), "text") for name in ("language", "translation"))
    elif field == "translation":
        yield from (Leaf((*path, name), lengths, "text") for name in sorted(content["languages"]))
    elif field == "video":
        length, *frame = _shape(content)
        yield Leaf(path, (*lengths, length), "image", content.get("dtype", "uint8"), tuple(frame))
    elif field == "image":
        dtype, has_labels = content.get("dtype", "uint8"), "label" in content or "labels" in content
        yield Leaf(path, lengths, "image", dtype, _shape(content), has_labels=has_labels)
    elif field == "audio" and content.get("lazyDecode"):
        yield Leaf(path, lengths, "tensor")
    elif field in ("tensor", "audio"):
        encoding, is_optional = (content.get("encoding") or "none").lower(), bool(content.get("optional"))
        yield Leaf(path, lengths, "tensor", content["dtype"], _shape(content), encoding, is_optional)
    elif field == "classLabel":
        yield Leaf(path, lengths, "tensor", "int64", has_labels=True)
    elif field == "boundingBox":
        yield Leaf(path, lengths, "tensor", "float32", (4,))
    else:
        kind: Kind = "text" if field == "text" else "custom"
        yield Leaf(path, lengths, kind, is_optional=bool(content.get("optional")))


def _is_built_in(node: Mapping[str, Any]) -> bool:
    return _BUILT_IN in node.get("type", node.get("pythonClassName", _BUILT_IN))


def _open(node: Mapping[str, Any]) -> tuple[str | None, Mapping[str, Any]]:
    """Which field of the protobuf a connector fills, and with what. The field is None for a custom one."""
    if "type" in node:
        content, message = node["content"], node.get("proto_cls")
        if not message:
            return _open_legacy(node["type"], content)
        field = _FIELD_OF_MESSAGE.get(message.rpartition(".")[2])
        return field, json.loads(content) if isinstance(content, str) else content
    if "jsonFeature" in node:
        return _open_legacy(node["pythonClassName"], json.loads(node["jsonFeature"].get("json", "{}")))
    field = next((field for field in _FIELD_OF_MESSAGE.values() if field in node), None)
    if field is None and "pythonClassName" not in node:
        raise ValueError("a feature has neither a type nor a pythonClassName")
    return field, {} if field is None else node[field]


def _open_legacy(python_class: str, content: Mapping[str, Any]) -> tuple[str | None, Mapping[str, Any]]:
    name = python_class.rpartition(".")[2]
    if _BUILT_IN not in python_class:
        return None, {}
    if name == "FeaturesDict":
        return "featuresDict", {"features": content}
    if content.get("use_encoder") is True:  # Text that is stored as the numbers of its tokens.
        return None, {}
    renamed = {
        "lazyDecode": content.get("lazy_decode"),
        "variableLanguagesPerExample": name == "TranslationVariableLanguages",
    }
    return _FIELD_OF_CLASS.get(name), {**content, **renamed}


def _shape(content: Mapping[str, Any]) -> Shape:
    shape = content.get("shape", [])
    return tuple(map(_size, shape.get("dimensions", []) if isinstance(shape, Mapping) else shape))


def _size(size: int | str | None) -> int | None:
    return None if size is None or int(size) == -1 else int(size)
