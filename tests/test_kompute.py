import pytest
import torch
from helpers import assert_matches, lower
from test_kernels import Block
from test_programs import Counter
from torch import nn

import vkdelegate

kp = pytest.importorskip("kp")
R = torch.randn


@pytest.fixture(scope="module")
def manager():
    return kp.Manager()


def test_small_cnn_on_its_own_manager():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 5)
    ).eval()
    run, x = lower(model, R(2, 3, 10, 10)).module(driver="kompute"), R(2, 3, 10, 10)
    assert (run.report.partitions, run.report.fallbacks) == (1, [])
    assert_matches(run(x), model(x))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_kernel_family_on_the_callers_manager(manager, precision):
    model, x = Block(), R(1, 3, 11, 9)
    run = lower(model, x, precision=precision).module(driver="kompute", manager=manager)
    assert [fallback.operator for fallback in run.report.fallbacks] == ["aten.sort.default"]
    assert_matches(run(x), model(x), precision)


def test_transformer_block_with_a_dynamic_length_leaves_only_int64_to_pytorch(manager):
    model = nn.Sequential(nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)).eval()
    program = lower(model, torch.zeros(2, 5, dtype=torch.int64), dynamic=({1: torch.export.Dim.DYNAMIC},))
    run = program.module(driver="kompute", manager=manager)
    assert [(each.operator, each.reason) for each in run.report.fallbacks] == [
        ("aten.embedding.default", "Kompute has no 64-bit integers")
    ]
    for length in (5, 11):
        tokens = torch.randint(0, 20, (2, length))
        assert_matches(run(tokens), model(tokens))


def test_state_and_errors(manager):
    run, x = lower(Counter(), R(4)).module(driver="kompute", manager=manager), R(4)
    assert run.report.partitions == 1
    run(x)
    assert_matches(run(x), 2 + 4 * x)
    run.reset()
    assert_matches(run(x), 2 + 2 * x)
    run = lower(lambda x, at: x.index_select(0, at), x, torch.zeros(2, dtype=torch.int32)).module(
        driver="kompute", manager=manager
    )
    with pytest.raises(vkdelegate.Error, match="out of range"):
        run(x, torch.tensor([1, 4], dtype=torch.int32))
    with pytest.raises(vkdelegate.Error, match="'vulkan' or 'kompute'"):
        lower(torch.relu, x).module(driver="metal")
