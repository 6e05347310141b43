"""The memory behind stored values, and the loads and stores that reach it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from vkdelegate.runtime.graph.dtypes import Array, item_bytes
from vkdelegate.runtime.graph.expr import Expr, rewrite
from vkdelegate.runtime.graph.fusion import Fusion, only_moves
from vkdelegate.runtime.graph.index import Size, flatten
from vkdelegate.runtime.graph.values import Constant, Input, Map, Scatter, State, Value

Role = Literal["arena", "input", "output", "weight", "state", "counters", "error"]


@dataclass(eq=False)
class Storage:
    role: Role
    dtype: str
    numel: Size
    # Weights and state: what tells equal ones apart, and the contents in the order that they have on the device.
    key: tuple[object, ...] = ()
    contents: Array | None = None

    @property
    def held(self) -> Array:
        assert self.contents is not None
        return self.contents

    @property
    def bytes(self) -> Size:
        return self.numel * item_bytes(self.dtype)


class Storages:
    """Kernels are written last first, so a value is stored in just the forms that its readers asked for."""

    def __init__(self, fusion: Fusion) -> None:
        self.fusion = fusion
        graph = fusion.graph
        self.error = Storage("error", "int32", 1)
        self.error_messages: list[str] = []
        self.inputs = [Storage("input", value.dtype, value.numel) for value in graph.inputs]
        self.outputs = {value: Storage("output", value.dtype, value.numel) for value in graph.outputs}
        self._copies: dict[Value, dict[str, Storage]] = defaultdict(dict)
        self._home = {value: self._home_of(value) for value in fusion.stored}
        self._home |= {state: state for state in graph.updates}
        self.states = [self.of(state) for state in graph.updates]
        self._updated: dict[Value, Value] = {update: state for state, update in graph.updates.items()}

    def _home_of(self, value: Value) -> Value:
        """The value whose memory this one takes over."""
        while True:
            if isinstance(value, Scatter):
                value = value.base
            elif isinstance(value, Map) and (source := self.fusion.taken_over(value)):
                value = source
            else:
                return value

    def error_code(self, message: str) -> int:
        if message not in self.error_messages:
            self.error_messages.append(message)
        return self.error_messages.index(message) + 1

    def of(self, value: Value, *, as_operand: bool = False) -> Storage:
        home = self._home[value]
        if isinstance(home, Input):
            return self.inputs[home.position]
        dtype, copies = self._dtype(home, as_operand), self._copies[home]
        if dtype not in copies:
            if isinstance(home, Constant):
                copies[dtype] = Storage(
                    "weight", dtype, home.numel, (home.name, home.axes), home.array.transpose(home.axes)
                )
            elif isinstance(home, State):
                copies[dtype] = Storage("state", dtype, home.numel, (home.name,), home.array)
            else:
                copies[dtype] = Storage("arena", dtype, home.numel)
        return copies[dtype]

    def item_bytes(self, value: Value) -> int:
        return item_bytes(self._dtype(self._home[value], as_operand=False))

    def _dtype(self, home: Value, as_operand: bool) -> str:
        dtype = home.array.dtype.name if isinstance(home, Constant | State) else home.dtype
        is_half = self.fusion.graph.precision == "fp16" and dtype == "float32" and self._may_be_half(home, as_operand)
        return "float16" if is_half else dtype

    def _may_be_half(self, value: Value, as_operand: bool) -> bool:
        if isinstance(value, Input | Constant | State) or value in self.fusion.overwritten:
            return False
        # A convolution's input is kept once. Other values that are also read as such, like a residual stream, twice.
        uses = self.fusion.uses[value]
        return as_operand or uses.feeds_convolution or (uses.feeds_depthwise and self.fusion.reader_count[value] == 1)

    def is_needed(self, value: Value) -> bool:
        """Whether a kernel must run for `value`."""
        if value in self._updated:
            return any(self._home[source] is not self._updated[value] for source in value.sources)
        if isinstance(value, Map) and self._home[value] is not value:
            return False
        return value.numel != 0 and (value in self.outputs or bool(self._copies[self._home[value]]))

    def targets(self, value: Value, index: Sequence[Size]) -> list[tuple[Storage, Size]]:
        """Each place where an element of `value` must be stored."""
        offset = self.fusion.offset(value, index)
        places = [(storage, offset) for storage in self._copies[self._updated.get(value, self._home[value])].values()]
        if value in self.outputs:
            places.append((self.outputs[value], flatten(index, value.shape)))
        return places

    def loads(self, body: Expr, *, as_operand: bool = False) -> Expr:
        """`body` with a load for each read of a stored value."""
        as_operand = as_operand and only_moves(body)

        def load(node: Expr) -> Expr:
            if node.kind != "read":
                return node
            storage = self.of(node.detail, as_operand=as_operand)
            return Expr("load", node.dtype, storage, indices=(self.fusion.offset(node.detail, node.indices),))

        return rewrite(body, {}, load)
