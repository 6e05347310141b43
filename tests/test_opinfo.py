"""PyTorch's own operator samples, through the public API, against eager.

`pytest tests/test_opinfo.py -n auto --opinfo-share 1` runs them all.
"""

import random
from functools import partial

import pytest
import torch
from helpers import export
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import vkdelegate

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DTYPES = [
    getattr(torch, name)
    for name in ["float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
]
# Each element is within this share of its own size, plus this share of the largest element.
TOLERANCES = {torch.float16: (4e-3, 4e-3), torch.bfloat16: (3e-2, 3e-2)}
FLOAT32_TOLERANCE = (1e-4, 1e-5)
SAMPLES_PER_PROGRAM = 16

UNDEFINED_VALUES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# In half types eager rounds or overflows inside these, and PyTorch's decompositions do not. Float32 decides.
ROUNDED_TOO_EARLY = {"grid_sampler_2d", "nn.functional.grid_sample", "nn.functional.soft_margin_loss"}
# PyTorch leaves open which of several equal elements these pick, so the elements picked are compared.
# Each has the position of `dim` among its arguments, and that of the indices among its results.
UNDEFINED_TIES = {"argsort": (0, 0), "kthvalue": (1, 1), "median": (0, 1), "sort": (0, 1), "topk": (1, 1)}


def pytest_generate_tests(metafunc):
    share, seed = metafunc.config.getoption("opinfo_share"), metafunc.config.getoption("opinfo_seed")
    cases = [(op, dtype) for dtype in DTYPES for op in op_db if dtype in op.supported_dtypes("cpu")]
    named = {f"{op.formatted_name}-{str(dtype).removeprefix('torch.')}": (op, dtype) for op, dtype in cases}
    chosen = {name: case for name, case in named.items() if random.Random(f"{seed} {name}").random() < share}
    metafunc.parametrize(("op", "dtype"), chosen.values(), ids=chosen.keys())


def as_function(op, samples):
    """One function of all the samples' tensors."""
    leaves, tree = pytree.tree_flatten(
        [((sample.input, *sample.args), sample.kwargs) for sample in samples],
        is_leaf=lambda leaf: isinstance(leaf, torch.Size),
    )
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(positions, tensors, strict=True))
        calls = pytree.tree_unflatten([given.get(position, leaf) for position, leaf in enumerate(leaves)], tree)
        return [pytree.tree_leaves(op(*args, **kwargs)) for args, kwargs in calls]

    return function, lambda: [copy_of(leaves[position]) for position in positions]


def copy_of(tensor):
    if tensor.layout != torch.strided or tensor.is_conj():
        return tensor.clone()
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def seeded(function, inputs):
    torch.manual_seed(1)
    return function(*inputs)


def picked(op, sample, indices):
    """The elements that `indices` point to, which may not repeat."""
    given = sample.args[UNDEFINED_TIES[op.name][0] :]
    dim, source = sample.kwargs.get("dim", given[0] if given else -1), torch.atleast_1d(sample.input)
    indices = indices.unsqueeze(dim) if indices.dim() < source.dim() else indices
    assert indices.sort(dim).values.diff(dim=dim).all()
    return source.gather(dim, indices)


def assert_sample_matches(op, sample, results, expected):
    assert len(results) == len(expected)
    for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if op.name in UNDEFINED_VALUES:
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            continue
        if op.name in UNDEFINED_TIES and position == UNDEFINED_TIES[op.name][1] and not sample.kwargs.get("stable"):
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            torch.testing.assert_close(
                picked(op, sample, result), picked(op, sample, wanted), rtol=0, atol=0, equal_nan=True
            )
            continue
        relative = absolute = 0
        if isinstance(wanted, torch.Tensor) and (wanted.is_floating_point() or wanted.is_complex()) and wanted.numel():
            relative, absolute = TOLERANCES.get(wanted.dtype, FLOAT32_TOLERANCE)
            absolute *= max(1, wanted.to_dense().abs().nan_to_num(0, 0, 0).max().item())
        describe = partial("{2}\nResult {0} of {1}".format, position, sample.summary())
        torch.testing.assert_close(result, wanted, rtol=relative, atol=absolute, equal_nan=True, msg=describe)


def run_samples(op, samples):
    """The reports of the programs that export could capture."""
    function, inputs = as_function(op, samples)
    try:
        expected = seeded(function, inputs())
        exported = export(function, *inputs())
        for sample, *pair in zip(samples, seeded(exported.module(), inputs()), expected, strict=True):
            assert_sample_matches(op, sample, *pair)
    except Exception:  # eager or export fails, or they disagree with each other
        return [report for sample in samples for report in run_samples(op, [sample])] if len(samples) > 1 else []
    run = vkdelegate.lower(exported).module()
    for sample, results, wanted in zip(samples, seeded(run, inputs()), expected, strict=True):
        try:
            assert_sample_matches(op, sample, results, wanted)
        except AssertionError:
            if op.name not in ROUNDED_TOO_EARLY:
                raise
            widened = sample.transform(lambda x: x.float() if torch.is_tensor(x) and x.is_floating_point() else x)
            exact = op(widened.input, *widened.args, **widened.kwargs)
            assert_sample_matches(op, sample, results, [exact.to(wanted[0].dtype)])
    return [run.report]


def test_operator_matches_eager(op, dtype, record_property, pytestconfig):
    samples = list(op.sample_inputs("cpu", dtype))
    limit = pytestconfig.getoption("opinfo_samples") or (
        None if pytestconfig.getoption("opinfo_share") == 1 else SAMPLES_PER_PROGRAM
    )
    if limit and len(samples) > limit:
        samples = random.Random(pytestconfig.getoption("opinfo_seed")).sample(samples, limit)
    batches = (samples[first : first + SAMPLES_PER_PROGRAM] for first in range(0, len(samples), SAMPLES_PER_PROGRAM))
    reports = [report for batch in batches for report in run_samples(op, batch)]
    if not reports:
        pytest.skip("torch.export captures no sample")
    if dtype == torch.float32:
        record_property("delegated_whole", not any(report.fallbacks for report in reports))
        record_property(
            "fallbacks",
            sorted({f"{entry.operator}: {entry.reason}" for report in reports for entry in report.fallbacks}),
        )
