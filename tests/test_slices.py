"""A large batch runs in slices, so that the host's copies overlap with the device's work."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import assert_matches, check, delegated, lower
from test_kernels import Block
from torch import nn

import vkdelegate
from vkdelegate.runtime import overlap, recording, tuning
from vkdelegate.runtime.build import build_graph
from vkdelegate.runtime.device.capabilities import Capabilities

R = torch.randn


@pytest.fixture
def in_slices(monkeypatch):
    monkeypatch.setattr(overlap, "best_counts", lambda *_: [3, 2])


def bert():
    config = hf.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24
    )
    return (
        hf.BertModel(config),
        torch.randint(0, 50, (4, 7)),
        (torch.arange(7) < torch.tensor([[7], [2], [5], [3]])).long(),
    )


def vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    return hf.ViTModel(hf.ViTConfig(image_size=12, patch_size=4, **sizes)), R(4, 3, 12, 12)


def each_sample_has_its_own_constant():
    table, weights = R(4, 1, 5), R(4, 5, 6)
    return lambda x: (x * table + torch.arange(4)[:, None, None]) @ weights, R(4, 3, 5)


SEPARABLE = {
    "every kernel family": lambda: (Block(), R(4, 3, 19, 23)),
    "bert": bert,
    "vit": vit,
    "constants": each_sample_has_its_own_constant,
    "time first": lambda: (lambda x: x.transpose(0, 1).softmax(0).transpose(0, 1), R(4, 3, 5)),
    "long groups": lambda: (nn.GroupNorm(2, 4), R(2, 4, 100, 100)),
}


@pytest.mark.parametrize("name", SEPARABLE)
def test_slices_give_the_whole_batch_s_result(name, in_slices):
    assert check(*SEPARABLE[name]()).stats.submits == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x.softmax(0),
        lambda x: x.cumsum(0),
        lambda x: x.flip(0),
        lambda x: x.roll(1, 0),
        lambda x: x + x[:1],
        lambda x: x @ x.T,
        lambda x: x.T + 1,
        lambda x: x[x.argmax(1)],
        lambda x: torch.cat([x, x]),
        lambda x: F.pad(x, (0, 0, 1, -1)),
        lambda x: (x + 1, x.sum()),
        lambda x: F.conv1d(x.T[None], torch.ones(6, 6, 3), padding=1)[0].T,
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0],
    ],
)
def test_samples_that_depend_on_each_other_run_together(function, in_slices):
    assert check(function, R(6, 6)).stats.submits == 1


def test_slices_that_travel_through_copies(in_slices, monkeypatch):
    bind = recording.Workspace.buffer

    def far_from_the_device(*args):
        buffer = bind(*args)
        buffer.is_device_local = False
        return buffer

    monkeypatch.setattr(recording.Workspace, "buffer", far_from_the_device)
    run = delegated(lambda x: x.softmax(1), R(6, 300_000))
    for x in (R(6, 300_000), R(300_000, 6).T):
        assert_matches(run(x), x.softmax(1))
    assert run.stats.submits == 3
    assert len(vkdelegate.profile(run, (x,), repeats=1).dispatches) == run.stats.dispatches


@pytest.mark.parametrize("position", [0, 5])
def test_a_bad_index_in_any_slice_raises_and_the_next_call_works(position, in_slices):
    table, good = nn.Embedding(9, 4), torch.arange(6)
    run = delegated(table, good)
    with pytest.raises(vkdelegate.InputError, match="embedding"):
        run(good.index_fill(0, torch.tensor(position), 9))
    assert_matches(run(good), table(good))
    assert run.stats.submits == 3


def test_only_a_gpu_with_much_to_copy_and_to_compute_gets_slices():
    def counts(batch, device):
        saved = lower(nn.Conv2d(16, 16, 5), torch.empty(batch, 16, 128, 128)).saved
        return overlap.best_counts(build_graph(saved, saved.record.steps[0], {}), device)

    assert counts(16, Capabilities())
    assert not counts(1, Capabilities())
    assert not counts(16, Capabilities(kind="software"))


def test_the_tuned_number_of_slices_is_used_by_later_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_CACHE", str(tmp_path))
    x, measure = R(4, 300_000), tuning.slice_times
    monkeypatch.setattr(tuning, "slice_times", lambda *args: {count: 1 / count for count in measure(*args)})
    program = lower(torch.tanh, x)
    (tuned,) = vkdelegate.tune(program)
    run = program.module()
    assert_matches(run(x), x.tanh())
    assert (tuned.tile, run.stats.submits) == ("4", 4)
