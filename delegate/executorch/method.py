"""Replays one method of a `.pte` in PyTorch: its kernel calls, and its calls to delegates."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from vkdelegate.executorch.backend import VkdelegateBackend
from vkdelegate.executorch.calls import call, tensor_from
from vkdelegate.executorch.own_delegate import OwnDelegate
from vkdelegate.executorch.vulkan_chain import VulkanChain
from vkdelegate.interpreter import find_operator
from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.partitioner.torch_private import schema_of
from vkdelegate.passes import Model, register_pass
from vkdelegate.shaders.errors import UnsupportedError


def _functional(name: str, overload: str) -> tuple[Any, list[str], int]:
    """For a kernel with `out` arguments: the functional operator, its inputs' names, and the number of `out`s."""
    packet = attrgetter(name.replace("::", "."))(torch.ops)
    arguments = schema_of(getattr(packet, overload or "default")).arguments
    inputs = {argument.name: str(argument.type) for argument in arguments if not argument.is_out}
    for candidate in sorted(packet.overloads(), key=lambda each: len(schema_of(getattr(packet, each)).arguments)):
        offered = schema_of(getattr(packet, candidate)).arguments
        required = {argument.name for argument in offered if not argument.has_default_value()}
        if (
            not any(argument.is_out for argument in offered)
            and inputs.items() <= {each.name: str(each.type) for each in offered}.items()
            and required <= inputs.keys()
        ):
            return find_operator(f"{name.replace('::', '.')}.{candidate}"), list(inputs), len(arguments) - len(inputs)
    raise UnsupportedError(f"The file uses {name}.{overload}, which vkdelegate cannot translate.")


class _Undelegated(torch.nn.Module):
    """Its place in the module stack marks the nodes that stay on the host."""

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


@register_pass("keep_undelegated_on_host")
def _keep_undelegated_on_host(model: Model) -> None:
    for node in model.graph.nodes:
        if any(
            str(kind).endswith(_Undelegated.__name__) for _, kind in (node.meta.get("nn_module_stack") or {}).values()
        ):
            node.meta[KEEP_ON_HOST] = "the .pte file does not delegate it"


class Method(torch.nn.Module):
    """One execution plan. It is called with its weights, then its inputs."""

    def __init__(self, pte: Any) -> None:
        super().__init__()
        program, stored = pte.program, pte.named_data
        self.plan = plan = next(
            (plan for plan in program.execution_plan if plan.name == "forward"), program.execution_plan[0]
        )
        self.entries = [entry.val for entry in plan.values]
        self.instructions = [instruction.instr_args for chain in plan.chains for instruction in chain.instructions]
        self.views: dict[int, int] = {}
        self.undelegated = _Undelegated()
        named_data = (
            {key: stored.buffers[entry.buffer_index] for key, entry in stored.pte_data.items()} if stored else {}
        )
        self.delegates: list[OwnDelegate | VulkanChain] = []
        for delegate in plan.delegates:
            blob = bytes(program.backend_delegate_data[delegate.processed.index].data)
            if delegate.id not in (VkdelegateBackend.__name__, "VulkanBackend"):
                raise UnsupportedError(f"The file has a delegate for {delegate.id}, which vkdelegate cannot run.")
            self.delegates.append(
                VulkanChain(blob, named_data) if delegate.id == "VulkanBackend" else OwnDelegate(blob)
            )
        # Keys are the delegate's number, or None for the plan itself, and the value's.
        self.weights: dict[tuple[int | None, int], torch.Tensor] = {
            (owner, key): weight
            for owner, delegate in enumerate(self.delegates)
            for key, weight in delegate.weights.items()
        }
        self.weights |= {(None, key): self._initial(pte, self.entries[key]) for key in self._read_before_written()}

    def _tensors_in(self, number: int) -> list[int]:
        entry = self.entries[number]
        if isinstance(entry, schema.TensorList | schema.OptionalTensorList):
            return [item for item in entry.items if item >= 0]
        return [number] if isinstance(entry, schema.Tensor) else []

    def _split(self, instruction: Any) -> tuple[list[int], list[int]]:
        """The values that an instruction reads, and those that it writes."""
        if isinstance(instruction, schema.DelegateCall):
            count = self.delegates[instruction.delegate_index].input_count
            return instruction.args[:count], instruction.args[count:]
        if not isinstance(instruction, schema.KernelCall):
            raise UnsupportedError("The file has control flow, which vkdelegate cannot translate.")
        kernel = self.plan.operators[instruction.op_index]
        if kernel.name.startswith("executorch_prim::") or kernel.name == "aten::copy_":
            return instruction.args[:-1], instruction.args[-1:]
        _, names, outs = _functional(kernel.name, kernel.overload)
        return instruction.args[: len(names)], instruction.args[len(names) : len(names) + max(1, outs)]

    def _read_before_written(self) -> list[int]:
        """Constants and state.

        The other tensors that nothing writes are views, which have their base's place in memory.
        """
        known, found, occupants = set[int](), [], dict[tuple[int, int], int]()

        def place(tensor: int) -> Any:
            allocation = self.entries[tensor].allocation_info
            return allocation and (allocation.memory_id, allocation.memory_offset)

        steps = [([], self.plan.inputs), *map(self._split, self.instructions), (self.plan.outputs, [])]
        for reads, writes in steps:
            for tensor in (tensor for number in reads for tensor in self._tensors_in(number) if tensor not in known):
                known.add(tensor)
                if place(tensor) and occupants.setdefault(place(tensor), tensor) != tensor:
                    self.views[tensor] = occupants[place(tensor)]
                else:
                    found.append(tensor)
            for tensor in (tensor for number in writes for tensor in self._tensors_in(number)):
                known.add(tensor)
                occupants[place(tensor)] = tensor
        copies = (
            each
            for each in self.instructions
            if isinstance(each, schema.KernelCall) and self.plan.operators[each.op_index].name == "aten::copy_"
        )
        updated = {instruction.args[0] for instruction in copies}
        if any(
            0 not in self.entries[tensor].sizes
            and tensor not in updated
            and (place(tensor) or not self.entries[tensor].data_buffer_idx)
            for tensor in found
        ):
            raise UnsupportedError(
                "The file reads memory that vkdelegate cannot trace to a weight, an input or a result."
            )
        return found

    @staticmethod
    def _initial(pte: Any, entry: Any) -> torch.Tensor:
        dtype, order = get_scalar_type(entry.scalar_type), list(entry.dim_order)
        if entry.extra_tensor_info and entry.extra_tensor_info.location == schema.TensorDataLocation.EXTERNAL:
            raise UnsupportedError("The file keeps its weights in a separate .ptd file, which vkdelegate cannot read.")
        if not entry.data_buffer_idx:
            return torch.zeros(list(entry.sizes), dtype=dtype)
        data = (pte.mutable_data if entry.allocation_info else pte.program.constant_buffer)[
            entry.data_buffer_idx
        ].storage
        return tensor_from(data, [entry.sizes[axis] for axis in order], dtype).permute(
            [order.index(axis) for axis in range(len(order))]
        )

    def example(self, number: int) -> tuple[Any, Any]:
        """An input at its largest size, and its entry of `dynamic_shapes`."""
        entry = self.entries[number]
        if not isinstance(entry, schema.Tensor):
            return self._read(number, {}), None
        is_dynamic = entry.shape_dynamism != schema.TensorShapeDynamism.STATIC
        axes = {axis: torch.export.Dim.AUTO for axis, size in enumerate(entry.sizes) if is_dynamic and size > 1}
        return torch.empty(list(entry.sizes), dtype=get_scalar_type(entry.scalar_type)), axes

    def _read(self, number: int, values: Mapping[int, Any]) -> Any:
        if number < 0 or number in values:
            return values.get(number)
        entry = self.entries[number]
        if number in self.views:
            return self.undelegated(torch.reshape, self._read(self.views[number], values), list(entry.sizes))
        if isinstance(entry, schema.IntList | schema.TensorList | schema.OptionalTensorList):
            return [self._read(item, values) for item in entry.items]
        return float(entry.double_val) if isinstance(entry, schema.Double) else next(iter(vars(entry).values()), None)

    def _kernel(self, kernel: Any, inputs: list[Any], dtypes: list[Any]) -> list[Any]:
        name = kernel.name.partition("::")[2]
        if kernel.name == "aten::copy_":
            return [inputs[0].copy_(inputs[1])]
        if kernel.name.startswith("executorch_prim::"):
            return [
                self.undelegated(torch.reshape, *inputs)
                if name == "et_view"
                else find_operator(f"python.{name}")(*inputs)
            ]
        operator, names, _ = _functional(kernel.name, kernel.overload)
        return list(self.undelegated(call, operator, dict(zip(names, inputs, strict=True)), dtypes))

    def forward(self, *given: Any) -> list[Any]:
        weights: dict[int | None, dict[int, Any]] = {owner: {} for owner in (None, *range(len(self.delegates)))}
        for (owner, key), weight in zip(self.weights, given, strict=False):
            weights[owner][key] = weight
        values = weights[None] | dict(zip(self.plan.inputs, given[len(self.weights) :], strict=True))
        for instruction in self.instructions:
            reads, writes = self._split(instruction)
            inputs = [self._read(number, values) for number in reads]
            targets = [target for number in writes for target in self._tensors_in(number) or [number]]
            dtypes = [
                get_scalar_type(entry.scalar_type) if isinstance(entry := self.entries[target], schema.Tensor) else None
                for target in targets
            ]
            if isinstance(instruction, schema.DelegateCall):
                results = self.delegates[instruction.delegate_index](weights[instruction.delegate_index], inputs)
                if len(results) != len(targets):
                    raise UnsupportedError(
                        "The file's Vulkan delegate mutates a buffer, and the format does not say which."
                    )
                results = [
                    result.to(dtype) if dtype and result.dtype != dtype else result
                    for result, dtype in zip(results, dtypes, strict=True)
                ]
            else:
                results = self._kernel(self.plan.operators[instruction.op_index], inputs, dtypes)
            values.update(zip(targets, results, strict=True))
        return [self._read(number, values) for number in self.plan.outputs]
