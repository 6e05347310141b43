"""Takes a call's arguments out of their containers, and puts its results into theirs."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vkdelegate.runtime.schema import Tree
from vkdelegate.shaders.errors import InputError

Packer = Callable[[Iterator[Any]], Any]


class Fields(dict[Any, Any]):
    """Stands in for a result class that this process does not have. Read it by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]


class Containers:
    """Knows Python's own containers. The PyTorch module adds the classes that are registered with pytree."""

    def children(self, tree: Tree, given: Any) -> Sequence[Any] | None:
        """The parts of `given` in the order of `tree`, or None if it is another kind of container."""
        if isinstance(given, Mapping):
            return (
                [given[key] for key in tree.keys] if tree.kind != "tuple" and given.keys() == set(tree.keys) else None
            )
        return given if isinstance(given, tuple | list) and tree.kind != "dict" else None

    def constructor(self, tree: Tree) -> Callable[[list[Any]], Any]:
        if tree.kind in ("tuple", "list"):
            return tuple if tree.kind == "tuple" else list
        if tree.kind == "namedtuple":
            return _namedtuple(tuple(map(str, tree.keys)))._make  # type: ignore[no-any-return]
        mapping = dict if tree.kind == "dict" else Fields
        return lambda parts: mapping(zip(tree.keys, parts, strict=True))

    def unpack(self, tree: Tree, given: Any, leaves: list[Any], where: str) -> None:
        parts = self.children(tree, given)
        if parts is None or len(parts) != len(tree.children):
            wanted = f"the keys {tree.keys}" if tree.keys else f"{len(tree.children)} items"
            found = f"the keys {list(given)}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
            found += f" of {len(parts)}" if parts is not None else ""
            raise InputError(f"The program was exported with {wanted} in {where}, but got {found}.")
        for child, part in zip(tree.children, parts, strict=True):
            if child.kind:
                self.unpack(child, part, leaves, f"a container among {where}")
            else:
                leaves.append(part)

    def packer(self, tree: Tree) -> Packer:
        if not tree.kind:
            return next
        construct, children = self.constructor(tree), [self.packer(child) for child in tree.children]
        return lambda leaves: construct([child(leaves) for child in children])


@functools.cache
def _namedtuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


def leaf_count(tree: Tree) -> int:
    return sum(map(leaf_count, tree.children)) if tree.kind else 1
