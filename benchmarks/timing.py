"""How the benchmarks time a call and check its result."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

import vkdelegate
from vkdelegate.runtime import tuning

TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}


def milliseconds(call: Callable[[], object], seconds: float = 0.3) -> float:
    """The median over `seconds`, after a warm-up a third as long that lets the GPU's clocks rise."""
    samples: list[float] = []
    for budget in (seconds / 3, seconds):
        samples, deadline = [], time.perf_counter() + budget
        while not samples or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def compile_candidates(run: vkdelegate.Module, tries: int, symbols: Mapping[str, int]) -> None:
    """Put the kernels that `tune` will try into the disk cache. Unlike timing them, this can share the machine."""
    for _, executable in run.session.executables:
        tuning.prepare(executable, symbols, partial(tuning.shortlist, count=tries), executable.slices)


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, as a share of the largest expected value."""
    return ((result.float() - expected.float()).abs().max() / expected.abs().max()).item()
