"""A schedule at concrete sizes: which kernels run, on how many workgroups, and where everything lies."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from vkdelegate.runtime.graph.dtypes import item_bytes
from vkdelegate.runtime.graph.index import MAX_ELEMENTS, evaluate
from vkdelegate.runtime.kernels.choice import Choice
from vkdelegate.runtime.kernels.kernel import GRID_WIDTH, Kernel
from vkdelegate.runtime.kernels.storage import Storage
from vkdelegate.runtime.schedule import Schedule
from vkdelegate.shaders.errors import InputError

ALIGNMENT = 256


def padded(size: int) -> int:
    """Never zero: a clamped index may read the first element of an empty tensor."""
    return max(ALIGNMENT, -(-size // ALIGNMENT) * ALIGNMENT)


@dataclass
class Region:
    """Storages laid out in blocks of memory. There is more than one block only past the device's allocation limit."""

    places: dict[Storage, tuple[int, int]]  # block and offset
    blocks: list[int]  # sizes


Lifetime = tuple[Storage, int, range]  # with its bytes and its levels
# Keys of a storage's bytes, its levels, and the most bytes that are alive at any of them.
_ORDERS: tuple[Callable[[int, range, int], tuple[int, int]], ...] = (
    lambda size, levels, crowding: (-size, levels.start),
    lambda size, levels, crowding: (-crowding, -len(levels)),
    lambda size, levels, crowding: (-size * len(levels), levels.start),
    lambda size, levels, crowding: (-levels.stop, -size),
)
_CLOSE_ENOUGH = 1.05


def place(lifetimes: Iterable[Lifetime], block_limit: int) -> Region:
    """No order packs every graph well, so this tries a few, until one is close to the largest set of live storages."""
    listed, live, tried = list(lifetimes), Counter[int](), []
    for _, size, levels in listed:
        for level in levels:
            live[level] += size
    for order in _ORDERS:
        ordered = sorted(listed, key=lambda entry: order(entry[1], entry[2], max(live[level] for level in entry[2])))
        tried.append(_place_in_order(ordered, block_limit))
        if sum(tried[-1].blocks) <= _CLOSE_ENOUGH * max(live.values(), default=0):
            break
    return min(tried, key=lambda region: sum(region.blocks))


def _place_in_order(lifetimes: list[Lifetime], block_limit: int) -> Region:
    """Each in the lowest gap among those that are alive at one of its levels."""
    region = Region({}, [])
    alive: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for storage, size, levels in lifetimes:
        block = offset = 0
        for other_block, start, end in sorted({span for level in levels for span in alive[level]}):
            if other_block < block:
                continue
            if other_block > block or offset + size <= start:
                break
            offset = max(offset, end)
            if offset + size > block_limit:
                block, offset = block + 1, 0
        for level in levels:
            alive[level].append((block, offset, offset + size))
        region.places[storage] = block, offset
        region.blocks += [0] * (block + 1 - len(region.blocks))
        region.blocks[block] = max(region.blocks[block], offset + size)
    return region


def pack(sizes: Iterable[tuple[Storage, int]], block_limit: int) -> Region:
    """One after another, for storages that all stay alive."""
    region = Region({}, [])
    for storage, size in sizes:
        if not region.blocks or region.blocks[-1] + size > block_limit:
            region.blocks.append(0)
        region.places[storage] = len(region.blocks) - 1, region.blocks[-1]
        region.blocks[-1] += size
    return region


@dataclass(frozen=True)
class Dispatch:
    choice: Choice
    kernel: Kernel
    groups: int

    @property
    def grid(self) -> tuple[int, int]:
        return min(self.groups, GRID_WIDTH), -(-self.groups // GRID_WIDTH)


class Plan:
    def __init__(self, schedule: Schedule, symbols: Mapping[str, int], block_limit: int) -> None:
        self.symbols = symbols
        self.size = functools.cache(lambda size: evaluate(size, symbols))
        for first, second in schedule.graph.assumptions:
            if self.size(first) != self.size(second):
                raise InputError(
                    f"The program needs the sizes {first} and {second} to be equal, "
                    f"but they are {self.size(first)} and {self.size(second)}."
                )
        for size, least in schedule.graph.ranges:
            if not least <= self.size(size) <= MAX_ELEMENTS:
                raise InputError(
                    f"At the sizes {symbols} the program needs {size} = {self.size(size):,}, "
                    f"which is outside {least:,} to {MAX_ELEMENTS:,}."
                )

        picked = ([(choice, choice.pick(symbols)) for choice in level] for level in schedule.levels)
        sized = ([Dispatch(choice, kernel, self.size(kernel.groups)) for choice, kernel in level] for level in picked)
        self.levels = [kept for level in sized if (kept := [dispatch for dispatch in level if dispatch.groups > 0])]

        first_use: dict[Storage, int] = {}
        last_use: dict[Storage, int] = {}
        for number, level in enumerate(self.levels):
            for dispatch in level:
                for storage in dispatch.kernel.pointers:
                    first_use.setdefault(storage, number)
                    last_use[storage] = number
        lifetimes = (
            (storage, self._bytes(storage), range(first, last_use[storage] + 1))
            for storage, first in first_use.items()
            if storage.role == "arena"
        )
        storages = schedule.storages
        packed = {
            "input": storages.inputs,
            "output": storages.outputs.values(),
            "counters": [storage for storage in first_use if storage.role == "counters"],
            "error": [storages.error],
        }
        self.regions = {"arena": place(lifetimes, block_limit)} | {
            role: pack(((storage, self._bytes(storage)) for storage in members), block_limit)
            for role, members in packed.items()
        }

    def _bytes(self, storage: Storage) -> int:
        count = self.size(storage.numel)
        return padded(count * item_bytes(storage.dtype))
