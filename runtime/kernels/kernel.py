"""A kernel, and the writer that assembles its source: generated definitions, then a file from `shaders/`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.compute_graph import require
from vkdelegate.runtime.graph.expr import Expr, rewrite
from vkdelegate.runtime.graph.index import MAX_ELEMENTS, Size, Symbol, bounds, typical
from vkdelegate.runtime.graph.prologue import Prologue
from vkdelegate.runtime.graph.values import Value, coordinates, reads
from vkdelegate.runtime.kernels.function import Function, apply, indent, literal, slang_type
from vkdelegate.runtime.kernels.storage import Storage, Storages

# Longer grids wrap into rows of this many workgroups. Every device allows it.
GRID_WIDTH = 65535

Constants = dict[str, int | str]


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    groups: Size
    pointers: tuple[Storage, ...]
    symbols: tuple[str, ...]
    written: frozenset[Storage]
    flops: Size = 0


@dataclass(frozen=True, eq=False)
class Job:
    """What one kernel must do: compute `form`, and store `result`, which is `form` itself or its epilogue."""

    form: Value
    result: Value
    storages: Storages
    device: Capabilities
    prologue: Prologue | None = None  # which the kernel runs itself

    @property
    def epilogue_width(self) -> int:
        return 1 if self.result is self.form else self.storages.fusion.epilogues[self.result].width

    @property
    def columns(self) -> Size:
        """That the kernel writes, which includes any padding."""
        epilogue = self.storages.fusion.epilogues.get(self.result)
        return epilogue.columns if epilogue and epilogue.columns else self.form.shape[-1]

    def read(self, value: Value, index: Sequence[Size], *, as_operand: bool = False) -> Expr:
        return self.storages.loads(self.storages.fusion.expand(value, index), as_operand=as_operand)

    def bytes_read(self, value: Value) -> list[int]:
        """The size of each read that one element of `value` takes."""
        body = self.storages.fusion.expand(value, coordinates(value.shape))
        return [self.storages.item_bytes(read.detail) for read in reads(body)]

    def write(self, function: Function, index: Sequence[Size], computed: Sequence[Expr], mask: Expr) -> None:
        """Apply the epilogue and store.

        `computed` is the form's element at `index`, and its neighbours for a wider epilogue.
        """
        fusion = self.storages.fusion
        element = computed[0]
        if self.result is not self.form:
            is_padded = fusion.epilogues[self.result].columns
            offset = index[1] * self.columns + index[2] if is_padded else fusion.offset(self.form, index)
            index = fusion.index_at(self.result, offset // self.epilogue_width)
            body = fusion.compute(self.result, index)
            own = [read for read in reads(body) if read.detail is self.form]
            own.sort(key=lambda read: typical(fusion.offset(self.form, read.indices)))
            element = rewrite(body, {}, lambda node: computed[own.index(node) % len(computed)] if node in own else node)
        element = self.storages.loads(element)
        for storage, offset in self.storages.targets(self.result, index):
            function.store(storage, offset, element, mask)


class KernelWriter:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._by_address = "bufferDeviceAddress" in job.device.features
        self._pointers: dict[Storage, str] = {}
        self._symbols: dict[str, str] = {}
        self._written: set[Storage] = set()
        self._definitions: list[str] = []

    def pointer(self, storage: Storage, *, writes: bool = False) -> str:
        if writes:
            self._written.add(storage)
        field = self._pointers.setdefault(storage, f"memory{len(self._pointers)}")
        return f"arguments.{field}" if self._by_address else field

    def symbol(self, symbol: Symbol) -> str:
        # Numbered, since no text from a file may reach shader source.
        return "arguments." + self._symbols.setdefault(symbol.name, f"size{len(self._symbols)}")

    def report(self, message: str) -> str:
        storages = self._job.storages
        return f"reportError({self.pointer(storages.error)}, {storages.error_code(message)})"

    def define(self, text: str) -> None:
        if text not in self._definitions:
            self._definitions.append(text)

    def must_not_overflow(self, index: Size) -> None:
        for end in bounds(index):
            self._job.storages.fusion.graph.assume_between(end, -MAX_ELEMENTS)

    @contextlib.contextmanager
    def function(self, signature: str, width: int = 1) -> Iterator[Function]:
        function = Function(self, width)
        yield function
        self.define("\n".join([signature + " {", *indent(function.body()), "}"]))

    def integer(self, signature: str, value: Size) -> None:
        with self.function(f"int {signature}") as function:
            function.after(f"return {function.index(value)};")

    def fold(self, combine: str, identity: float, dtype: str) -> None:
        self.define(f"typealias Total = {slang_type(dtype)};")
        self.define(f"Total identity() {{ return {literal(identity, dtype)}; }}")
        self.define(f"Total combine(Total a, Total b) {{ return {apply(combine, dtype, 'a', 'b')}; }}")

    def finish(
        self,
        name: str,
        template: str,
        *,
        threads: int,
        groups: Size,
        constants: Mapping[str, int | str],
        uses_subgroups: bool = False,
        flops: Size = 0,
    ) -> Kernel:
        device = self._job.device
        self.integer("groupCount()", groups)
        self.must_not_overflow(groups)
        if device.cuts_loops_short:
            message = f"A loop is too long for {device.driver}, which stops after 65,535 trips. Use Mesa 26.2 or later."
            self.define(f"void reportCutLoop() {{ {self.report(message)}; }}")
        needed = 8 * len(self._pointers) + 4 * len(self._symbols)
        require(needed <= device.push_constant_bytes, f"a kernel needs {needed} bytes of push constants")
        macros = {
            "THREADS": threads,
            "GRID_WIDTH": GRID_WIDTH,
            "SUBGROUP_SIZE": device.subgroup_size,
            "USES_SUBGROUPS": uses_subgroups and device.subgroup_size > 1,
            "PRESERVE_SPECIAL_VALUES": "shaderSignedZeroInfNanPreserveFloat32" in device.features,
            "CUTS_LOOPS_SHORT": device.cuts_loops_short,
            **constants,
        }
        pointers = [f"Memory {field};" for field in self._pointers.values()]
        lines = [
            "import memory;" if self._by_address else "import bound_memory;",
            "import scalar;",
            *(f"#define {macro} {int(value) if isinstance(value, bool) else value}" for macro, value in macros.items()),
            "struct Arguments {",
            *indent(pointers if self._by_address else []),
            *indent([f"int {field};" for field in self._symbols.values()]),
            "}",
            "[[vk::push_constant]] ConstantBuffer<Arguments> arguments;",
            *(f"[[vk::binding({number})]] {line}" for number, line in enumerate(pointers) if not self._by_address),
            *self._definitions,
            f'#include "{template}"' if template else "",
            '#include "entry.slang"',
        ]
        if prologue := self._job.prologue:
            name += f" after {prologue.program.origin[0]}"
        return Kernel(
            name,
            "\n".join(lines) + "\n",
            groups,
            tuple(self._pointers),
            tuple(self._symbols),
            frozenset(self._written),
            flops,
        )


def power_of_two_above(value: int) -> int:
    return 1 << max(0, value - 1).bit_length()


def default_threads(device: Capabilities) -> int:
    return max(128, device.subgroup_size)


def vector_width(size: Size, widest: int = 4) -> int:
    """The widest run of elements that divides `size`."""
    return next(width for width in (16, 8, 4, 2, 1) if width <= widest and size % width == 0)
