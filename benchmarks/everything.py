"""Tunes and times everything, most important first, within a time limit. It ends by naming what did not fit."""

import _thread
import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import decoders
import models
import operators
import run
import torch

# Lowering and compiling use every core, so they finish before anything is timed. They get this share of the time.
PREPARING_SHARE = 0.5
CLOSING_SECONDS = 20


@dataclass(frozen=True)
class Step:
    name: str
    prepare: Callable[[], object]
    measure: Callable[[], bool]  # whether the results were right


def steps(folder: Path, options: argparse.Namespace, rows: list[dict]) -> list[Step]:
    def model(name: str, batch: int) -> Step:
        def measure() -> bool:
            rows.extend(own := run.measure(folder, name, batch, options))
            return all(map(run.is_right, own))

        return Step(f"{name} at batch {batch}", partial(run.prepare, folder, name, batch, options), measure)

    def decoder(name: str) -> Step:
        return Step(name, *(partial(part, folder, name, options) for part in (decoders.prepare, decoders.measure)))

    return [
        *(model(name, batch) for batch in (1, 32) for name in models.MAIN),
        *map(decoder, decoders.ARCHITECTURES),
        *(model(name, batch) for batch in (1, 3) for name in models.WIDE),
        Step("dynamic_bert", bool, partial(decoders.time_dynamic_bert, options.device)),
        Step("operators", bool, partial(operators.print_table, operators.FAMILIES, operators.SIDES, options.device)),
    ]


def attempt(step: Step, *, is_prepared: bool) -> bool:
    """One step's failure must not cost the others their figures."""
    try:
        if not is_prepared:
            step.prepare()
        return step.measure()
    except Exception:
        traceback.print_exc()
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8)
    run.add_options(parser)
    parser.set_defaults(tune=True, weights=["fp16"], kernels=6)
    options, start, rows, outcomes = parser.parse_args(), time.monotonic(), [], {}
    limit = options.minutes * 60 - CLOSING_SECONDS
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    alarm = threading.Timer(limit, _thread.interrupt_main)
    alarm.daemon = True
    alarm.start()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        planned = steps(Path(scratch), options, rows)
        with contextlib.suppress(KeyboardInterrupt):
            with multiprocessing.get_context("spawn").Pool(max(1, (os.cpu_count() or 2) * 3 // 4)) as pool:
                pending = [pool.apply_async(step.prepare) for step in planned]
                for preparation in pending:
                    preparation.wait(max(0, start + PREPARING_SHARE * limit - time.monotonic()))
            run.print_device(options.device)
            for step, preparation in zip(planned, pending, strict=True):
                outcomes[step.name] = attempt(step, is_prepared=preparation.ready() and preparation.successful())
        alarm.cancel()
    run.report(rows, options)
    left = [step.name for step in planned if step.name not in outcomes]
    print(f"\nIt took {time.monotonic() - start:.0f} s.", f"There was no time for: {', '.join(left)}." if left else "")
    if wrong := [name for name, is_right in outcomes.items() if not is_right]:
        sys.exit(f"Failed or wrong: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
