"""Refits the tile cost models. Times a spread of tiles on the benchmark's models, and prints the constants for
runtime/kernels/tiles.py and attention.py."""

import argparse
import dataclasses
import random
from collections.abc import Callable, Sequence

import models
import numpy as np
import torch
from scipy.optimize import least_squares

import vkdelegate
from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.kernels import attention, tiles
from vkdelegate.runtime.tuning import Trial, trials

MODELS = {
    tiles.Tile: (tiles.estimate, tiles.COSTS),
    attention.AttentionTile: (attention.estimate_attention, attention.ATTENTION_COSTS),
}


def spread(ranked: list, count: int) -> list:
    """Mostly good tiles, where the ranking matters, and some poor ones."""
    scale = max(0.05 * len(ranked), count / 2)
    return list(dict.fromkeys(ranked[min(len(ranked) - 1, int(random.expovariate(1 / scale)))] for _ in range(count)))


def fit(
    measured: Sequence[Trial], estimate: Callable[..., float], start: object, device: Capabilities
) -> tuple[object, float]:
    """The costs, and how much slower the tile that they pick is than the best one measured, on average."""
    problems = {problem: number for number, problem in enumerate(dict.fromkeys(trial.problem for trial in measured))}
    group, actual = (
        np.array([problems[trial.problem] for trial in measured]),
        np.log([trial.seconds * 1e6 for trial in measured]),
    )
    best = np.array([actual[group == number].min() for number in problems.values()])
    weights, initial = np.exp(-0.7 * (actual - best[group]).clip(0, 1)), np.log(dataclasses.astuple(start))

    def predict(logs: np.ndarray) -> np.ndarray:
        costs = type(start)(*np.exp(logs))
        return np.log([estimate(trial.problem, trial.tile, device, costs) for trial in measured])

    def residuals(logs: np.ndarray) -> np.ndarray:
        # Most of a problem's common error is forgiven: its epilogue adds time that no tile changes.
        errors = predict(logs) - actual
        common = np.bincount(group, errors * weights) / np.bincount(group, weights)
        return np.concatenate([(errors - 0.8 * common[group]) * weights, 0.03 * (logs - initial)])

    logs = least_squares(
        residuals, initial, loss="soft_l1", f_scale=0.1, max_nfev=25, bounds=(initial - 4, initial + 3)
    ).x
    predicted = predict(logs)
    picked = np.array([actual[group == number][predicted[group == number].argmin()] for number in problems.values()])
    return type(start)(*(float(f"{value:.3g}") for value in np.exp(logs))), np.exp(picked - best).mean() - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(models.MAIN), choices=models.CASES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--tries", type=int, default=16, help="tiles for each shape")
    options, measured = parser.parse_args(), []
    for model, inputs in (models.make(name, batch) for name in options.models for batch in options.batches):
        for precision in ("fp32", "fp16"):
            run = vkdelegate.lower(torch.export.export(model, inputs), precision=precision).module()
            for call in run.session.partition_calls(inputs, {}):
                tried = trials(*call, lambda ranked: spread(ranked, options.tries))
                measured += [trial for trial in tried if not trial.has_prologue]
    for kind, (estimate, costs) in MODELS.items():
        for cooperative, start in costs.items():
            if own := [
                trial for trial in measured if type(trial.tile) is kind and trial.problem.cooperative == cooperative
            ]:
                fitted, regret = fit(own, estimate, start, run.session.driver.capabilities)
                print(f"{cooperative}: {fitted},  # {len(own)} trials; its picks are {regret:.1%} slower than the best")


if __name__ == "__main__":
    main()
