"""What a program will do and hold, worked out for the least device that Vulkan allows."""

from dataclasses import dataclass

from vkdelegate.partitioner.report import Report
from vkdelegate.program import Program
from vkdelegate.runtime.build import build_graph
from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.file import malformed
from vkdelegate.runtime.graph.index import MAX_ELEMENTS
from vkdelegate.runtime.plan import Plan
from vkdelegate.runtime.schedule import schedule
from vkdelegate.runtime.schema import Partition, Ref, decode_size, decode_symbols


@dataclass(frozen=True)
class PartitionSummary:
    """At the sizes of the export's example."""

    operators: int
    dispatches: int
    weight_bytes: int
    state_bytes: int
    arena_bytes: int
    transfer_bytes: int


@dataclass(frozen=True)
class Inspection:
    precision: str
    inputs: dict[str, str]
    report: Report
    partitions: list[PartitionSummary]

    def __str__(self) -> str:
        lines = [
            f"Precision: {self.precision}",
            *(f"Input {name}: {kind}" for name, kind in self.inputs.items()),
            str(self.report),
        ]
        for number, each in enumerate(self.partitions):
            lines.append(
                f"Partition {number}: {each.operators} operators in {each.dispatches} dispatches; "
                f"MB of weights {each.weight_bytes / 1e6:,.2f}, "
                f"state {each.state_bytes / 1e6:,.2f}, intermediates {each.arena_bytes / 1e6:,.2f}, "
                f"inputs and outputs {each.transfer_bytes / 1e6:,.2f}"
            )
        return "\n".join(lines)


def inspect(program: Program) -> Inspection:
    record, summaries, inputs = program.saved.record, [], {}
    with malformed("The program"):
        symbols = decode_symbols(record.symbols)
        for name, argument in zip(record.input_names, record.inputs, strict=True):
            if isinstance(argument, Ref):
                value = record.values[argument.id]
                inputs[name] = (
                    f"{value.dtype} [{', '.join(str(decode_size(size, symbols)) for size in value.shape or ())}]"
                )
        for partition in (step for step in record.steps if isinstance(step, Partition)):
            scheduled = schedule(build_graph(program.saved, partition, symbols), Capabilities())
            plan = Plan(scheduled, {name: limits.hint for name, limits in record.symbols.items()}, 8 * MAX_ELEMENTS)
            residents = {
                storage.key: storage for kernel in scheduled.kernels() for storage in kernel.pointers if storage.key
            }.values()
            weights, state = (
                sum(each.held.nbytes for each in residents if each.role == role) for role in ("weight", "state")
            )
            arena, sent, fetched = (sum(plan.regions[role].blocks) for role in ("arena", "input", "output"))
            summaries.append(
                PartitionSummary(
                    len(partition.nodes), sum(map(len, plan.levels)), weights, state, arena, sent + fetched
                )
            )
    return Inspection(record.precision, inputs, program.report, summaries)
