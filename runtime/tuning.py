"""Times candidate tiles inside the real graph, where caches are as a call leaves them, and remembers the winners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.kernels.choice import Choice

_REPEATS = 7


@dataclass(frozen=True)
class Trial:
    problem: Any
    tile: Any
    seconds: float


def tunable(executable: Executable, symbols: Mapping[str, int]) -> dict[Any, Choice]:
    """One kernel for each distinct problem that has tiles to choose from."""
    choices = (choice for level in executable.schedule.levels for choice in level if choice.family)
    return {choice.problem(symbols): choice for choice in choices if choice.pick(symbols) is not choice.kernels.get(None)}


def trials(
    executable: Executable,
    inputs: Sequence[Array],
    symbols: Mapping[str, int],
    shortlist: Callable[[Any, list[Any]], Sequence[Any]],
) -> Iterator[list[Trial]]:
    """Rounds that each try one more tile on every problem. `shortlist` picks from the tiles, best estimate first."""
    device, choices = executable.device.capabilities, tunable(executable, symbols)
    tiles = {problem: shortlist(problem, choice.family.ranked(problem, device)) for problem, choice in choices.items() if choice.family}
    rounds = [
        {problem: choices[problem].with_tile(problem, listed[turn]) for problem, listed in tiles.items() if turn < len(listed)}
        for turn in range(max(map(len, tiles.values()), default=0))
    ]
    original = dict(executable.pipelines)
    try:
        executable.build_pipelines(choice.pick(symbols) for tried in rounds for choice in tried.values())
        for turn, tried in enumerate(rounds):
            changed = executable.schedule.replacing({choice.job: choice for choice in tried.values()})
            seconds = {dispatch.choice.job: time for dispatch, time in executable.time(inputs, symbols, _REPEATS, changed)}
            yield [Trial(problem, tiles[problem][turn], seconds.get(choice.job, 0.0)) for problem, choice in tried.items()]
    finally:
        executable.pipelines = original
