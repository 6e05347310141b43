"""Decides which values go to memory and in what order of axes. Every other Map is computed where it is read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.dtypes import FLOATS
from vkdelegate.runtime.graph.expr import Expr, rewrite, walk
from vkdelegate.runtime.graph.index import (
    Atom,
    Shape,
    Size,
    Symbol,
    flatten,
    leaves,
    product,
    substitute,
    typical,
    unflatten,
)
from vkdelegate.runtime.graph.values import (
    Attention,
    Constant,
    Contraction,
    Input,
    Map,
    RowProgram,
    Scatter,
    State,
    Value,
    bind,
    coordinates,
    reads,
)

# 128 bytes of push constants hold this many pointers, besides those to results and the error word, and four sizes.
MAX_KERNEL_POINTERS = 10
MAX_LAZY_POINTERS = 7
MAX_LAZY_SIZE = 160
MAX_LAZY_DEPTH = 32
# Index and mask arithmetic up to this size is cheaper to repeat than to dispatch.
MAX_REPEATED_SIZE = 48


@dataclass
class _Uses:
    readers: set[Value] = field(default_factory=set)  # the stored values whose kernels read it
    repeats: float = 0  # the most times that one kernel reads an element
    is_operand: bool = False  # of a matrix product, which reads each element many times
    feeds_convolution: bool = False
    feeds_depthwise: bool = False

    def merge(self, other: "_Uses", scale: float) -> None:
        self.readers |= other.readers
        self.repeats = max(self.repeats, other.repeats * scale)
        self.is_operand |= other.is_operand
        self.feeds_convolution |= other.feeds_convolution


@dataclass(frozen=True)
class _Cost:
    """Of computing a value in its reader."""

    pointers: frozenset[Value]
    size: int = 0
    depth: int = 0


@dataclass(frozen=True)
class Epilogue:
    """A Map that the kernel of `producer` applies to its results, `width` neighbours at a time."""

    producer: Value
    width: int
    # Of a product, when the Map has more: the kernel writes the padding too.
    columns: Size | None = None


def only_moves(body: Expr) -> bool:
    """Whether `body` picks an element without computing on it: views, padding, concatenation."""
    if body.kind == "guard":
        return only_moves(body.args[1]) and only_moves(body.args[2])
    if body.kind == "cast":
        return body.dtype == "float32" and body.args[0].dtype in FLOATS and only_moves(body.args[0])
    return body.kind in ("read", "constant")


def _is_given(value: Value) -> bool:
    return isinstance(value, Input | Constant | State)


class Fusion:
    def __init__(self, graph: ComputeGraph) -> None:
        self.graph = graph
        self.stored: set[Value] = set()
        self.order: dict[Value, tuple[int, ...]] = {}  # axes of a stored value, outermost first
        self.epilogues: dict[Value, Epilogue] = {}
        self.uses: dict[Value, _Uses] = defaultdict(_Uses)
        self.reader_count: dict[Value, int] = defaultdict(int)  # kernels that read a stored value
        self._last_reader: dict[Value, Value] = {}
        self._results = {*graph.outputs, *graph.updates.values()}
        self._costs: dict[Value, _Cost] = {}
        self._expanded: dict[tuple[Value, Shape], Expr] = {}
        self._choose_stored()
        self._enforce_budgets()
        self._choose_orders_and_epilogues()
        # A producer runs where its epilogue stands, which may be after another reader of its sources.
        position = {value: number for number, value in enumerate(graph.values)}
        for value, epilogue in self.epilogues.items():
            for source in self._costs[epilogue.producer].pointers:
                self._last_reader[source] = max(self._last_reader[source], value, key=position.__getitem__)
        bases = [value.base for value in self.stored if isinstance(value, Scatter)]
        self.overwritten = {*bases, *map(self.taken_over, bases)}

    def _cheap_to_repeat(self) -> set[Value]:
        """Small Maps of integers (masks, positions), and weights that are kept small and unpacked where read."""
        sizes: dict[Value, int] = {value: 0 for value in self.graph.values if _is_given(value)}
        unpacked: set[Value] = {value for value in sizes if isinstance(value, Constant)}
        cheap: set[Value] = set()
        for value in self.graph.values:
            if isinstance(value, Map) and all(source in sizes for source in value.sources):
                work = 0 if only_moves(value.body) else sum(node.kind == "call" for node in walk(value.body))
                size = work + sum(sizes[source] for source in value.sources)
                if all(source in unpacked for source in value.sources) and value.sources:
                    unpacked.add(value)
                elif work and any(source.dtype in FLOATS for source in value.sources):
                    continue
                if size <= MAX_REPEATED_SIZE:
                    sizes[value] = size
                    cheap.add(value)
        return cheap

    def _choose_stored(self) -> None:
        cheap = self._cheap_to_repeat()
        for value in reversed(self.graph.values):
            if value not in self.uses and value not in self._results:
                continue
            uses = self.uses[value]
            if isinstance(value, Map) and not value.must_store and value not in self._results:
                read_once = len(uses.readers) <= 1 and uses.repeats <= 1 and not uses.is_operand
                if read_once or value in cheap or only_moves(value.body) or value.repeated:
                    self._pass_uses(value, uses)
                    continue
            self.stored.add(value)
            self._pass_uses(value, _Uses({value}, 1))

    def _pass_uses(self, value: Value, uses: _Uses) -> None:
        for source in value.sources:
            if isinstance(value, Map) and source is value.repeated:
                self.uses[source].merge(_Uses(), 0)
                continue
            scale = 1.0
            if isinstance(value, Map):
                # A concatenation is larger than each part, and still reads it once.
                total = sum(typical(part.numel) for part in value.sources) if value.body.kind == "guard" else 0
                scale = 1 if value.must_store else typical(value.numel) / max(1, total, typical(source.numel))
            self.uses[source].merge(uses, scale)
            if isinstance(value, Map) and (value.is_depthwise or (uses.feeds_depthwise and only_moves(value.body))):
                self.uses[source].feeds_depthwise = True
        if isinstance(value, Attention) or (isinstance(value, Contraction) and not value.norm):
            for source in value.sources if isinstance(value, Contraction) else (value.key, value.value):
                self.uses[source].is_operand = True
        if isinstance(value, Contraction) and value.is_convolution:
            self.uses[value.left].feeds_convolution = True

    def _cost(self, value: Value) -> _Cost:
        return _Cost(frozenset([value])) if value in self.stored else self._costs[value]

    def _own_cost(self, value: Value) -> _Cost:
        if isinstance(value, Map):
            nodes = list(walk(value.body))
            parts = [self._cost(node.detail) for node in nodes if node.kind == "read"]
            size = sum(node.kind != "read" for node in nodes)
        else:
            parts, size = [self._cost(source) for source in value.sources], 0
        return _Cost(
            frozenset().union(*(part.pointers for part in parts)),
            size + sum(part.size for part in parts),
            1 + max((part.depth for part in parts), default=0),
        )

    def _enforce_budgets(self) -> None:
        for value in self.graph.values:
            if value not in self.uses or _is_given(value):
                continue
            pointers = MAX_KERNEL_POINTERS if value in self.stored else MAX_LAZY_POINTERS
            cost = self._own_cost(value)
            while len(cost.pointers) > pointers or cost.size > MAX_LAZY_SIZE or cost.depth > MAX_LAZY_DEPTH:
                lazy = [source for source in value.sources if source not in self.stored]
                if len(cost.pointers) > pointers:
                    worst = max(lazy, key=lambda source: len(self._costs[source].pointers), default=None)
                else:
                    worst = max(
                        lazy, key=lambda source: self._costs[source].size + self._costs[source].depth, default=None
                    )
                if worst is None or (not isinstance(value, Map) and len(cost.pointers) <= pointers):
                    break
                self.stored.add(worst)
                cost = self._own_cost(value)
            self._costs[value] = cost
        # Storing a value changes what its earlier readers point to.
        for value in self._costs:
            self._costs[value] = self._own_cost(value)

    def pointers(self, value: Value) -> frozenset[Value]:
        """The stored values that a read of `value` touches."""
        return self._cost(value).pointers

    def own_pointers(self, value: Value) -> frozenset[Value]:
        """The stored values that computing `value` touches."""
        return self._costs[value].pointers

    def form_of(self, stored: Value) -> Value:
        return self.epilogues[stored].producer if stored in self.epilogues else stored

    def has_one_reader(self, stored: Value) -> bool:
        return self.reader_count[stored] == 1 and stored not in self._results and stored not in self.overwritten

    def may_change(self, stored: Value) -> bool:
        """Whether its memory is written again during a call."""
        return stored in self.overwritten or isinstance(stored, State)

    def expand(self, value: Value, index: Sequence[Size]) -> Expr:
        """One element, in terms of stored values alone."""
        return value.unchecked(index) if value in self.stored else self.compute(value, index)

    def compute(self, value: Value, index: Sequence[Size]) -> Expr:
        """The body of a Map at `index`, in terms of stored values alone."""
        assert isinstance(value, Map)
        key = (value, tuple(index))
        if key not in self._expanded:
            self._expanded[key] = self.inline(value.body, bind(value.shape, index))
        return self._expanded[key]

    def inline(self, body: Expr, bound: dict[Atom, Size]) -> Expr:
        return rewrite(
            body, bound, lambda node: self.expand(node.detail, node.indices) if node.kind == "read" else node
        )

    def offset(self, value: Value, index: Sequence[Size]) -> Size:
        order = self.order[value]
        return flatten([index[axis] for axis in order], [value.shape[axis] for axis in order])

    def index_at(self, value: Value, offset: Size) -> Shape:
        return index_in_order(offset, value.shape, self.order[value])

    def strides(self, value: Value) -> list[int]:
        """How far apart in memory neighbours along each axis lie."""
        return self._strides(value, self.expand(value, coordinates(value.shape)))

    def read_strides(self, value: Value) -> list[int]:
        """The same for what a Map reads, whether or not the Map is stored."""
        return self._strides(value, self.compute(value, coordinates(value.shape)))

    def _strides(self, value: Value, body: Expr) -> list[int]:
        index, found = coordinates(value.shape), reads(body)
        if not found:
            return [0] * value.rank
        main = max(found, key=lambda read: (not isinstance(read.detail, Constant), typical(read.detail.numel)))
        offset = self.offset(main.detail, main.indices)
        return [abs(_sample(offset, part) - _sample(offset, 0)) for part in index]

    def _natural_order(self, value: Value) -> tuple[int, ...]:
        if isinstance(value, Contraction) and value.is_convolution:
            return (1, 0, 2)  # groups lie among the channels
        if isinstance(value, Attention):
            return (0, 2, 1, 3)  # as the output projection reads it
        if isinstance(value, Scatter):
            return self.order[value.base]
        if isinstance(value, Map) and not value.must_store and value not in self._results:
            strides = self.read_strides(value)
        elif isinstance(value, RowProgram) and not value.per_element:
            strides = [*self.strides(value.source)[:-1], 0]
        else:
            return tuple(range(value.rank))
        # An axis along which nothing moves keeps its place.
        moving = [axis for axis in range(value.rank) if strides[axis]]
        ranked = iter(sorted(moving, key=lambda axis: -strides[axis]))
        return tuple(next(ranked) if strides[axis] else axis for axis in range(value.rank))

    def _choose_orders_and_epilogues(self) -> None:
        stored = [value for value in self.graph.values if value in self.stored]
        depth: dict[Value, int] = {}
        for value in stored:
            sources = self._own_cost(value).pointers
            depth[value] = 1 + max((depth[source] for source in sources), default=0)
            for source in sources:
                self.reader_count[source] += 1
                self._last_reader[source] = value
        for value in stored:
            if isinstance(value, Map) and value not in self.graph.updates.values():
                found = reads(self.compute(value, coordinates(value.shape)))
                producers = [
                    producer
                    for producer in dict.fromkeys(read.detail for read in found)
                    if isinstance(producer, Contraction | RowProgram | Attention)
                    and self.reader_count[producer] == 1
                    and producer not in self._results
                    and len(self._costs[producer].pointers | self._own_cost(value).pointers) <= MAX_KERNEL_POINTERS + 1
                ]
                # The deepest producer finishes last, so the others can run beside its chain.
                for producer in sorted(producers, key=lambda producer: -depth[producer]):
                    own = [read for read in found if read.detail is producer]
                    if self._try_epilogue(value, producer, own) or self._try_padding(value, producer, own):
                        break
            if value not in self.order:
                self.order[value] = self._natural_order(value)

    def _try_epilogue(self, value: Map, producer: Value, found: list[Expr]) -> bool:
        """It fits when `value`, in some order of its axes, walks through the producer's memory."""
        width = len(found)
        if width > (2 if isinstance(producer, Contraction) else 1) or value.numel * width != producer.numel:
            return False
        if width > 1 and producer.shape[-1] % width != 0:
            return False
        offsets = sorted((self.offset(producer, read.indices) for read in found), key=typical)
        index = coordinates(value.shape)
        order = tuple(sorted(range(value.rank), key=lambda axis: -_sample(offsets[0], index[axis])))
        walked = flatten([index[axis] for axis in order], [value.shape[axis] for axis in order])
        if offsets != [walked * width + neighbour for neighbour in range(width)]:
            return False
        if value.must_store and walked != flatten(index, value.shape):
            return False
        self.order[value] = order
        self.epilogues[value] = Epilogue(producer, width)
        return True

    def _try_padding(self, value: Map, producer: Value, found: list[Expr]) -> bool:
        """It fits when `value` is a product's rows, each rounded up to a whole chunk."""
        if not isinstance(producer, Contraction) or not value.must_store or len(found) != 1 or not value.rank:
            return False
        (*rows, columns), (*row, column) = value.shape, coordinates(value.shape)
        if (
            not all(isinstance(size, int) for size in (columns, producer.shape[2]))
            or not 0 < typical(columns - producer.shape[2]) <= -typical(producer.shape[2]) % 8
            or producer.shape[:2] != (1, product(rows))
            or found[0].indices != (0, flatten(row, rows), column)
        ):
            return False
        self.order[value] = tuple(range(value.rank))
        self.epilogues[value] = Epilogue(producer, 1, columns)
        return True

    def taken_over(self, copy: Map) -> Value | None:
        """The value that a scatter can write in place, so that `copy`, its base, need not be made."""
        if not copy.must_store or copy in self.epilogues or copy in self._results:
            return None
        index = coordinates(copy.shape)
        read = self.compute(copy, index)
        if read.kind != "read" or isinstance(source := read.detail, Input | Constant) or source in self._results:
            return None
        if source.numel != copy.numel or self.offset(source, read.indices) != self.offset(copy, index):
            return None
        if isinstance(source, State):
            (final,) = self.graph.updates[source].sources or (None,)
            if not isinstance(final, Scatter) or final.base is not copy:
                return None
        return source if self._last_reader[source] is copy else None

    def kernels(self) -> Iterator[tuple[Value, Value]]:
        """For each kernel, last first: the value that it stores, and the value whose form it has."""
        fused = {epilogue.producer for epilogue in self.epilogues.values()}
        for value in reversed(self.graph.values):
            if value in self.stored and value not in fused and not _is_given(value):
                yield value, self.form_of(value)


def index_in_order(offset: Size, shape: Shape, order: Sequence[int]) -> Shape:
    """The index at `offset` when the axes lie in memory in `order`."""
    parts = unflatten(offset, [shape[axis] for axis in order])
    return tuple(parts[order.index(axis)] for axis in range(len(shape)))


def _sample(offset: Size, raised: Size) -> int:
    """`offset` with the coordinate `raised` at 1, the others at 0, and sizes as in the example."""
    ones = leaves(raised)
    return typical(
        substitute(offset, lambda leaf: max(2, leaf.hint) if isinstance(leaf, Symbol) else int(leaf in ones))
    )
