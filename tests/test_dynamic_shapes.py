import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from helpers import assert_matches, delegated, kernel_names, lower
from torch import nn
from torch.export import Dim

import vkdelegate

R = torch.randn
LENGTH = Dim("length")

ARITHMETIC = {
    "pad to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)).sum(1),
    "arange": lambda x: x + torch.arange(3, 3 + 2 * x.shape[0], 2)[:, None] / x.shape[0],
    "float arithmetic": lambda x: x / x.shape[0] ** 0.5 + 3 / x.shape[0],
    "view": lambda x: x.view(x.shape[0] * 2, 3).T.reshape(-1).exp(),
    "slices": lambda x: torch.cat([x[1:], x[-1:], x[: x.shape[0] // 2], x[::2]]) * 2,
    "softmax": lambda x: x.softmax(0) + x.mean(0) + x.cumsum(0) + x.flip(0),
    "causal": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "gram": lambda x: (x @ x.T).tril() @ x,
    "size as a result": lambda x: (x + 1, x.shape[0] * 2),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_size_arithmetic(name):
    function = ARITHMETIC[name]
    run = delegated(function, R(9, 6), dynamic=({0: Dim.DYNAMIC},))
    compiled = run.stats.shaders_compiled
    for length in (9, 13, 301, 9):
        x = R(length, 6)
        assert_matches(run(x), function(x))
    assert run.stats.shaders_compiled == compiled


def test_images_of_any_size():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(8, 8, 3),
        nn.AdaptiveAvgPool2d(1),
    )
    run = delegated(model, R(2, 3, 32, 40), dynamic=({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},))
    for shape in ((1, 3, 19, 23), (3, 3, 64, 16)):
        x = R(shape)
        assert_matches(run(x), model(x))


def test_derived_dimensions_and_ranges_are_checked():
    size = Dim("size", min=3, max=20)
    run = delegated(lambda x, y: x[1::2] + y, R(9), R(4), dynamic=({0: 2 * size + 1}, {0: size}))
    x, y = R(15), R(7)
    assert_matches(run(x, y), x[1::2] + y)
    for lengths, message in (
        ((14, 7), "is 15 here"),
        ((43, 21), "exported for 3 to 20"),
        ((5, 2), "exported for 3 to 20"),
    ):
        with pytest.raises(vkdelegate.Error, match=message):
            run(*map(R, lengths))


def test_a_branch_that_export_took_is_checked():
    run = delegated(lambda x: x + 1 if x.shape[0] % 3 else x - 1, R(7), dynamic=({0: Dim.AUTO},))
    assert_matches(run(torch.ones(5)), torch.full((5,), 2.0))
    with pytest.raises(vkdelegate.Error, match="constraint"):
        run(R(6))


def test_passes_rewrite_nodes_of_symbolic_size():
    first, second = (nn.Linear(8, 8, bias=False).requires_grad_(False) for _ in range(2))
    run, x = delegated(lambda x: first(x) - second(x), R(1, 4, 8), dynamic=({1: LENGTH},)), R(1, 7, 8)
    assert_matches(run(x), first(x) - second(x))


def test_a_length_of_zero():
    def attend(past, new):
        keys = torch.cat([past, new])[None]
        return F.scaled_dot_product_attention(new[None], keys, keys), past.sum(0), past * 2

    run, new = delegated(attend, R(3, 8), R(1, 8), dynamic=({0: LENGTH}, None)), R(1, 8)
    for past in (R(0, 8), R(5, 8)):
        assert_matches(run(past, new), attend(past, new))


def test_a_dynamic_integer():
    run = delegated(lambda x, count: x[None].expand(count, 3) * count, R(3), 4, dynamic=(None, Dim.DYNAMIC))
    assert_matches(run(torch.ones(3), 6), torch.full((6, 3), 6.0))


def test_memory_follows_the_shape_and_old_shapes_survive_growth():
    layer = nn.Linear(16, 16)
    run, sizes = delegated(layer, R(4, 16), dynamic=({0: LENGTH},)), []
    for length in (4, 1, 5000, 4, *range(2, 80), 4):
        x = R(length, 16)
        assert_matches(run(x), layer(x))
        sizes.append(run.stats.device_bytes)
        assert kernel_names(run)[0].startswith("gemv") == (length <= 2)
    assert sizes[0] < 10_000 < 640_000 < sizes[-1] < 1_000_000


def test_sizes_reach_operators_that_fall_back():
    def model(x):
        return (x * 2).kthvalue(1, 0)[0] + torch.eye(x.shape[0]).matrix_exp().sum() / x.shape[0] ** 0.5

    run, x = lower(model, R(5, 2), dynamic=({0: LENGTH},)).module(), R(3, 2)
    assert_matches(run(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_one_bert_program_serves_every_batch_and_length(precision):
    model = hf.BertModel(
        hf.BertConfig(hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
    ).eval()

    def inputs(batch, length):
        mask = torch.arange(length) <= torch.randint(0, length, (batch, 1))
        return {"input_ids": torch.randint(0, 30000, (batch, length)), "attention_mask": mask.long()}

    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    run = delegated(
        model, kwargs=inputs(2, 16), dynamic={"input_ids": sizes, "attention_mask": sizes}, precision=precision
    )
    compiled = run.stats.shaders_compiled
    for batch, length in ((1, 1), (1, 2), (3, 1), (1, 7), (2, 16), (3, 77), (1, 512), (8, 33), (1, 1)):
        given = inputs(batch, length)
        assert_matches(run(**given), model(**given), precision)
        assert (run.stats.shaders_compiled, run.stats.submits) == (compiled, 1)
