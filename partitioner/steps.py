"""Turns runs of records into a program's steps, by working out what crosses between host and device."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from vkdelegate.partitioner.grouping import group
from vkdelegate.runtime.schema import Argument, Node, Partition, ProgramRecord, ValueRecord, node_inputs, references

Updates = list[tuple[int, int]]


def make_steps(
    runs: list[list[Node]], weights: Collection[int], outputs: Sequence[Argument], updates: Updates
) -> tuple[list[Node | Partition], Updates]:
    """The steps, and the updates that are left to the host.

    State that only one partition touches lives on the device.
    """
    readers: dict[int, set[int]] = defaultdict(set)
    for number, run in enumerate(runs):
        for node in run:
            for value in node_inputs(node):
                readers[value].add(number)
    made_in = {value: number for number, run in enumerate(runs) for node in run for value in node.results}
    needed_on_host = {value for output in outputs for value in references(output)} | {
        new for _, new in updates if new not in made_in
    }

    on_device: dict[int, Updates] = defaultdict(list)
    on_host: Updates = []
    for state, new in updates:
        home = made_in.get(new, -1)
        stays = (
            state in weights
            and state not in needed_on_host
            and home >= 0
            and not runs[home][0].reason
            and readers[state] <= {home}
        )
        (on_device[home] if stays else on_host).append((state, new))
    needed_on_host |= {new for _, new in on_host}
    resident = set(weights) - {state for state, _ in on_host}

    steps: list[Node | Partition] = []
    for number, run in enumerate(runs):
        if run[0].reason:
            steps += run
            continue
        used = dict.fromkeys(value for node in run for value in node_inputs(node))
        inputs = [value for value in used if made_in.get(value) != number and value not in resident]
        results = [
            value for node in run for value in node.results if value in needed_on_host or readers[value] - {number}
        ]
        steps.append(Partition(run, inputs, results, on_device[number]))
    return steps, on_host


def regroup(record: ProgramRecord, refusal: Callable[[ValueRecord], str]) -> ProgramRecord:
    """The same program with every node on the host that touches a value for which `refusal` gives a reason."""
    nodes, updates = [], list(record.updates)
    for step in record.steps:
        updates += step.updates if isinstance(step, Partition) else []
        for node in step.nodes if isinstance(step, Partition) else [step]:
            reasons = (refusal(record.values[value]) for value in (*node_inputs(node), *node.results))
            nodes.append(replace(node, reason=node.reason or max(reasons, default="")))
    steps, updates = make_steps(group(nodes), record.weights, record.outputs, updates)
    return replace(record, steps=steps, updates=updates)
