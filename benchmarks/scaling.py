"""Host costs: how lowering and loading grow with the graph, how tight the arena is, and what a load takes."""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import decoders
import models
import torch

import vkdelegate
import vkdelegate.runtime
from vkdelegate.runtime.plan import Plan, padded


class Chain(torch.nn.Module):
    """Five nodes a layer, of which every tenth layer has one that falls back."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(nodes // 5))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            hidden = (layer(x).relu() + x) * 0.5
            x = hidden.tanh() if number % 10 else hidden.erfinv()
        return x


def growth() -> None:
    vkdelegate.lower(torch.export.export(Chain(100), (torch.randn(4, 16),))).module()
    for nodes in (1000, 10_000):
        exported, start = torch.export.export(Chain(nodes), (torch.randn(4, 16),)), time.perf_counter()
        program = vkdelegate.lower(exported)
        lowered = time.perf_counter()
        program.module()
        print(
            f"{nodes} nodes in {program.report.partitions} partitions: "
            f"lowering {lowered - start:.1f} s, loading {time.perf_counter() - lowered:.1f} s"
        )


def arena() -> None:
    for name in models.CASES:
        model, inputs = models.make(name, 1)
        run = vkdelegate.lower(torch.export.export(model, inputs), precision="fp16").module()
        plan, live = Plan(run.session.executables[0][1].schedule, {}, 1 << 31), Counter()
        for storage in plan.regions["arena"].places:
            used = [
                number
                for number, level in enumerate(plan.levels)
                if any(storage in each.kernel.pointers for each in level)
            ]
            live.update(dict.fromkeys(range(used[0], used[-1] + 1), padded(plan.size(storage.bytes))))
        size = sum(plan.regions["arena"].blocks)
        print(
            f"{name}: arena {size / 1e6:.2f} MB, {size / max(live.values()) - 1:+.1%} over the largest live set",
            flush=True,
        )


def watch_load(path: Path) -> None:
    def unmapped_bytes() -> int:
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return 1024 * sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))

    samples, loaded = [unmapped_bytes()], threading.Event()

    def sample() -> None:
        while not loaded.wait(0.002):
            samples.append(unmapped_bytes())

    threading.Thread(target=sample).start()
    run = vkdelegate.runtime.load(path)
    loaded.set()
    # Some software drivers take the device's memory from the process's own, and others map it from a file.
    grown, on_device = max(samples) - samples[0], run.stats.device_bytes
    extra = grown - on_device if run.session.driver.capabilities.kind == "software" and grown > on_device else grown
    size = path.stat().st_size
    print(f"A file of {size / 1e6:,.0f} MB loads in {extra / 1e6:,.0f} MB beyond the device's copy and the mapping")


def load_memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        exported = decoders.generate.export(decoders.random_llama("llama_3.2_1b"), decoders.CACHE)
        vkdelegate.lower(exported, precision="fp16", strict=True).save(path := Path(folder, "llama.vkd"))
        os.environ["VKDELEGATE_CACHE"] = str(Path(folder, "cache"))  # a first load, with the compiler's memory
        process = multiprocessing.get_context("spawn").Process(target=watch_load, args=(path,))
        process.start()
        process.join()


if __name__ == "__main__":
    parts = {"growth": growth, "arena": arena, "load_memory": load_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    for part in parser.parse_args().parts:
        parts[part]()
