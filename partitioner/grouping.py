"""Groups delegated nodes into as few partitions as their dependencies allow, in one pass over the graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch import fx

from vkdelegate.partitioner.records import is_unpacking
from vkdelegate.runtime.schema import Node, node_inputs


def group(records: Iterable[Node], is_ordered: Callable[[Node], bool] = lambda _: True) -> list[list[Node]]:
    """The records in runs that alternate between host and device. Host nodes that are `is_ordered` keep their order.

    A node joins the earliest run of its kind that follows all its inputs. Edges only go forward, so there is no cycle,
    and the number of partitions is that of the path with the most crossings, which no grouping can beat.
    """
    made_in: dict[int, int] = {}
    runs: dict[int, list[Node]] = defaultdict(list)
    last_ordered = 0
    for record in records:
        on_device = not record.reason
        run = max((made_in.get(value, 0) for value in node_inputs(record)), default=0)
        if not on_device and is_ordered(record):
            run = last_ordered = max(run, last_ordered)
        run += run % 2 != on_device
        made_in.update(dict.fromkeys(record.results, run))
        runs[run].append(record)
    return [runs[run] for run in sorted(runs)]


def _has_effects(node: fx.Node) -> bool:
    """Random operators share one generator, and an unknown operator may have any effect."""
    return getattr(node.target, "namespace", "aten") != "aten" or torch.Tag.nondeterministic_seeded in getattr(
        node.target, "tags", ()
    )


def tag_partitions(records: dict[fx.Node, Node]) -> list[list[Node]]:
    """Group the records, and give each delegated node a `delegation_tag` that names its partition."""
    nodes = {id(record): node for node, record in records.items()}
    runs = group(records.values(), lambda record: _has_effects(nodes[id(record)]))
    for number, run in enumerate(run for run in runs if not run[0].reason):
        for node in (nodes[id(record)] for record in run):
            for tagged in (node, *filter(is_unpacking, node.users)):
                tagged.meta["delegation_tag"] = f"vulkan_{number}"
    return runs
