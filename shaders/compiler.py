"""Slang to SPIR-V, in process, through the COM interface of the compiler library that slangpy ships.

slangpy's Python API gives no access to SPIR-V. Structures and vtable slots follow its `include/slang.h`.
"""

import contextlib
import ctypes
import functools
import importlib.util
import queue
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import xxhash

from vkdelegate.shaders import cache
from vkdelegate.shaders.errors import Error

SOURCE_FOLDER = Path(__file__).parent
# Lines that change a kernel's target: the Vulkan memory model, which not every device has, and Vulkan 1.1.
_MEMORY_MODEL_LINE, _BOUND_MEMORY_LINE = "#define USES_MEMORY_MODEL 1\n", "import bound_memory;\n"
_TARGET_SPIRV = 6
_GENERATE_SPIRV_DIRECTLY = 1 << 10
_OPTION_CAPABILITY = 39
_ROW_MAJOR = 1
# A session keeps every module that it has loaded, 1 to 3 MB each.
_KERNELS_PER_SESSION = 16

_RELEASE = 2
_GLOBAL_CREATE_SESSION, _GLOBAL_FIND_PROFILE, _GLOBAL_FIND_CAPABILITY = 3, 4, 22
_SESSION_CREATE_COMPOSITE, _SESSION_LOAD_SOURCE = 6, 20
_COMPONENT_GET_CODE, _COMPONENT_LINK, _MODULE_FIND_ENTRY_POINT = 6, 10, 17
_BLOB_POINTER, _BLOB_SIZE = 3, 4


class _OptionValue(ctypes.Structure):
    _fields_ = (("kind", c_int), ("integers", c_int * 2), ("strings", c_char_p * 2))


class _Option(ctypes.Structure):
    _fields_ = (("name", c_int), ("value", _OptionValue))


class _TargetDesc(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("format", c_int),
        ("profile", c_uint32),
        ("flags", c_uint32),
        ("floating_point_mode", c_uint32),
        ("line_directive_mode", c_uint32),
        ("scalar_layout", c_bool),
        ("options", POINTER(_Option)),
        ("option_count", c_uint32),
    )


class _SessionDesc(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("targets", POINTER(_TargetDesc)),
        ("target_count", c_int64),
        ("flags", c_uint32),
        ("matrix_layout", c_uint32),
        ("search_paths", POINTER(c_char_p)),
        ("search_path_count", c_int64),
        ("macros", c_void_p),
        ("macro_count", c_int64),
        ("file_system", c_void_p),
        ("effect_annotations", c_bool),
        ("glsl_syntax", c_bool),
        ("options", POINTER(_Option)),
        ("option_count", c_uint32),
        ("skip_validation", c_bool),
    )


@functools.cache
def _library_path() -> Path:
    # Importing slangpy would load 170 MB of libraries that are not needed.
    spec = importlib.util.find_spec("slangpy")
    folders = spec.submodule_search_locations or [] if spec else []
    for folder in folders:
        for path in sorted(Path(folder).glob("*slang-compiler*")):
            if {".so", ".dylib", ".dll"} & set(path.suffixes):
                return path
    raise Error("The Slang compiler library was not found. Install it with `pip install slangpy`.")


def _call(instance: c_void_p, slot: int, result: Any, *arguments: Any) -> Any:
    table = ctypes.cast(instance, POINTER(POINTER(c_void_p))).contents
    types = [c_int64 if isinstance(argument, int) else c_void_p for argument in arguments]
    return ctypes.CFUNCTYPE(result, c_void_p, *types)(table[slot])(instance, *arguments)


def _blob_bytes(blob: c_void_p) -> bytes:
    return ctypes.string_at(_call(blob, _BLOB_POINTER, c_void_p), _call(blob, _BLOB_SIZE, c_size_t))


def _release(instance: c_void_p) -> None:
    if instance:
        _call(instance, _RELEASE, c_uint32)


class _Compiler:
    """One Slang global session. It serves one thread at a time, and takes about 170 MB."""

    def __init__(self) -> None:
        self._global = c_void_p()
        if ctypes.CDLL(str(_library_path())).slang_createGlobalSession(c_int64(0), byref(self._global)) < 0:
            raise Error("The Slang compiler failed to start.")
        self._sessions: dict[tuple[bool, bool], c_void_p] = {}
        self._compiled = 0

    def _new_session(self, memory_model: bool, vulkan_1_1: bool) -> c_void_p:
        option = _Option(name=_OPTION_CAPABILITY)
        option.value.integers[0] = _call(self._global, _GLOBAL_FIND_CAPABILITY, c_int, b"vk_mem_model")
        target = _TargetDesc(
            size=ctypes.sizeof(_TargetDesc),
            format=_TARGET_SPIRV,
            profile=_call(self._global, _GLOBAL_FIND_PROFILE, c_uint32, b"spirv_1_3" if vulkan_1_1 else b"spirv_1_5"),
            flags=_GENERATE_SPIRV_DIRECTLY,
        )
        description = _SessionDesc(
            size=ctypes.sizeof(_SessionDesc),
            targets=ctypes.pointer(target),
            target_count=1,
            matrix_layout=_ROW_MAJOR,
            search_paths=(c_char_p * 1)(bytes(SOURCE_FOLDER)),
            search_path_count=1,
            options=ctypes.pointer(option),
            option_count=int(memory_model),
        )
        session = c_void_p()
        _call(self._global, _GLOBAL_CREATE_SESSION, c_int, byref(description), byref(session))
        return session

    def _release_sessions(self) -> None:
        while self._sessions:
            _release(self._sessions.popitem()[1])

    def close(self) -> None:
        self._release_sessions()
        _release(self._global)

    def compile(self, source: str) -> bytes:
        if self._compiled % _KERNELS_PER_SESSION == 0:
            self._release_sessions()
        self._compiled += 1
        if (target := (_MEMORY_MODEL_LINE in source, _BOUND_MEMORY_LINE in source)) not in self._sessions:
            self._sessions[target] = self._new_session(*target)
        session = self._sessions[target]
        # A module name that is used twice returns the older module.
        name = f"kernel_{xxhash.xxh3_128_hexdigest(source.encode())}".encode()
        with contextlib.ExitStack() as owned:

            def output() -> c_void_p:
                pointer = c_void_p()
                owned.callback(_release, pointer)
                return pointer

            def check(result: c_void_p, log: c_void_p) -> None:
                if not result:
                    raise Error(f"Slang refused a kernel:\n{_blob_bytes(log).decode() if log else 'no entry point'}")

            def step(instance: c_void_p, slot: int, *arguments: Any) -> c_void_p:
                result, log = output(), output()
                _call(instance, slot, c_int, *arguments, byref(result), byref(log))
                check(result, log)
                return result

            log, entry = output(), output()
            arguments = (name, name + b".slang", source.encode(), byref(log))
            module = c_void_p(_call(session, _SESSION_LOAD_SOURCE, c_void_p, *arguments))
            check(module, log)
            _call(module, _MODULE_FIND_ENTRY_POINT, c_int, b"main", byref(entry))
            check(entry, c_void_p())
            composite = step(session, _SESSION_CREATE_COMPOSITE, (c_void_p * 2)(module, entry), 2)
            return _blob_bytes(step(step(composite, _COMPONENT_LINK), _COMPONENT_GET_CODE, 0, 0))


_idle_compilers: queue.SimpleQueue[_Compiler] = queue.SimpleQueue()


@functools.cache
def _toolchain_key() -> bytes:
    library = _library_path()
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(SOURCE_FOLDER.glob("*.slang"))])
    return xxhash.xxh3_128_digest(f"{library.name} {library.stat().st_size}".encode() + sources)


def compile_kernel(source: str) -> bytes:
    """SPIR-V for the entry point `main` of `source`, which may import or include the files in this folder."""
    key = _toolchain_key() + source.encode()
    if (spirv := cache.get("spirv", key)) is not None:
        return spirv
    try:
        compiler = _idle_compilers.get_nowait()
    except queue.Empty:
        compiler = _Compiler()
    try:
        spirv = compiler.compile(source)
    finally:
        _idle_compilers.put(compiler)
    cache.put("spirv", key, spirv)
    return spirv


def release_spare_compilers() -> None:
    """One is kept, since starting it takes longer than most kernels do."""
    with contextlib.suppress(queue.Empty):
        while _idle_compilers.qsize() > 1:
            _idle_compilers.get_nowait().close()
