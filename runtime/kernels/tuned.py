"""Choices that hold for one problem on one device and driver, in the disk cache."""

import functools
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.shaders import cache

Answer = TypeVar("Answer")


@functools.cache
def _source_hash() -> str:
    """Choices are void once the candidates or their cost models change."""
    return xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _key(kind: type, problem: object, device: Capabilities) -> bytes:
    described = vars(device) | {"features": sorted(device.features)}
    return repr((kind.__name__, problem, described, _source_hash())).encode()


def remember(problem: object, device: Capabilities, answer: object) -> None:
    cache.put("tile", _key(type(answer), problem, device), msgspec.json.encode(answer))


def recall(kind: type[Answer], problem: object, device: Capabilities) -> Answer | None:
    entry = cache.get("tile", _key(kind, problem, device))
    return msgspec.json.decode(entry, type=kind) if entry else None
