"""Moves arrays between host and device memory."""

import functools
import mmap
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from vkdelegate.runtime.device.buffer import Buffer, Memory
from vkdelegate.runtime.device.commands import Commands
from vkdelegate.runtime.device.device import Device
from vkdelegate.runtime.graph.dtypes import Array, numpy_dtype
from vkdelegate.runtime.kernels.storage import Storage
from vkdelegate.runtime.plan import pack, padded

# One core copies at a fraction of what the bus carries. Below this size a thread costs more than it saves.
_BYTES_PER_THREAD = 1 << 20
_STAGING_BYTES = 32 << 20
_WEIGHT_BLOCK_BYTES = 1 << 30
_THREADS = min(8, os.cpu_count() or 1)


@functools.cache
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "vkdelegate-copy")


def copy(target: Array, source: Array) -> None:
    """Copy between arrays of one shape and any strides."""
    _copy_in_parts(target, source, min(_THREADS, target.nbytes // _BYTES_PER_THREAD))


def allocate(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array whose pages are already there, so that a later copy into it takes no page faults."""
    array = np.empty(shape, dtype)
    if parts := min(_THREADS, array.nbytes // _BYTES_PER_THREAD):
        pages = array.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE]
        _copy_in_parts(pages, np.zeros_like(pages), parts)
    return array


def _copy_in_parts(target: Array, source: Array, parts: int) -> None:
    if parts < 2:
        target[...] = source
        return
    axis = next((axis for axis, size in enumerate(target.shape) if size >= parts), 0)
    pieces = list(zip(np.array_split(target, parts, axis), np.array_split(source, parts, axis), strict=True))
    pending = [_copiers().submit(np.copyto, *piece) for piece in pieces[1:]]
    try:
        np.copyto(*pieces[0])
    finally:
        for future in pending:
            future.result()


def view(buffer: Buffer, offset: int, shape: Sequence[int], dtype: str) -> Array:
    return np.ndarray(shape, numpy_dtype(dtype), buffer.mapped, offset)


def _slabs(array: Array, limit: int) -> Iterator[Array]:
    """Consecutive parts of at most `limit` bytes."""
    if array.nbytes <= limit:
        yield array
    elif array[0].nbytes > limit:
        for row in array:
            yield from _slabs(row, limit)
    else:
        rows = limit // array[0].nbytes
        for start in range(0, len(array), rows):
            yield array[start : start + rows]


class Residents:
    """Weights and state, which stay on the device. Storages with the same key share memory."""

    def __init__(self, device: Device, storages: Sequence[Storage]) -> None:
        self._device = device
        distinct = {storage.key: storage for storage in storages}.values()
        sizes = [(storage, padded(storage.held.nbytes)) for storage in distinct]
        self._region = pack(sizes, min(_WEIGHT_BLOCK_BYTES, device.capabilities.max_allocation))
        self.buffers = [Buffer(device, size, Memory.DEVICE) for size in self._region.blocks]
        self.addresses = {
            storage.key: self.buffers[block].address + offset
            for storage, (block, offset) in self._region.places.items()
        }
        self.upload()

    def upload(self) -> None:
        """Streams through one small buffer, so that loading needs no second copy of the weights."""
        if not self.buffers:
            return
        staging = Buffer(self._device, min(_STAGING_BYTES, max(self._region.blocks)), Memory.HOST)
        commands, used = Commands(self._device), 0
        commands.barrier("kernel", "copy")
        for storage, (block, offset) in self._region.places.items():
            for slab in _slabs(storage.held, staging.size):
                size = slab.nbytes
                if used + size > staging.size:
                    self._send(commands)
                    commands, used = Commands(self._device), 0
                if size:
                    copy(view(staging, used, slab.shape, storage.dtype), slab)
                    commands.copy(staging, used, self.buffers[block], offset, size)
                    used, offset = used + padded(size), offset + size
        self._send(commands)

    @staticmethod
    def _send(commands: Commands) -> None:
        commands.barrier("copy", "kernel")
        commands.barrier("copy", "copy")
        commands.finish()
        commands.run()
