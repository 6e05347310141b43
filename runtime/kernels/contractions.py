"""Kernels for contractions: see gemm.slang."""

from vkdelegate.runtime.graph.expr import Expr, below, guard, in_range, slot
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, coordinate, unflatten
from vkdelegate.runtime.graph.values import Contraction, Value
from vkdelegate.runtime.kernels.function import Function
from vkdelegate.runtime.kernels.kernel import Constants, Job, Kernel, KernelWriter
from vkdelegate.runtime.kernels.prologues import define_prologue, read_through
from vkdelegate.runtime.kernels.storage import Storage
from vkdelegate.runtime.kernels.tiles import Problem, Tile, chunk_elements


def uses_matrices(job: Job, *operands: Value) -> bool:
    halves = job.storages.fusion.graph.precision == "fp16" or all(value.dtype == "float16" for value in operands)
    return halves and job.device.matrix_shape is not None


def fragment_constants(job: Job, cooperative: bool) -> dict[str, int]:
    shape = job.device.matrix_shape if cooperative and job.device.matrix_shape else ()
    return {"COOPERATIVE": cooperative, **dict(zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), shape, strict=False))}


def read_operand(job: Job, operand: Value, index: Shape, *, may_be_half: bool = True) -> Expr:
    """An element as float32, or zero past the edges."""
    return guard(in_range(index, operand.shape), job.read(operand, index, as_operand=may_be_half).to("float32"), 0)


def read_left(job: Job, function: Function, index: Shape, chunk: str) -> Expr:
    """The same for a product's left operand, through any prologue. `chunk` is the Slang for the loader's chunk."""
    product = job.form
    assert isinstance(product, Contraction)
    if not job.prologue:
        # Before its norm a residual stream may not fit in a half.
        return read_operand(job, product.left, index, may_be_half=not product.norm)
    element = read_through(job, function, index, f"batch, line, {chunk}")
    return guard(in_range(index, product.left.shape), element.to("float32"), 0)


def define_write(job: Job, writer: KernelWriter, signature: str, place: Shape, count: int) -> None:
    """The function that takes the sums of `count` neighbouring columns through the epilogue."""
    (batch, row, run), together = place, job.epilogue_width
    with writer.function(signature, count // together) as function:
        column = run * count + function.lane * together
        sums = [slot(f"sums[lane * {together} + {neighbour}]", "float32") for neighbour in range(together)]
        job.write(function, (batch, row, column), sums, below(row, job.form.shape[1]) & below(column, job.columns))


def define_split_memory(writer: KernelWriter, tiles: Size, splits: int, floats: int) -> Constants:
    """Where workgroups that share a tile leave `floats` sums each and count their arrivals. Returns the constants."""
    if splits > 1:
        partial_sums, arrivals = (
            Storage("arena", "float32", tiles * splits * floats),
            Storage("counters", "int32", tiles),
        )
        writer.define(f"Memory partialSums() {{ return {writer.pointer(partial_sums, writes=True)}; }}")
        writer.define(f"Memory arrivals() {{ return {writer.pointer(arrivals, writes=True)}; }}")
    return {"SPLITS": splits, "USES_MEMORY_MODEL": splits > 1}


def gemm_kernel(job: Job, problem: Problem, tile: Tile) -> Kernel:
    product, writer, cooperative = job.form, KernelWriter(job), problem.cooperative
    assert isinstance(product, Contraction)
    (batches, rows, columns), depth = product.shape, product.left.shape[-1]
    width = chunk_elements(cooperative)
    row_tiles, column_tiles = ceil_divide(rows, tile.rows), ceil_divide(columns, tile.columns)
    tiles, steps = batches * row_tiles * column_tiles, ceil_divide(depth, tile.chunks * width * tile.splits)

    # Workgroups that run together share the larger operand's lines, and sweep the smaller one, which stays in cache.
    group = coordinate("group", tiles)
    if problem.rows < problem.columns:
        tile_batch, tile_column, tile_row = unflatten(group, (batches, column_tiles, row_tiles))
    else:
        tile_batch, tile_row, tile_column = unflatten(group, (batches, row_tiles, column_tiles))
    writer.integer("tileBatch(int group)", tile_batch)
    writer.integer("tileRow(int group)", tile_row * tile.rows)
    writer.integer("tileColumn(int group)", tile_column * tile.columns)
    writer.integer("stepCount()", steps)

    batch, constants = coordinate("batch", batches), Constants(fragment_constants(job, cooperative))
    chunk = coordinate("step", steps * tile.splits) * tile.chunks + coordinate("chunk", tile.chunks)
    for side, operand, lines in (
        ("Left", product.left, row_tiles * tile.rows),
        ("Right", product.right, column_tiles * tile.columns),
    ):
        with writer.function(f"uint4 load{side}(int batch, int line, int step, int chunk)", width) as function:
            index = (batch, coordinate("line", lines), chunk * width + function.lane)
            element = (
                read_left(job, function, index, "step * CHUNKS + chunk")
                if side == "Left"
                else read_operand(job, operand, index)
            )
            function.after(f"return {function.chunk(element, 'float16' if cooperative else 'float32')};")
        _, across, along = job.storages.fusion.strides(operand)
        constants[f"{side.upper()}_ALONG_LINES"] = "true" if 0 < across < along else "false"
    row, quad = coordinate("row", row_tiles * tile.rows), coordinate("quad", column_tiles * (tile.columns // 4))
    define_write(job, writer, "void write(int batch, int row, int quad, float4 sums)", (batch, row, quad), 4)

    threads, extents = (
        tile.threads(job.device, cooperative),
        (batches, row_tiles * tile.rows, steps * tile.splits * tile.chunks),
    )
    constants |= define_prologue(job, writer, extents, width, lines=tile.rows, threads=threads)
    constants |= define_split_memory(writer, tiles, tile.splits, tile.rows * tile.columns)
    constants |= {
        "TILE_M": tile.rows,
        "TILE_N": tile.columns,
        "CHUNKS": tile.chunks,
        "GRID_M": tile.grid_rows,
        "GRID_N": tile.grid_columns,
        "SLICES": tile.slices,
        "PREFETCH": tile.prefetch,
        "BUFFERS": tile.buffers,
        "SHARED_CHUNKS": tile.shared_chunks(job.device, cooperative),
    }
    return writer.finish(
        f"{'gemm_cooperative' if cooperative else 'gemm'} {rows}x{columns}x{depth} [{tile}]",
        "gemm.slang",
        threads=threads,
        groups=tiles * tile.splits,
        constants=constants,
        uses_subgroups="PREPARED_LINES" in constants,
        flops=2 * product.numel * depth,
    )
