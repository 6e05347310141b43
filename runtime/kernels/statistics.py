"""The reductions of a row program, for its own kernel or for a prologue: see statistics.slang."""

from collections.abc import Callable
from dataclasses import dataclass

from vkdelegate.runtime.graph.expr import Expr, below, guard, slot
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, coordinate, typical
from vkdelegate.runtime.graph.values import RowProgram, statistic
from vkdelegate.runtime.kernels.function import Function, apply, literal, slang_type
from vkdelegate.runtime.kernels.kernel import Constants, KernelWriter

MAX_KEPT_CHUNKS = 8


@dataclass(frozen=True)
class RowSharing:
    """How threads divide a row."""

    length: Size
    width: int
    threads: int
    spacing: int = 1

    @property
    def turns(self) -> int:
        return max(1, -(-typical(self.length) // (self.width * self.threads)))

    @property
    def keeps_row(self) -> bool:
        return isinstance(self.length, int) and self.turns <= MAX_KEPT_CHUNKS

    @property
    def unroll(self) -> int:
        return self.turns if self.keeps_row else 4

    @property
    def steps(self) -> Size:
        return ceil_divide(self.length, self.width * self.threads * self.unroll)

    @property
    def chunk(self) -> Size:
        return coordinate("chunk", self.steps * self.unroll * self.threads)

    @property
    def position(self) -> Size:
        return self.chunk * self.width + coordinate("lane", self.width)


def define_statistics(
    writer: KernelWriter, program: RowProgram, sharing: RowSharing, row_index: Shape, load: Callable[[Function], Expr]
) -> Constants:
    """`row_index` is in the coordinate `row`. `load` gives that row's element at `sharing.position`, or zero."""
    index, types = (*row_index, sharing.position), [stage.term.dtype for stage in program.stages]
    fields = " ".join(f"{slang_type(dtype)} stage{stage};" for stage, dtype in enumerate(types))
    identities = ", ".join(literal(stage.identity, stage.term.dtype) for stage in program.stages)
    writer.define(f"typealias Element = {slang_type(program.source.dtype)};\nstruct Statistics {{ {fields} }}")
    writer.define(f"Statistics start() {{ return {{ {identities} }}; }}")
    writer.integer("rowStepCount()", sharing.steps)
    with writer.function(
        "void loadRow(int row, int chunk, out Element elements[ROW_WIDTH])", sharing.width
    ) as function:
        function.each(f"elements[lane] = {function.value(load(function))};")

    totals = [statistic(number, dtype).detail for number, dtype in enumerate(types)]
    signature = (
        "void accumulate(int stage, int row, int chunk, Element elements[ROW_WIDTH], inout Statistics statistics)"
    )
    with writer.function(signature, sharing.width) as function:
        for number, (stage, total) in enumerate(zip(program.stages, totals, strict=True)):
            filled = program.fill(stage.term, index, slot("elements[lane]", program.source.dtype))
            term = function.value(guard(below(sharing.position, sharing.length), filled, stage.identity))
            function.each(f"if (stage == {number}) {total} = {apply(stage.combine, types[number], total, term.code)};")
    with writer.function("void merge(int stage, inout Statistics statistics, int thread, int distance)") as function:
        for number, (stage, total) in enumerate(zip(program.stages, totals, strict=True)):
            merged = apply(stage.combine, types[number], total, f"exchange({total}, thread, distance)")
            function.after(f"if (stage == {number}) {total} = {merged};")
    return {
        "ROW_WIDTH": sharing.width,
        "ROW_THREADS": sharing.threads,
        "ROW_SPACING": sharing.spacing,
        "ROW_UNROLL": sharing.unroll,
        "KEEPS_ROW": "true" if sharing.keeps_row else "false",
        "STAGES": len(program.stages),
    }
