"""One partition on one device: its pipelines, its weights and its recent recordings."""

import copy
import os
import statistics
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from vkdelegate.runtime import overlap, transfer
from vkdelegate.runtime.device.device import Device, Pipeline
from vkdelegate.runtime.driver import Stats
from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.dtypes import Array
from vkdelegate.runtime.graph.slicing import SLICE
from vkdelegate.runtime.kernels.kernel import Kernel
from vkdelegate.runtime.plan import Dispatch, Plan
from vkdelegate.runtime.recording import Recording, Workspace
from vkdelegate.runtime.schedule import Schedule, schedule
from vkdelegate.shaders import cache
from vkdelegate.shaders.compiler import compile_kernel, release_spare_compilers
from vkdelegate.shaders.errors import Error, InputError

KEPT_RECORDINGS = 64
_KERNELS_PER_COMPILER = 80


class Executable:
    """Not thread-safe: its owner makes one call at a time."""

    def __init__(self, graph: ComputeGraph, device: Device, single_step: ComputeGraph | None = None) -> None:
        """`single_step` is the same graph with every symbol fixed at 1, which fuses further."""
        self.graph, self.device, self._single_step_graph = graph, device, single_step
        kernels = self._arrange(overlap.best_counts(graph, device.capabilities), prologues=True)
        weights = [storage for kernel in kernels for storage in kernel.pointers if storage.role == "weight"]
        with ThreadPoolExecutor(1) as background:
            building = background.submit(self.build_pipelines, kernels)
            self.weights = transfer.Residents(device, weights)
            self.state = transfer.Residents(device, self.schedule.storages.states)
            building.result()

    def _arrange(self, slice_counts: Sequence[int], *, prologues: bool) -> list[Kernel]:
        """Make every choice that tuning can change, and return the kernels."""
        graph, self.slices = overlap.first_slicing(self.graph, slice_counts)
        scheduled = partial(schedule, device=self.device.capabilities, prologues=prologues)
        self.schedule = scheduled(graph)
        self._single_step = self._single_step_graph and scheduled(self._single_step_graph)
        self.pipelines: dict[str, Pipeline] = {}
        self._workspace = Workspace(self.device)
        self._recordings: OrderedDict[tuple[int, ...], list[Recording]] = OrderedDict()
        self.last: list[Recording] = []  # one for each slice
        return self.schedule.kernels() + (self._single_step.kernels() if self._single_step else [])

    def variant(self, slices: int, *, prologues: bool = True) -> "Executable":
        """The same partition under other choices. It shares the weights and the state."""
        other = copy.copy(self)
        other.build_pipelines(other._arrange([slices], prologues=prologues))
        return other

    def build_pipelines(self, kernels: Iterable[Kernel]) -> None:
        sources = [
            source for source in dict.fromkeys(kernel.source for kernel in kernels) if source not in self.pipelines
        ]
        # The driver's builds all run side by side. Slang's take much memory each, so only tuning gets several.
        compilers = threading.Semaphore(1 + len(sources) // _KERNELS_PER_COMPILER)

        def build(source: str) -> Pipeline:
            with compilers:
                spirv = compile_kernel(source)
            return self.device.pipeline(spirv)

        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            self.pipelines.update(zip(sources, pool.map(build, sources), strict=True))
        release_spare_compilers()
        cache.trim()

    @property
    def stats(self) -> Stats:
        buffers = [*self.weights.buffers, *self.state.buffers, *self._workspace.buffers.values()]
        counts = [(recording.dispatches, recording.barriers, len(recording.submits)) for recording in self.last]
        dispatches, barriers, submits = map(sum, zip((0, 0, 0), *counts, strict=True))
        return Stats(dispatches, barriers, submits, len(self.pipelines), sum(buffer.size for buffer in buffers))

    def schedule_for(self, symbols: Mapping[str, int]) -> Schedule:
        return self._single_step if self._single_step and set(symbols.values()) == {1} else self.schedule

    def _record(self, chosen: Schedule, symbols: Mapping[str, int], *, timed: bool = False) -> list[Recording]:
        generation, limit = self._workspace.generation, self.device.capabilities.max_allocation
        sizes = [{SLICE: number} for number in range(self.slices)] if self.slices > 1 else [dict(symbols)]
        record = partial(
            Recording, workspace=self._workspace, pipelines=self.pipelines, residents=(self.weights, self.state)
        )
        try:
            return [
                record(chosen, Plan(chosen, each, limit), slot=slot, timed=timed) for slot, each in enumerate(sizes)
            ]
        finally:
            if self._workspace.generation != generation:  # the older recordings hold on to the outgrown buffers
                self._recordings.clear()

    def settle(self) -> None:
        """Wait for a call that Ctrl-C left running."""
        self.device.check_process()
        for recording in self.last:
            recording.wait()

    def _in_slices(self, arrays: Sequence[Array]) -> Iterable[Sequence[Array]]:
        return (
            zip(*(np.array_split(array, self.slices) for array in arrays), strict=True) if self.slices > 1 else [arrays]
        )

    def _start(self, recordings: list[Recording], inputs: Sequence[Array]) -> None:
        self.last = recordings
        for recording, sources in zip(recordings, self._in_slices(inputs), strict=True):
            for target, source in zip(recording.inputs, sources, strict=True):
                if target.shape != source.shape:
                    raise InputError(
                        f"An operator in PyTorch gave the shape {source.shape} where export recorded {target.shape}."
                    )
                transfer.copy(target, source)
            recording.start()

    def _finish(self, recording: Recording) -> None:
        recording.wait()
        if code := recording.error[0]:
            self.settle()
            raise InputError(recording.error_messages[code - 1])

    def __call__(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> list[Array]:
        self.settle()
        key = tuple(symbols.values())
        recordings = self._recordings.get(key)
        if recordings is None:
            recordings = self._recordings[key] = self._record(self.schedule_for(symbols), symbols)
            if len(self._recordings) > KEPT_RECORDINGS:
                self._recordings.popitem(last=False)
        else:
            self._recordings.move_to_end(key)
        self._start(recordings, inputs)
        # While the device works.
        results = [
            transfer.allocate((len(part) * self.slices, *part.shape[1:]) if part.ndim else (), part.dtype)
            for part in recordings[0].outputs
        ]
        for recording, targets in zip(recordings, self._in_slices(results), strict=True):
            self._finish(recording)
            for target, output in zip(targets, recording.outputs, strict=True):
                transfer.copy(target, output)
        return results

    def last_call(self) -> tuple[list[Array], Mapping[str, int]]:
        """Copies of its inputs, and its sizes."""
        slices = zip(*(recording.inputs for recording in self.last), strict=True)
        inputs = [np.concatenate(parts) if self.slices > 1 else parts[0].copy() for parts in slices]
        return inputs, self.last[0].plan.symbols

    def reset(self) -> None:
        self.settle()
        self.state.upload()

    def time(
        self, inputs: Sequence[Array], symbols: Mapping[str, int], repeats: int, chosen: Schedule | None = None
    ) -> list[tuple[Dispatch, float]]:
        """The median seconds of each dispatch, run by itself. State advances as in a call."""
        self.settle()
        if not self.device.timestamp_bits:
            raise Error(f"{self.device.capabilities.name} has no timestamps, so it cannot be profiled.")
        recordings, samples = self._record(chosen or self.schedule_for(symbols), symbols, timed=True), []
        self._start(recordings, inputs)
        for recording in recordings:
            self._finish(recording)
        for _ in range(repeats):
            for recording in recordings:
                recording.start()
                recording.wait()
            samples.append([seconds for recording in recordings for seconds in recording.intervals()])
        dispatches = [dispatch for recording in recordings for level in recording.plan.levels for dispatch in level]
        return list(zip(dispatches, map(statistics.median, zip(*samples, strict=True)), strict=True))
