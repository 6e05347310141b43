"""Writes a row program into the loader of its reader: see prologue.slang."""

from vkdelegate.runtime.graph.expr import Expr, call, guard, in_range, slot
from vkdelegate.runtime.graph.index import Shape, coordinate, flatten, product, typical, unflatten
from vkdelegate.runtime.graph.prologue import Prologue
from vkdelegate.runtime.graph.values import reads
from vkdelegate.runtime.kernels.function import Function
from vkdelegate.runtime.kernels.kernel import Constants, Job, KernelWriter, power_of_two_above, vector_width
from vkdelegate.runtime.kernels.prologue_costs import Recomputation
from vkdelegate.runtime.kernels.statistics import RowSharing, define_statistics


def window_unroll(turns: int) -> int:
    return max(count for count in range(1, 17) if turns % count == 0)


def recomputation(job: Job, prologue: Prologue) -> Recomputation:
    program, storages = prologue.program, job.storages
    length, each = typical(program.source.shape[-1]), sum(job.bytes_read(program.source))
    others = sum(storages.item_bytes(read.detail) for read in reads(prologue.body) if read is not prologue.read)
    if program.per_element:
        return Recomputation(each + others, each * length, typical(program.numel))
    return Recomputation(each * length + others, 0, typical(program.numel))


def define_window(job: Job, writer: KernelWriter, prologue: Prologue, index: Shape, width: int) -> Constants:
    """`index` is the operand's, in the coordinates `batch`, `line`, `chunk` and `lane`."""
    program, at = prologue.program, prologue.program_index(index)
    (stage,), taps = program.stages, program.source.shape[-1]
    assert isinstance(taps, int)
    unroll = window_unroll(taps)
    tap = (*at, coordinate("step", taps // unroll) * unroll + coordinate("turn", unroll))
    writer.fold(stage.combine, stage.identity, stage.term.dtype)
    signature = "void addTap(int batch, int line, int chunk, int step, int turn, inout Total totals[WINDOW_WIDTH])"
    with writer.function(signature, width) as function:
        term = program.fill(stage.term, tap, job.read(program.source, tap))
        total = call(stage.combine, slot("totals[lane]", term.dtype), term)
        function.each(f"totals[lane] = {function.value(total, in_range(at, program.shape))};")
    return {"WINDOW_TAPS": taps, "WINDOW_UNROLL": unroll, "WINDOW_WIDTH": width}


def _define_lines(
    job: Job, writer: KernelWriter, prologue: Prologue, lines: Shape, count: int, threads: int
) -> Constants:
    source = prologue.program.source
    length = source.shape[-1]
    assert isinstance(length, int)
    width = vector_width(length)
    # All lines at once if there are threads enough, but never so few to a line that they waste memory sectors.
    row_threads = max(min(4, threads), threads // power_of_two_above(count))
    sharing = RowSharing(length, width, min(row_threads, power_of_two_above(length // width)))
    writer.integer("rowAt(int batch, int line)", flatten(tuple(map(coordinate, ("batch", "line"), lines)), lines))
    row_index = prologue.program_index((*unflatten(coordinate("row", product(lines)), lines), 0))[:-1]
    index = (*row_index, sharing.position)
    element = guard(in_range(index, source.shape), job.read(source, index), 0)
    return define_statistics(writer, prologue.program, sharing, row_index, lambda _: element) | {
        "PREPARED_LINES": count
    }


def define_prologue(
    job: Job, writer: KernelWriter, extents: Shape, width: int, *, lines: int, threads: int
) -> Constants:
    """For a product whose loader gets a batch, a line and a chunk within `extents`, and whose tile has `lines`."""
    if not job.prologue:
        return {}
    if job.prologue.program.per_element:
        return _define_lines(job, writer, job.prologue, extents[:2], lines, threads)
    batch, line, chunk = map(coordinate, ("batch", "line", "chunk"), extents)
    return define_window(job, writer, job.prologue, (batch, line, chunk * width + coordinate("lane", width)), width)


def read_through(job: Job, function: Function, index: Shape, arguments: str) -> Expr:
    """The operand's element. `arguments` is the Slang for the batch, the line and the chunk that it lies in."""
    assert job.prologue
    if job.prologue.program.per_element:
        function.before("Statistics statistics = statisticsOf(line);")
    else:
        function.before(f"let totals = foldWindow({arguments});")
    return job.storages.loads(job.prologue.element(index))
