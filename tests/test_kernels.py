"""The kernel families at sizes that are no multiple of any tile, on this device and on lesser ones."""

import dataclasses
import itertools
import os
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, check, delegated, kernel_names, lower
from torch import nn

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.kernels import attention, choice, decoding, tiles

PRECISIONS = ["fp32", "fp16"]
R = torch.randn


class Block(nn.Module):
    """One of each kernel family."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise, self.norm = (
            nn.Conv2d(3, 24, 3, 2, 1),
            nn.Conv2d(24, 24, 3, 1, 1, groups=24),
            nn.LayerNorm(24),
        )
        self.mix, self.head = nn.Linear(24, 72), nn.Linear(24, 300)

    def forward(self, image):
        tokens = self.norm(self.depthwise(self.stem(image).relu()).flatten(2).transpose(1, 2))
        query, key, value = self.mix(tokens).unflatten(2, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        last = F.scaled_dot_product_attention(query[:, :, -1:], key, value).flatten(1)
        logits = self.head(last + mixed.mean(2).flatten(1))
        return logits.softmax(1).cumsum(1), logits.sort()[0]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("rows", "columns", "depth"), [(37, 53, 71), (3, 130, 264), (67, 8, 9), (1, 77, 1001)])
def test_linear_with_its_epilogue_is_one_dispatch(rows, columns, depth, precision, limit_device):
    layer = nn.Linear(depth, columns).requires_grad_(False)
    run = check(lambda x, skip: F.gelu(layer(x)) + skip, R(rows, depth), R(rows, columns), precision=precision)
    has_matrices = precision == "fp16" and limit_device().matrix_shape
    assert [name.split()[0] for name in kernel_names(run)] == [
        "gemv" if rows == 1 else "gemm_cooperative" if has_matrices else "gemm"
    ]


def test_fp16_uses_cooperative_matrices_for_convolution_and_attention(limit_device):
    if not limit_device().matrix_shape:
        pytest.skip("this driver has no cooperative matrices")
    families = {name.split()[0] for name in kernel_names(check(Block(), R(1, 3, 19, 23), precision="fp16"))}
    assert {"gemm_cooperative", "attention_cooperative"} <= families
    assert not {"gemm", "attention"} & families


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(3, 10, 7, 2, 3),
        lambda: nn.Conv2d(3, 16, 4, 4),
        lambda: nn.Conv2d(11, 9, (3, 2), 1, (2, 0), 2),
        lambda: nn.Conv2d(16, 24, 3, 2, 1, groups=2),
        lambda: nn.Conv2d(8, 16, 7, 1, 3, groups=8),
    ],
)
def test_convolution(layer, precision):
    layer = layer()
    check(nn.Sequential(layer, nn.ReLU()), R(2, layer.in_channels, 13, 17), precision=precision)


def with_tile(monkeypatch, tile):
    monkeypatch.setattr(choice, "best_tile", lambda *_: tile)


def sampled(candidates, count):
    return random.Random(0).sample(candidates, min(count, len(candidates)))


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_tiles_that_a_gpu_would_use(precision, limit_device, monkeypatch):
    device, layer, x = limit_device(kind="discrete", compute_units=64), nn.Linear(520, 75), R(70, 520)
    cooperative = precision == "fp16" and bool(device.matrix_shape)
    found = tiles.candidates(tiles.Problem(1, 70, 75, 520, cooperative), device)
    # A software driver takes minutes to compile the largest blocks of fragments.
    found = [
        tile
        for tile in found
        if not cooperative
        or tile.rows * tile.columns * tile.chunks <= 2048 * tile.grid_rows * tile.grid_columns * tile.slices
    ]
    program = lower(layer, x, precision=precision)
    for tile in sampled(found, 10):
        with_tile(monkeypatch, tile)
        run = program.module()
        first = run(x)
        assert str(tile) in kernel_names(run)[0]
        assert_matches(first, layer(x), precision)
        assert torch.equal(run(x), first)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "queries"), [("fp32", 41), ("fp16", 41), ("fp32", 1)])
def test_attention_tiles(precision, queries, limit_device, monkeypatch):
    device, inputs = (
        limit_device(),
        (R(1, 4, queries, 40), R(1, 2, 333, 40), R(1, 2, 333, 20), R(queries, 333).masked_fill(R(333) > 0, -torch.inf)),
    )
    problem = attention.AttentionProblem(4, queries, 333, 40, 20, precision == "fp16" and bool(device.matrix_shape))
    for tile in sampled(
        (decoding.decode_candidates if queries == 1 else attention.attention_candidates)(problem, device), 4
    ):
        with_tile(monkeypatch, tile)
        run = check(
            lambda *given: F.scaled_dot_product_attention(*given, enable_gqa=True), *inputs, precision=precision
        )
        assert str(tile) in kernel_names(run)[0]


LEAST = {field: getattr(Capabilities(), field) for field in ("shared_bytes", "push_constant_bytes", "max_threads")}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_least_device_that_vulkan_allows(precision, limit_device):
    limit_device(
        subgroup_size=1,
        matrix_shape=None,
        without=["vulkanMemoryModel", "vulkanMemoryModelDeviceScope", "shaderInt64", "shaderFloat16"],
        **LEAST,
    )
    check(Block(), R(1, 3, 19, 23), precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [128, 512])
def test_other_subgroup_sizes(bits):
    script = f"""
from test_kernels import *
for precision in PRECISIONS:
    device = check(Block(), R(1, 3, 19, 23), precision=precision).session.driver.capabilities
assert device.subgroup_size == {bits // 32} or device.kind != "software", device
"""
    environment = os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(bits)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, cwd=os.path.dirname(__file__))


@pytest.mark.parametrize(
    ("subgroup_size", "matrix_shape"), [(4, None), (16, (8, 16, 16)), (32, (16, 8, 8)), (64, (16, 16, 16)), (128, None)]
)
def test_every_family_has_a_tile_within_the_least_limits(subgroup_size, matrix_shape):
    device = dataclasses.replace(Capabilities(), subgroup_size=subgroup_size, matrix_shape=matrix_shape)
    for size, cooperative in itertools.product((1, 5, 128), {False, bool(matrix_shape)}):
        product, heads = (
            tiles.Problem(1, size, size, size, cooperative),
            attention.AttentionProblem(1, size, size, size, size, cooperative),
        )
        found = tiles.candidates(product, device)
        assert found
        assert all(tile.threads(device, cooperative) % subgroup_size == 0 for tile in found)
        assert attention.attention_candidates(heads, device) or cooperative
        assert decoding.vector_candidates(product, device)
        assert decoding.decode_candidates(heads, device)


def test_a_missing_feature_moves_the_partition_to_pytorch(limit_device):
    limit_device(without=["shaderInt64"])
    program, x = lower(lambda x: x * 3 + 1, torch.arange(5)), torch.arange(5) + 2**40
    with pytest.warns(UserWarning, match="lacks shaderInt64"):
        run = program.module()
    assert torch.equal(run(x), x * 3 + 1)
    assert run.report.partitions == 0
    assert "lacks shaderInt64" in run.report.fallbacks[0].reason


def test_memory_is_spread_over_several_allocations(limit_device):
    limit_device(max_allocation=20_000)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).requires_grad_(False)
    check(lambda x, y: (model(x), model(y) + model[0](x)), R(64, 64), R(64, 64))


def test_equal_layers_share_one_kernel():
    run = check(nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(16, 16), nn.ReLU()))), R(8, 16))
    assert (run.stats.dispatches, run.stats.barriers, run.stats.submits, run.stats.shaders_compiled) == (6, 5, 1, 1)


def test_independent_branches_share_their_barriers():
    run = check(lambda x, y, z: (x @ z).cumsum(1) @ (y @ z).cumsum(1), R(8, 8), R(8, 8), R(8, 8))
    assert (run.stats.dispatches, run.stats.barriers) == (5, 2)


def test_results_repeat_bit_for_bit():
    inputs = R(10, 4), torch.randint(0, 10, (999,)), R(999, 4)
    run = delegated(lambda x, positions, rows: x.index_add(0, positions, rows).sum(0), *inputs)
    first = run(*inputs)
    assert all(torch.equal(run(*inputs), first) for _ in range(5))
