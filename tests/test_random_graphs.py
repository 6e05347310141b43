"""Random compositions of operators, which is where fusion and memory reuse go wrong."""

import math
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, delegated
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from vkdelegate.runtime import overlap
from vkdelegate.runtime.kernels import choice

EXAMPLES = int(os.environ.get("RANDOM_GRAPHS", "20"))
SIZES = [1, 2, 3, 4, 6, 8, 12, 16]


def weight(*shape):
    return torch.sin(torch.arange(math.prod(shape)) * 0.7).view(shape) / math.sqrt(shape[-1])


def like(value, other):
    """`other` as something that broadcasts to `value`."""
    return (
        other
        if other.shape == value.shape
        else other.flatten()[:1]
        if other.numel() < value.shape[-1]
        else other.flatten()[: value.shape[-1]]
    )


def reshaped(x, n):
    factor = next(size for size in (SIZES * 2)[n % 8 :] if x.numel() % size == 0)
    return x.reshape([(factor, -1), (-1, factor), (1, factor, -1)][n % 3])


def image(x):
    return x.reshape(1, x.shape[0], -1, x.shape[-1] if x.dim() > 1 else 1)


def attend(x, y, n):
    heads = image(x)
    return F.scaled_dot_product_attention(heads, heads.flip(2), heads * 0.5, is_causal=n % 2 == 0)


def write_rows(x, y, n):
    rows = (y.flatten()[:1] > 1e9).long() + torch.arange(0, x.shape[0], 2)
    return x.index_add(0, rows, x[::2]) if n % 2 else x.index_copy(0, rows, x[::2] * 2)


# Each takes two earlier values and a number to choose by.
STEPS = {
    "add": lambda x, y, n: x + like(x, y),
    "gate": lambda x, y, n: x * like(x, y).sigmoid(),
    "activate": lambda x, y, n: [F.gelu, F.relu, torch.tanh, F.silu][n % 4](x),
    "reshape": lambda x, y, n: reshaped(x, n),
    "transpose": lambda x, y, n: x.transpose(n % x.dim(), -1),
    "slice": lambda x, y, n: x.transpose(0, n % x.dim())[(n % 2) * (x.shape[n % x.dim()] > 1) :: 1 + n % 3],
    "expand": lambda x, y, n: x.unsqueeze(n % x.dim()).expand(*x.shape[: n % x.dim()], 2, *x.shape[n % x.dim() :]),
    "flip": lambda x, y, n: x.flip(n % x.dim()),
    "roll": lambda x, y, n: x.roll(n, n % x.dim()),
    "cat": lambda x, y, n: torch.cat([x, x * like(x, y).tanh()], n % x.dim()),
    "pad": lambda x, y, n: F.pad(x, (n % 3, n % 4), value=n % 2),
    "mean": lambda x, y, n: x.mean(n % x.dim(), keepdim=True),
    "centre": lambda x, y, n: x - x.amax(n % x.dim(), keepdim=True) / 2,
    "softmax": lambda x, y, n: x.softmax(n % x.dim()),
    "norm": lambda x, y, n: F.layer_norm(x, x.shape[-1:], weight(x.shape[-1]), eps=0.1),
    "rms": lambda x, y, n: F.rms_norm(x, x.shape[-1:], eps=0.1),
    "cumsum": lambda x, y, n: x.cumsum(n % x.dim()) / x.shape[n % x.dim()],
    "linear": lambda x, y, n: F.linear(x, weight(SIZES[n % 8], x.shape[-1]), weight(SIZES[n % 8])),
    "gram": lambda x, y, n: (image(x) @ image(x).mT / x.shape[-1]).tanh(),
    "convolve": lambda x, y, n: F.conv2d(image(x), weight(SIZES[n % 8], x.shape[0], 3, 3) / 3, None, 1 + n % 2, 1),
    "depthwise": lambda x, y, n: F.conv2d(image(x), weight(x.shape[0], 1, 3, 3), padding=1, groups=x.shape[0]),
    "pool": lambda x, y, n: F.max_pool2d(image(x), 3, 2, 1),
    "attend": attend,
    "write rows": write_rows,
}
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2), st.integers(0, 9), st.integers(0, 23))


def run_steps(program, outputs, *inputs):
    values = list(inputs)
    for name, back, other, number in program:
        value = values[-1 - back % len(values)]
        if value.numel() <= 2048 and value.dim() <= 5:
            values.append(STEPS[name](value, values[other % len(values)], number))
    return [values[-1] + 1, *(values[-1 - back % len(values)] for back in outputs)]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(
    shape=st.lists(st.sampled_from(SIZES), min_size=1, max_size=3),
    program=st.lists(steps, min_size=5, max_size=16),
    outputs=st.lists(st.integers(0, 6), min_size=1, max_size=3),
    takes_prologues=st.booleans(),
    is_batched=st.booleans(),
)
def test_random_graph_matches_eager(precision, shape, program, outputs, takes_prologues, is_batched):
    torch.manual_seed(0)
    function, inputs = partial(run_steps, program, outputs), (torch.randn(shape), torch.randn(shape))
    if is_batched:
        function, inputs = torch.vmap(function), (torch.randn(2, *shape), torch.randn(2, *shape))
    with (
        mock.patch.object(choice, "_prologue_pays", lambda *_: takes_prologues),
        mock.patch.object(overlap, "best_counts", lambda *_: [2]),
    ):
        run = delegated(function, *inputs, precision=precision)
    for given_inputs in (inputs, inputs[::-1]):
        # Joined, since a result that cancels to nearly zero has no scale of its own to be judged by.
        results, expected = run(*given_inputs), function(*given_inputs)
        assert [result.shape for result in results] == [wanted.shape for wanted in expected]
        assert_matches(*(torch.cat([part.flatten() for part in parts]) for parts in (results, expected)), precision)
