"""Times candidate tiles inside the real graph, where caches are as a call leaves them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.kernels.choice import AnyFamily, Choice

_REPEATS = 7


@dataclass(frozen=True)
class Trial:
    problem: Any
    tile: Any
    seconds: float


def shortlist(ranked: list[Any], count: int) -> list[Any]:
    """The best estimates, then ever sparser ones, in case the estimates are poor for this device."""
    positions = dict.fromkeys(turn + turn**3 // 32 for turn in range(count))
    return [ranked[position] for position in positions if position < len(ranked)] if len(ranked) > count else ranked


def tunable(executable: Executable, symbols: Mapping[str, int]) -> dict[tuple[AnyFamily, Any], Choice]:
    """One kernel for each distinct problem that has tiles to choose from."""
    levels = executable.schedule_for(symbols).levels
    return {choice.task(symbols): choice for level in levels for choice in level if choice.families}


def trials(
    executable: Executable,
    inputs: Sequence[Array],
    symbols: Mapping[str, int],
    choose: Callable[[list[Any]], Sequence[Any]],
) -> Iterator[Trial]:
    """Each run of the graph tries one more tile on every problem.

    `choose` picks from the tiles, best estimate first.
    """
    device, choices = executable.device.capabilities, tunable(executable, symbols)
    tiles = {(family, problem): choose(family.ranked(problem, device)) for family, problem in choices}
    rounds = [
        {task: choices[task].with_tile(*task, listed[turn]) for task, listed in tiles.items() if turn < len(listed)}
        for turn in range(max(map(len, tiles.values()), default=0))
    ]
    original = dict(executable.pipelines)
    try:
        executable.build_pipelines(choice.pick(symbols) for tried in rounds for choice in tried.values())
        for turn, tried in enumerate(rounds):
            changed = executable.schedule_for(symbols).replacing({choice.job: choice for choice in tried.values()})
            seconds = {
                dispatch.choice.job: time for dispatch, time in executable.time(inputs, symbols, _REPEATS, changed)
            }
            yield from [
                Trial(task[1], tiles[task][turn], seconds.get(choice.job, 0.0)) for task, choice in tried.items()
            ]
    finally:
        executable.pipelines = original
