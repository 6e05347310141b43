"""Microseconds that a prologue adds to a product, and that it would take as a dispatch of its own.

The constants are what an H100 showed for dispatches and loads in other kernels. They were not fitted to prologues, so
the first is estimated from above and the second from below: a close call stays unfused until `tune` has timed it.
"""

from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities

_DISPATCH = 2.5
_REDUCTION = 0.5
_LOAD_BYTES = 16
_LOAD_WAIT = 0.1  # of a thread, for each load
_LOAD_WORK = 0.15e-3  # of a compute unit, for each load
_FEWEST_WAITS = 8  # a kernel of its own spreads more loads than this over threads


@dataclass(frozen=True)
class Recomputation:
    """The work of a prologue."""

    element_bytes: int  # read for each element
    line_bytes: int  # read for each line's statistics, which a window does not have
    elements: int  # that a kernel of its own would make


def separate_time(work: Recomputation, device: Capabilities) -> float:
    loads = work.element_bytes / _LOAD_BYTES
    waiting, working = (
        _LOAD_WAIT * min(4 * loads, _FEWEST_WAITS),
        _LOAD_WORK * loads * work.elements / device.compute_units,
    )
    return _DISPATCH + max(waiting, working) + _REDUCTION * bool(work.line_bytes)


def added_time(
    work: Recomputation | None, elements: float, lines: int, threads: int, groups: float, resident: float
) -> float:
    """Each thread loads `elements` of a tile's `lines`. A compute unit runs `groups`, `resident` at a time."""
    if not work:
        return 0.0
    loads, waves = (
        (elements * work.element_bytes + lines * work.line_bytes / threads) / _LOAD_BYTES,
        max(1.0, groups / resident),
    )
    return (_LOAD_WAIT * loads + _REDUCTION * bool(work.line_bytes)) * waves + _LOAD_WORK * loads * threads * groups
