"""Picks the kernel for each job: its family by form, and its tile by tuning or else by the cost model."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.compute_graph import require
from vkdelegate.runtime.graph.index import Shape, Symbol, evaluate, leaves, limits
from vkdelegate.runtime.graph.prologue import find_prologue
from vkdelegate.runtime.graph.values import Attention, Contraction, Custom, Map, RowProgram, Scan, Scatter, Sort, Value
from vkdelegate.runtime.kernels import attention, contractions, custom, decoding, maps, rows, sequences, tiles
from vkdelegate.runtime.kernels.kernel import Job, Kernel
from vkdelegate.runtime.kernels.prologue_costs import separate_time
from vkdelegate.runtime.kernels.prologues import recomputation
from vkdelegate.runtime.kernels.tuned import recall, remember
from vkdelegate.shaders.errors import UnsupportedError

Problem = TypeVar("Problem")
Tile = TypeVar("Tile")

# A symbolic size gets tiles for these values too, so that no later shape needs a compile.
_SAMPLED_SIZES = (1, 16, 512)
# Up to this many rows, reading the other operand once for each is faster than tiling.
_FEW_ROWS = 2

_UNTILED: dict[type[Value], Callable[[Job], Kernel]] = {
    Custom: custom.custom_kernel,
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
    tile: type[Tile]
    candidates: Callable[[Problem, Capabilities], Sequence[Tile]]
    estimate: Callable[[Problem, Tile, Capabilities], float]
    kernel: Callable[[Job, Problem, Tile], Kernel]

    def ranked(self, problem: Problem, device: Capabilities) -> list[Tile]:
        return sorted(self.candidates(problem, device), key=lambda tile: self.estimate(problem, tile, device))


AnyFamily = Family[Any, Any]
_GEMM = Family(tiles.Problem, tiles.Tile, tiles.candidates, tiles.estimate, contractions.gemm_kernel)
_ATTENTION = Family(
    attention.AttentionProblem,
    attention.AttentionTile,
    attention.attention_candidates,
    attention.estimate_attention,
    attention.attention_kernel,
)


_GEMV = Family(
    tiles.Problem, decoding.VectorTile, decoding.vector_candidates, decoding.estimate_vector, decoding.gemv_kernel
)
_DECODE = Family(
    attention.AttentionProblem,
    decoding.DecodeTile,
    decoding.decode_candidates,
    decoding.estimate_decode,
    decoding.decode_kernel,
)


def best_tile(family: AnyFamily, problem: object, device: Capabilities) -> Any:
    """The tuned tile, or else the one with the best estimate. That is cached too, since there are thousands to rank."""
    if remembered := recall(family.tile, problem, device):
        return remembered
    tile = _best_estimate(family, problem, device)
    remember(problem, device, tile)
    return tile


@functools.lru_cache(maxsize=4096)
def _best_estimate(family: AnyFamily, problem: object, device: Capabilities) -> Any:
    ranked = family.ranked(problem, device)
    require(bool(ranked), f"no kernel fits the shared memory of {device.name}")
    return ranked[0]


@dataclass(frozen=True)
class Choice:
    """The kernels that one job may run, by family and tile. Only symbolic sizes need more than one."""

    job: Job
    kernels: dict[tuple[AnyFamily | None, Any], Kernel]
    # For a tiled job: the family for few rows, the family for many, and the problem's sizes, of which the second is
    # rows.
    families: tuple[AnyFamily, ...] = ()
    sizes: Shape = ()
    cooperative: bool = False

    def task(self, symbols: Mapping[str, int]) -> tuple[AnyFamily, Any]:
        """The family and its problem at these sizes."""
        sizes = [max(1, evaluate(size, symbols)) for size in self.sizes]
        family = self.families[sizes[1] > _FEW_ROWS]
        prologue = [recomputation(self.job, self.job.prologue)] if self.job.prologue else []
        return family, family.problem(*sizes, self.cooperative, *prologue)

    def with_prologue(self) -> "Choice | None":
        """The same product, with no kernel yet, running the row program before it."""
        job = _with_prologue(self.job) if all(isinstance(size, int) for size in self.sizes) else None
        return dataclasses.replace(self, job=job, kernels={}) if job else None

    def pick(self, symbols: Mapping[str, int]) -> Kernel:
        if len(self.kernels) == 1:
            return next(iter(self.kernels.values()))
        return self.kernels[_cheapest(tuple(self.kernels), *self.task(symbols), self.job.device)]

    def with_tile(self, family: AnyFamily, problem: object, tile: object) -> "Choice":
        return dataclasses.replace(self, kernels={(family, tile): family.kernel(self.job, problem, tile)})


@functools.lru_cache(maxsize=4096)
def _cheapest(offered: tuple[Any, ...], family: AnyFamily, problem: object, device: Capabilities) -> Any:
    fitting = [entry for entry in offered if entry[0] is family]
    return min(fitting, key=lambda entry: family.estimate(problem, entry[1], device), default=offered[0])


def _with_prologue(job: Job) -> Job | None:
    prologue = find_prologue(job.storages.fusion, job.form, job.result)
    return dataclasses.replace(job, prologue=prologue) if prologue else None


def prologue_odds(fused: Choice, plain: Choice) -> float:
    """The estimated time with the prologue, over that without it and with its own dispatch."""
    (family, problem), device = fused.task({}), fused.job.device
    try:
        together, apart = (
            family.estimate(each, best_tile(family, each, device), device) for each in (problem, plain.task({})[1])
        )
    except UnsupportedError:  # no tile has room for it
        return math.inf
    return together / (apart + separate_time(problem.prologue, device))


def _prologue_pays(fused: Choice, plain: Choice) -> bool:
    measured = recall(bool, fused.task({})[1], fused.job.device)
    return prologue_odds(fused, plain) < 1 if measured is None else measured


def _tiled(
    job: Job, families: tuple[AnyFamily, AnyFamily], sizes: Shape, operands: Sequence[Value], *, prologues: bool = False
) -> Choice:
    choice = Choice(job, {}, families, sizes, contractions.uses_matrices(job, *operands))
    if prologues and (fused := choice.with_prologue()) and _prologue_pays(fused, choice):
        choice = fused
    # Fragments of wide heads need more shared memory than some devices have.
    if families[1] is _ATTENTION and not _ATTENTION.candidates(choice.task({})[1], job.device):
        choice = dataclasses.replace(choice, cooperative=False)
    symbols = [leaf for size in sizes for leaf in leaves(size) if isinstance(leaf, Symbol)]
    samples = [
        {symbol.name: max(limits(symbol.low)[0], min(value, limits(symbol.high)[1])) for symbol in symbols}
        for value in _SAMPLED_SIZES
    ]
    for family, problem in dict.fromkeys(choice.task(sample) for sample in ({}, *samples)):
        tile = best_tile(family, problem, job.device)
        if (family, tile) not in choice.kernels:
            choice.kernels.update(choice.with_tile(family, problem, tile).kernels)
    return choice


def choose(job: Job, *, prologues: bool) -> Choice:
    """`prologues` lets a product run the row program before it, which then gets no kernel since nothing reads it."""
    form = job.form
    if isinstance(form, Contraction):
        return _tiled(job, (_GEMV, _GEMM), (*form.shape, form.left.shape[-1]), form.sources, prologues=prologues)
    if isinstance(form, Attention):
        batches, heads, queries, value_features = form.shape
        return _tiled(
            job,
            (_DECODE, _ATTENTION),
            (batches * heads, queries, *form.key.shape[2:], value_features),
            form.sources[:3],
        )
    if (fused := _with_prologue(job)) and rows.takes_window(fused):
        job = fused
    return Choice(job, {(None, None): _UNTILED[type(form)](job)})
