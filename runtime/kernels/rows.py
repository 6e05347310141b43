"""Kernels for row programs: row.slang where a row lies along memory, column.slang where the results do."""

from vkdelegate.runtime.graph.expr import Expr, below, call, guard, number, rewrite, slot
from vkdelegate.runtime.graph.index import Size, ceil_divide, coordinate, product, typical, unflatten
from vkdelegate.runtime.graph.values import RowProgram, column, element, statistic
from vkdelegate.runtime.kernels.function import apply, literal, slang_type
from vkdelegate.runtime.kernels.kernel import (
    Job,
    Kernel,
    KernelWriter,
    default_threads,
    power_of_two_above,
    vector_width,
)

# Threads that it takes to keep one compute unit busy.
_THREADS_PER_UNIT = 512
_MAX_KEPT_CHUNKS = 8
# A window of up to this many elements is folded by one thread.
_MAX_WINDOW = 49


def _fill(body: Expr, current: Expr, position: Size) -> Expr:
    slots = {element(current.dtype): current, column(): number(position)}
    return rewrite(body, {}, lambda node: slots.get(node, node))


def row_program_kernel(job: Job) -> Kernel:
    program = job.form
    assert isinstance(program, RowProgram)
    if len(program.stages) == 1 and program.rank < program.source.rank:
        *outer, along = job.storages.fusion.strides(program.source)
        rows_are_closer = 0 < min(filter(None, outer), default=0) < along
        if rows_are_closer or typical(program.source.shape[-1]) <= 16:
            return _column_kernel(job, program)
    return _row_kernel(job, program)


def _row_kernel(job: Job, program: RowProgram) -> Kernel:
    device, source, writer = job.device, program.source, KernelWriter(job)
    per_element = program.rank == source.rank
    row_shape, length = source.shape[:-1], source.shape[-1]
    rows, width = product(row_shape), vector_width(length)
    chunks = max(1, typical(length) // width)

    wanted = max(_THREADS_PER_UNIT * device.compute_units // max(1, typical(rows)), chunks // _MAX_KEPT_CHUNKS, 32)
    row_threads = min(power_of_two_above(min(wanted, chunks)), 512, device.max_threads)
    if not isinstance(length, int):  # the example's length says little about later ones
        row_threads = max(row_threads, 32)
    threads = max(row_threads, default_threads(device))
    keeps_row = isinstance(length, int) and chunks <= row_threads * _MAX_KEPT_CHUNKS
    unroll = -(-chunks // row_threads) if keeps_row else 4
    steps, groups = ceil_divide(length, width * row_threads * unroll), ceil_divide(rows, threads // row_threads)

    row = coordinate("row", groups * (threads // row_threads))
    position = coordinate("chunk", steps * unroll * row_threads) * width + coordinate("lane", width)
    in_row, current = below(position, length), slot("elements[lane]", source.dtype)
    row_index = unflatten(row, row_shape) if per_element else job.storages.fusion.index_at(program, row)
    mask = below(row, rows) & in_row

    types = [stage.term.dtype for stage in program.stages]
    fields = " ".join(f"{slang_type(dtype)} stage{stage};" for stage, dtype in enumerate(types))
    identities = ", ".join(literal(stage.identity, stage.term.dtype) for stage in program.stages)
    writer.define(f"typealias Element = {slang_type(source.dtype)};\nstruct Statistics {{ {fields} }}")
    writer.define(f"Statistics start() {{ return {{ {identities} }}; }}")
    writer.integer("stepCount()", steps)
    with writer.function("void load(int row, int chunk, out Element elements[WIDTH])", width) as function:
        function.each(f"elements[lane] = {function.value(guard(mask, job.read(source, (*row_index, position)), 0))};")
    signature = "void accumulate(int stage, int chunk, Element elements[WIDTH], inout Statistics statistics)"
    with writer.function(signature, width) as function:
        for number_, stage in enumerate(program.stages):
            total = statistic(number_, stage.term.dtype).detail
            term = function.value(guard(in_row, _fill(stage.term, current, position), stage.identity))
            function.each(
                f"if (stage == {number_}) {total} = {apply(stage.combine, types[number_], total, term.code)};"
            )
    with writer.function("void merge(int stage, inout Statistics statistics, int thread, int distance)") as function:
        for number_, stage in enumerate(program.stages):
            total = statistic(number_, stage.term.dtype).detail
            merged = apply(stage.combine, types[number_], total, f"exchange({total}, thread, distance)")
            function.after(f"if (stage == {number_}) {total} = {merged};")
    if per_element:
        signature = "void writeElements(int row, int chunk, Element elements[WIDTH], Statistics statistics)"
        with writer.function(signature, width) as function:
            job.write(function, (*row_index, position), [_fill(program.result, current, position)], mask)
    else:
        with writer.function("void writeRow(int row, Statistics statistics)") as function:
            job.write(function, row_index, [program.result], below(row, rows))

    constants = {
        "WIDTH": width,
        "ROW_THREADS": row_threads,
        "UNROLL": unroll,
        "KEEPS_ROW": "true" if keeps_row else "false",
        "STAGES": len(program.stages),
        "PER_ELEMENT": per_element,
    }
    return writer.finish("row", "row.slang", threads=threads, groups=groups, constants=constants, uses_subgroups=True)


def _column_kernel(job: Job, program: RowProgram) -> Kernel:
    device, source, writer, fusion = job.device, program.source, KernelWriter(job), job.storages.fusion
    (stage,), length, rows = program.stages, source.shape[-1], program.numel
    dtype, threads = stage.term.dtype, default_threads(device)
    innermost = next((program.shape[axis] for axis in reversed(fusion.order[program]) if program.shape[axis] != 1), 1)
    width = vector_width(innermost)
    chunks = max(1, typical(rows) // width)

    slices = 1
    if not isinstance(length, int) or length > _MAX_WINDOW or (length > 25 and chunks < 16 * threads):
        wanted = _THREADS_PER_UNIT * device.compute_units // chunks
        slices = min(
            power_of_two_above(min(wanted, typical(length) // 4)), threads // min(8, power_of_two_above(chunks))
        )
    unroll = 4
    if isinstance(length, int) and length <= _MAX_WINDOW * slices:
        turns = max(1, -(-length // slices))
        unroll = max(count for count in range(1, 17) if turns % count == 0)
    steps, groups = ceil_divide(length, unroll * slices), ceil_divide(rows // width, threads // slices)

    chunk = coordinate("chunk", groups * (threads // slices))
    index, in_rows = fusion.index_at(program, chunk * width + coordinate("lane", width)), below(chunk, rows // width)
    position = (coordinate("step", steps) * unroll + coordinate("turn", unroll)) * slices + coordinate("slice", slices)
    total = slot("totals[lane]", dtype)

    writer.fold(stage.combine, stage.identity, dtype)
    writer.integer("stepCount()", steps)
    signature = "void accumulate(int chunk, int step, int turn, int slice, inout Total totals[WIDTH])"
    with writer.function(signature, width) as function:
        term = guard(
            below(position, length), _fill(stage.term, job.read(source, (*index, position)), position), stage.identity
        )
        function.each(f"totals[lane] = {function.value(call(stage.combine, total, term), in_rows)};")
    with writer.function("void write(int chunk, Total totals[WIDTH])", width) as function:
        job.write(function, index, [rewrite(program.result, {}, lambda _: total)], in_rows)
    constants = {"WIDTH": width, "SLICES": slices, "UNROLL": unroll}
    return writer.finish(
        "column", "column.slang", threads=threads, groups=groups, constants=constants, uses_subgroups=True
    )
