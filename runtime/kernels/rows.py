"""Kernels for row programs: column.slang for a fold whose results are neighbours in memory, or else row.slang."""

from vkdelegate.runtime.graph.expr import Expr, below, call, guard, rewrite, slot
from vkdelegate.runtime.graph.fusion import index_in_order
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, coordinate, product, typical
from vkdelegate.runtime.graph.values import MAX_WINDOW, RowProgram
from vkdelegate.runtime.kernels.function import Function
from vkdelegate.runtime.kernels.kernel import (
    Job,
    Kernel,
    KernelWriter,
    default_threads,
    power_of_two_above,
    vector_width,
)
from vkdelegate.runtime.kernels.prologues import define_window, read_through, window_unroll
from vkdelegate.runtime.kernels.statistics import MAX_KEPT_CHUNKS, RowSharing, define_statistics

# Threads that it takes to keep one compute unit busy.
_THREADS_PER_UNIT = 512
_MAX_ROW_THREADS = 512
# Neighbouring rows that fill a memory sector.
_ROWS_PER_SECTOR = 8


def row_program_kernel(job: Job) -> Kernel:
    program = job.form
    assert isinstance(program, RowProgram)
    *outer, along = job.storages.fusion.strides(program.source)
    rows_are_closer = 0 < min(filter(None, outer), default=0) < along
    # No stride shows along an axis that is read at looked-up positions.
    is_short = typical(program.source.shape[-1]) <= (16 if along else MAX_WINDOW)
    if program.is_fold and (is_short or rows_are_closer or (not along and 1 in outer)):
        return _column_kernel(job, program)
    return _row_kernel(job, program, is_across=rows_are_closer and not program.per_element)


def takes_window(job: Job) -> bool:
    """Whether each thread of a row can fold one chunk's windows, as it would in a kernel of their own."""
    assert isinstance(job.form, RowProgram) and job.prologue
    length = job.form.source.shape[-1]
    return (
        job.prologue.program.numel == job.form.numel
        and typical(length) // vector_width(length) <= min(_MAX_ROW_THREADS, job.device.max_threads)
        and job.storages.fusion.strides(job.form.source)[-1] == 1
    )


def _share_rows(job: Job, program: RowProgram, rows: Size, *, is_across: bool) -> RowSharing:
    device, length = job.device, program.source.shape[-1]
    width = 1 if is_across else vector_width(length)
    chunks = max(1, typical(length) // width)
    # Along a row it takes a subgroup's worth of threads to read whole lines of memory. Across rows, neighbours do.
    least = -(-chunks // MAX_KEPT_CHUNKS) if is_across else max(chunks // MAX_KEPT_CHUNKS, 32)
    wanted = max(_THREADS_PER_UNIT * device.compute_units // max(1, typical(rows)), least)
    most = min(_MAX_ROW_THREADS, device.max_threads) // (_ROWS_PER_SECTOR if is_across else 1)
    threads = min(power_of_two_above(chunks if job.prologue else min(wanted, chunks)), most)
    if not isinstance(length, int):  # the example's length says little about later ones
        threads = max(threads, min(32, most))
    spacing = max(_ROWS_PER_SECTOR, default_threads(device) // threads) if is_across else 1
    return RowSharing(length, width, threads, spacing)


def _row_kernel(job: Job, program: RowProgram, *, is_across: bool) -> Kernel:
    """When `is_across`, neighbouring threads take neighbouring rows."""
    source, writer, row_shape = program.source, KernelWriter(job), program.source.shape[:-1]
    rows, order = product(row_shape), [axis for axis in job.storages.fusion.order[program] if axis < len(row_shape)]
    sharing = _share_rows(job, program, rows, is_across=is_across)
    threads = max(sharing.threads * sharing.spacing, default_threads(job.device))
    groups = ceil_divide(rows, threads // sharing.threads)

    def row_named(name: str) -> tuple[Shape, Expr]:
        row = coordinate(name, groups * (threads // sharing.threads))
        return index_in_order(row, row_shape, order), below(row, rows)

    row_index, in_rows = row_named("row")
    index, mask = (*row_index, sharing.position), in_rows & below(sharing.position, sharing.length)

    def load(function: Function) -> Expr:
        return guard(
            mask, read_through(job, function, index, "0, row, chunk") if job.prologue else job.read(source, index), 0
        )

    constants = define_statistics(writer, program, sharing, row_index, load) | {"PER_ELEMENT": program.per_element}
    if job.prologue:
        constants |= define_window(job, writer, job.prologue, (*row_named("line")[0], sharing.position), sharing.width)
    if program.per_element:
        signature = "void writeElements(int row, int chunk, Element elements[ROW_WIDTH], Statistics statistics)"
        with writer.function(signature, sharing.width) as function:
            job.write(
                function, index, [program.fill(program.result, index, slot("elements[lane]", source.dtype))], mask
            )
    else:
        results = product(program.shape[len(row_shape) :])
        with writer.function("void writeRow(int row, Statistics statistics)", typical(results)) as function:
            place = (*row_index, function.lane)
            job.write(function, place[: program.rank], [program.fill(program.result, place)], in_rows)
    return writer.finish("row", "row.slang", threads=threads, groups=groups, constants=constants, uses_subgroups=True)


def _column_kernel(job: Job, program: RowProgram) -> Kernel:
    device, source, writer, fusion = job.device, program.source, KernelWriter(job), job.storages.fusion
    (stage,), length, rows = program.stages, source.shape[-1], program.numel
    dtype, threads = stage.term.dtype, default_threads(device)
    innermost = next((program.shape[axis] for axis in reversed(fusion.order[program]) if program.shape[axis] != 1), 1)
    # Eight halves make one load, if that leaves threads enough.
    is_wide = set(job.bytes_read(source)) == {2} and typical(rows) // 8 >= _THREADS_PER_UNIT * device.compute_units
    width = vector_width(innermost, 8 if is_wide else 4)
    chunks = max(1, typical(rows) // width)

    slices = 1
    if not isinstance(length, int) or length > MAX_WINDOW or (length > 25 and chunks < 16 * threads):
        wanted = _THREADS_PER_UNIT * device.compute_units // chunks
        slices = min(
            power_of_two_above(min(wanted, typical(length) // 4)), threads // min(8, power_of_two_above(chunks))
        )
    unroll = 4
    if isinstance(length, int) and length <= MAX_WINDOW * slices:
        unroll = window_unroll(max(1, -(-length // slices)))
    steps, groups = ceil_divide(length, unroll * slices), ceil_divide(rows // width, threads // slices)

    chunk = coordinate("chunk", groups * (threads // slices))
    index, in_rows = fusion.index_at(program, chunk * width + coordinate("lane", width)), below(chunk, rows // width)
    position = (coordinate("step", steps) * unroll + coordinate("turn", unroll)) * slices + coordinate("slice", slices)
    total = slot("totals[lane]", dtype)

    writer.fold(stage.combine, stage.identity, dtype)
    writer.integer("stepCount()", steps)
    signature = "void accumulate(int chunk, int step, int turn, int slice, inout Total totals[WIDTH])"
    with writer.function(signature, width) as function:
        at = (*index, position)
        term = guard(below(position, length), program.fill(stage.term, at, job.read(source, at)), stage.identity)
        function.each(f"totals[lane] = {function.value(call(stage.combine, total, term), in_rows)};")
    with writer.function("void write(int chunk, Total totals[WIDTH])", width) as function:
        job.write(function, index, [rewrite(program.result, {}, lambda _: total)], in_rows)
    constants = {"WIDTH": width, "SLICES": slices, "UNROLL": unroll}
    return writer.finish(
        "column", "column.slang", threads=threads, groups=groups, constants=constants, uses_subgroups=True
    )
