"""Kernels for scans and sorts: see scan.slang and sort.slang."""

from vkdelegate.runtime.graph.dtypes import extremes
from vkdelegate.runtime.graph.expr import guard, in_range, number, slot
from vkdelegate.runtime.graph.index import ceil_divide, coordinate, limits, unflatten
from vkdelegate.runtime.graph.values import SORT_BLOCK, Scan, Sort
from vkdelegate.runtime.kernels.function import slang_type
from vkdelegate.runtime.kernels.kernel import Job, Kernel, KernelWriter, default_threads, power_of_two_above


def scan_kernel(job: Job) -> Kernel:
    scan, writer, width, threads = job.form, KernelWriter(job), 4, default_threads(job.device)
    assert isinstance(scan, Scan)
    rows, length = scan.shape
    row_threads = min(threads, power_of_two_above(-(-limits(length)[1] // width)))
    steps, groups = ceil_divide(length, width * row_threads), ceil_divide(rows, threads // row_threads)
    position = coordinate("chunk", steps * row_threads) * width + coordinate("lane", width)
    index = (coordinate("row", groups * (threads // row_threads)), position)
    mask = in_range(index, scan.shape)

    writer.fold(scan.combine, scan.identity, scan.dtype)
    writer.integer("stepCount()", steps)
    with writer.function("void load(int row, int chunk, out Total totals[WIDTH])", width) as function:
        function.each(f"totals[lane] = {function.value(guard(mask, job.read(scan.source, index), scan.identity))};")
    with writer.function("void write(int row, int chunk, Total totals[WIDTH])", width) as function:
        job.write(function, index, [slot("totals[lane]", scan.dtype)], mask)
    constants = {"WIDTH": width, "ROW_THREADS": row_threads}
    return writer.finish("scan", "scan.slang", threads=threads, groups=groups, constants=constants, uses_subgroups=True)


def sort_kernel(job: Job) -> Kernel:
    sort, writer = job.form, KernelWriter(job)
    assert isinstance(sort, Sort)
    (rows, length), dtype = sort.shape, sort.source.dtype
    block = min(SORT_BLOCK, power_of_two_above(limits(length)[1]))
    tile, blocks = max(block, 256), ceil_divide(length, block)
    groups = ceil_divide(rows * blocks, tile // block)
    row, part = unflatten(coordinate("block", groups * (tile // block)), (groups * tile, blocks))
    index = (row, part * block + coordinate("position", block))
    mask = in_range(index, sort.shape)

    writer.define(f"typealias Key = {slang_type(dtype)};")
    with writer.function("Key load(int block, int position)") as function:
        function.after(f"return {function.value(guard(mask, job.read(sort.source, index), extremes(dtype)[1]))};")
    with writer.function("void write(int block, int position, int source)") as function:
        job.write(function, index, [slot("source", "int32") + number(part * block)], mask)
    threads = max(default_threads(job.device), min(tile // 2, job.device.max_threads))
    return writer.finish("sort", "sort.slang", threads=threads, groups=groups, constants={"BLOCK": block, "TILE": tile})
