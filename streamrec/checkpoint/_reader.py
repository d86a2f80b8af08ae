"""Random access to a checkpoint, with the methods of TensorFlow's reader."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from streamrec._checks import boolean
from streamrec._errors import Error, printable
from streamrec.checkpoint._catalog import Patterns, StoredTensor, TensorInfo
from streamrec.checkpoint._locate import checkpoint_location, open_checkpoint
from streamrec.checkpoint._variables import Variable, read_variables
from streamrec.decode._tensor_proto import Array
from streamrec.storage._urls import Location


class CheckpointReader:
    """What `tf.train.load_checkpoint(path)` gives, for V1 and V2 checkpoints.

    `path` is a prefix, any file of the checkpoint, a `checkpoint` state file, a training directory or a
    SavedModel, local or a URL that `storage_options` reach. Opening reads only the index. Every call blocks
    and is thread-safe. No file stays open between calls, so there is nothing to close.
    """

    def __init__(self, path: Location, *, storage_options: Mapping[str, Any] | None = None) -> None:
        self._catalog = open_checkpoint(checkpoint_location(path, storage_options))
        self._variables: dict[str, Variable] | None = None

    @property
    def path(self) -> str:
        """The index that was found, or the first shard of a V1 checkpoint."""
        return self._catalog.path

    @property
    def version(self) -> int:
        """The format: 1 or 2."""
        return self._catalog.version

    def has_tensor(self, name: str | bytes) -> bool:
        """Whether the checkpoint has a tensor of this name."""
        return _as_text(name) in self._catalog.tensors

    def get_tensor(self, name: str | bytes) -> Any:
        """The tensor's values, verified: a new array, or at rank 0 a numpy scalar or `bytes`.

        A partitioned tensor comes whole. Raises `TensorNotFoundError`, which is a `KeyError`.
        """
        array = self._catalog.load(self._find(name)).run()
        return array if array.ndim else array[()]

    def get_rows(
        self, name: str | bytes, start: int | None, stop: int | None, *, verify: bool = True
    ) -> Array:
        """`get_tensor(name)[start:stop]`, without loading the rest.

        A checksum covers a whole tensor or slice, so the rest of it is read too, in small steps. For numbers
        that happens once in a reader's life. `verify=False` reads only the rows, and leaves them unchecked.
        """
        tensor = self._find(name)
        if not tensor.shape:
            raise ValueError(f"tensor {tensor.name!r} is a scalar, so it has no rows")
        rows = range(tensor.shape[0])[start:stop]
        return self._catalog.load(
            tensor, rows or range(0), check_all=boolean("verify", verify) and bool(rows)
        ).run()

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """The shape of each tensor, by name."""
        return {name: list(tensor.shape) for name, tensor in self._catalog.tensors.items()}

    def get_variable_to_dtype_map(self) -> dict[str, np.dtype[Any]]:
        """numpy's dtypes, where TensorFlow gives its own. `tensors()` has TensorFlow's names too."""
        return {name: tensor.kind.dtype for name, tensor in self._catalog.tensors.items()}

    def debug_string(self) -> bytes:
        """A line for each tensor, sorted by name: `name (DT_FLOAT) [2,3]`."""
        lines = []
        for name, tensor in self._catalog.tensors.items():
            slices = f", {len(tensor.pieces)} slices" if self.version == 1 and len(tensor.pieces) > 1 else ""
            lines.append(f"{name} ({tensor.kind.enum_name}) [{','.join(map(str, tensor.shape))}]{slices}\n")
        return "".join(lines).encode(errors="surrogateescape")

    def tensors(self, include: Patterns = None, *, exclude: Patterns = None) -> list[TensorInfo]:
        """Describe the tensors, sorted by name. The patterns are those of `read_tensors`.

        The variables' names come from the object graph, which is read once. If it cannot be, a warning says
        so, and the tensors are described from the index alone.
        """
        chosen = sorted(self._catalog.select(include, exclude), key=lambda tensor: tensor.name)
        variables = self._known_variables()
        return [self._catalog.info(each, *variables.get(each.name, Variable(each.name))) for each in chosen]

    def verify(
        self, include: Patterns = None, *, exclude: Patterns = None
    ) -> Iterator[tuple[str, Error | OSError | None]]:
        """Check each tensor, variants too, in file order. Yields its name, and its error or None."""
        for tensor in self._catalog.select(include, exclude):
            problem = None
            try:
                self._catalog.verify(tensor).run()
            except (Error, OSError) as error:
                problem = error
            yield tensor.name, problem

    def __repr__(self) -> str:
        return f"<CheckpointReader {self.path!r}: V{self.version}, {len(self._catalog.tensors)} tensors>"

    def _known_variables(self) -> dict[str, Variable]:
        if self._variables is None:
            try:
                self._variables = read_variables(self._catalog)
            except (Error, OSError) as error:
                logging.getLogger("streamrec").warning(
                    "the variables' names are not known: %s", printable(str(error))
                )
                return {}
        return self._variables

    def _find(self, name: str | bytes) -> StoredTensor:
        return self._catalog.find(_as_text(name))


def _as_text(name: str | bytes) -> str:
    if not isinstance(name, str | bytes):
        raise TypeError(f"a tensor's name is a str or bytes, not {type(name).__name__}")
    return name.decode(errors="surrogateescape") if isinstance(name, bytes) else name
