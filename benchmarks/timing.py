"""How the benchmarks time a call and check its result."""

import statistics
import time
from collections.abc import Callable

import torch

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


def relative_error(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, as a share of the largest expected value."""
    return ((result.float() - expected.float()).abs().max() / expected.abs().max()).item()
