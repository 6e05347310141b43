"""The tiles that gemm.slang can run on a device, and a model of what each costs."""

import functools
import itertools
import math
from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities

CHUNK_BYTES = 16


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    cooperative: bool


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


def chunk_elements(cooperative: bool) -> int:
    return 8 if cooperative else 4


@functools.cache
def device_tiles(device: Capabilities, cooperative: bool) -> list[Tile]:
    """Every tile that fits the device, without splits."""
    if cooperative and device.matrix_shape:
        blocks, chunks_per_turn = [(16, 16), (16, 32), (32, 16), (32, 32), (32, 64), (64, 32), (64, 64)], device.matrix_shape[2] // 8
    else:
        blocks, chunks_per_turn = [(2, 4), (4, 4), (8, 4), (4, 8), (8, 8)], 1
    sides = (16, 32, 64, 128, 256)
    tiles = []
    for rows, columns, chunks, (block_rows, block_columns), slices, (prefetch, buffers) in itertools.product(
        sides, sides, (2, 4, 8, 16, 32), blocks, (1, 2, 4, 8, 16), ((1, 1), (2, 1), (1, 2), (2, 2))
    ):
        if rows % block_rows or columns % block_columns or chunks % (slices * chunks_per_turn):
            continue
        tile = Tile(rows, columns, chunks, rows // block_rows, columns // block_columns, slices, prefetch, buffers)
        threads = tile.threads(device, cooperative)
        if (
            max(device.subgroup_size, 32 if cooperative and device.subgroup_size < 16 else 64) <= threads
            and threads <= min(512, device.max_threads)
            and (rows + columns) * chunks * prefetch <= 16 * threads
            and chunks // slices <= 8
            and tile.shared_chunks(device, cooperative) * CHUNK_BYTES <= device.shared_bytes
        ):
            tiles.append(tile)
    return tiles


def estimate(problem: Problem, tile: Tile, device: Capabilities) -> float:
    """Microseconds."""
    threads = tile.threads(device, problem.cooperative)
    depth = tile.chunks * chunk_elements(problem.cooperative)
    steps = math.ceil(problem.depth / depth / tile.splits)
    groups = problem.batch * math.ceil(problem.rows / tile.rows) * math.ceil(problem.columns / tile.columns) * tile.splits
    per_unit = math.ceil(groups / device.compute_units)
    step_bytes = (tile.rows + tile.columns) * tile.chunks * CHUNK_BYTES
    shared = (tile.rows * tile.grid_columns + tile.columns * tile.grid_rows) * tile.chunks * CHUNK_BYTES
    arithmetic = tile.rows * tile.columns * depth / (1.5e6 if problem.cooperative else 2e5)
    busy = max(arithmetic, step_bytes / 4e4) + (shared / (2e5 if problem.cooperative else 8e5))
    resident = min(per_unit, max(1, 768 // threads))
    return (
        max(per_unit * steps * busy, math.ceil(per_unit / resident) * steps * (0.5 / tile.prefetch + busy))
        + per_unit * tile.rows * tile.columns * tile.slices / 1e4
        + (1.5 + tile.splits * tile.rows * tile.columns / 1e4) * (tile.splits > 1)
    )


def candidates(problem: Problem, device: Capabilities) -> list[Tile]:
    """The tiles that make sense for a problem."""
    found = []
    can_split = "vulkanMemoryModel" in device.features
    for tile in device_tiles(device, problem.cooperative):
        depth = tile.chunks * chunk_elements(problem.cooperative)
        if tile.rows >= max(64, 2 * problem.rows) or tile.columns >= max(64, 2 * problem.columns) or depth >= max(64, 2 * problem.depth):
            continue
        count = problem.batch * math.ceil(problem.rows / tile.rows) * math.ceil(problem.columns / tile.columns)
        for splits in (1, 2, 3, 4, 6, 8, 12, 16):
            steps = math.ceil(problem.depth / depth / splits)
            if splits > 1 and not (can_split and count * splits <= 3 * device.compute_units and (splits - 1) * steps * depth < problem.depth):
                continue
            if steps >= max(tile.prefetch, tile.buffers):
                found.append(Tile(**{**vars(tile), "splits": splits}))
    return found
