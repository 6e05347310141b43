"""The disk cache for SPIR-V, pipelines and tuned tiles: one checksummed file an entry.

The cache only saves time, so an entry that cannot be read or written counts as absent.
"""

import contextlib
import os
import tempfile
import threading
from pathlib import Path

import platformdirs
import xxhash

MAX_BYTES = 1 << 30
_CHECKSUM_BYTES = 16
_has_grown = threading.Event()


def folder() -> Path:
    return Path(os.environ.get("VKDELEGATE_CACHE") or platformdirs.user_cache_dir("vkdelegate"))


def _path(kind: str, key: bytes) -> Path:
    return folder() / f"{xxhash.xxh3_128_hexdigest(key)}.{kind}"


def get(kind: str, key: bytes) -> bytes | None:
    try:
        entry = _path(kind, key).read_bytes()
    except OSError:
        return None
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if checksum == xxhash.xxh3_128_digest(key + data) else None


def put(kind: str, key: bytes, data: bytes) -> None:
    with contextlib.suppress(OSError):
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder(), suffix=".partial", delete=False) as file:
            file.write(xxhash.xxh3_128_digest(key + data) + data)
        os.replace(file.name, _path(kind, key))
        _has_grown.set()


def trim() -> None:
    """Delete the oldest entries beyond MAX_BYTES. Other files in the folder are left alone."""
    if not _has_grown.is_set():
        return
    _has_grown.clear()
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        entries = [entry for entry in listing if entry.name.endswith((".spirv", ".pipeline", ".tile", ".partial"))]
        total = 0
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True):
            total += entry.stat().st_size
            if total > MAX_BYTES:
                os.unlink(entry.path)
