"""Picks the kernel for each job: its family by form, and its tile by tuning or else by the cost model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.compute_graph import require
from vkdelegate.runtime.graph.index import Shape, Symbol, evaluate, leaves, limits
from vkdelegate.runtime.graph.values import Attention, Contraction, Map, RowProgram, Scan, Scatter, Sort, Value
from vkdelegate.runtime.kernels import attention, contractions, maps, rows, sequences, tiles
from vkdelegate.runtime.kernels.kernel import Job, Kernel
from vkdelegate.shaders import cache

Problem = TypeVar("Problem")
Tile = TypeVar("Tile")

# A symbolic size gets tiles for these values too, so that no later shape needs a compile.
_SAMPLED_SIZES = (16, 512)

_UNTILED: dict[type[Value], Callable[[Job], Kernel]] = {
    Map: maps.map_kernel,
    Scatter: maps.scatter_kernel,
    RowProgram: rows.row_program_kernel,
    Scan: sequences.scan_kernel,
    Sort: sequences.sort_kernel,
}


@dataclass(frozen=True, eq=False)
class Family(Generic[Problem, Tile]):
    """Kernels that differ by tile."""

    problem: Callable[..., Problem]
    candidates: Callable[[Problem, Capabilities], Sequence[Tile]]
    estimate: Callable[[Problem, Tile, Capabilities], float]
    kernel: Callable[[Job, Problem, Tile], Kernel]

    def ranked(self, problem: Problem, device: Capabilities) -> list[Tile]:
        return sorted(self.candidates(problem, device), key=lambda tile: self.estimate(problem, tile, device))


_GEMM = Family(tiles.Problem, tiles.candidates, tiles.estimate, contractions.gemm_kernel)
_ATTENTION = Family(
    attention.AttentionProblem, attention.attention_candidates, attention.estimate_attention, attention.attention_kernel
)


def _tuning_key(problem: object, device: Capabilities) -> bytes:
    return repr((problem, device.name, device.driver)).encode()


def remember_tile(problem: object, device: Capabilities, tile: object) -> None:
    cache.put("tile", _tuning_key(problem, device), str(tile).encode())
    best_tile.cache_clear()


@functools.cache
def best_tile(family: Family[Any, Any], problem: object, device: Capabilities) -> Any:
    found = family.candidates(problem, device)
    require(bool(found), f"no kernel fits the shared memory of {device.name}")
    if tuned := cache.get("tile", _tuning_key(problem, device)):
        found = [tile for tile in found if str(tile).encode() == tuned] or found
    return min(found, key=lambda tile: family.estimate(problem, tile, device))


@dataclass
class Choice:
    """The kernels that one job may run. Only symbolic sizes need more than one."""

    job: Job
    kernels: dict[object, Kernel]  # by tile; an untiled kernel is under None
    family: Family[Any, Any] | None = None
    sizes: Shape = ()
    cooperative: bool = False

    def problem(self, symbols: Mapping[str, int]) -> Any:
        assert self.family
        return self.family.problem(*(max(1, evaluate(size, symbols)) for size in self.sizes), self.cooperative)

    def pick(self, symbols: Mapping[str, int]) -> Kernel:
        if len(self.kernels) == 1 or not (family := self.family):
            return next(iter(self.kernels.values()))
        problem = self.problem(symbols)
        if None in self.kernels and problem.rows <= contractions.MAX_GEMV_ROWS:
            return self.kernels[None]
        offered = [tile for tile in self.kernels if tile]
        return self.kernels[min(offered, key=lambda tile: family.estimate(problem, tile, self.job.device))]

    def with_tile(self, problem: object, tile: object) -> "Choice":
        assert self.family
        return dataclasses.replace(self, kernels={tile: self.family.kernel(self.job, problem, tile)})


def _tiled(job: Job, family: Family[Any, Any], sizes: Shape, cooperative: bool) -> Choice:
    choice = Choice(job, {}, family, sizes, cooperative)
    symbols = [leaf for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)]
    samples = [
        {symbol.name: max(limits(symbol.low)[0], min(value, limits(symbol.high)[1])) for symbol in symbols}
        for value in _SAMPLED_SIZES
    ]
    for problem in dict.fromkeys(choice.problem(sample) for sample in ({}, *samples)):
        tile = best_tile(family, problem, job.device)
        if tile not in choice.kernels:
            choice.kernels |= choice.with_tile(problem, tile).kernels
    return choice


def choose(job: Job) -> Choice:
    form = job.form
    if isinstance(form, Contraction):
        fewest, most = limits(form.shape[1])
        if most <= contractions.MAX_GEMV_ROWS:
            return Choice(job, {None: contractions.gemv_kernel(job)})
        cooperative = contractions.uses_matrices(job, form.left, form.right)
        choice = _tiled(job, _GEMM, (*form.shape, form.left.shape[-1]), cooperative)
        if fewest <= contractions.MAX_GEMV_ROWS:
            choice.kernels[None] = contractions.gemv_kernel(job)
        return choice
    if isinstance(form, Attention):
        batches, heads, queries, value_features = form.shape
        sizes = (batches * heads, queries, *form.key.shape[2:], value_features)
        return _tiled(job, _ATTENTION, sizes, contractions.uses_matrices(job, form.query, form.key, form.value))
    return Choice(job, {None: _UNTILED[type(form)](job)})
