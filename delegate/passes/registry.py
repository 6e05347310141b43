"""Named passes, and the managers that run them in order."""

import abc
from collections.abc import Callable, Iterable
from typing import TypeAlias, TypeVar

from torch import fx

from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.passes.model import Model
from vkdelegate.shaders.errors import Error

Pass: TypeAlias = Callable[[Model], None]


class Rewrite(abc.ABC):
    """A pass that visits each node: where `verify` holds, the result of `rewrite` takes the node's place."""

    def __init__(self, model: Model) -> None:
        self.model = model

    @abc.abstractmethod
    def verify(self, node: fx.Node) -> bool: ...

    @abc.abstractmethod
    def rewrite(self, node: fx.Node) -> fx.Node: ...

    def run(self) -> None:
        for node in list(self.model.graph.nodes):
            if node.op == "call_function" and node.users and KEEP_ON_HOST not in node.meta and self.verify(node):
                users = set(node.users)  # the replacement may itself use the node
                node.replace_all_uses_with(self.rewrite(node), users.__contains__)
                if not node.users:  # dead-code removal would keep attention, which counts as random
                    self.model.graph.erase_node(node)


Registered = TypeVar("Registered", bound=Pass | type[Rewrite])
_passes: dict[str, Pass] = {}


def register_pass(name: str) -> Callable[[Registered], Registered]:
    """Register a function of the model, or a Rewrite class."""

    def register(definition: Registered) -> Registered:
        if name in _passes:
            raise Error(f"A pass named {name!r} is already registered.")

        def run(model: Model) -> None:
            if isinstance(result := definition(model), Rewrite):
                result.run()

        _passes[name] = run
        return definition

    return register


class PassManager:
    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        for name in self.names:
            if name not in _passes:
                raise Error(f"No pass is named {name!r}. The passes are {', '.join(sorted(_passes))}.")

    def __call__(self, model: Model) -> None:
        for name in self.names:
            _passes[name](model)
            model.remove_dead_code()
