"""The `.vkd` container: safetensors, with the program's records and checksums in its metadata."""

import contextlib
import math
import mmap
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from vkdelegate.runtime.graph.dtypes import Array, numpy_dtype
from vkdelegate.runtime.schema import MAX_NESTING, VERSION, ProgramRecord
from vkdelegate.shaders.errors import FileError

# The limit of the safetensors format.
MAX_HEADER_BYTES = 100_000_000
STORABLE_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"{sign}{bits}": f"{name}{bits}" for sign, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Saved:
    """A whole program, in memory or mapped from a file."""

    record: ProgramRecord
    weights: Mapping[str, Array]


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def _checksum(graph: str, weights: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_128(graph.encode())
    for name, array in sorted(weights.items()):
        digest.update(repr((name, array.dtype.name, array.shape)).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def save(saved: Saved, path: str | os.PathLike[str]) -> None:
    """Atomic: a reader sees the old file or the whole new one."""
    graph = msgspec.json.encode(saved.record).decode()
    weights = {name: np.asarray(array, order="C") for name, array in saved.weights.items()}
    metadata = {"vkdelegate": str(VERSION), "graph": graph, "checksum": _checksum(graph, weights)}
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        safetensors.numpy.save_file(weights, partial, metadata)
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"Cannot write {os.fspath(path)}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def malformed(what: str) -> Iterator[None]:
    """Records that do not fit together fail in many small ways. They all mean the same to the user."""
    try:
        yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        msgspec.MsgspecError,
    ) as error:
        raise FileError(
            f"{what} is damaged or is not a vkdelegate program ({type(error).__name__}: {error})."
        ) from error


def _tensor(data: memoryview, entry: _Entry) -> Array:
    dtype, (start, end) = numpy_dtype(STORABLE_DTYPES[entry.dtype]), entry.data_offsets
    if not 0 <= start <= end <= len(data) or end - start != math.prod(entry.shape) * dtype.itemsize:
        raise ValueError("a tensor lies outside the file")
    return np.frombuffer(data[start:end], dtype).reshape(entry.shape)


def _nesting(json: str) -> int:
    characters = np.frombuffer(re.sub(rb'"(?:[^"\\]|\\.)*+"|[^][{}"]+', b"", json.encode()), np.uint8)
    return int(np.where(np.isin(characters, list(b"[{")), 1, -1).cumsum().max(initial=0))


def read(path: str | os.PathLike[str]) -> Saved:
    """safetensors' own NumPy reader copies every tensor and refuses bfloat16, so the file is mapped here."""
    name = os.fspath(path)
    with malformed(name):
        try:
            with open(name, "rb") as file:
                return parse(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), name)
        except OSError as error:
            raise FileError(f"Cannot read {name}: {error.strerror}") from error


def parse(contents: memoryview, name: str) -> Saved:
    with malformed(name):
        header_bytes = int.from_bytes(contents[:8], "little")
        if header_bytes > min(MAX_HEADER_BYTES, len(contents) - 8):
            raise ValueError("it has no complete safetensors header")
        header = msgspec.json.decode(contents[8 : 8 + header_bytes], type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(header.pop("__metadata__", b"{}"), type=dict[str, str])
        if "vkdelegate" not in metadata:
            raise ValueError("it holds tensors but no program")
        if (version := int(metadata["vkdelegate"])) != VERSION:
            raise FileError(
                f"{name} has format version {version}, and this release reads {VERSION}. Upgrade vkdelegate."
            )
        data = contents[8 + header_bytes :]
        weights = {key: _tensor(data, msgspec.json.decode(entry, type=_Entry)) for key, entry in header.items()}
        if sum(array.nbytes for array in weights.values()) != len(data):
            raise ValueError("its length is wrong")
        if _checksum(metadata["graph"], weights) != metadata["checksum"]:
            raise ValueError("its checksum is wrong")
        if _nesting(metadata["graph"]) > MAX_NESTING:
            raise ValueError(f"its records nest deeper than {MAX_NESTING}")
        record = msgspec.json.decode(metadata["graph"], type=ProgramRecord)
        if not weights.keys() >= set(record.weights.values()):
            raise ValueError("a weight is missing")
        return Saved(record, weights)
