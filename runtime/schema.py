"""The records of a saved program. docs/file-format.md describes them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from vkdelegate.runtime.graph.index import MAX_ELEMENTS, OPERATIONS, Size, Symbol

VERSION = 1
MAX_RANK = 32
MAX_NODES = 1_000_000
MAX_SYMBOLS = 256
MAX_NESTING = 128  # of the JSON

ValueId: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Extent: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_ELEMENTS)]


class Record(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Formula(Record, array_like=True):
    operation: Literal["+", "*", "//", "%", "min", "max"]
    left: int | str | Formula
    right: int | str | Formula


SizeRecord: TypeAlias = int | str | Formula  # a string names a symbol


class SymbolRecord(Record):
    low: Extent
    high: Extent
    hint: Extent


class ValueRecord(Record):
    """A tensor's type. A host scalar has no dtype, and a size that depends on data has no shape."""

    dtype: str | None = None
    shape: Annotated[list[int | str | Formula], msgspec.Meta(max_length=MAX_RANK)] | None = None


class Ref(Record, tag="value"):
    id: ValueId


class SizeArgument(Record, tag="size"):
    size: int | str | Formula


class Items(Record, tag="list"):
    items: list[Argument]


class Named(Record, tag="named"):
    """What JSON cannot hold, as text: `inf`, `1+2j`, `float32`, `cpu`, `strided`, `channels_last`."""

    kind: Literal["float", "complex", "dtype", "device", "layout", "memory_format", "operator"]
    text: str


class Subgraph(Record, tag="graph"):
    """A branch of `cond`, or the body of a loop. It runs on the host."""

    inputs: list[ValueId]
    nodes: list[Node]
    outputs: list[Argument]


Argument: TypeAlias = bool | int | float | str | Ref | SizeArgument | Items | Named | Subgraph | None


class Node(Record, tag="node"):
    operator: str
    arguments: dict[str, Argument]  # by the names in the operator's schema, defaults included
    results: list[ValueId]
    name: str = ""
    module: str = ""
    source: str = ""
    reason: str = ""  # why it stays on the host


class Partition(Record, tag="partition"):
    nodes: Annotated[list[Node], msgspec.Meta(max_length=MAX_NODES)]
    inputs: list[ValueId]
    outputs: list[ValueId]
    updates: list[tuple[ValueId, ValueId]] = []  # state that lives on the device, and its next value


class Tree(Record):
    """A container of the call's arguments or results. A leaf has no kind."""

    kind: str = ""
    keys: list[bool | int | float | str | None] = []
    children: list[Tree] = []
    type_name: str = ""  # module:qualified name
    context: str = ""  # what pytree needs to rebuild a registered class, as JSON


class ProgramRecord(Record):
    precision: Literal["fp32", "fp16"]
    symbols: Annotated[
        dict[Annotated[str, msgspec.Meta(pattern=r"^\w{1,32}$")], SymbolRecord], msgspec.Meta(max_length=MAX_SYMBOLS)
    ]
    values: Annotated[list[ValueRecord], msgspec.Meta(max_length=4 * MAX_NODES)]
    weights: dict[ValueId, str]
    steps: Annotated[list[Node | Partition], msgspec.Meta(max_length=MAX_NODES)]
    input_names: list[str]
    inputs: list[Argument]
    outputs: list[Argument]
    input_tree: Tree
    output_tree: Tree
    updates: list[tuple[ValueId, ValueId]] = []  # inputs and host state that a call overwrites, and with what
    conditions: list[int | str | Formula] = []  # sizes that must be zero


FORMULAS: dict[str, Callable[[Any, Any], Size]] = {
    "+": operator.add,
    "*": operator.mul,
    "%": operator.mod,
    **OPERATIONS,
}


def decode_size(
    size: SizeRecord, symbols: Mapping[str, Size], operations: Mapping[str, Callable[[Any, Any], Size]] = FORMULAS
) -> Size:
    if isinstance(size, Formula):
        return operations[size.operation](
            decode_size(size.left, symbols, operations), decode_size(size.right, symbols, operations)
        )
    return symbols[size] if isinstance(size, str) else size


def decode_symbols(records: Mapping[str, SymbolRecord]) -> dict[str, Size]:
    return {name: Symbol(name, record.low, record.high, record.hint).index for name, record in records.items()}


def references(argument: Argument) -> Iterator[int]:
    if isinstance(argument, Ref):
        yield argument.id
    elif isinstance(argument, Items):
        for item in argument.items:
            yield from references(item)


def node_inputs(node: Node) -> list[int]:
    return [value for argument in node.arguments.values() for value in references(argument)]


def literal(argument: Argument) -> Any:
    """An input or a result that is a plain Python value."""
    return float(argument.text) if isinstance(argument, Named) else argument
