"""One partition on one device: its pipelines, its weights and its recent recordings."""

import os
import statistics
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vkdelegate.runtime import transfer
from vkdelegate.runtime.device.device import Device, Pipeline
from vkdelegate.runtime.driver import Stats
from vkdelegate.runtime.graph.compute_graph import ComputeGraph
from vkdelegate.runtime.graph.dtypes import Array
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
        self.device = device
        self.schedule = schedule(graph, device.capabilities)
        self.pipelines: dict[str, Pipeline] = {}
        self._single_step = single_step and schedule(single_step, device.capabilities)
        kernels = self.schedule.kernels() + (self._single_step.kernels() if self._single_step else [])
        weights = [storage for kernel in kernels for storage in kernel.pointers if storage.role == "weight"]
        with ThreadPoolExecutor(1) as background:
            building = background.submit(self.build_pipelines, kernels)
            self.weights = transfer.Residents(device, weights)
            self.state = transfer.Residents(device, self.schedule.storages.states)
            building.result()
        self._workspace = Workspace(device)
        self._recordings: OrderedDict[tuple[int, ...], Recording] = OrderedDict()
        self.last: Recording | None = None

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
        call = (self.last.dispatches, self.last.barriers, len(self.last.submits)) if self.last else (0, 0, 0)
        return Stats(*call, len(self.pipelines), sum(buffer.size for buffer in buffers))

    def schedule_for(self, symbols: Mapping[str, int]) -> Schedule:
        return self._single_step if self._single_step and set(symbols.values()) == {1} else self.schedule

    def _record(self, chosen: Schedule, symbols: Mapping[str, int], *, timed: bool = False) -> Recording:
        plan = Plan(chosen, dict(symbols), self.device.capabilities.max_allocation)
        generation = self._workspace.generation
        try:
            return Recording(chosen, plan, self._workspace, self.pipelines, (self.weights, self.state), timed=timed)
        finally:
            if self._workspace.generation != generation:  # the older recordings hold on to the outgrown buffers
                self._recordings.clear()

    def settle(self) -> None:
        """Wait for a call that Ctrl-C left running."""
        self.device.check_process()
        if self.last:
            self.last.wait()

    def _run(self, recording: Recording, inputs: Sequence[Array]) -> None:
        for target, source in zip(recording.inputs, inputs, strict=True):
            if target.shape != source.shape:
                raise InputError(
                    f"An operator in PyTorch gave the shape {source.shape} where export recorded {target.shape}."
                )
            transfer.copy(target, source)
        recording.error[0] = 0
        self.last = recording
        recording.run()
        if code := recording.error[0]:
            raise InputError(recording.error_messages[code - 1])

    def __call__(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> list[Array]:
        self.settle()
        key = tuple(symbols.values())
        recording = self._recordings.get(key)
        if recording is None:
            recording = self._record(self.schedule_for(symbols), symbols)
            self._recordings[key] = recording
            if len(self._recordings) > KEPT_RECORDINGS:
                self._recordings.popitem(last=False)
        else:
            self._recordings.move_to_end(key)
        self._run(recording, inputs)
        results = [np.empty_like(output) for output in recording.outputs]
        for result, output in zip(results, recording.outputs, strict=True):
            transfer.copy(result, output)
        return results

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
        recording = self._record(chosen or self.schedule_for(symbols), symbols, timed=True)
        self._run(recording, inputs)
        samples = []
        for _ in range(repeats):
            recording.run()
            samples.append(recording.intervals())
        dispatches = [dispatch for level in recording.plan.levels for dispatch in level]
        return list(zip(dispatches, map(statistics.median, zip(*samples, strict=True)), strict=True))
