"""Orders a graph's kernels into levels. A barrier goes between levels, and kernels within one are independent."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph import index
from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.fusion import Fusion
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.kernels.choice import Choice, choose
from vkdelegate.runtime.kernels.kernel import Job, Kernel
from vkdelegate.runtime.kernels.storage import Storage, Storages


@dataclass(frozen=True)
class Schedule:
    graph: ComputeGraph
    storages: Storages
    levels: list[list[Choice]]

    def kernels(self) -> list[Kernel]:
        return [kernel for level in self.levels for choice in level for kernel in choice.kernels.values()]

    def replacing(self, choices: dict[Value, Choice]) -> "Schedule":
        """`choices` are by form."""
        return dataclasses.replace(
            self, levels=[[choices.get(old.job.form, old) for old in level] for level in self.levels]
        )


def schedule(graph: ComputeGraph, device: Capabilities, *, prologues: bool = True) -> Schedule:
    """Each kernel runs as late as it can, which keeps its result alive for the shortest time."""
    fusion = Fusion(graph)
    storages = Storages(fusion)
    # Levels count from the end here. These hold the earliest kernel so far that touches, or writes, each storage.
    touched: dict[Storage, int] = defaultdict(lambda: -1)
    written: dict[Storage, int] = defaultdict(lambda: -1)
    levels: dict[int, list[Choice]] = defaultdict(list)
    for result, form in fusion.kernels():
        if not storages.is_needed(result):
            continue
        choice = choose(Job(form, result, storages, device), prologues=prologues)
        used = {storage for kernel in choice.kernels.values() for storage in kernel.pointers} - {storages.error}
        writes = {storage for kernel in choice.kernels.values() for storage in kernel.written}
        level = 1 + max(((touched if storage in writes else written)[storage] for storage in used), default=-1)
        for storage in used:
            touched[storage] = max(touched[storage], level)
        written.update(dict.fromkeys(writes, level))
        levels[level].append(choice)
    index.forget()
    return Schedule(graph, storages, [levels[level][::-1] for level in sorted(levels, reverse=True)])
