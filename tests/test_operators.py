"""What OpInfo's small samples miss: extreme values, long axes, and faults seen in other backends."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, check, delegated, kernel_names, lower

import vkdelegate

SMALL = [
    0.0,
    1e-30,
    1e-12,
    1e-6,
    1e-3,
    0.1,
    0.3,
    0.49,
    0.5,
    0.51,
    0.9,
    0.99999,
    1.0,
    1.00001,
    1.5,
    2.0,
    2.5,
    3.0,
    math.pi,
]
LARGE = [5.5, 9.0, 13.24, 20.0, 50.0, 87.0, 88.5, 89.0, 100.0, 1e3, 12345.678, 1e6, 1e10, 1e19, 1e30, math.inf]
EXTREMES = torch.tensor([math.nan, *SMALL, *LARGE, *(-value for value in SMALL + LARGE)])
UNARY = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "log",
    "log10",
    "log1p",
    "log2",
    "neg",
    "reciprocal",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "isnan",
    "isinf",
    "signbit",
]
ACTIVATIONS = ["elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "silu", "softplus"]
BINARY = [
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "atan2",
    "hypot",
    "fmod",
    "remainder",
    "maximum",
    "minimum",
    "fmax",
    "fmin",
    "copysign",
    "logaddexp",
    "eq",
    "ne",
    "lt",
    "ge",
]


def assert_each_close(names, results, expected, inputs, absolute=1e-30):
    for name, result, wanted in zip(names, results, expected, strict=True):
        wrong = ~torch.isclose(result.double(), wanted.double(), rtol=3e-5, atol=absolute, equal_nan=True)
        found = [values[wrong][:6].tolist() for values in (*inputs, result, wanted)]
        assert not wrong.any(), f"{name}: inputs, results and expected are {found}"


def test_functions_of_one_argument_hold_at_extremes():
    def functions(x):
        return [getattr(torch, name)(x) for name in UNARY]

    # In float64, since eager's own float32 overflows early in sinh and cosh.
    expected = [result.float() for result in functions(EXTREMES.double())]
    assert_each_close(UNARY, delegated(functions, EXTREMES)(EXTREMES), expected, [EXTREMES])


def test_activations_hold_at_extremes():
    def functions(x):
        return [*(getattr(F, name)(x) for name in ACTIVATIONS), F.gelu(x, approximate="tanh")]

    expected = [result.float() for result in functions(EXTREMES.double())]
    assert_each_close([*ACTIVATIONS, "gelu tanh"], delegated(functions, EXTREMES)(EXTREMES), expected, [EXTREMES], 1e-7)


def test_functions_of_two_arguments_hold_at_extremes():
    def functions(x, y):
        return [getattr(torch, name)(x, y) for name in BINARY]

    pairs = [part.contiguous() for part in torch.meshgrid(EXTREMES, EXTREMES, indexing="ij")]
    expected = [result.float() for result in functions(*(part.double() for part in pairs))]
    results = delegated(functions, *pairs)(*pairs)
    cancels = BINARY.index("logaddexp")
    assert_each_close([BINARY[cancels]], [results.pop(cancels)], [expected.pop(cancels)], pairs, 1e-6)
    assert_each_close(BINARY[:cancels] + BINARY[cancels + 1 :], results, expected, pairs)


def test_casts_round_as_pytorch_does():
    values = torch.cat(
        [EXTREMES, torch.tensor([65504.0, 65519.0, 65520.0, 2049.0, 2051.0, 3e-8, 6e-8, 1.0039062]), torch.randn(99)]
    )

    def casts(x):
        return x.half(), x.bfloat16(), x.half().float() + 0, x.bfloat16().float() + 0, x.bool(), x * 0.0

    torch.testing.assert_close(delegated(casts, values)(values), casts(values), rtol=0, atol=0, equal_nan=True)


def integers(*shape, dtype=torch.int64, high=100):
    return torch.randint(
        0 if dtype in (torch.uint8, torch.bool) else -high, 2 if dtype is torch.bool else high, shape
    ).to(dtype)


def picks(count, *shape):
    return torch.randint(0, count, shape)


R = torch.randn
CASES = {
    "sum of one row": (lambda x: x.sum(1), lambda: [R(1, 384)]),
    "index_select": (lambda x, i: x.index_select(0, i), lambda: [R(5, 5), torch.tensor([4, 0, 2])]),
    "rounded division": (
        lambda a, b: [
            torch.div(x, y, rounding_mode=mode)
            for mode in ("trunc", "floor")
            for x, y in ((a, b), (a.float(), b.float()))
        ],
        lambda: [integers(200), integers(200).abs().clamp(1, 9) * integers(200, high=1).mul(2).add(1)],
    ),
    "0-dim result": (lambda x: x.max() - (x.max() - 1), lambda: [R(7, 3)]),
    "bare layer_norm": (lambda x: F.layer_norm(x, (6,)), lambda: [R(4, 6)]),
    "layer_norm far from zero": (lambda x: F.layer_norm(x, (768,)), lambda: [R(4, 768) + 100]),
    "int64 beyond 32 bits": (
        lambda x: (x.abs(), torch.full_like(x, 2**40 + 1), x * 3 // 7, x.sum(), x.sort()[0]),
        lambda: [integers(9, high=2**50)],
    ),
    "narrow integers wrap": (
        lambda x, y: (x * x + 100, -y, y - 200, x.to(torch.uint8)),
        lambda: [integers(9, dtype=torch.int8), integers(7, dtype=torch.uint8)],
    ),
    "cat of bools": (lambda *parts: torch.cat(parts, 1), lambda: [integers(3, n, dtype=torch.bool) for n in (1, 5, 2)]),
    "cat of bytes": (lambda *parts: torch.cat(parts), lambda: [integers(n, 3, dtype=torch.uint8) for n in (1, 5, 2)]),
    "cat of forty": (lambda *parts: torch.cat(parts, 1) * 2, lambda: [R(2, 1 + n % 5) for n in range(40)]),
    "sum of forty": (lambda *parts: sum(parts), lambda: [R(6) for _ in range(40)]),
    "window partition": (
        lambda x: x.view(2, 2, 4, 3, 4, 8).permute(0, 1, 3, 2, 4, 5).reshape(-1, 16, 8) + 1,
        lambda: [R(2, 8, 12, 8)],
    ),
    "transposes": (lambda x, y: (x.T.exp(), y.permute(0, 2, 1) + 1), lambda: [R(37, 19), R(3, 32, 48)]),
    "rank ten": (lambda x: x.permute(*range(9, -1, -1)).sum((2, 7)), lambda: [R(*[2] * 10)]),
    "empty": (lambda x, y: (x + 1, x.sum(0), torch.cat([x, y]), x.T @ x), lambda: [R(0, 3), R(2, 3)]),
    "promotion": (
        lambda a, b, c: (a + b, a * 2.5, b / c, a > 0.5, c + torch.tensor(1.5), a[0] + c),
        lambda: [integers(5), R(5).half(), integers(5, dtype=torch.int8).abs() + 1],
    ),
    "long reductions": (
        lambda x: (x.sum(), x.amax(), x.argmax(), x.var(), x.softmax(0), F.layer_norm(x, x.shape)),
        lambda: [R(100_003) + 1],
    ),
    "long column": (lambda x: (x.mean(0), x.argmin(0), x.log_softmax(0)), lambda: [R(20_000, 6)]),
    "long dot": (torch.dot, lambda: [R(70_000) + 1, R(70_000) + 1]),
    "long cumsum": (lambda x, n: (x.cumsum(1), n.cumsum(0)), lambda: [torch.rand(2, 40_001), integers(5000)]),
    "long sort": (lambda x: x.sort(stable=True, descending=True), lambda: [integers(2, 5000).float()]),
    "topk of a vocabulary": (lambda x: x.topk(40), lambda: [torch.randperm(50_257).float()[None]]),
    "NaN in order": (
        lambda x: (x.sort()[0], x.argmax(), x.amin(), F.max_pool1d(x[None], 3, return_indices=True)),
        lambda: [EXTREMES.roll(4)],
    ),
    "many duplicates": (lambda x, i, s: x.index_add(0, i, s), lambda: [R(10, 4), picks(10, 5000), R(5000, 4)]),
    "last duplicate wins": (lambda x, i, s: x.scatter(0, i, s), lambda: [R(50), picks(50, 3000), R(3000)]),
    "embedding bag": (
        lambda w, i: F.embedding_bag(i, w, mode="mean", padding_idx=1),
        lambda: [R(9, 4), picks(9, 5, 3)],
    ),
    "transposed convolution": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, 2),
        lambda: [R(2, 16, 7, 9), R(16, 8, 3, 3)],
    ),
    "uneven upsampling": (
        lambda x: [F.interpolate(x, (33, 7), mode=mode) for mode in ("nearest", "bilinear", "bicubic")],
        lambda: [R(1, 2, 13, 21)],
    ),
    "more than 65,535 workgroups": (lambda x: x + 1, lambda: [integers(9_000_001, dtype=torch.int8)]),
}


@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name):
    function, inputs = CASES[name]
    check(function, *inputs())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_large_average_does_not_overflow_half(dtype):
    check(lambda x: F.adaptive_avg_pool2d(x, 1), (R(1, 4, 256, 256) * 0.01 + 2).to(dtype), precision="fp16")


@pytest.mark.parametrize(
    ("operator", "function"),
    [
        ("embedding", lambda x, i: F.embedding(i, x)),
        ("index_select", lambda x, i: x.index_select(0, i)),
        ("gather", lambda x, i: x.gather(0, i[:, None])),
        ("index.Tensor", lambda x, i: x[i]),
        ("index_put", lambda x, i: x.index_put([i], x[:2] + 1)),
        ("scatter", lambda x, i: x.scatter(0, i[:, None], 1.0)),
    ],
)
def test_an_index_out_of_range_names_the_operator_and_the_next_call_works(operator, function):
    table, good = R(5, 4), torch.tensor([4, 0])
    run = delegated(function, table, good)
    for bad in (5, -6, 2**32 + 1):
        with pytest.raises(vkdelegate.Error, match=f"out of range in aten.{operator}"):
            run(table, torch.tensor([1, bad]))
    assert_matches(run(table, good), function(table, good))


def test_integer_division_by_zero_raises():
    run = check(lambda a, b: a // b, torch.tensor([4, 5]), torch.tensor([2, -3]))
    with pytest.raises(vkdelegate.Error, match="division by zero"):
        run(torch.tensor([4, 5]), torch.tensor([2, 0]))


def test_a_masked_row_of_attention_is_zero():
    mask = torch.rand(9, 300) > 0.5
    mask[3], mask[:, 100:250] = False, False
    for queries in (9, 1):
        check(
            F.scaled_dot_product_attention,
            R(2, 3, queries, 16),
            R(2, 3, 300, 16),
            R(2, 3, 300, 24),
            mask[3 : 3 + queries] if queries == 1 else mask,
        )


def test_views_and_pointwise_operators_share_one_dispatch():
    run = check(
        lambda x, y: torch.cat([x.T.clamp(-1, 1) * y, y.expand(8, 6)], 1)[1:].reshape(-1).sigmoid(), R(6, 8), R(1, 6)
    )
    assert kernel_names(run) == ["map"]


def test_float64_falls_back_with_a_reason():
    program, x = lower(lambda x: (x.double() / 3).float().relu(), R(4)), R(4)
    assert {fallback.reason for fallback in program.report.fallbacks} == {"float64 tensors are not supported"}
    assert_matches(program.module()(x), (x.double() / 3).float().relu())


def test_a_write_in_place_waits_for_readers_of_a_value_that_a_budget_stored():
    def model(at, *parts):
        shared = torch.cat(parts[:5])
        lazy = shared[2:]
        wide = torch.cat([shared, *parts[5:]])[3:]
        return shared.index_fill(0, at, 9.0), lazy + 1, wide[::2] + 1

    check(model, torch.tensor([4]), *(R(3) for _ in range(9)))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    "how",
    [
        {"size": (7, 150)},
        {"size": (1, 11), "align_corners": True},
        {"size": (90, 2), "align_corners": True},
        {"scale_factor": (0.37, 1.01)},
    ],
)
def test_antialiased_resizing(mode, how):
    image = torch.randn(2, 3, 61, 83)
    image[0, 0, 30, 41] = math.nan
    check(lambda x: F.interpolate(x, mode=mode, antialias=True, **how), image)


def test_antialiased_resizing_takes_any_picture():
    def resize(x):
        return F.interpolate(x, (24, 24), mode="bicubic", antialias=True)

    sides = {axis: torch.export.Dim(f"side{axis}", min=2, max=4000) for axis in (2, 3)}
    run = delegated(resize, torch.randn(1, 3, 40, 50), dynamic=(sides,))
    for image in (torch.randn(1, 3, 24, 7), torch.randn(1, 3, 500, 333)):
        image[0, 0, 5, 5] = math.nan
        assert_matches(run(image), resize(image))


def test_a_short_filter_gets_one_thread_and_not_a_row_of_them():
    run = check(lambda x: F.interpolate(x, (9, 9), mode="bicubic", antialias=True), torch.randn(1, 3, 40, 40))
    assert kernel_names(run)[-1] == "column"


def test_a_bilinear_layer():
    check(torch.nn.Bilinear(5, 7, 3), torch.randn(2, 4, 5), torch.randn(2, 4, 7))
