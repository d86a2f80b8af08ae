"""The schema file: a decoder and its specs as versioned JSON."""

from __future__ import annotations

import base64
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from streamrec.decode._decoder import Decoder, Payloads
from streamrec.decode._image import Image
from streamrec.decode._nested import Nested, Sparse
from streamrec.decode._specs import REQUIRED, Fixed, Nullable, Raw, Serialized, Spec, VarLen, parameters
from streamrec.decode._views import Reshaped, Unsigned
from streamrec.storage._urls import checked_location

SCHEMA_VERSION = 1
MAX_SCHEMA_SIZE = 64 << 20

_SPECS = {
    kind.__name__: kind
    for kind in (Fixed, Nullable, VarLen, Raw, Serialized, Image, Nested, Sparse, Reshaped, Unsigned)
}
_DECODERS = {
    "example": ("features",),
    "sequence_example": ("features", "sequence"),
    "tensors": ("features",),
    "events": (),
    "payloads": (),
    "protobuf": ("message", "fields", "descriptor_set"),
}


def load_schema(path: str | os.PathLike[str]) -> Any:
    """Read a file that `streamrec schema --json` wrote, as the `decoder` of `read_batches` or `ingest`.

    For Examples that is a dict of specs; for other records, a decoder. Raises ValueError, which names the
    file and the place, if the file is not a valid schema.
    """
    with Path(checked_location(path)).open("rb") as file:
        data = file.read(MAX_SCHEMA_SIZE + 1)
    try:
        if len(data) > MAX_SCHEMA_SIZE:
            raise ValueError(f"a schema file is at most {MAX_SCHEMA_SIZE} bytes")
        try:
            document = json.loads(data, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"not JSON ({error}); `streamrec schema --json` writes a schema") from None
        return _from_document(document)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def schema_document(described: dict[str, Any]) -> dict[str, Any]:
    """The content of a schema file for what `Decoder.describe` gave."""
    return {"version": SCHEMA_VERSION, **described}


def decoder_from_json(described: dict[str, Any]) -> dict[str, Spec] | Decoder | None:
    """The inverse of `Decoder.describe`."""
    name = described.get("decoder", "example")
    if not isinstance(name, str) or name not in _DECODERS:
        raise ValueError(f'"decoder" must be one of {", ".join(_DECODERS)}, not {name!r}')
    given = {key: value for key, value in described.items() if key != "features" or value is not None}
    _refuse_unknown(given, ("decoder", *_DECODERS[name]))
    features = _specs_from_json(described.get("features"), "features")
    if name == "example":
        if "features" not in described:
            raise ValueError('"features" is missing')
        return features
    if name == "sequence_example":
        from streamrec.decode._sequence import SequenceExample

        return SequenceExample(features, _specs_from_json(described.get("sequence"), "sequence"))
    if name == "tensors":
        from streamrec.decode._tensors import Tensors

        if not features:
            return Tensors()
        if len(features) > 1 or not isinstance(spec := features.get("tensor"), Serialized):
            raise ValueError('the only feature of "tensors" is "tensor", with the spec Serialized')
        return Tensors(spec.dtype, spec.shape)
    if name == "events":
        from streamrec.decode._events import Events

        return Events()
    if name == "protobuf":
        from streamrec.decode._protobuf import Protobuf

        return Protobuf._from_json(described)
    return Payloads()


def _from_document(document: Any) -> dict[str, Spec] | Decoder | None:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f'a schema is an object with "version": {SCHEMA_VERSION} and "features"')
    if version > SCHEMA_VERSION:
        raise ValueError(
            f"the schema has version {version}, and this streamrec reads up to {SCHEMA_VERSION}: upgrade it"
        )
    return decoder_from_json({k: v for k, v in document.items() if k not in ("version", "observed")})


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return found


def _refuse_unknown(entry: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in entry:
        if key not in known:
            raise ValueError(f"unknown key {key!r}; the keys here are {', '.join(known)}")


def _specs_from_json(entries: Any, key: str) -> dict[str, Spec] | None:
    if entries is None:
        return None
    if not isinstance(entries, dict):
        raise ValueError(f'"{key}" must be an object that maps names to specs')
    specs = {}
    for name, entry in entries.items():
        try:
            specs[name] = _spec_from_json(entry)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"feature {name!r}: {error}") from None
    return specs


def _spec_from_json(entry: Any) -> Spec:
    name = entry.get("spec") if isinstance(entry, dict) else None
    if not isinstance(name, str) or name not in _SPECS:
        raise ValueError(f'expected an object whose "spec" is one of {", ".join(_SPECS)}')
    spec_type = _SPECS[name]
    keys = parameters(spec_type)
    _refuse_unknown(entry, ("spec", *keys))
    for key, default in keys.items():
        if default is REQUIRED and key not in entry:
            raise ValueError(f'"{key}" is missing')
    arguments = {key: entry[key] for key in keys if key in entry}
    if spec_type in (VarLen, Nested) and isinstance(entry["dtype"], dict):
        arguments["dtype"] = _spec_from_json(entry["dtype"])
    if spec_type is Unsigned:
        arguments["signed"] = _spec_from_json(entry["signed"])
    if "default" in arguments:
        arguments["default"] = _default_from_json(entry["default"], VarLen(entry["dtype"])._kind == "float")
    return spec_type(**arguments)


def _default_from_json(value: Any, is_float: bool) -> Any:
    if isinstance(value, list):
        return [_default_from_json(item, is_float) for item in value]
    if isinstance(value, dict) and list(value) == ["base64"]:
        return base64.b64decode(value["base64"], validate=True)
    return float(value) if is_float and value in ("NaN", "Infinity", "-Infinity") else value
