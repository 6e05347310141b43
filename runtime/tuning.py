"""Times the choices that cost models otherwise make: slices, tiles and prologues.

Tiles are timed inside the real graph, where caches are as a call leaves them.
"""

import dataclasses
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from vkdelegate.runtime import overlap
from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.graph.values import Value
from vkdelegate.runtime.kernels.choice import AnyFamily, Choice, prologue_odds
from vkdelegate.runtime.schedule import Schedule

_REPEATS = 7
_WORST_ODDS = 2.5  # a prologue that is estimated to be this much slower is not worth compiling


@dataclass(frozen=True)
class Trial:
    problem: Any
    tile: Any
    seconds: float
    spared_seconds: float = 0.0  # of the dispatch that its prologue replaces

    @property
    def has_prologue(self) -> bool:
        return getattr(self.problem, "prologue", None) is not None


def shortlist(ranked: list[Any], count: int) -> list[Any]:
    """The best estimates, then ever sparser ones, in case the estimates are poor for this device."""
    positions = dict.fromkeys(turn + turn**3 // 32 for turn in range(count))
    return [ranked[position] for position in positions if position < len(ranked)] if len(ranked) > count else ranked


def slice_times(executable: Executable, inputs: Sequence[Array], symbols: Mapping[str, int]) -> dict[int, float]:
    """The seconds of a whole call for each number of slices, the present one first. Nothing if there is no choice."""
    graph, counts = executable.graph, [executable.slices, 1]
    counts += [overlap.first_slicing(graph, [count])[1] for count in overlap.counts_worth_trying(graph)]
    if len(set(counts)) == 1:
        return {}
    calls = {count: partial(executable.variant(count), inputs, symbols) for count in dict.fromkeys(counts)}
    # In turns, so that rising clocks and other work affect all alike. The first round records.
    rounds = [{count: timeit.timeit(call, number=1) for count, call in calls.items()} for _ in range(1 + _REPEATS)]
    return {count: statistics.median(times[count] for times in rounds[1:]) for count in calls}


def _tasks(schedule: Schedule, symbols: Mapping[str, int]) -> dict[tuple[AnyFamily, Any], Choice]:
    """One kernel for each distinct problem that has tiles to choose from, with a prologue and without."""
    tiled = [choice for level in schedule.levels for choice in level if choice.families]
    pairs = [
        (choice, fused)
        for choice in tiled
        if (fused := choice.with_prologue()) and prologue_odds(fused, choice) < _WORST_ODDS
    ]
    # The pairs go last and win, so that both ways are timed at the same place in the graph.
    return {choice.task(symbols): choice for choice in (*tiled, *(choice for pair in pairs for choice in pair))}


def prepare(
    executable: Executable, symbols: Mapping[str, int], choose: Callable[[list[Any]], Sequence[Any]], slices: int
) -> tuple[Executable, dict[Value, list[Choice]]]:
    """Build the kernels to try in each place. `choose` picks from the tiles, best estimate first."""
    # With every row program in a kernel of its own, any one product can try a prologue.
    variant, queues = executable.variant(slices, prologues=False), defaultdict[Value, list[Choice]](list)
    for (family, problem), choice in _tasks(variant.schedule_for(symbols), symbols).items():
        tiles = choose(family.ranked(problem, variant.device.capabilities))
        queues[choice.job.form] += [choice.with_tile(family, problem, tile) for tile in tiles]
    variant.build_pipelines(choice.pick(symbols) for queue in queues.values() for choice in queue)
    return variant, queues


def trials(
    executable: Executable,
    inputs: Sequence[Array],
    symbols: Mapping[str, int],
    choose: Callable[[list[Any]], Sequence[Any]],
    slices: int = 1,
) -> Iterator[Trial]:
    """Each run of the graph tries one more tile in every place."""
    variant, queues = prepare(executable, symbols, choose, slices)
    for turn in range(max(map(len, queues.values()), default=0)):
        tried = {form: queue[turn] for form, queue in queues.items() if turn < len(queue)}
        timed = variant.time(inputs, symbols, _REPEATS, variant.schedule_for(symbols).replacing(tried))
        seconds = {dispatch.choice.job.form: time for dispatch, time in timed}
        for form, choice in tried.items():
            ((_, tile),), prologue = choice.kernels, choice.job.prologue
            yield Trial(
                choice.task(symbols)[1], tile, seconds.get(form, 0.0), seconds[prologue.program] if prologue else 0.0
            )


def prologue_pays(fused: Trial, winners: Sequence[Trial]) -> bool:
    """Whether the best tile with a prologue beats the best without, together with the dispatch that it then needs."""
    plain = dataclasses.replace(fused.problem, prologue=None)
    return fused.seconds < fused.spared_seconds + min(trial.seconds for trial in winners if trial.problem == plain)
