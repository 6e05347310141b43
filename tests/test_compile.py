import copy

import pytest
import torch
from helpers import assert_matches
from torch import nn

import vkdelegate
from vkdelegate import compile_backend

R = torch.randn


@pytest.fixture
def lowered(monkeypatch):
    """The programs that the backend makes. Each must be delegated whole."""
    programs = []

    def lower(*args, **kwargs):
        programs.append(vkdelegate.lower(*args, **kwargs))
        return programs[-1]

    monkeypatch.setattr(compile_backend, "lower", lower)
    torch.compiler.reset()
    yield programs
    assert programs
    assert not any(program.report.fallbacks for program in programs)


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 3)).eval()


@torch.no_grad()
def test_weights_are_lowered_once_and_again_when_they_change(lowered):
    model, x = network(), R(4, 6)
    compiled = torch.compile(model, backend="vkdelegate")
    changes = [
        lambda: None,
        lambda: model[0].weight[3, 2].add_(1),
        lambda: model[1].running_mean.add_(1),
        lambda: model[3].weight.data.mul_(2),
        lambda: setattr(model[0].bias, "data", R(8)),
        lambda: setattr(model[3], "weight", nn.Parameter(R(3, 8))),
        lambda: model.load_state_dict(network().state_dict()),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            assert_matches(compiled(x), model(x))
        assert len(lowered) == count


@torch.inference_mode()
def test_two_instances_and_changing_shapes(lowered):
    models = network(), network()
    for rows in (4, 5, 9, 30):
        for model in models:
            x = R(rows, 6)
            assert_matches(
                torch.compile(model, backend="vkdelegate", options={"precision": "fp16"})(x), model(x), "fp16"
            )
    assert len(lowered) == 4  # static, then dynamic, for each


def test_backward_raises_and_never_drops_gradients(lowered):
    model, x = network(), R(4, 6)
    result = torch.compile(model, backend="vkdelegate")(x)
    assert_matches(result.detach(), model(x))
    with pytest.raises(vkdelegate.Error, match="computes no gradients"):
        result.sum().backward()


@torch.no_grad()
def test_writes_to_buffers_reach_the_model(lowered):
    model, x = network().train(), R(4, 6)
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, backend="vkdelegate")
    for _ in range(2):
        assert_matches(compiled(x), eager(x))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
