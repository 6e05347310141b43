"""The tiles that gemm.slang can run on a device, and a model of what each costs."""

import functools
import itertools
import math
from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.prologue import MAX_STAGES
from vkdelegate.runtime.kernels.prologue_costs import Recomputation, added_time

CHUNK_BYTES = 16
_STATISTICS_BYTES = 8 * MAX_STAGES
# Sides that are no power of two let a large product fill its last wave of workgroups.
_SIDES: tuple[int, ...] = (16, 32, 64, 96, 128, 192, 256)
# The sums of one subgroup on cooperative matrices, and of one thread otherwise.
_BLOCKS = {
    True: (
        (16, 16),
        (16, 32),
        (32, 16),
        (32, 32),
        (32, 48),
        (48, 32),
        (48, 48),
        (32, 64),
        (64, 32),
        (64, 48),
        (64, 64),
    ),
    False: ((2, 4), (4, 4), (8, 4), (4, 8), (6, 8), (8, 8)),
}


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    cooperative: bool
    prologue: Recomputation | None = None


@dataclass(frozen=True)
class Tile:
    """The constants of gemm.slang. The grid counts subgroups on cooperative matrices, and threads otherwise."""

    rows: int
    columns: int
    chunks: int
    grid_rows: int
    grid_columns: int
    slices: int = 1
    prefetch: int = 1
    buffers: int = 1
    splits: int = 1

    def __str__(self) -> str:
        grid = f"{self.grid_rows}x{self.grid_columns}x{self.slices}"
        return f"{self.rows}x{self.columns}x{self.chunks} {grid} p{self.prefetch}b{self.buffers}s{self.splits}"

    def threads(self, device: Capabilities, cooperative: bool) -> int:
        return self.grid_rows * self.grid_columns * self.slices * (device.subgroup_size if cooperative else 1)

    def shared_chunks(self, device: Capabilities, cooperative: bool) -> int:
        lines = self.slices * self.grid_rows * (device.matrix_shape[0] if cooperative and device.matrix_shape else 1)
        return max(self.buffers * (self.rows + self.columns) * (self.chunks + 1), lines * (self.columns // 4 + 1))


def can_split(device: Capabilities) -> bool:
    """Whether workgroups can pass sums to each other within a dispatch."""
    return "vulkanMemoryModelDeviceScope" in device.features


def chunk_elements(cooperative: bool) -> int:
    return 8 if cooperative else 4


@functools.cache
def device_tiles(device: Capabilities, cooperative: bool) -> list[Tile]:
    """Every tile that fits the device, without splits."""
    blocks, sides = _BLOCKS[cooperative], _SIDES
    if device.kind == "software":  # it takes seconds to compile a large tile, and gains nothing from one
        blocks, sides = blocks[: 1 if cooperative else 2], sides[:2]
    chunks_per_turn = device.matrix_shape[2] // 8 if cooperative and device.matrix_shape else 1
    tiles = []
    for rows, columns, chunks, (block_rows, block_columns), slices, (prefetch, buffers) in itertools.product(
        sides, sides, (2, 4, 8, 16, 32), blocks, (1, 2, 4, 8, 16), ((1, 1), (2, 1), (1, 2), (2, 2))
    ):
        if rows % block_rows or columns % block_columns or chunks % (slices * chunks_per_turn):
            continue
        tile = Tile(rows, columns, chunks, rows // block_rows, columns // block_columns, slices, prefetch, buffers)
        threads = tile.threads(device, cooperative)
        if (
            max(device.subgroup_size, 16 if device.kind == "software" else 64) <= threads
            and threads.bit_count() == 1
            # In float32 only whole, wide tiles gain from an uneven side.
            and (cooperative or rows.bit_count() == 1 or (rows, columns, slices) == (96, 128, 1))
            and threads <= min(512, device.max_threads)
            and (rows + columns) * chunks * prefetch <= 16 * threads
            and chunks // slices <= (2 if device.kind == "software" else 8)
            and tile.shared_chunks(device, cooperative) * CHUNK_BYTES <= device.shared_bytes
        ):
            tiles.append(tile)
    return tiles


@dataclass(frozen=True)
class Costs:
    """Microseconds that one compute unit spends on each thing. benchmarks/fit_costs.py fits them to measurements."""

    product: float  # a million multiply-adds
    shared_read: float  # a megabyte
    load: float  # a megabyte from memory
    step_threads: float  # a thousand threads through one step's bookkeeping
    result: float  # a thousand sums through the epilogue
    slice_result: float  # a thousand sums through shared memory
    split_result: float  # a thousand sums through memory
    # What a workgroup waits for, which other workgroups on the unit can hide.
    memory_wait: float
    barrier_wait: float
    load_wait: float  # for each load of a thread
    drain_wait: float  # for each pass through the epilogue
    split_wait: float
    gather_wait: float  # for each partial sum that a thread reads
    launch: float
    # Not times.
    busy_threads: float  # how many it takes to keep a unit's arithmetic busy
    base_registers: float
    sum_registers: float  # for each sum that a thread holds
    shared_per_unit: float  # in workgroups that use all the shared memory that they may
    overlap: float  # the order of the norm that joins work and waiting


COSTS = {
    True: Costs(
        product=0.177,
        shared_read=0.35,
        load=0.789,
        step_threads=0.182,
        result=0.11,
        slice_result=0.02,
        split_result=0.148,
        memory_wait=0.105,
        barrier_wait=0.0701,
        load_wait=0.0181,
        drain_wait=0.104,
        split_wait=0.879,
        gather_wait=0.017,
        launch=3.3,
        busy_threads=334.0,
        base_registers=42.8,
        sum_registers=1.29,
        shared_per_unit=0.695,
        overlap=0.664,
    ),
    False: Costs(
        product=4.36,
        shared_read=0.129,
        load=2.16,
        step_threads=0.707,
        result=0.254,
        slice_result=0.00237,
        split_result=0.443,
        memory_wait=0.00308,
        barrier_wait=0.00131,
        load_wait=0.106,
        drain_wait=0.107,
        split_wait=2.2,
        gather_wait=0.0609,
        launch=5.16,
        busy_threads=256.0,
        base_registers=133.0,
        sum_registers=0.646,
        shared_per_unit=2.39,
        overlap=2.07,
    ),
}
_REGISTERS_PER_UNIT, _MAX_REGISTERS, _THREADS_PER_UNIT = 65536, 255, 2048


def resident_groups(threads: int, registers: float, shared_bytes: float, device: Capabilities) -> float:
    """How many workgroups a compute unit holds at once."""
    return max(
        1.0, min(min(_REGISTERS_PER_UNIT / registers, _THREADS_PER_UNIT) / threads, device.shared_bytes / shared_bytes)
    )


def joined(work: float, wait: float, overlap: float, registers: float) -> float:
    spilling = max(1.0, registers / _MAX_REGISTERS) ** 3
    return spilling * float((work**overlap + wait**overlap) ** (1 / overlap))


def estimate(problem: Problem, tile: Tile, device: Capabilities, costs: Costs | None = None) -> float:
    """Microseconds: the work on the busiest compute unit, joined with the waits that its workgroups cannot hide."""
    cooperative, area = problem.cooperative, tile.rows * tile.columns
    costs, threads = costs or COSTS[cooperative], tile.threads(device, cooperative)
    depth = tile.chunks * chunk_elements(cooperative)
    steps = math.ceil(problem.depth / depth / tile.splits)
    groups = (
        problem.batch * math.ceil(problem.rows / tile.rows) * math.ceil(problem.columns / tile.columns) * tile.splits
    )
    per_unit = math.ceil(groups / device.compute_units)

    loads = (tile.rows + tile.columns) * tile.chunks / threads
    sums = area * tile.slices / threads
    registers = costs.base_registers + costs.sum_registers * sums + 4 * loads * tile.prefetch
    shared_bytes = tile.shared_chunks(device, cooperative) * CHUNK_BYTES
    resident = resident_groups(threads, registers, shared_bytes / costs.shared_per_unit, device)

    shared_reads = (tile.rows * tile.grid_columns + tile.columns * tile.grid_rows) * tile.chunks * CHUNK_BYTES
    arithmetic = (costs.product * area * depth + costs.shared_read * shared_reads) / 1e6
    step_work = arithmetic + costs.load * loads * threads * CHUNK_BYTES / 1e6 + costs.step_threads * threads / 1e3
    through_shared = tile.slices if cooperative or tile.slices > 1 else 0
    end_work = (costs.split_result if tile.splits > 1 else costs.result) + costs.slice_result * through_shared
    work = per_unit * (steps * step_work + end_work * area / 1e3)

    step_wait = costs.memory_wait / tile.prefetch + costs.barrier_wait / tile.buffers + costs.load_wait * loads
    step_wait += arithmetic * max(1.0, costs.busy_threads / threads)
    passes = tile.rows / tile.grid_rows / (16 if cooperative else 1) if through_shared else 1
    end_wait = costs.memory_wait + costs.drain_wait * passes
    end_wait += (tile.splits > 1) * (costs.split_wait + costs.gather_wait * tile.splits * area / 4 / threads)
    wait = max(1.0, per_unit / resident) * (steps * step_wait + end_wait)
    left_elements = steps * math.ceil(tile.rows * tile.chunks / threads) * chunk_elements(cooperative)
    prologue = added_time(problem.prologue, left_elements, tile.rows, threads, per_unit, resident)
    return costs.launch + joined(work, wait, costs.overlap, registers) + prologue


def _has_room_for(work: Recomputation, tile: Tile, device: Capabilities, cooperative: bool) -> bool:
    threads = tile.threads(device, cooperative)
    statistics_bytes = (4 * threads + _STATISTICS_BYTES * tile.rows) * bool(work.line_bytes)
    # The loader is written out for each of a thread's loads.
    return (
        tile.prefetch == 1
        and tile.rows * tile.chunks <= 4 * threads
        and tile.shared_chunks(device, cooperative) * CHUNK_BYTES + statistics_bytes <= device.shared_bytes
    )


def candidates(problem: Problem, device: Capabilities) -> list[Tile]:
    """The tiles that make sense for a problem."""
    found = []
    for tile in device_tiles(device, problem.cooperative):
        depth = tile.chunks * chunk_elements(problem.cooperative)
        if (
            tile.rows >= max(64, 2 * problem.rows)
            or tile.columns >= max(64, 2 * problem.columns)
            or depth >= max(64, 2 * problem.depth)
            or (problem.prologue and not _has_room_for(problem.prologue, tile, device, problem.cooperative))
        ):
            continue
        count = problem.batch * math.ceil(problem.rows / tile.rows) * math.ceil(problem.columns / tile.columns)
        for splits in (1, 2, 3, 4, 6, 8, 12, 16):
            steps = math.ceil(problem.depth / depth / splits)
            if splits > 1 and not (
                can_split(device)
                and count * splits <= 6 * device.compute_units
                and (splits - 1) * steps * depth < problem.depth
            ):
                continue
            if steps >= max(tile.prefetch, tile.buffers):
                found.append(Tile(**{**vars(tile), "splits": splits}))
    return found
