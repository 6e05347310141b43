"""The forms that a tensor in the graph can take. Each computed form has one kernel family."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.graph.expr import Expr, Operand, below, guard, in_range, number, rewrite, slot, walk
from vkdelegate.runtime.graph.index import Atom, Shape, Size, Variable, clamp, coordinate, product


def coordinates(shape: Shape) -> Shape:
    """The index that a body is written in."""
    return tuple(coordinate(f"i{axis}", size) for axis, size in enumerate(shape))


def bind(shape: Shape, index: Sequence[Size]) -> dict[Atom, Size]:
    """The substitution that evaluates a body at `index`."""
    return {Variable(f"i{axis}", size): part for axis, (size, part) in enumerate(zip(shape, index, strict=True))}


@dataclass(eq=False, repr=False)
class Value:
    shape: Shape
    dtype: str
    # The operator and the module path that made it, for profiles.
    origin: tuple[str, str] = field(default=("", ""), init=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def sources(self) -> Sequence[Value]:
        return ()

    def __getitem__(self, index: Sequence[Size]) -> Expr:
        """One element. An index that is not proved to be in range is clamped, so no file can cause a stray read."""
        read = self.unchecked([clamp(part, 0, size - 1) for part, size in zip(index, self.shape, strict=True)])
        return guard(below(0, self.numel), read, 0)

    def unchecked(self, index: Sequence[Size]) -> Expr:
        return Expr("read", self.dtype, self, indices=tuple(index))

    def get(self, index: Sequence[Size], outside: Operand) -> Expr:
        """One element, or `outside` where the index is out of range."""
        return guard(in_range(index, self.shape), self.unchecked(index), outside)


@dataclass(eq=False, repr=False)
class Input(Value):
    position: int


@dataclass(eq=False, repr=False)
class Constant(Value):
    """A weight. `array` may be narrower than `dtype`. It goes to the device with its axes in the order `axes`."""

    name: str
    array: Array
    axes: tuple[int, ...]


@dataclass(eq=False, repr=False)
class State(Value):
    """A mutated buffer, as it stands when a call begins."""

    name: str
    array: Array


def reads(*bodies: Expr) -> list[Expr]:
    return [node for node in walk(*bodies) if node.kind == "read"]


def read_values(*bodies: Expr) -> list[Value]:
    return list(dict.fromkeys(read.detail for read in reads(*bodies)))


@dataclass(eq=False, repr=False)
class Map(Value):
    """Each element is an expression of its index."""

    body: Expr
    must_store: bool = False
    # A source that is computed again here, rather than stored, on top of its other use.
    repeated: Value | None = None
    is_depthwise: bool = False  # it holds the products of such a convolution's taps

    @cached_property
    def sources(self) -> Sequence[Value]:
        return read_values(self.body)


@dataclass(frozen=True)
class Stage:
    """Folds `term` over a row with a function from scalar.slang. `term` may use the slots below."""

    combine: str
    identity: float
    term: Expr


def element(dtype: str) -> Expr:
    return slot("element", dtype)


def column() -> Expr:
    return slot("column", "int32")


def row() -> Expr:
    """The index along the axis before the reduced one."""
    return slot("row", "int32")


def statistic(stage: int, dtype: str) -> Expr:
    return slot(f"statistics.stage{stage}", dtype)


# A row of up to this many elements is a window, which one thread folds.
MAX_WINDOW = 49


@dataclass(eq=False, repr=False)
class RowProgram(Value):
    """Reductions over the last axis of `source`, then `result`.

    That is for each element, or once a row without that axis, or for each `column` of a short axis in its place.
    """

    source: Value
    stages: tuple[Stage, ...]
    result: Expr
    per_element: bool

    @property
    def sources(self) -> Sequence[Value]:
        return (self.source,)

    @property
    def is_fold(self) -> bool:
        return len(self.stages) == 1 and self.rank < self.source.rank

    @property
    def uses_row(self) -> bool:
        return any(node is row() for node in walk(self.result, *(stage.term for stage in self.stages)))

    def fill(self, body: Expr, index: Sequence[Size], current: Expr | None = None) -> Expr:
        """A term or the result at `index` of the source, where the element is `current`."""
        slots = {column(): number(index[-1]), row(): number(index[-2] if len(index) > 1 else 0)}
        if current is not None:
            slots[element(current.dtype)] = current
        return rewrite(body, {}, lambda node: slots.get(node, node))


@dataclass(eq=False, repr=False)
class Scan(Value):
    """The running fold of each row of `source` [rows, length], by a function from scalar.slang."""

    source: Value
    combine: str
    identity: float

    @property
    def sources(self) -> Sequence[Value]:
        return (self.source,)


SORT_BLOCK = 1024


@dataclass(eq=False, repr=False)
class Sort(Value):
    """The int32 positions that put each block of SORT_BLOCK integers in a row of `source` in stable ascending order."""

    source: Value

    @property
    def sources(self) -> Sequence[Value]:
        return (self.source,)


@dataclass(frozen=True)
class RmsNorm:
    """A norm in two factors: `scaled`, the input times the norm's weight, and rsqrt(mean(rows ** 2) + epsilon)."""

    rows: Value
    scaled: Value
    epsilon: float


@dataclass(eq=False, repr=False)
class Contraction(Value):
    """out[b, m, n] = sum over k of left[b, m, k] * right[b, n, k], in float32."""

    left: Value
    right: Value
    is_convolution: bool = False
    norm: RmsNorm | None = None  # for a single row: `left` is its first factor, and the sums take the second

    @property
    def sources(self) -> Sequence[Value]:
        return (self.left, self.right) + ((self.norm.rows,) if self.norm else ())


@dataclass(eq=False, repr=False)
class Attention(Value):
    """softmax(query @ key.T * scale + bias) @ value over [batch, head, position, feature], in float32."""

    query: Value
    key: Value
    value: Value
    bias: Value | None
    scale: float

    @property
    def sources(self) -> Sequence[Value]:
        return (self.query, self.key, self.value) + ((self.bias,) if self.bias else ())


@dataclass(eq=False, repr=False)
class Custom(Value):
    """The result of a kernel that a user wrote. docs/extending.md says what `source` can use."""

    source: str
    inputs: tuple[Value, ...]
    sizes: Shape
    groups: Size
    threads: int

    @property
    def sources(self) -> Sequence[Value]:
        return self.inputs


@dataclass(eq=False, repr=False)
class Scatter(Value):
    """`base` with `update` written at `target`, for each index of `domain` where `condition` holds.

    It takes over the memory of `base`, a copy that nothing else reads. No two writes may share a target.
    """

    base: Map
    domain: Shape
    target: Shape
    update: Expr
    condition: Expr

    @cached_property
    def written_from(self) -> Sequence[Value]:
        return read_values(self.update, self.condition, self.base.unchecked(self.target))

    @property
    def sources(self) -> Sequence[Value]:
        return self.written_from
