"""Which variable each tensor holds: its name in the program, and whether it is an optimizer's state.

An object checkpoint keys each variable by the shortest path to it from the saved object. That path can
mislead: the weights of a compiled Keras 3 model are nearest through `optimizer/_trainable_variables`. The
object graph, which is stored as one of the tensors, has every path and the variables' own names.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from streamrec import _proto
from streamrec._errors import CorruptError
from streamrec.checkpoint._catalog import Catalog, naming, parse

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_TRAINED = "_trainable_variables"  # The child of a Keras 3 optimizer that lists the model's weights.
# The graph records no classes. An optimizer has slots, or all the children of one of Keras's generations.
_OPTIMIZER_CHILDREN = (
    {"_variables", "_iterations"},
    {"_variables", "_trainable_variables_indices"},
    {"iter", "learning_rate", "decay"},
)
# Without a graph there are only the names that TensorFlow 1's optimizers, and BERT's, give their state.
_SLOT = re.compile(
    r"(.+)/(?:Adadelta|Adagrad(?:DA)?|Adam|AdamW|Ftrl|Momentum|ProximalAdagrad|RMSProp|adam_[mv])(?:_\d+)?"
)
_ADAM_POWER = re.compile(r"(?:.*/)?beta[12]_power(?:_\d+)?")


class Variable(NamedTuple):
    name: str
    is_optimizer_state: bool = False


def read_variables(catalog: Catalog) -> dict[str, Variable]:
    """Describe each tensor, by its key. No two get the same name. It blocks, to read the object graph."""
    if OBJECT_GRAPH not in catalog.tensors:
        return {key: Variable(key, _is_named_as_state(key, catalog)) for key in catalog.tensors}
    nodes = _read_graph(catalog)
    state = _optimizer_state(nodes)
    found = {key: Variable(key) for key in catalog.tensors}
    for number, node in enumerate(nodes):
        for saved in node.attributes:
            if (key := saved.checkpoint_key) in found:
                found[key] = Variable(saved.full_name or key.removesuffix(_VALUE_SUFFIX), number in state)
    # Names need not differ: every unnamed variable is "Variable". Paths nearly always do, and keys always.
    for suffix in _VALUE_SUFFIX, "", "":
        uses = Counter(variable.name for variable in found.values())
        for key, variable in found.items():
            if uses[variable.name] > 1:
                found[key] = variable._replace(name=key.removesuffix(suffix))
    return found


def _is_named_as_state(key: str, catalog: Catalog) -> bool:
    slot = _SLOT.fullmatch(key)
    return bool((slot and slot[1] in catalog.tensors) or _ADAM_POWER.fullmatch(key))


def _read_graph(catalog: Catalog) -> Any:
    tensor = catalog.tensors[OBJECT_GRAPH]
    stored = catalog.load(tensor).run()
    with naming(OBJECT_GRAPH, catalog.path):
        if tensor.shape or not tensor.kind.is_string:
            raise CorruptError("the object graph is not one string")
        nodes = parse(_proto.TrackableObjectGraph, stored.item(), "the object graph").nodes
        if not nodes or not all(0 <= child.node_id < len(nodes) for node in nodes for child in node.children):
            raise CorruptError("the object graph lacks nodes that it refers to")
    return nodes


def _optimizer_state(nodes: Any) -> set[int]:
    """The nodes that only optimizers hold. Where there is doubt, a variable counts as a weight."""
    children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
    optimizers = {
        number
        for number, node in enumerate(nodes)
        if node.slot_variables or any(names <= children[number].keys() for names in _OPTIMIZER_CHILDREN)
    }

    def children_of(numbers: Iterable[int]) -> set[int]:
        return {child for number in numbers for child in children[number].values()}

    weights: set[int] = set()
    reached = {0, *(children[number].get(_TRAINED, 0) for number in optimizers)}
    while reached := reached - weights - optimizers:
        weights |= reached
        reached = children_of(reached)
    own = children_of(optimizers)  # Variables, and lists of them.
    slots = {slot.slot_variable_node_id for node in nodes for slot in node.slot_variables}
    return (own | children_of(own)) - weights | slots
