"""Row programs that run inside their reader, and the other ways in which neighbouring kernels merge."""

import random

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, check, delegated, kernel_names, lower
from torch import nn

import vkdelegate
from vkdelegate.runtime import tuning
from vkdelegate.runtime.kernels import choice

R = torch.randn
PRECISIONS = ["fp32", "fp16"]


def separable(channels, outputs, size=3, stride=1):
    depthwise = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)
    return nn.Sequential(depthwise, nn.ReLU6(), nn.Conv2d(channels, outputs, 1))


def normed(width, outputs):
    norm = nn.LayerNorm(width)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    return nn.Sequential(norm, nn.Linear(width, outputs))


def classifier():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(40, 11))


PAIRS = {
    "depthwise and pointwise": lambda: (separable(24, 20), R(2, 24, 9, 11)),
    "strided, with odd channels": lambda: (separable(13, 7, 5, 2), R(1, 13, 9, 11)),
    "max pool and a padded convolution": lambda: (
        nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, 1, 1)),
        R(1, 8, 10, 12) - 2,
    ),
    "pool and classifier": lambda: (classifier(), R(1, 40, 7, 7)),
    "pool and classifier, on a batch": lambda: (classifier(), R(5, 40, 4, 4)),
    "norm and linear": lambda: (normed(72, 50), R(3, 13, 72)),
    "norm of values past half's range": lambda: (normed(37, 50), R(21, 37) * 1e5 + 3e5),
    "norm of one long row": lambda: (normed(5000, 9), R(1, 5000)),
    "softmax and a batched product": lambda: (lambda x: x.softmax(-1) @ x[..., :5].mT[..., :3, :].mT, R(3, 19, 19)),
}


@pytest.fixture
def always_fuse(monkeypatch):
    monkeypatch.setattr(choice, "_prologue_pays", lambda *_: True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", PAIRS)
def test_a_product_runs_the_row_program_before_it(name, precision, always_fuse):
    (kernel,) = kernel_names(check(*PAIRS[name](), precision=precision))
    assert kernel.startswith("gem")
    assert " after " in kernel


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("make", [lambda: (separable(136, 40), R(1, 136, 7, 9)), lambda: (normed(264, 40), R(70, 264))])
def test_prologues_in_the_tiles_that_a_gpu_would_use(make, precision, always_fuse, limit_device, monkeypatch):
    limit_device(kind="discrete", compute_units=64)
    (model, x), picker = make(), random.Random(0)
    program = lower(model, x, precision=precision)

    def any_tile(family, problem, device):
        # A software driver takes minutes to compile the largest blocks of fragments.
        return picker.choice(
            [tile for tile in family.ranked(problem, device)[:200] if tile.rows * tile.columns <= 2048]
        )

    monkeypatch.setattr(choice, "best_tile", any_tile)
    for _ in range(4):
        run = program.module()
        assert_matches(run(x), model(x), precision)
        assert run.stats.dispatches == 1


def test_a_prologue_on_the_least_device(always_fuse, limit_device):
    limit_device(subgroup_size=1, matrix_shape=None, shared_bytes=16384, push_constant_bytes=128, max_threads=128)
    assert check(normed(72, 50), R(39, 72)).stats.dispatches == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (y := x.softmax(1)) @ y.T,
        lambda x, w: x.softmax(0) @ w,
        lambda x, w: (y := x.softmax(1)) @ w + y,
        lambda x, w: ((y := x.softmax(1)) @ w, y),
        lambda x, w: torch.cat([y := x.softmax(1), y.flip(1)]) @ w,
    ],
)
def test_a_row_program_that_the_loader_cannot_stand_in_for_keeps_its_kernel(function, always_fuse):
    assert "row" in kernel_names(check(function, R(12, 12), R(12, 12)))


def test_a_prologue_does_not_read_what_was_overwritten_since(always_fuse):
    def function(x, w, at):
        y = x @ w
        normal = y.softmax(1)
        return y.index_fill(0, at, 9.0).sum(1), y.index_copy(0, at, x[:2]) + 1, normal @ w

    check(function, R(12, 12), R(12, 12), torch.tensor([3, 5]))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_norm_folds_the_depthwise_convolution_before_it(precision):
    stem, depthwise = nn.Conv2d(8, 24, 1), nn.Conv2d(24, 24, 7, 1, 3, groups=24)
    run = check(
        lambda x: F.layer_norm(depthwise(stem(x)).permute(0, 2, 3, 1), (24,)), R(2, 8, 9, 11), precision=precision
    )
    assert kernel_names(run)[1:] == ["row after aten.conv2d.default"]


@pytest.mark.parametrize("is_faster", [True, False])
def test_tuning_decides_whether_to_fuse(is_faster, tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    model, x = normed(24, 16), R(9, 24)
    program, measure = lower(model, x), tuning.trials

    def with_known_outcome(*args):
        for trial in measure(*args):
            yield tuning.Trial(trial.problem, trial.tile, 3 if trial.has_prologue else 2, 2 if is_faster else 0.5)

    monkeypatch.setattr(tuning, "trials", with_known_outcome)
    vkdelegate.tune(program, tries=2)
    run = program.module()
    assert_matches(run(x), model(x))
    assert run.stats.dispatches == (1 if is_faster else 2)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("side", [1, 9])
def test_a_convolution_pads_odd_channels_for_the_next(side, precision):
    layers = nn.Conv2d(8, 27, 3, 1, 1), nn.Sigmoid(), nn.Conv2d(27, 11, 3, 2, 1), nn.ReLU(), nn.Conv2d(11, 5, 3, 1, 1)
    assert check(nn.Sequential(*layers), R(1, 8, side, side), precision=precision).stats.dispatches == 3


@pytest.mark.parametrize(("side", "dispatches"), [(9, 2), (75, 3)])
def test_group_norm_reads_its_input_once_for_both_statistics(side, dispatches):
    x = R(2, 12, side, side) + torch.linspace(0, 30, side)[:, None]
    assert check(nn.GroupNorm(3, 12), x).stats.dispatches == dispatches


@pytest.mark.parametrize(("shape", "dim"), [((3, 20001), 1), ((20001, 3), 0), ((300, 21), 0)])
def test_variance_keeps_its_digits_beside_a_large_mean(shape, dim):
    x = R(shape) + 1000
    sizes = {dim: torch.export.Dim("length", max=50000)}
    for dynamic, given in ((None, x), ((sizes,), x.narrow(dim, 0, shape[dim] // 3))):
        run = delegated(lambda x: torch.var_mean(x, dim), x, dynamic=dynamic)
        assert_matches(run(given), tuple(part.float() for part in torch.var_mean(given.double(), dim)))


def test_only_what_a_depthwise_convolution_itself_reads_is_half():
    stem, depthwise = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 2, 2, groups=8)
    stem.bias.data.fill_(1e6)
    check(lambda x: depthwise(stem(x) * 1e-6), R(1, 8, 6, 6), precision="fp16")


def test_the_largest_class_of_each_pixel():
    check(lambda x: x.max(1), R(2, 21, 50, 61))
