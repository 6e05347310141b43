"""The graph that operator builders add to."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from vkdelegate.runtime.graph.dtypes import DEVICE_DTYPES
from vkdelegate.runtime.graph.expr import TRUE, Expr, below, constant, in_range, number, rewrite, where
from vkdelegate.runtime.graph.index import (
    MAX_ELEMENTS,
    Shape,
    Size,
    clamp,
    flatten,
    limits,
    product,
    typical,
    unflatten,
)
from vkdelegate.runtime.graph.values import (
    Constant,
    Contraction,
    Custom,
    Map,
    RmsNorm,
    RowProgram,
    Scatter,
    Stage,
    State,
    Value,
    column,
    coordinates,
)
from vkdelegate.shaders.errors import UnsupportedError

AnyValue = TypeVar("AnyValue", bound=Value)


def require(condition: bool, reason: str) -> None:
    """Refuse the node that is being built, unless `condition` holds."""
    if not condition:
        raise UnsupportedError(reason)


def _drop_empty_reads(body: Expr) -> Expr:
    def replace(node: Expr) -> Expr:
        return constant(0, node.dtype) if node.kind == "read" and node.detail.numel == 0 else node

    return rewrite(body, {}, replace)


class ComputeGraph:
    def __init__(self, precision: str = "fp32", *, is_static: bool = False) -> None:
        self.precision, self.is_static = precision, is_static
        self.values: list[Value] = []  # each after its sources
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.updates: dict[State, Map] = {}
        # Sizes that a builder took to be equal and that only a call can compare.
        self.assumptions: set[tuple[Size, Size]] = set()
        self.ranges: set[tuple[Size, int]] = set()
        self.origin = ("", "")
        # Values that builders derive from other values and want to make only once.
        self.shared: dict[tuple[object, ...], Value] = {}
        # For the write of one row into state: the same tensor, as the old state with that row laid over it.
        self.overlays: dict[Value, Value] = {}
        self.pending_norms: dict[Value, RmsNorm] = {}  # by result, for a product that can apply the norm itself

    @property
    def operator(self) -> str:
        """The name of the operator that is being built."""
        return self.origin[0]

    def add(self, value: AnyValue) -> AnyValue:
        require(value.dtype in DEVICE_DTYPES, f"{value.dtype} tensors are not supported")
        for size in value.shape if isinstance(value, Map) else (*value.shape, value.numel):
            self.assume_between(size, 0)
        value.origin = self.origin
        self.values.append(value)
        return value

    def add_output(self, value: Value) -> None:
        # A kernel must write the whole output, and each output needs memory of its own.
        if not value.sources or isinstance(value, Scatter) or value in self.outputs:
            value = self.map(value.shape, value.unchecked)
        self.outputs.append(value)

    def update(self, changes: dict[State, Value]) -> None:
        """Give states their new contents, after everything else has read the old ones. Call it last."""
        # A write that nothing reads goes last, where it can be in place however many have read the old contents.
        read = {source for value in self.values for source in value.sources}.union(self.outputs)
        late = dict.fromkeys(
            part
            for value in changes.values()
            if isinstance(value, Scatter) and value not in read
            for part in (value.base, value)
        )
        self.values = [value for value in self.values if value not in late] + list(late)
        self.origin = ("state update", "")
        finals = {
            state: value if isinstance(value, Scatter) else self.map(value.shape, value.unchecked, must_store=True)
            for state, value in changes.items()
        }
        self.updates = {state: self.map(state.shape, value.__getitem__) for state, value in finals.items()}

    def assume_equal(self, first: Size, second: Size) -> None:
        if first != second:
            require(not isinstance(first - second, int), f"the sizes {first} and {second} do not match")
            self.assumptions.add((first, second))

    def assume_between(self, size: Size, least: int) -> None:
        """That `size` is at least `least` and fits in 32 bits, which the proofs that reads are in range rely on."""
        low, high = limits(size)
        if low < least or high > MAX_ELEMENTS:
            require(
                not isinstance(size, int), "a size is negative" if low < 0 == least else "it needs indices past 2**31"
            )
            self.ranges.add((size, least))

    def map(self, shape: Sequence[Size], element: Callable[[Shape], Expr], *, must_store: bool = False) -> Map:
        """The value that holds `element(index)` at each index."""
        shape = tuple(shape)
        body = element(coordinates(shape))
        value = Map(shape, body.dtype, body, must_store)
        if any(source.numel == 0 for source in value.sources):
            value = Map(shape, body.dtype, _drop_empty_reads(body), must_store)
        return self.add(value)

    def full(self, shape: Sequence[Size], value: float | Size, dtype: str) -> Value:
        return self.map(shape, lambda _: number(value, dtype))

    def cast(self, value: Value, dtype: str) -> Value:
        if value.dtype == dtype:
            return value
        result = self.map(value.shape, lambda index: value.unchecked(index).to(dtype))
        if isinstance(value, Constant):
            self.shared["before cast", result] = value
        return result

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        if tuple(shape) == value.shape:
            return value
        self.assume_equal(product(shape), value.numel)
        self.assume_between(value.numel, 0)
        return self.map(shape, lambda index: value.unchecked(unflatten(flatten(index, shape), value.shape)))

    def permute(self, value: Value, axes: Sequence[int]) -> Value:
        require(sorted(axes) == list(range(value.rank)), f"{list(axes)} is not a permutation")
        if list(axes) == sorted(axes):
            return value
        shape = tuple(value.shape[axis] for axis in axes)
        if weight := self.shared.get(("before cast", value)):
            return self.cast(self.permute(weight, axes), value.dtype)
        if isinstance(value, Constant):  # packed at load, so that kernels read it in order
            order = tuple(value.axes[axis] for axis in axes)
            return self.add(Constant(shape, value.dtype, value.name, value.array, order))
        return self.map(shape, lambda index: value.unchecked([index[axes.index(axis)] for axis in range(value.rank)]))

    def broadcast_read(self, value: Value, index: Shape, shape: Sequence[Size]) -> Expr:
        """The element at `index` of `value` broadcast to `shape`."""
        require(value.rank <= len(shape), "an operand has more dimensions than the result")
        skipped = len(shape) - value.rank
        for size, wanted in zip(value.shape, shape[skipped:], strict=True):
            if size != 1:
                self.assume_equal(size, wanted)
        return value.unchecked(
            [0 if size == 1 else part for size, part in zip(value.shape, index[skipped:], strict=True)]
        )

    def pad(self, value: Value, before: Sequence[int], shape: Sequence[Size]) -> Value:
        """`value` among zeros, in memory in this order. A weight is padded at load."""
        if isinstance(value, Constant):
            widths = [
                (start, typical(size - old) - start)
                for start, size, old in zip(before, shape, value.shape, strict=True)
            ]
            array, name = np.pad(value.array.transpose(value.axes), widths), repr((value.name, value.axes, widths))
            return self.add(Constant(tuple(shape), value.dtype, name, array, tuple(range(value.rank))))
        return self.map(
            shape,
            lambda i: value.get([part - start for part, start in zip(i, before, strict=True)], 0),
            must_store=True,
        )

    def expand(self, value: Value, shape: Sequence[Size]) -> Value:
        if tuple(shape) == value.shape:
            return value
        return self.map(shape, lambda index: self.broadcast_read(value, index, shape))

    def rows(self, source: Value, stages: Sequence[Stage], result: Expr, *, per_element: bool) -> Value:
        """A row program over the last axis of `source`."""
        shape = source.shape if per_element else source.shape[:-1]
        return self.add(RowProgram(shape, result.dtype, source, tuple(stages), result, per_element))

    def summaries(self, source: Value, stages: Sequence[Stage], first: Expr, second: Expr) -> Value:
        """Two results of each row of `source`, in place of its last axis."""
        result = where(column().equals(0), first, second)
        return self.add(RowProgram((*source.shape[:-1], 2), result.dtype, source, tuple(stages), result, False))

    def contract(
        self, left: Value, right: Value, *, is_convolution: bool = False, norm: RmsNorm | None = None
    ) -> Value:
        """[batch, m, k] and [batch, n, k] to float32 [batch, m, n]."""
        (batch, rows, depth), (right_batch, columns, right_depth) = left.shape, right.shape
        self.assume_equal(batch, right_batch)
        self.assume_equal(depth, right_depth)
        if depth == 0:
            return self.full((batch, rows, columns), 0, "float32")
        return self.add(Contraction((batch, rows, columns), "float32", left, right, is_convolution, norm))

    def kernel(
        self,
        source: str,
        inputs: Sequence[Value],
        shape: Sequence[Size],
        dtype: str,
        *,
        groups: Size,
        threads: int = 128,
        sizes: Sequence[Size] = (),
    ) -> Value:
        """The result of Slang `source`, which defines `void run(int group, int thread)` and writes every element."""
        return self.add(Custom(tuple(shape), dtype, source, tuple(inputs), tuple(sizes), groups, threads))

    def scatter(
        self,
        base: Value,
        domain: Sequence[Size],
        write: Callable[[Shape], tuple[Sequence[Size], Expr]],
        condition: Callable[[Shape], Expr] = lambda _: TRUE,
    ) -> Value:
        """`base` after the write `(target, element) = write(index)` for each index of `domain`."""
        if base.numel == 0 or product(domain) == 0:
            return base
        index = coordinates(tuple(domain))
        target, update = write(index)
        safe = tuple(clamp(part, 0, size - 1) for part, size in zip(target, base.shape, strict=True))
        copy = self.map(base.shape, base.unchecked, must_store=True)
        wanted = condition(index) & in_range(target, base.shape) & below(0, base.numel)
        return self.add(Scatter(base.shape, base.dtype, copy, tuple(domain), safe, update.to(base.dtype), wanted))
