"""Times whole models from CPU input to CPU output, beside PyTorch, and checks every result.

python benchmarks/run.py                      the four main models at batch 1 and 32, in both precisions
python benchmarks/run.py --models wide --batches 1 3
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import models
import peers
import torch
from timing import TOLERANCE, compile_candidates, milliseconds, relative_error

import vkdelegate
from vkdelegate.runtime.device.device import open_device

COLUMNS = (
    "vkdelegate",
    "before_tuning",
    "target",
    "cuda_graph",
    "cuda_eager",
    "ncnn",
    "cpu_eager",
    "error",
    "dispatches",
    "barriers",
    "load_seconds",
)


def prepare(folder: Path, name: str, batch: int, options: argparse.Namespace) -> None:
    torch.set_num_threads(2)
    model, inputs = models.make(name, batch)
    exported = torch.export.export(model, inputs)
    torch.save((model, inputs), folder / f"{name}-{batch}.pt")
    for precision in options.precisions:
        program = vkdelegate.lower(exported, precision=precision, strict=True)
        program.save(folder / f"{name}-{batch}-{precision}.vkd")
        run = program.module(options.device)  # fills the disk cache
        if options.tune:
            compile_candidates(run, options.tries, {})


def target(row: dict) -> dict:
    """At batch 1, half of ncnn's time and 0.8 of CUDA-graph replay's. On a batch, CUDA eager's."""
    shares = {"ncnn": 0.5, "cuda_graph": 0.8} if row["batch"] == 1 else {"cuda_eager": 1}
    limits = [row[column] * share for column, share in shares.items() if column in row]
    return {"target": min(limits)} if limits else {}


def is_right(row: dict) -> bool:
    return row["error"] <= TOLERANCE[row["precision"]]


def measure(folder: Path, name: str, batch: int, options: argparse.Namespace) -> list[dict]:
    model, inputs = torch.load(folder / f"{name}-{batch}.pt", weights_only=False)
    expected = model(*inputs)
    start = time.perf_counter()
    model(*inputs)
    cpu_time, rows = (time.perf_counter() - start) * 1e3, []
    if cpu_time < 100:
        cpu_time = milliseconds(partial(model, *inputs), options.seconds)
    for precision in options.precisions:
        path = folder / f"{name}-{batch}-{precision}.vkd"
        row = {"model": name, "batch": batch, "precision": precision}
        if options.tune:
            run = vkdelegate.load(path).module(options.device)
            row["before_tuning"] = milliseconds(partial(run, *inputs), options.seconds)
            vkdelegate.tune(run, inputs, tries=options.tries)
            vkdelegate.load(path).module(options.device)  # compiles what tuning changed
        run = calls = None  # so that the load builds its pipelines again, from the disk cache
        gc.collect()
        start = time.perf_counter()
        run = vkdelegate.load(path).module(options.device)
        row["load_seconds"] = time.perf_counter() - start
        row |= {"error": relative_error(run(*inputs), expected), "cpu_eager": cpu_time}
        row |= {"dispatches": run.stats.dispatches, "barriers": run.stats.barriers}
        calls = {"vkdelegate": partial(run, *inputs)}
        if torch.cuda.is_available():
            calls |= peers.cuda_calls(model, inputs, precision)
        if options.ncnn and batch == 1:
            try:
                calls["ncnn"] = peers.ncnn_call(model, inputs, precision, folder)
            except (RuntimeError, subprocess.CalledProcessError) as error:
                print(f"ncnn cannot run {name}: {error}")
        for column in calls:
            if not (error := relative_error(calls[column](), expected)) <= 10 * TOLERANCE[precision]:
                print(f"{column} is wrong by {error:.2g} on {name} in {precision}")
        row |= {column: milliseconds(call, options.seconds) for column, call in calls.items()}
        print(f"\n{name}, batch {batch}, {precision}: {row['vkdelegate']:.3f} ms")
        print(vkdelegate.profile(run, inputs, repeats=3).table(rows=options.kernels), flush=True)
        rows.append(row | target(row))
    return rows


def print_device(wanted: str | None) -> None:
    device = open_device(wanted).capabilities
    print(f"{device.name}, {device.driver}, torch {torch.__version__}")


def report(rows: list[dict], options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    columns = ["model", "batch", "precision", *(column for column in COLUMNS if any(column in row for row in rows))]
    print("\nMilliseconds a call; the error is relative to the largest output; the load is a second one.\n")
    print("| " + " | ".join(columns) + " |\n|" + "---|" * len(columns))
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        print("| " + " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |")


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16"], choices=["fp32", "fp16"])
    parser.add_argument("--device", help="part of the Vulkan device's name")
    parser.add_argument("--tries", type=int, default=8, help="tiles to time for each shape, when tuning")
    parser.add_argument("--ncnn", action="store_true", help="time ncnn too, at batch 1 (pip install ncnn pnnx)")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to time each call")
    parser.add_argument("--kernels", type=int, default=12, help="rows of each profile")
    parser.add_argument("--json", type=Path, help="also write the table here")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["main"], choices=["main", "wide", *models.CASES])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--tune", action="store_true", help="time candidate tiles first")
    add_options(parser)
    options = parser.parse_args()
    names = [
        name for chosen in options.models for name in {"main": models.MAIN, "wide": models.WIDE}.get(chosen, [chosen])
    ]
    cases = [(name, batch) for name in names for batch in options.batches]

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        with ProcessPoolExecutor(
            max(1, min(len(cases), (os.cpu_count() or 2) // 2)), multiprocessing.get_context("spawn")
        ) as pool:
            for lowering in [pool.submit(prepare, Path(scratch), *case, options) for case in cases]:
                lowering.result()
        print_device(options.device)
        rows = [row for case in cases for row in measure(Path(scratch), *case, options)]
    report(rows, options)
    if wrong := [row for row in rows if not is_right(row)]:
        sys.exit(f"Wrong results: {wrong}")


if __name__ == "__main__":
    main()
