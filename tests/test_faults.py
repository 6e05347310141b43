"""Caches, the device, threads and processes going wrong."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_matches, check, delegated, lower
from torch import nn

import vkdelegate
import vkdelegate.runtime
from vkdelegate.runtime import recording
from vkdelegate.runtime.device import buffer, commands
from vkdelegate.runtime.device.api import vk
from vkdelegate.runtime.device.device import open_device
from vkdelegate.shaders import cache, compiler

R = torch.randn
CALL_SAVED = """
import sys, numpy, vkdelegate.runtime
run = vkdelegate.runtime.load(sys.argv[1])
assert numpy.allclose(run(numpy.ones((3, 8), "float32")), numpy.load(sys.argv[1] + ".npy"), atol=1e-5)
"""


@pytest.fixture
def saved(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)).requires_grad_(False)
    lower(model, R(3, 8), strict=True).save(tmp_path / "model.vkd")
    np.save(tmp_path / "model.vkd.npy", model(torch.ones(3, 8)))
    return tmp_path / "model.vkd"


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path / "not" / "yet"))
    return tmp_path / "not" / "yet"


def call_in_processes(saved, count=1, setup="", finish=""):
    processes = [
        subprocess.Popen([sys.executable, "-c", setup + CALL_SAVED + finish, saved], stderr=subprocess.PIPE, text=True)
        for _ in range(count)
    ]
    return [(process.communicate(timeout=120)[1], process.returncode) for process in processes]


def succeeds(*args, **kwargs):
    outcomes = call_in_processes(*args, **kwargs)
    assert all(
        status == 0 and "Traceback" not in errors and "Exception" not in errors for errors, status in outcomes
    ), outcomes


def test_processes_share_the_cache_and_a_second_load_compiles_nothing(saved, cache_folder):
    succeeds(saved, count=4)
    assert {path.suffix for path in cache_folder.iterdir()} == {".spirv", ".pipeline", ".tile"}
    succeeds(saved, setup="import vkdelegate.shaders.compiler as c; c._Compiler = None")


def test_a_kill_in_mid_write_and_damaged_entries(saved, cache_folder):
    ((_, status),) = call_in_processes(saved, setup="import os; os.replace = lambda *_: os.kill(os.getpid(), 9)")
    assert status == -9
    succeeds(saved)
    for number, path in enumerate(sorted(cache_folder.iterdir())):
        contents = path.read_bytes()
        path.write_bytes([contents[: len(contents) // 2], contents[:-1] + bytes([contents[-1] ^ 1]), b""][number % 3])
    succeeds(saved)


def test_a_cache_that_cannot_be_written(saved, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(saved / "below a file"))
    succeeds(saved)


def test_another_compiler_or_driver_misses_the_cache(cache_folder, monkeypatch):
    source = '[shader("compute")] [numthreads(64, 1, 1)] void main() {}'
    device, spirv = open_device(), compiler.compile_kernel(source)
    device.pipeline(spirv)
    monkeypatch.setattr(compiler, "_toolchain_key", lambda: b"another release")
    monkeypatch.setitem(vars(device.adapter), "pipeline_cache_key", b"another driver")
    device.pipeline(compiler.compile_kernel(source))
    assert sorted(path.suffix for path in cache_folder.iterdir()) == [".pipeline"] * 2 + [".spirv"] * 2


def test_the_cache_is_bounded_and_spares_other_files(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for number in range(9):
        cache.put("spirv", bytes([number]), bytes(1000))
        os.utime(cache._path("spirv", bytes([number])), (number, number))
    (cache_folder / "notes.txt").write_bytes(bytes(9000))
    cache.trim()
    assert [number for number in range(9) if cache.get("spirv", bytes([number]))] == [6, 7, 8]
    assert (cache_folder / "notes.txt").exists()


def test_out_of_memory_says_how_much_and_the_module_still_works(monkeypatch):
    run, allocate = delegated(torch.exp, R(4), dynamic=({0: torch.export.Dim("n")},)), vk.vkAllocateMemory

    def allocate_little(device, info, allocator):
        if info.allocationSize > 100_000:
            raise vk.VkErrorOutOfDeviceMemory
        return allocate(device, info, allocator)

    monkeypatch.setattr(vk, "vkAllocateMemory", allocate_little)
    x = R(9)
    assert_matches(run(x), x.exp())
    with pytest.raises(vkdelegate.DeviceError, match="out of memory: 4,000,000 more bytes"):
        run(R(1_000_000))
    assert_matches(run(x), x.exp())


class Patched:
    """The raw Vulkan library with some functions replaced."""

    def __init__(self, **functions):
        vars(self).update(functions)

    def __getattr__(self, name):
        return getattr(vk.lib, name)


def test_device_loss_raises(monkeypatch):
    run = check(torch.exp, R(4))

    def lose(device, count, fences, *_):
        vk.lib.vkWaitForFences(device, count, fences, 1, 10**10)
        return vk.VK_ERROR_DEVICE_LOST

    monkeypatch.setattr(commands, "_lib", Patched(vkWaitForFences=lose))
    with pytest.raises(vkdelegate.DeviceError, match="DeviceLost"):
        run(R(4))


def test_ctrl_c_interrupts_a_wait_and_the_next_call_is_right(monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    run, x = check(lambda x: x @ x, R(64, 64)), R(64, 64)
    with monkeypatch.context() as patch:
        patch.setattr(commands, "_lib", Patched(vkWaitForFences=lambda *_: vk.VK_TIMEOUT))
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            run(R(64, 64))
    assert_matches(run(x), x @ x)


def test_use_after_fork_is_an_error_and_the_parent_goes_on(saved):
    finish = """
import os, vkdelegate
if not os.fork():
    for use in (lambda: run(numpy.ones((3, 8), "float32")), lambda: vkdelegate.runtime.load(sys.argv[1])):
        try: use(); os._exit(1)
        except vkdelegate.DeviceError as error: assert "fork" in str(error)
    del run
    os._exit(0)
assert os.wait()[1] == 0
run(numpy.ones((3, 8), "float32"))
"""
    succeeds(saved, finish=finish)


def test_long_work_is_split_into_submits(limit_device, monkeypatch):
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), R(8, 16)
    run = delegated(model, x)
    limit_device(kind="integrated")
    monkeypatch.setattr(recording, "_SUBMIT_SECONDS", 1e-9)
    assert_matches(run(x), model(x))
    assert run.stats.submits == 4
    assert len(vkdelegate.profile(run).dispatches) == 4


def test_memory_goes_on_close_or_collection(monkeypatch):
    alive, create = weakref.WeakSet(), buffer.Buffer.__init__
    monkeypatch.setattr(buffer.Buffer, "__init__", lambda self, *args: alive.add(self) or create(self, *args))
    gc.disable()  # it must not take a collection of cycles
    try:
        run = check(nn.Linear(8, 8), R(3, 8))
        assert alive
        run.close()
        assert not alive
        with pytest.raises(vkdelegate.Error, match="closed"):
            run(R(3, 8))
        check(nn.Linear(8, 8), R(3, 8))
        assert not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("modules", [1, 4])
def test_eight_threads(modules):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).requires_grad_(False)
    program = lower(model, R(3, 16), dynamic=({0: torch.export.Dim("n")},), strict=True)
    inputs = [R(1 + number % 7, 16) for number in range(400)]
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda _: program.module(), range(modules)))
        results = list(pool.map(lambda number: runs[number % modules](inputs[number]), range(400)))
    assert_matches(results, [model(x) for x in inputs])


def test_the_validation_layer_is_listening(validation_log):
    from conftest import VALIDATES

    if not VALIDATES:
        pytest.skip("the layer is not installed")
    device = open_device()
    first, second, unordered = (
        buffer.Buffer(device, 256, buffer.Memory.DEVICE),
        buffer.Buffer(device, 256, buffer.Memory.DEVICE),
        commands.Commands(device),
    )
    unordered.clear(first)
    unordered.copy(first, 0, second, 0, 256)
    assert "SYNC-HAZARD" in validation_log.take()


def test_a_driver_that_cuts_loops_short_gives_an_error(limit_device):
    source = (
        "void run(int group, int thread) { float x = input0(0); for (int i = 0; "
        "i < size0(); i++) x = x * x * 0.25 + 0.5; output(group, x); }"
    )

    @torch.library.custom_op("tests::iterate", mutates_args=())
    def iterate(x: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, 2 - 2**0.5)

    iterate.register_fake(torch.empty_like)
    vkdelegate.register_op("tests.iterate.default")(
        lambda graph, args: graph.kernel(source, [args.x], (1,), "float32", groups=1, sizes=[70_000])
    )
    if limit_device().cuts_loops_short:
        with pytest.raises(vkdelegate.Error, match="65,535"):
            check(iterate, torch.zeros(1))
    else:
        check(iterate, torch.zeros(1))


@pytest.mark.slow
def test_no_growth_over_100_000_calls_and_1_000_loads(saved):
    # Lavapipe's device memory is the process's.
    finish = """
import ctypes, gc, psutil
libc = ctypes.CDLL(None)
class Heap(ctypes.Structure): _fields_ = [("sizes", ctypes.c_size_t * 10)]
libc.mallinfo2.restype = Heap
x = numpy.ones((3, 8), "float32")
def cycle():
    other = vkdelegate.runtime.load(sys.argv[1]); other(x); other.close()
def held(action, count):
    for _ in range(count): action()
    gc.collect()
    libc.malloc_trim(0)  # free pages that the allocator keeps are not growth
    process, heap = psutil.Process(), libc.mallinfo2()
    allocated = heap.sizes[4] + heap.sizes[7]
    return process.memory_info().rss, allocated, len(gc.get_objects()), process.num_fds(), run.stats.device_bytes
for action, count in ((lambda: run(x), 100_000), (cycle, 1000)):
    before, after = held(action, 200), held(action, count)
    assert all(now - then < most for now, then, most in zip(after, before, (2e6, 1e5, 100, 1, 1))), (before, after)
"""
    succeeds(saved, finish=finish)
