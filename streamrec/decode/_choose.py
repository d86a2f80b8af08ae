"""From what a user passes as `decoder` to a `Decoder`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, cast

from streamrec.decode._columns import Bytes
from streamrec.decode._decoder import Decoder, FunctionDecoder
from streamrec.decode._specs import Spec, checked_features

DecoderLike: TypeAlias = Mapping[str, Spec] | Decoder | Callable[[Bytes], Mapping[str, Any]] | None


def make_decoder(decoder: DecoderLike) -> Decoder:
    """Build the decoder that `decoder` stands for. Raises TypeError if it stands for none."""
    if isinstance(decoder, Decoder):
        return decoder
    if decoder is None or isinstance(decoder, Mapping):
        from streamrec.decode._example import ExampleDecoder

        return ExampleDecoder(None if decoder is None else checked_features(decoder))
    if isinstance(given := cast(object, decoder), type) and issubclass(given, Decoder):
        raise TypeError(f"decoder must be an instance: write {given.__name__}(), with the parentheses")
    if hasattr(decoder, "DESCRIPTOR"):
        raise TypeError("for records that hold a protobuf message, the decoder is Protobuf(message_class)")
    if inspect.iscoroutinefunction(decoder):
        raise TypeError("a decoder runs on a worker thread, so it must be a plain function, not async")
    if callable(decoder):
        return FunctionDecoder(decoder)
    raise TypeError(
        "decoder must be a mapping of names to specs, None, SequenceExample(...), Tensors(), Events(),"
        f" Protobuf(...), Payloads() or a function, not {decoder!r}"
    )
