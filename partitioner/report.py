"""What runs where, and why not."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.runtime.schema import Node, Partition, ProgramRecord


@dataclass(frozen=True)
class Fallback:
    node: str
    operator: str
    reason: str
    source: str  # the model's line


@dataclass(frozen=True)
class Report:
    partitions: int
    delegated: int
    fallbacks: list[Fallback]

    @staticmethod
    def of(record: ProgramRecord, refused: Sequence[tuple[Partition, str]] = ()) -> "Report":
        """`refused` has the partitions that one device cannot run."""
        reasons = {id(partition): reason for partition, reason in refused}
        kept = [step for step in record.steps if isinstance(step, Partition) and id(step) not in reasons]
        on_host = [(step, step.reason) for step in record.steps if isinstance(step, Node)]
        on_host += [(node, reason) for partition, reason in refused for node in partition.nodes]
        fallbacks = [Fallback(node.name, node.operator, reason, node.source) for node, reason in on_host]
        return Report(len(kept), sum(len(partition.nodes) for partition in kept), fallbacks)

    def __str__(self) -> str:
        partitions = f"{self.partitions} partition{'s' * (self.partitions != 1)}"
        lines = [f"{self.delegated} operators on Vulkan in {partitions}, {len(self.fallbacks)} in PyTorch"]
        alike: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for fallback in self.fallbacks:
            alike[fallback.operator, fallback.reason, fallback.source].append(fallback.node)
        for (operator, reason, source), (first, *others) in alike.items():
            lines.append(f"  {operator} ({first}{f' and {len(others)} more' if others else ''}): {reason}")
            lines += [f"    {source}"] if source else []
        return "\n".join(lines)
