"""The decoder of tf.SequenceExample."""

from __future__ import annotations

from typing import Any

from streamrec.decode._example import ExampleDecoder, Specs, describe_specs
from streamrec.decode._specs import checked_features


class SequenceExample(ExampleDecoder):
    """Each record is a tf.SequenceExample. `context` and `sequence` map names to specs.

    Context features become columns as an Example's do. A spec in `sequence` describes one step, and its
    column is `Ragged` over the steps: `Fixed("float32", (3,))` gives values of shape `(steps, 3)`, and
    `VarLen` gives a `Ragged` of a `Ragged`.

    A feature list that is absent has no steps if its spec is `VarLen`, `Nullable` or has a default, and is
    an error otherwise. For either argument, None means everything that has a kind, as `VarLen`, and `{}`
    means nothing. One name cannot be read from both, since the columns share a batch.
    """

    _sequences = True

    def __init__(self, context: Specs | None = None, sequence: Specs | None = None) -> None:
        context = None if context is None else checked_features(context, "context")
        sequence = None if sequence is None else checked_features(sequence, "sequence")
        if shared := _column_names(context) & _column_names(sequence):
            raise ValueError(
                f"{min(shared)!r} is in both context and sequence, but a batch has one column a name"
            )
        super().__init__(context, sequence)

    def _describe(self) -> dict[str, Any]:
        return {**super()._describe(), "decoder": "sequence_example", "sequence": describe_specs(self._lists)}

    def __repr__(self) -> str:
        return f"SequenceExample(context={self._features!r}, sequence={self._lists!r})"


def _column_names(specs: Specs | None) -> set[str]:
    return {column for name, spec in (specs or {}).items() for column in spec._column_names(name)}
