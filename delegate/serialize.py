"""From a rewritten graph to the records and weights of a program."""

from typing import Any

import numpy as np
import torch
from torch import fx

from vkdelegate import tensors
from vkdelegate.partitioner import Recorder, judge, tag_partitions
from vkdelegate.partitioner.records import named_arguments, type_name
from vkdelegate.partitioner.sizes import Sizes
from vkdelegate.partitioner.steps import make_steps
from vkdelegate.partitioner.torch_private import pytree
from vkdelegate.passes.model import Model, match
from vkdelegate.runtime.file import STORABLE_DTYPES, Saved
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.schema import Argument, ProgramRecord
from vkdelegate.shaders.errors import Error
from vkdelegate.trees import tree_of

aten = torch.ops.aten
_ROW_WRITES = (aten.index_copy.default, aten.index_put.default)
_WEIGHT_USERS = ("linear", "conv", "mm", "bmm", "addmm", "matmul", "embedding")


def _is_matrix_weight(node: fx.Node) -> bool:
    """Whether only products and lookups on the device read the tensor, perhaps transposed."""

    def reads_as_weight(user: fx.Node) -> bool:
        name = str(user.target).removeprefix("aten.")
        if name == "permute.default":
            return _is_matrix_weight(user)
        is_bias = name.startswith("addmm") and named_arguments(user)["self"] is node
        return "delegation_tag" in user.meta and name.startswith(_WEIGHT_USERS) and not is_bias

    return all(map(reads_as_weight, node.users))


def _is_attention_cache(node: fx.Node) -> bool:
    """Whether rows are only written into the state, and only attention reads them, as keys or values."""
    if (
        len(node.users) != 1
        or (written := next(iter(node.users))).target not in _ROW_WRITES
        or named_arguments(written).get("accumulate")
    ):
        return False
    results = [user for user in written.users if user.op != "output"]
    is_returned = pytree.tree_leaves(written.graph.output_node().args).count(written) > 1
    return (
        bool(results)
        and not is_returned
        and all(
            match(user, aten.scaled_dot_product_attention.default).get("query") not in (None, written)
            for user in results
        )
    )


def _stored(model: Model, node: fx.Node) -> Array:
    """A copy, so that the program does not change when the caller's model does."""
    tensor = model.tensors[node]
    if (kind := type_name(tensor.dtype, tensor.layout)) not in STORABLE_DTYPES.values():
        raise Error(f"{node.meta.get('weight_name', node.name)} is {kind}, which a program cannot hold as a weight.")
    may_narrow = model.precision == "fp16" and tensor.dtype == torch.float32 and tensor.dim() > 1
    if (
        may_narrow
        and (_is_attention_cache if node in model.mutated else _is_matrix_weight)(node)
        and (half := tensor.half()).isfinite().all()
    ):
        return np.asarray(tensors.to_array(half), order="C")
    return np.array(tensors.to_array(tensor), order="C")


def serialize(model: Model) -> Saved:
    recorder = Recorder(Sizes([node.meta.get("val") for node in model.inputs], model.ranges))
    runs = tag_partitions(judge(model.graph, recorder, model.precision))

    def value_id(node: Any) -> int:
        return recorder.results(node)[0]

    def input_argument(node: fx.Node) -> Argument:
        example = node.meta.get("val")
        return recorder.argument(node if isinstance(example, torch.Tensor | torch.SymInt) else example)

    produced: Any = model.graph.output_node().args[0]
    result_count = len(produced) - len(model.mutated)
    outputs = [recorder.argument(value) for value in produced[:result_count]]
    updates = [
        (value_id(target), value_id(new)) for target, new in zip(model.mutated, produced[result_count:], strict=True)
    ]
    names = {node: node.meta.get("weight_name", f".{node.name}") for node in model.tensors}
    weights = {value_id(node): name for node, name in names.items()}
    steps, updates = make_steps(runs, weights, outputs, updates)
    record = ProgramRecord(
        precision="fp16" if model.precision == "fp16" else "fp32",
        symbols=recorder.sizes.symbols,
        values=recorder.values,
        weights=weights,
        steps=steps,
        input_names=[node.name for node in model.inputs],
        inputs=[input_argument(node) for node in model.inputs],
        outputs=outputs,
        input_tree=tree_of(model.input_spec),
        output_tree=tree_of(model.output_spec),
        updates=updates,
        conditions=recorder.conditions + list(recorder.sizes.violations(model.guards)),
    )
    return Saved(record, {name: _stored(model, node) for node, name in names.items()})
