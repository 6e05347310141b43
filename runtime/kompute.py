"""Runs the same schedules and shader sources through Kompute.

kp switches on no device feature, binds buffers, and has no barrier between dispatches. So kernels get the least
capabilities, each storage is a kp tensor, and each level is a sequence that is waited for.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.driver import Stats
from vkdelegate.runtime.graph.compute_graph import ComputeGraph, require
from vkdelegate.runtime.graph.dtypes import Array, numpy_dtype
from vkdelegate.runtime.kernels.storage import Storage
from vkdelegate.runtime.plan import Plan, padded
from vkdelegate.runtime.schedule import schedule
from vkdelegate.runtime.schema import ValueRecord
from vkdelegate.shaders.compiler import compile_kernel
from vkdelegate.shaders.errors import DeviceError, Error, InputError
from vkdelegate.shaders.spirv import needed_features

# The least maxStorageBufferRange that Vulkan allows. kp does not report the device's own.
MAX_TENSOR_BYTES = 1 << 27
_KEPT_RECORDINGS = 4


def refusal(value: ValueRecord) -> str:
    return "Kompute has no 64-bit integers" if value.dtype == "int64" else ""


def _view(tensor: Any, shape: Sequence[int], dtype: str) -> Array:
    return np.ndarray(shape, numpy_dtype(dtype), tensor.data())


class KomputeDriver:
    def __init__(self, device: int | str | None, manager: Any) -> None:
        try:
            import kp
        except ImportError as error:
            raise Error("The Kompute driver needs the `kp` package: see docs/integrations.md.") from error
        if isinstance(device, str) or (device is not None and manager is not None):
            raise Error("With Kompute, give either a device's index or a manager.")
        try:
            self.manager = kp.Manager(device or 0) if manager is None else manager
        except RuntimeError as error:
            raise DeviceError(f"Kompute could not open a device: {error}") from error
        self.kp, self._process = kp, os.getpid()
        name = self.manager.get_device_properties()["device_name"]
        self.capabilities = Capabilities(
            f"{name} through Kompute", driver=name, cuts_loops_short="llvmpipe" in name, features=frozenset()
        )

    def load(self, graph: ComputeGraph, single_step: ComputeGraph | None) -> "KomputeRunner":
        return KomputeRunner(graph, self)

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError("A Kompute manager cannot be used after fork().")

    def tensor(self, size: int, *, is_scratch: bool = False) -> Any:
        if size > MAX_TENSOR_BYTES:
            raise DeviceError(f"A tensor of {size:,} bytes is needed, and Kompute can bind {MAX_TENSOR_BYTES:,}.")
        kind = self.kp.TensorTypes.storage if is_scratch else self.kp.TensorTypes.device
        return self.manager.tensor(np.zeros(padded(size) // 4, np.float32), kind)

    def sequence(self, *operations: Any) -> Any:
        sequence = self.manager.sequence()
        for operation in operations:
            sequence.record(operation)
        return sequence


@dataclass(frozen=True)
class _Recording:
    plan: Plan
    tensors: dict[Storage, Any]
    sequences: list[Any]


class KomputeRunner:
    def __init__(self, graph: ComputeGraph, driver: KomputeDriver) -> None:
        self._driver, self._schedule = driver, schedule(graph, driver.capabilities)
        kernels = self._schedule.kernels()
        self._spirv = {kernel.source: compile_kernel(kernel.source) for kernel in kernels}
        missing = sorted({feature for spirv in self._spirv.values() for feature in needed_features(spirv)})
        require(not missing, f"Kompute does not switch on {', '.join(missing)}")
        used = [storage for kernel in kernels for storage in kernel.pointers]
        too_large = [storage for storage in used if isinstance(storage.bytes, int) and storage.bytes > MAX_TENSOR_BYTES]
        require(not too_large, f"Kompute can bind at most {MAX_TENSOR_BYTES:,} bytes")
        residents = {storage.key: storage for storage in used if storage.contents is not None}
        self._residents = {key: driver.tensor(storage.held.nbytes) for key, storage in residents.items()}
        self._upload(list(residents.values()))
        self._record = functools.lru_cache(_KEPT_RECORDINGS)(self._new_recording)
        self._last: _Recording | None = None
        self._pipelines = 0

    def _upload(self, storages: Sequence[Storage]) -> None:
        for storage in storages:
            if tensor := self._residents.get(storage.key):
                _view(tensor, storage.held.shape, storage.dtype)[...] = storage.held
                self._driver.sequence(self._driver.kp.OpTensorSyncDevice([tensor])).eval()

    def _new_recording(self, symbols: tuple[tuple[str, int], ...]) -> _Recording:
        driver, kp, storages = self._driver, self._driver.kp, self._schedule.storages
        plan = Plan(self._schedule, dict(symbols), MAX_TENSOR_BYTES)
        # Storages that start at the same place in the arena are never alive together.
        sharing: dict[tuple[int, int], list[Storage]] = defaultdict(list)
        for storage, place in plan.regions["arena"].places.items():
            sharing[place].append(storage)
        tensors: dict[Storage, Any] = {}
        for members in sharing.values():
            tensors |= dict.fromkeys(
                members, driver.tensor(max(plan.size(member.bytes) for member in members), is_scratch=True)
            )
        sent, fetched = [*storages.inputs, storages.error], [*storages.outputs.values(), storages.error]
        tensors |= {storage: driver.tensor(plan.size(storage.bytes)) for storage in {*sent, *fetched}}

        sequences = [driver.sequence(kp.OpTensorSyncDevice([tensors[storage] for storage in sent]))]
        for level in plan.levels:
            operations = []
            for dispatch in level:
                kernel = dispatch.kernel
                bound = [
                    self._residents[storage.key] if storage.key else tensors[storage] for storage in kernel.pointers
                ]
                sizes = np.array([plan.symbols[name] for name in kernel.symbols] or [0], np.int32)
                algorithm = driver.manager.algorithm(
                    bound, self._spirv[kernel.source], (*dispatch.grid, 1), np.zeros(0, np.int32), sizes
                )
                operations.append(kp.OpAlgoDispatch(algorithm))
            self._pipelines += len(operations)
            sequences.append(driver.sequence(*operations))
        sequences.append(driver.sequence(kp.OpTensorSyncLocal([tensors[storage] for storage in fetched])))
        return _Recording(plan, tensors, sequences)

    def __call__(self, inputs: Sequence[Array], symbols: Mapping[str, int]) -> list[Array]:
        recording = self._last = self._record(tuple(symbols.items()))
        storages, tensors = self._schedule.storages, recording.tensors
        for storage, array in zip(storages.inputs, inputs, strict=True):
            _view(tensors[storage], array.shape, storage.dtype)[...] = array
        error = _view(tensors[storages.error], (1,), "int32")
        error[0] = 0
        for sequence in recording.sequences:
            sequence.eval()
        if error[0]:
            raise InputError(storages.error_messages[error[0] - 1])
        shapes = {value: [recording.plan.size(size) for size in value.shape] for value in self._schedule.graph.outputs}
        return [_view(tensors[storages.outputs[value]], shape, value.dtype).copy() for value, shape in shapes.items()]

    def reset(self) -> None:
        self._upload(self._schedule.storages.states)

    def settle(self) -> None:
        """kp's waits cannot be interrupted, so nothing is ever left running."""

    @property
    def stats(self) -> Stats:
        levels, tensors = (self._last.plan.levels, self._last.tensors) if self._last else ([], {})
        held = {id(tensor): tensor.size() for tensor in (*self._residents.values(), *tensors.values())}
        submits = len(self._last.sequences) if self._last else 0
        return Stats(sum(map(len, levels)), 0, submits, self._pipelines, 4 * sum(held.values()))
