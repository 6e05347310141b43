"""The operators and modules that a user keeps on the CPU."""

from collections.abc import Iterable
from operator import attrgetter

import torch
from torch import fx

from vkdelegate.partitioner.records import operator_name
from vkdelegate.shaders.errors import Error

# A node that carries this key in its meta stays on the host, for the reason that it gives. Passes leave it alone.
KEEP_ON_HOST = "vkdelegate_keep_on_host"


def _prefixes(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[: count + 1]) for count in range(len(parts))}


def _names(node: fx.Node) -> set[str]:
    paths = [str(path) for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    operators, origins = _prefixes(operator_name(node)), list(node.meta.get("from_node", ()))
    while origins:  # the operators that it was decomposed from
        operators |= _prefixes(str((origin := origins.pop()).target))
        origins += origin.from_node
    # Functionalization turns `relu_` into `relu`, so either name finds both.
    operators |= {name for operator in operators for name in (operator.rstrip("_"), operator + "_")}
    return operators.union(*map(_prefixes, paths))


class Blocklist:
    """Entries are operators (`torch.ops.aten.gelu`, `"aten.add.Tensor"`) or module paths (`"encoder.layer.0"`)."""

    def __init__(self, entries: Iterable[object]) -> None:
        listed = (
            [entries] if isinstance(entries, str) or not isinstance(entries, Iterable) or callable(entries) else entries
        )
        self.entries = {str(entry).removeprefix("torch.ops.") for entry in listed}

    def blocks_operator(self, operator: object) -> bool:
        return not self.entries.isdisjoint(_prefixes(str(operator)))

    def mark(self, graph: fx.Graph) -> None:
        for node in graph.nodes if self.entries else ():
            if node.op == "call_function" and (found := self.entries & _names(node)):
                node.meta[KEEP_ON_HOST] = f"{min(found)} is on the blocklist"

    def check_matched(self, original: fx.Graph) -> None:
        """An operator may be absent from a model. Anything else that matched nothing is a mistake."""
        unmatched = self.entries.difference(
            *(_names(node) for node in original.nodes if self.entries and node.op == "call_function")
        )
        if unknown := sorted(entry for entry in unmatched if not _is_operator(entry)):
            raise Error(f"The blocklist entry {unknown[0]!r} is neither an operator nor a module of this model.")


def _is_operator(name: str) -> bool:
    try:
        return "." in name and callable(attrgetter(name)(torch.ops))
    except AttributeError:
        return False
