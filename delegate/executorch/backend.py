"""Lets ExecuTorch hand its subgraphs to this package. Each becomes a `.vkd` image inside the `.pte`."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkdelegate.decompositions import has_decomposition
from vkdelegate.lowering import lower
from vkdelegate.partitioner import Recorder, judge, tag_partitions
from vkdelegate.partitioner.records import named_arguments, torch_name
from vkdelegate.partitioner.sizes import Sizes
from vkdelegate.program import refuse_unknown
from vkdelegate.retrace import dynamic_axes, retrace
from vkdelegate.runtime.graph.dtypes import DEVICE_DTYPES, FLOATS
from vkdelegate.runtime.schema import node_inputs

aten = torch.ops.aten
_KEPT_WHOLE = (aten.linear.default, aten.scaled_dot_product_attention.default, aten.rms_norm.default)
_LAYOUT_COPIES = {
    "_clone_dim_order": aten.clone.default,
    "_to_dim_order_copy": aten._to_copy.default,
    "_empty_dim_order": aten.empty.memory_format,
}


def _unwrapped(target: Any) -> Any:
    return target._op if isinstance(target, EdgeOpOverload) else target


def to_aten(target: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """An edge operator as the aten one with the same values. Memory order is the runtime's business."""
    target = _unwrapped(target)
    if getattr(target, "namespace", None) != "dim_order_ops":
        return target, dict(kwargs)
    return _LAYOUT_COPIES[target.__name__.partition(".")[0]], {name: kwargs[name] for name in kwargs.keys() & {"dtype"}}


def _in_aten(graph: fx.Graph, module: fx.GraphModule) -> tuple[fx.GraphModule, dict[fx.Node, fx.Node]]:
    copy, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    copy.output(copy.graph_copy(graph, copies))
    for node in copy.nodes:
        if node.op == "call_function":
            node.target, node.kwargs = to_aten(node.target, node.kwargs)
            node.meta.pop("delegation_tag", None)
    return fx.GraphModule(module, copy), copies


class VkdelegateBackend(BackendDetails):  # type: ignore[misc]
    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[CompileSpec]) -> PreprocessResult:
        module, _ = _in_aten(edge_program.graph, edge_program.graph_module)
        tensors, specs = {**edge_program.state_dict, **edge_program.constants}, edge_program.graph_signature.input_specs
        weights = {
            at: tensors[spec.target]
            for at, spec in enumerate(specs)
            if spec.kind is not InputKind.USER_INPUT and spec.target
        }
        fakes = [
            node.meta["val"] for at, node in enumerate(module.graph.find_nodes(op="placeholder")) if at not in weights
        ]

        def example(size: int | torch.SymInt) -> int:
            return size if isinstance(size, int) else size.node.hint or 2

        inputs = [
            torch.zeros(list(map(example, fake.shape)), dtype=fake.dtype)
            if isinstance(fake, torch.Tensor)
            else example(fake)
            for fake in fakes
        ]
        options = {spec.key: json.loads(spec.value) for spec in compile_specs}
        with tempfile.TemporaryDirectory() as folder:
            lower(retrace(module, weights, inputs, list(map(dynamic_axes, fakes))), **options).save(
                path := Path(folder, "partition.vkd")
            )
            return PreprocessResult(processed_bytes=path.read_bytes())


def _operator_names(entries: Iterable[Any] | None) -> set[str] | None:
    return None if entries is None else {str(_unwrapped(entry)).replace("::", ".") for entry in entries}


class VulkanPartitioner(Partitioner):  # type: ignore[misc]
    """Takes the arguments of ExecuTorch's own. `compile_options` has `precision` and `quantize`, or `force_fp16`.

    The module lists hold paths or class names.
    """

    def __init__(
        self,
        compile_options: Mapping[str, Any] | None = None,
        operator_blocklist: Iterable[Any] | None = None,
        operator_allowlist: Iterable[Any] | None = None,
        nn_module_blocklist: Iterable[str] | None = None,
        nn_module_allowlist: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        given = dict(compile_options or {})
        options = {
            "precision": given.pop("precision", "fp16" if given.pop("force_fp16", False) else "fp32"),
            "quantize": given.pop("quantize", None),
        }
        refuse_unknown("VulkanPartitioner", given, "precision, quantize and force_fp16")
        self._delegation = DelegationSpec(
            VkdelegateBackend.__name__,
            [CompileSpec(name, json.dumps(value).encode()) for name, value in options.items()],
        )
        self._lists = [
            (_operator_names(operator_blocklist) or set(), _operator_names(operator_allowlist)),
            (set(nn_module_blocklist or ()), None if nn_module_allowlist is None else set(nn_module_allowlist)),
        ]

    def _is_listed_out(self, node: fx.Node) -> bool:
        name = str(_unwrapped(node.target))
        stack = (node.meta.get("nn_module_stack") or {}).values()
        modules = {text for path, kind in stack for text in (path, str(kind), str(kind).rpartition(".")[2])}
        return any(
            bool(names & blocked) or (allowed is not None and not names & allowed)
            for names, (blocked, allowed) in zip(({name, name.rpartition(".")[0]}, modules), self._lists, strict=True)
        )

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[Any], Callable[[fx.Node], bool]]:
        # ExecuTorch traces attention that is kept whole with other strides than export did, which can make a view
        # illegal.
        for node in ep.graph.find_nodes(op="call_function", target=aten.view.default):
            node.target = aten.reshape.default
        ep.graph_module.recompile()

        # ExecuTorch has no kernels of its own for these, so they stay whole only where they are sure to be delegated.
        def is_delegated(node: fx.Node) -> bool:
            is_random = node.target is aten.scaled_dot_product_attention.default and named_arguments(node)["dropout_p"]
            return (
                torch_name(getattr(node.meta.get("val"), "dtype", None)) in FLOATS
                and not is_random
                and not self._is_listed_out(node)
            )

        return list(_KEPT_WHOLE), is_delegated

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        module, copies = _in_aten(exported_program.graph, exported_program.graph_module)
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        recorder = Recorder(Sizes(examples, exported_program.range_constraints))
        records = judge(module.graph, recorder, "fp32")
        for original, node in copies.items():
            if record := records.get(node):
                values = [recorder.values[value] for value in (*node_inputs(record), *record.results)]
                if has_decomposition(node.target) and all(
                    value.dtype in DEVICE_DTYPES and value.shape is not None for value in values
                ):
                    record.reason = ""
                if self._is_listed_out(original):
                    record.reason = "it is listed out"
        tag_partitions(records)

        tags = set()
        for original, node in copies.items():
            # A size that is read from a partition's tensor must be read inside it, or the partition would feed itself.
            inherited = (
                [source.meta.get("delegation_tag") for source in node.all_input_nodes]
                if node not in records and node.op == "call_function"
                else []
            )
            if tag := node.meta.get("delegation_tag") or max(
                filter(None, inherited), key=lambda tag: (len(tag), tag), default=None
            ):
                original.meta["delegation_tag"] = node.meta["delegation_tag"] = tag
                tags.add(tag)
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, dict.fromkeys(tags, self._delegation))
