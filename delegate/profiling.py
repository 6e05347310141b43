"""Where a call's device time goes."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vkdelegate.inputs import given_or_made_up
from vkdelegate.module import Module
from vkdelegate.program import Program
from vkdelegate.runtime.graph.index import evaluate


@dataclass(frozen=True)
class KernelTime:
    kernel: str
    operator: str
    module: str
    seconds: float
    flops: int
    bytes: int  # of all the memory that the kernel points to


@dataclass(frozen=True)
class Profile:
    """One entry a dispatch, in order. Each ran by itself, so the sum can exceed a call's time."""

    dispatches: list[KernelTime]

    @property
    def seconds(self) -> float:
        return sum(entry.seconds for entry in self.dispatches)

    def _grouped(self, key: Callable[[KernelTime], str]) -> dict[str, list[KernelTime]]:
        groups = defaultdict(list)
        for entry in self.dispatches:
            groups[key(entry)].append(entry)
        return dict(sorted(groups.items(), key=lambda group: -sum(entry.seconds for entry in group[1])))

    def by_kernel(self) -> dict[str, list[KernelTime]]:
        return self._grouped(lambda entry: entry.kernel if " " in entry.kernel else f"{entry.kernel} {entry.operator}")

    def by_module(self) -> dict[str, list[KernelTime]]:
        return self._grouped(lambda entry: entry.module or "(model)")

    def table(self, by: str = "kernel", rows: int = 15) -> str:
        lines = [f"{'total us':>10} {'share':>6} {'calls':>5} {'TFLOP/s':>8} {'GB/s':>7}  {by}"]
        for name, entries in list((self.by_kernel() if by == "kernel" else self.by_module()).items())[:rows]:
            seconds = sum(entry.seconds for entry in entries) or 1e-12
            flops, moved = sum(entry.flops for entry in entries), sum(entry.bytes for entry in entries)
            share = seconds / (self.seconds or 1)
            lines.append(
                f"{seconds * 1e6:10.1f} {share:6.1%} {len(entries):5} "
                f"{flops / seconds / 1e12:8.2f} {moved / seconds / 1e9:7.0f}  {name}"
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """In the Trace Event format, which Perfetto opens."""
        events, start = [], 0.0
        for entry in self.dispatches:
            details = {"operator": entry.operator, "module": entry.module}
            events.append(
                {
                    "name": entry.kernel,
                    "ph": "X",
                    "pid": 1,
                    "tid": 1,
                    "ts": start,
                    "dur": entry.seconds * 1e6,
                    "args": details,
                }
            )
            start += entry.seconds * 1e6
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def profile(
    target: Program | Module,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    repeats: int = 10,
) -> Profile:
    """Time each dispatch of a call, on made-up inputs if none are given. A module with state is reset afterwards."""
    module = target.module() if isinstance(target, Program) else target
    args, kwargs = given_or_made_up(module.session.saved.record, args, kwargs)
    entries = []
    for executable, inputs, symbols in module.session.partition_calls(args, kwargs):
        for dispatch, seconds in executable.time(inputs, symbols, repeats):
            kernel = dispatch.kernel
            moved = sum(evaluate(storage.bytes, symbols) for storage in kernel.pointers)
            entries.append(
                KernelTime(
                    kernel.name, *dispatch.choice.job.form.origin, seconds, evaluate(kernel.flops, symbols), moved
                )
            )
    module.reset()
    return Profile(entries)
