"""Kernels for a single row, as a decoder has for each token: gemv.slang and attention_decode.slang.

They are bound by memory and by latency, so their tiles only decide how the reads are spread.
"""

import itertools
import math
from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.expr import below, constant, guard, slot
from vkdelegate.runtime.graph.index import ceil_divide, coordinate, maximum, product, unflatten
from vkdelegate.runtime.graph.values import Attention, Contraction
from vkdelegate.runtime.kernels.attention import AttentionProblem
from vkdelegate.runtime.kernels.contractions import define_split_memory, define_write, read_left, read_operand
from vkdelegate.runtime.kernels.function import literal
from vkdelegate.runtime.kernels.kernel import Constants, Job, Kernel, KernelWriter, power_of_two_above
from vkdelegate.runtime.kernels.prologue_costs import added_time
from vkdelegate.runtime.kernels.prologues import define_prologue
from vkdelegate.runtime.kernels.tiles import Problem, can_split

_WIDTH = 8


@dataclass(frozen=True)
class VectorTile:
    columns: int  # of each thread
    depth_threads: int
    threads: int

    def __str__(self) -> str:
        return f"c{self.columns} t{self.threads}/{self.depth_threads}"


def vector_candidates(problem: Problem, device: Capabilities) -> list[VectorTile]:
    most = power_of_two_above(-(-problem.depth // _WIDTH))
    return [
        VectorTile(columns, depth_threads, threads)
        for columns, depth_threads, threads in itertools.product((2, 4, 8), (1, 4, 8, 16, 32, 64, 128, 256), (128, 256))
        if min(most, 8) // 2 <= depth_threads <= min(threads, most)
        and device.subgroup_size <= threads <= device.max_threads
    ]


def estimate_vector(problem: Problem, tile: VectorTile, device: Capabilities) -> float:
    """Microseconds, roughly. A thread keeps few loads in flight, so short threads win until a device is crowded."""
    turns = math.ceil(problem.depth / _WIDTH / tile.depth_threads)
    per_unit = problem.batch * problem.rows * problem.columns / tile.columns * tile.depth_threads / device.compute_units
    waiting = 0.25 * turns * (tile.columns + 1) * max(1.0, per_unit / 2048)
    adding = 0.05 * math.log2(tile.depth_threads) * tile.columns * per_unit / 2048
    prologue = added_time(
        problem.prologue, turns * _WIDTH, 1, tile.threads, per_unit / tile.threads, 1024 / tile.threads
    )
    return waiting + adding + prologue + tile.threads / 1e4


def gemv_kernel(job: Job, problem: Problem, tile: VectorTile) -> Kernel:
    contraction, writer = job.form, KernelWriter(job)
    assert isinstance(contraction, Contraction)
    (batches, rows, columns), depth = contraction.shape, contraction.left.shape[-1]
    turns = math.ceil(problem.depth / _WIDTH / tile.depth_threads)
    unroll = math.ceil(turns / math.ceil(turns * tile.columns / 16))
    steps, runs_per_group = ceil_divide(depth, _WIDTH * tile.depth_threads * unroll), tile.threads // tile.depth_threads
    column_tiles = ceil_divide(job.columns, tile.columns * runs_per_group)
    groups, runs = batches * column_tiles * rows, column_tiles * runs_per_group

    tile_batch, tile_column, tile_row = unflatten(coordinate("group", groups), (batches, column_tiles, rows))
    writer.integer("tileBatch(int group)", tile_batch)
    writer.integer("tileRow(int group)", tile_row)
    writer.integer("tileRun(int group)", tile_column * runs_per_group)
    writer.integer("stepCount()", steps)
    chunks = steps * unroll * tile.depth_threads
    batch, chunk = coordinate("batch", batches), coordinate("chunk", chunks)
    operands = [("Left", contraction.left, rows), ("Right", contraction.right, runs * tile.columns)]
    constants: Constants = {
        "WIDTH": _WIDTH,
        "COLUMNS": tile.columns,
        "DEPTH_THREADS": tile.depth_threads,
        "UNROLL": unroll,
    }
    constants["NORMALIZES"] = bool(contraction.norm)
    if norm := contraction.norm:
        operands.append(("Normalized", norm.rows, rows))
        constants |= {"EPSILON": literal(norm.epsilon, "float32"), "DEPTH": problem.depth}
    for name, operand, lines in operands:
        with writer.function(
            f"void load{name}(int batch, int line, int chunk, out float values[WIDTH])", _WIDTH
        ) as function:
            index = (batch, coordinate("line", lines), chunk * _WIDTH + function.lane)
            element = (
                read_left(job, function, index, "chunk")
                if name == "Left"
                else read_operand(job, operand, index, may_be_half=not norm)
            )
            function.each(f"values[lane] = {function.value(element)};")
    constants |= define_prologue(job, writer, (batches, rows, chunks), _WIDTH, lines=1, threads=tile.threads)
    signature = "void write(int batch, int row, int run, float sums[COLUMNS])"
    define_write(job, writer, signature, (batch, coordinate("row", rows), coordinate("run", runs)), tile.columns)
    name, flops = f"gemv {rows}x{columns}x{depth} [{tile}]", 2 * contraction.numel * depth
    return writer.finish(
        name, "gemv.slang", threads=tile.threads, groups=groups, constants=constants, uses_subgroups=True, flops=flops
    )


@dataclass(frozen=True)
class DecodeTile:
    threads: int
    unroll: int
    splits: int

    def __str__(self) -> str:
        return f"t{self.threads} u{self.unroll} s{self.splits}"

    def keys_per_step(self, problem: AttentionProblem) -> int:
        return self.threads // _feature_threads(problem) * self.unroll * self.splits


def _feature_threads(problem: AttentionProblem) -> int:
    return power_of_two_above(-(-max(problem.features, problem.value_features) // _WIDTH))


def decode_candidates(problem: AttentionProblem, device: Capabilities) -> list[DecodeTile]:
    tiles = itertools.starmap(DecodeTile, itertools.product((128, 256, 512), (1, 2, 4), (1, 2, 4, 8, 16, 32)))
    return [
        tile
        for tile in tiles
        if device.subgroup_size <= tile.threads <= min(device.max_threads, device.shared_bytes // 64)
        and (tile.splits == 1 or (can_split(device) and tile.keys_per_step(problem) < 2 * problem.keys))
        and tile.splits * _feature_threads(problem) <= tile.threads
    ]


def estimate_decode(problem: AttentionProblem, tile: DecodeTile, device: Capabilities) -> float:
    """Microseconds, roughly."""
    steps = math.ceil(problem.keys / tile.keys_per_step(problem))
    crowding = max(1.0, problem.heads * problem.queries * tile.splits * tile.threads / device.compute_units / 1024)
    return crowding * (1 + steps * (1 + 0.5 * tile.unroll)) + 2 * (tile.splits > 1) + tile.threads / 1000


def decode_kernel(job: Job, problem: AttentionProblem, tile: DecodeTile) -> Kernel:
    attention, writer, feature_threads = job.form, KernelWriter(job), _feature_threads(problem)
    assert isinstance(attention, Attention)
    rows, keys = product(attention.shape[:3]), attention.key.shape[2]
    steps = ceil_divide(keys, tile.keys_per_step(problem))
    *head, query = unflatten(coordinate("row", rows), attention.shape[:3])
    key, feature = (
        coordinate("key", steps * tile.keys_per_step(problem)),
        coordinate("chunk", feature_threads) * _WIDTH + coordinate("lane", _WIDTH),
    )

    writer.integer("stepCount()", steps)
    with writer.function("void loadQuery(int row, int chunk, out float values[8])", _WIDTH) as function:
        function.each(
            "values[lane] = "
            f"{function.value(read_operand(job, attention.query, (*head, query, feature), may_be_half=False))};"
        )
    for name, operand in (("Key", attention.key), ("Value", attention.value)):
        with writer.function(f"void load{name}(int row, int key, int chunk, out float values[8])", _WIDTH) as function:
            function.each(
                "values[lane] = "
                f"{function.value(read_operand(job, operand, (*head, coordinate('key', maximum(keys, 1)), feature)))};"
            )
    with writer.function("float bias(int row, int key)") as function:
        bias = job.read(attention.bias, (*head, query, key)) if attention.bias else constant(0, "float32")
        function.after(f"return {function.value(guard(below(key, keys), bias, -math.inf))};")
    with writer.function("void write(int row, int quad, float4 sums)", 4) as function:
        column = coordinate("quad", 2 * feature_threads) * 4 + function.lane
        job.write(function, (*head, query, column), [slot("sums[lane]", "float32")], below(column, attention.shape[3]))

    constants = define_split_memory(writer, rows, tile.splits, 8 * feature_threads + 4)
    constants |= {
        "FEATURE_THREADS": feature_threads,
        "UNROLL": tile.unroll,
        "SCALE": literal(attention.scale, "float32"),
    }
    return writer.finish(
        f"attention_decode {keys}x{problem.features} [{tile}]",
        "attention_decode.slang",
        threads=tile.threads,
        groups=rows * tile.splits,
        constants=constants,
        uses_subgroups=True,
        flops=2 * rows * keys * (problem.features + problem.value_features),
    )
