"""`verify`: compare with eager PyTorch, and find where a difference begins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from vkdelegate.inputs import given_or_made_up
from vkdelegate.lowering import lower, prepare
from vkdelegate.partitioner.records import is_unpacking, operator_name, source_line
from vkdelegate.partitioner.torch_private import pytree
from vkdelegate.passes.model import Model
from vkdelegate.program import Program
from vkdelegate.serialize import serialize
from vkdelegate.shaders.errors import InputError

TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
_NARROW_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclass(frozen=True)
class Divergence:
    node: str
    operator: str
    source: str
    error: float


@dataclass(frozen=True)
class Verification:
    error: float  # the largest difference in any output, as a share of that output's largest value
    tolerance: float
    first_divergence: Divergence | None = None

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = (
            f"{'Matches' if self.ok else 'Differs from'} eager: "
            f"the error is {self.error:.2g}, and the tolerance {self.tolerance:g}."
        )
        if first := self.first_divergence:
            return (
                f"{verdict}\nThe first node to diverge is {first.node} ({first.operator}), "
                f"by {first.error:.2g}:\n  {first.source}"
            )
        return (
            verdict
            if self.ok
            else f"{verdict}\nNo node diverges when each result is stored, so a rewrite or a fusion is the cause."
        )


def _error(result: Any, expected: Any) -> float:
    if not isinstance(expected, torch.Tensor):
        return 0.0 if result == expected else math.inf
    if result.shape != expected.shape:
        return math.inf
    differs = (result != expected) & ~(result.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not (expected.is_floating_point() or expected.is_complex()):
        return math.inf
    worst = (result - expected)[differs].abs().double().nan_to_num(math.inf, math.inf).max()
    return float(worst / expected.abs().nan_to_num(0, 0, 0).max())


def _eager_values(model: Model, leaves: Sequence[Any]) -> dict[fx.Node, Any]:
    given = {**model.tensors, **dict(zip(model.inputs, leaves, strict=True))}
    interpreter = fx.Interpreter(model.module, garbage_collect_values=False)
    placeholders = {node: given.get(node) for node in model.graph.find_nodes(op="placeholder")}
    torch.manual_seed(0)
    interpreter.run(initial_env=placeholders, enable_io_processing=False)
    return interpreter.env


def verify(
    exported: ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: int | str | None = None,
    tolerance: float | None = None,
    **options: Any,
) -> Verification:
    """Lower with `options` and compare one call with eager's.

    Inputs default to the export's examples, else are made up.
    """
    run = lower(exported, **options).module(device)
    record = run.session.saved.record
    if args is None and kwargs is None and exported.example_inputs:
        args, kwargs = exported.example_inputs
    args, kwargs = given_or_made_up(record, args, kwargs)
    leaves = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, run.session.leaves(args, kwargs))
    model, passes = prepare(exported, **{name: value for name, value in options.items() if name != "strict"})
    output = model.graph.output_node()
    produced: Any = output.args[0]

    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        call_args, call_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        results = pytree.tree_leaves(run(*call_args, **call_kwargs))
        try:
            eager = _eager_values(model, leaves)
        except (IndexError, RuntimeError) as error:
            raise InputError(f"Eager PyTorch refuses these inputs: {str(error).splitlines()[0]}") from error
        expected = eager[output][: len(results)]
        narrow = [
            _NARROW_TOLERANCE.get(value.dtype, 0.0) for value in eager.values() if isinstance(value, torch.Tensor)
        ]
        tolerance = max(TOLERANCE[record.precision], *narrow, 0) if tolerance is None else tolerance
        verdict = Verification(max(map(_error, results, expected), default=0.0), tolerance)
        if verdict.ok:
            return verdict

        # Lower again with every node as a result.
        nodes = [
            node for node, value in eager.items() if node.op == "call_function" and isinstance(value, torch.Tensor)
        ]
        origins = [node.all_input_nodes[0] if is_unpacking(node) else node for node in nodes]
        names = [(origin.name, operator_name(origin), source_line(origin)) for origin in origins]
        output.args = ((*nodes, *produced[len(results) :]),)
        model.output_spec = pytree.tree_structure(tuple(nodes))
        passes(model)
        torch.manual_seed(0)
        call_args, call_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        errors = map(_error, Program(serialize(model)).module(device)(*call_args, **call_kwargs), map(eager.get, nodes))
        first = next(
            (Divergence(*name, error) for name, error in zip(names, errors, strict=True) if error > tolerance), None
        )
    return Verification(verdict.error, tolerance, first)
