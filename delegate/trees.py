"""PyTorch's pytree containers as the file's trees, and back."""

import contextlib
import importlib
import json
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from vkdelegate.partitioner.torch_private import pytree
from vkdelegate.runtime.containers import Containers
from vkdelegate.runtime.schema import Tree
from vkdelegate.shaders.errors import Error

# A file may not choose code to import. These packages' result classes are common enough to be worth an import.
_TRUSTED_PACKAGES = ("transformers", "diffusers")


def _type_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def tree_of(spec: Any) -> Tree:
    if spec.is_leaf():
        return Tree()
    children, kind, context = [tree_of(spec.child(i)) for i in range(spec.num_children)], spec.type, spec.context
    if kind in (tuple, list):
        return Tree(kind.__name__, [], children)
    if kind in (dict, OrderedDict, defaultdict):
        keys = list(context[1] if kind is defaultdict else context)
        if not all(isinstance(key, bool | int | float | str | None) for key in keys):
            raise Error(f"Dictionary keys must be strings or numbers to be saved, but they are {keys}.")
        return Tree("dict", keys, children, _type_name(kind) if kind is OrderedDict else "")
    if pytree.is_namedtuple_class(context):
        return Tree("namedtuple", list(context._fields), children, _type_name(context))
    if hasattr(kind, "n_sequence_fields"):  # torch.return_types
        return Tree("namedtuple", list(kind.__match_args__), children, _type_name(kind))
    try:
        encoded = json.dumps(context)
    except TypeError as error:
        raise Error(f"The container {kind.__name__} cannot be saved: its pytree context is not plain data.") from error
    # A model output's context lists its fields, and a dataclass's lists them first.
    options = [context, context[0]] if isinstance(context, list) and context else []
    names = [
        option
        for option in options
        if isinstance(option, list) and len(option) == len(children) and all(isinstance(name, str) for name in option)
    ]
    return Tree("object", names[0] if names else list(range(len(children))), children, _type_name(kind), encoded)


def _find_type(name: str) -> Any:
    for kind in reversed(list(pytree.SUPPORTED_NODES)):
        if _type_name(kind) == name:
            return kind
    module, _, qualified = name.partition(":")
    with contextlib.suppress(ImportError, AttributeError, KeyError):
        trusted = module.partition(".")[0] in _TRUSTED_PACKAGES and ".__" not in module
        return attrgetter(qualified)(importlib.import_module(module) if trusted else sys.modules[module])
    return None


class PytreeContainers(Containers):
    def children(self, tree: Tree, given: Any) -> Sequence[Any] | None:
        if (
            tree.kind == "object"
            and _type_name(type(given)) == tree.type_name
            and type(given) in pytree.SUPPORTED_NODES
        ):
            parts, context = pytree.SUPPORTED_NODES[type(given)].flatten_fn(given)
            return parts if json.dumps(context, default=repr) == tree.context else None
        return super().children(tree, given)

    def constructor(self, tree: Tree) -> Callable[[list[Any]], Any]:
        kind = _find_type(tree.type_name) if tree.type_name else None
        if kind is OrderedDict:
            return lambda parts: OrderedDict(zip(tree.keys, parts, strict=True))
        if isinstance(kind, type) and kind in pytree.SUPPORTED_NODES:
            rebuild, context = pytree.SUPPORTED_NODES[kind].unflatten_fn, json.loads(tree.context or "null")
            return lambda parts: rebuild(parts, context)
        if kind and pytree.is_namedtuple_class(kind) and list(kind._fields) == tree.keys:
            return kind._make  # type: ignore[no-any-return]
        return super().constructor(tree)
