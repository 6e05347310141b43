"""Scalar expressions: what one element of a value is. Equal expressions are the same object."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from vkdelegate.runtime.graph import dtypes
from vkdelegate.runtime.graph.index import Atom, Index, Shape, Size, leaves, limits, substitute

Operand: TypeAlias = "Expr | float"
_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = threading.Lock()
_serials = itertools.count()


class Expr:
    """One node. `kind` says what `detail` and `indices` hold:

    constant   the number
    index      nothing; its value is `indices[0]`
    inside     nothing; true where `indices[0] >= 0`
    read       the Value, at `indices`
    load       the Storage, at the offset `indices[0]`
    slot       Slang text that the kernel defines, such as an accumulator
    call       the name of a function in scalar.slang, or a SlangFunction
    cast       nothing
    guard      nothing; `args[1]` where `args[0]` holds, else `args[2]`, and the other side touches no memory
    checked    the error to raise when `args[0]` is outside [0, `indices[0]`)
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "indices", "kind", "serial")
    kind: str
    dtype: str
    detail: Any
    args: tuple[Expr, ...]
    indices: Shape
    serial: int

    def __new__(
        cls, kind: str, dtype: str, detail: Any = None, args: tuple[Expr, ...] = (), indices: Shape = ()
    ) -> Expr:
        # By repr, since 0.0 == -0.0 and NaN != NaN.
        key = (kind, dtype, repr(detail) if kind == "constant" else detail, args, indices)
        with _interning:
            self = _interned.get(key)
            if self is None:
                self = _interned[key] = super().__new__(cls)
                self.kind, self.dtype, self.detail, self.args, self.indices = kind, dtype, detail, args, indices
                self.serial = next(_serials)
        return self

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value while the graph is built. Use where().")

    def to(self, dtype: str) -> Expr:
        if dtype == self.dtype:
            return self
        return constant(self.detail, dtype) if self.kind == "constant" else Expr("cast", dtype, args=(self,))

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("subtract", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("subtract", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("multiply", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return call("multiply", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("divide", other, self)

    def __neg__(self) -> Expr:
        return call("negate", self)

    def __and__(self, other: Expr) -> Expr:
        if self is TRUE or other is FALSE:
            return other
        return self if other is TRUE or self is FALSE else call("bitAnd", self, other)

    def __or__(self, other: Expr) -> Expr:
        return call("bitOr", self, other)

    def __invert__(self) -> Expr:
        return call("bitNot", self)

    def __lt__(self, other: Operand) -> Expr:
        return call("less", self, other, dtype="bool")

    def __le__(self, other: Operand) -> Expr:
        return call("lessEqual", self, other, dtype="bool")

    def __gt__(self, other: Operand) -> Expr:
        return call("less", other, self, dtype="bool")

    def __ge__(self, other: Operand) -> Expr:
        return call("lessEqual", other, self, dtype="bool")

    def equals(self, other: Operand) -> Expr:
        return call("equal", self, other, dtype="bool")


class SlangFunction:
    """A function that scalar.slang lacks. `source` defines `name`, and goes into each kernel that calls it."""

    def __init__(self, name: str, source: str) -> None:
        self.name, self.source = name, source


class Lookup(Atom):
    """An index that comes from data."""

    def __init__(self, checked: Expr) -> None:
        super().__init__(f"@{checked.serial:012}", 0, checked.indices[0] - 1)
        self.checked = checked


def constant(value: float, dtype: str) -> Expr:
    return Expr("constant", dtype, dtypes.convert(value, dtype))


TRUE, FALSE = constant(True, "bool"), constant(False, "bool")


def number(value: float | Size, dtype: str = "int32") -> Expr:
    """A Python number, a size or an index as an expression."""
    return Expr("index", "int32", indices=(value,)).to(dtype) if isinstance(value, Index) else constant(value, dtype)


def slot(text: str, dtype: str) -> Expr:
    return Expr("slot", dtype, text)


def _same_type(operands: Iterable[Operand]) -> tuple[Expr, ...]:
    operands = tuple(operands)
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Expr))
    return tuple(operand if isinstance(operand, Expr) else constant(operand, dtype) for operand in operands)


def call(function: str | SlangFunction, *operands: Operand, dtype: str | None = None) -> Expr:
    """Apply a Slang function. Python numbers and, by default, the result take the type of the first expression."""
    args = _same_type(operands)
    return Expr("call", dtype or args[0].dtype, function, args)


def where(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    first, second = _same_type((chosen, otherwise))
    if condition.kind == "constant":
        return first if condition.detail else second
    return Expr("call", first.dtype, "select", (condition, first, second))


def below(left: Size, right: Size) -> Expr:
    """Whether `left < right`."""
    margin = right - left - 1
    low, high = limits(margin)
    return TRUE if low >= 0 else FALSE if high < 0 else Expr("inside", "bool", indices=(margin,))


def in_range(index: Iterable[Size], shape: Iterable[Size]) -> Expr:
    condition = TRUE
    for part, size in zip(index, shape, strict=True):
        condition = condition & below(-1, part) & below(part, size)
    return condition


def guard(condition: Expr, chosen: Expr, otherwise: Operand) -> Expr:
    """Like `where`, but the side that is not taken reads no memory, so its indices may be out of range."""
    first, second = _same_type((chosen, otherwise))
    if condition.kind == "constant":
        return first if condition.detail else second
    return Expr("guard", first.dtype, args=(condition, first, second))


def lookup(position: Expr, size: Size, message: str) -> Size:
    """Use data as an index. Outside [0, size) it is clamped, and the call raises `message`."""
    return Lookup(Expr("checked", "int32", message, (position,), (size,))).index


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct node, those inside looked-up indices too."""
    seen, stack = set(), list(reversed(roots))
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack.extend(reversed(node.args))
            for index in node.indices:
                stack.extend(leaf.checked for leaf in sorted(leaves(index)) if isinstance(leaf, Lookup))


def rewrite(root: Expr, coordinates: dict[Atom, Size], replace: Callable[[Expr], Expr]) -> Expr:
    """Substitute coordinates, and put `replace(node)` in place of each read and slot."""
    done: dict[Expr, Expr] = {}

    def leaf(atom: Atom) -> Size:
        return Lookup(visit(atom.checked)).index if isinstance(atom, Lookup) else coordinates.get(atom, atom.index)

    def rebuild(node: Expr) -> Expr:
        if node.kind == "guard" and (condition := visit(node.args[0])).kind == "constant":
            return visit(node.args[1 if condition.detail else 2])
        args = tuple(map(visit, node.args))
        indices = tuple(substitute(index, leaf) for index in node.indices)
        if node.kind == "inside":
            return below(-1, indices[0])
        if node.kind == "index":
            return number(indices[0])
        if node.kind == "cast":
            return args[0].to(node.dtype)
        if node.kind == "call" and node.detail == "bitAnd" and node.dtype == "bool":
            return args[0] & args[1]
        moved = Expr(node.kind, node.dtype, node.detail, args, indices)
        return replace(moved) if node.kind in ("read", "slot") else moved

    def visit(node: Expr) -> Expr:
        if node not in done:
            done[node] = rebuild(node)
        return done[node]

    return visit(root)
