"""Groups delegated nodes into as few partitions as their dependencies allow, in one pass over the graph."""

from collections import defaultdict

import torch
from torch import fx

from vkdelegate.partitioner.records import is_unpacking
from vkdelegate.runtime.schema import Node, node_inputs


def _is_ordered(node: fx.Node) -> bool:
    """Random operators share one generator, and an unknown operator may have any effect."""
    return getattr(node.target, "namespace", "aten") != "aten" or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def tag_partitions(records: dict[fx.Node, Node]) -> list[list[Node]]:
    """The records in runs that alternate between host and device. Delegated nodes get a `delegation_tag`.

    A node joins the earliest run of its kind that follows all its inputs. Edges only go forward, so there is no cycle,
    and the number of partitions is that of the path with the most crossings, which no grouping can beat.
    """
    made_in: dict[int, int] = {}
    runs: dict[int, list[Node]] = defaultdict(list)
    last_ordered = 0
    for node, record in records.items():
        on_device = not record.reason
        run = max((made_in.get(value, 0) for value in node_inputs(record)), default=0)
        if not on_device and _is_ordered(node):
            run = last_ordered = max(run, last_ordered)
        run += run % 2 != on_device
        made_in.update(dict.fromkeys(record.results, run))
        runs[run].append(record)
        if on_device:
            for tagged in (node, *filter(is_unpacking, node.users)):
                tagged.meta["delegation_tag"] = f"vulkan_{run // 2}"
    return [runs[run] for run in sorted(runs)]
