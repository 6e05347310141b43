"""`tune`: measure instead of estimate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vkdelegate.inputs import given_or_made_up
from vkdelegate.module import Module
from vkdelegate.program import Program
from vkdelegate.runtime.kernels.choice import remember_tile
from vkdelegate.shaders.errors import Error


@dataclass(frozen=True)
class Tuned:
    problem: str
    tile: str
    seconds: float
    estimated_best_seconds: float  # of the tile that the cost model picks


def tune(
    target: Program | Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tries: int = 16,
) -> list[Tuned]:
    """Time the `tries` most promising tiles for each product and attention of this call, and cache the winners.

    Modules that are loaded afterwards, on this device and driver, use them. A module with state is reset.
    """
    from vkdelegate.runtime.tuning import Trial, shortlist, trials

    if tries < 1:
        raise Error(f"tries must be at least 1, not {tries}.")
    module = target.module() if isinstance(target, Program) else target
    args, kwargs = given_or_made_up(module.session.saved.record, args, kwargs)
    measured: dict[Any, list[Trial]] = {}
    try:
        for executable, inputs, symbols in module.session.partition_calls(args, kwargs):
            for trial in trials(executable, inputs, symbols, lambda ranked: shortlist(ranked, tries)):
                measured.setdefault((trial.problem, type(trial.tile)), []).append(trial)
    finally:
        module.reset()
    results = []
    for found in measured.values():
        best = min(found, key=lambda trial: trial.seconds)
        remember_tile(best.problem, module.session.driver.capabilities, best.tile)
        results.append(Tuned(str(best.problem), str(best.tile), best.seconds, found[0].seconds))
    return results
