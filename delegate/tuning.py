"""`tune`: measure instead of estimate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vkdelegate.inputs import given_or_made_up
from vkdelegate.module import Module
from vkdelegate.program import Program
from vkdelegate.runtime.kernels.tuned import remember
from vkdelegate.runtime.overlap import remember_count
from vkdelegate.shaders.errors import Error


@dataclass(frozen=True)
class Tuned:
    problem: str
    tile: str  # or the number of slices
    seconds: float
    estimated_best_seconds: float  # of the one that the cost model picks


def tune(
    target: Program | Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tries: int = 16,
) -> list[Tuned]:
    """Time the `tries` most promising tiles for each product and attention of this call, and cache the winners.

    It also times whether a product should run the row program before it, and in how many slices a large batch should
    run. Modules that are loaded afterwards, on this device and driver, use the results. A module with state is reset.
    """
    from vkdelegate.runtime.tuning import Trial, prologue_pays, shortlist, slice_times, trials

    if tries < 1:
        raise Error(f"tries must be at least 1, not {tries}.")
    module = target.module() if isinstance(target, Program) else target
    args, kwargs = given_or_made_up(module.session.saved.record, args, kwargs)
    device, results, measured = module.session.driver.capabilities, [], defaultdict[Any, list[Trial]](list)
    try:
        for executable, inputs, symbols in module.session.partition_calls(args, kwargs):
            slices = executable.slices
            if times := slice_times(executable, inputs, symbols):
                slices = min(times, key=times.__getitem__)
                remember_count(executable.graph, device, slices)
                results.append(Tuned("Slices of the batch", str(slices), times[slices], times[executable.slices]))
            for trial in trials(executable, inputs, symbols, lambda ranked: shortlist(ranked, tries), slices):
                measured[trial.problem, type(trial.tile)].append(trial)
    finally:
        module.reset()
    winners = [min(found, key=lambda trial: trial.seconds) for found in measured.values()]
    for best, found in zip(winners, measured.values(), strict=True):
        remember(best.problem, device, best.tile)
        if best.has_prologue:
            remember(best.problem, device, pays := prologue_pays(best, winners))
            if not pays:
                continue
        results.append(Tuned(str(best.problem), str(best.tile), best.seconds, found[0].seconds))
    return results
