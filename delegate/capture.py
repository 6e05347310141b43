"""From an ExportedProgram to the functional graph that passes work on."""

import warnings
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from vkdelegate.decompositions import decompositions
from vkdelegate.partitioner import Blocklist
from vkdelegate.partitioner.torch_private import input_guards, with_graph, without_effect_tokens
from vkdelegate.passes.model import Model
from vkdelegate.shaders.errors import Error


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return (id(tensor),)
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


def _with_aliases_as_buffers(exported: ExportedProgram) -> ExportedProgram:
    """Export lifts a tensor that is both a buffer and a plain attribute as a constant, which may not be mutated."""
    tensors = {**exported.state_dict, **exported.constants}
    specs = exported.graph_signature.input_specs
    buffers = {
        _identity(tensors[spec.target]): spec.arg.name
        for spec in specs
        if spec.kind is InputKind.BUFFER and spec.target
    }
    aliases = {
        spec.target: (spec.arg.name, buffers[key])
        for spec in specs
        if spec.kind is InputKind.CONSTANT_TENSOR
        and spec.target
        and (key := _identity(tensors[spec.target])) in buffers
    }
    if not aliases:
        return exported
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(exported.graph, copies)
    graph.node_copy(exported.graph.output_node(), copies.__getitem__)
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    for alias, buffer in aliases.values():
        placeholders[alias].replace_all_uses_with(placeholders[buffer])
    # Tracing would still see the unused constants share the buffers' memory.
    return with_graph(
        exported, graph, exported.constants | {target: torch.empty_like(tensors[target]) for target in aliases}
    )


def capture(exported: ExportedProgram, blocklist: Blocklist, precision: str) -> Model:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch's own use of its deprecated pytree classes
        warnings.filterwarnings("ignore", "A model attribute .* requires gradient")  # nothing here does
        functional = _with_aliases_as_buffers(exported).run_decompositions(decompositions(exported, blocklist))
        functional = without_effect_tokens(functional)
    graph, signature = functional.graph, functional.graph_signature
    tensors = {**functional.state_dict, **functional.constants}
    model = Model(functional.graph_module, precision, functional.range_constraints, functional.call_spec)
    model.guards = input_guards(exported)

    by_target: dict[str | None, fx.Node] = {}
    distinct: dict[tuple[Any, ...], fx.Node] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            model.inputs.append(node)
        elif spec.target and isinstance(tensor := tensors[spec.target], torch.Tensor):
            # Tied weights become one.
            first = by_target[spec.target] = distinct.setdefault(_identity(tensor) if tensor.numel() else (node,), node)
            node.replace_all_uses_with(first)
            if first is node:
                if tensor.is_meta:
                    raise Error(f"{spec.target} is on the meta device, so it has no values to lower.")
                model.tensors[node], node.meta["weight_name"] = tensor.detach().cpu(), spec.target
        else:
            raise Error(f"The input {spec.arg.name} is a {spec.kind.name}, which cannot be saved in a program.")

    results, updates, user_inputs = [], [], {node.name: node for node in model.inputs}
    for value, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            model.mutated.append(
                user_inputs[str(spec.target)] if spec.kind is OutputKind.USER_INPUT_MUTATION else by_target[spec.target]
            )
            updates.append(value)
        else:
            raise Error(f"The program has an output of kind {spec.kind.name}. Only inference programs can be lowered.")
    graph.output_node().args = ((*results, *updates),)

    blocklist.mark(graph)
    blocklist.check_matched(exported.graph)
    return model
