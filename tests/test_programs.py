"""What a program does around its operators: containers, state, fallbacks, options and errors."""

import collections
import copy
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, check, delegated, export, lower
from torch import nn

import vkdelegate

R = torch.randn
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Batch:
    features: torch.Tensor
    scale: torch.Tensor


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


@torch.library.custom_op("tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


class Counter(nn.Module):
    def __init__(self, finish=lambda state: state * 2):
        super().__init__()
        self.register_buffer("state", torch.ones(4))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.state.add_(x))


def test_nested_and_keyword_arguments_and_results(tmp_path):
    class Model(nn.Module):
        def forward(self, pair, batch, *, options, gain=2, name="a"):
            total = pair.low + options["bias"][0] * gain
            return {
                "sum": total,
                "parts": [Pair(total - 1, pair.high), Batch(batch.features * batch.scale, total)],
                "max": total.max(0),
                "n": 3,
                "none": None,
            }

    args, kwargs = (
        (Pair(R(3), R(2)), Batch(R(2), R(2))),
        {"options": {"bias": [R(3)], "other": R(1)}, "gain": 3, "name": "b"},
    )
    lower(Model(), *args, kwargs=kwargs, strict=True).save(tmp_path / "a model.vkd")
    run = vkdelegate.load(tmp_path / "a model.vkd").module()
    assert_matches(run(*args, **dict(reversed(kwargs.items()))), Model()(*args, **kwargs))
    with pytest.raises(vkdelegate.Error, match="gain was fixed at 3"):
        run(*args, **kwargs | {"gain": 4})
    with pytest.raises(vkdelegate.Error, match="keys"):
        run(*args)


def test_results_that_are_inputs_constants_or_repeats_belong_to_the_caller():
    constant, x = R(3), R(3)
    run = delegated(lambda x: (x, constant, (y := x + 1), y, y.view(1, 3)), x)
    for _ in range(2):
        results = run(x)
        assert_matches(results, (x, constant, x + 1, x + 1, (x + 1)[None]))
        assert len({tensor.data_ptr() for tensor in (x, *results)}) == 6
        for result in results:
            result.zero_()


@pytest.mark.parametrize(
    "finish",
    [lambda state: state * 2, lambda state: state, lambda state: halve(state) + state],
    ids=["device", "returned", "split"],
)
def test_a_buffer_carries_over_calls_until_reset(finish):
    model, x = Counter(finish), R(4)
    program = lower(model, x)
    run, other, eager = program.module(), program.module(), copy.deepcopy(model)
    assert program.report.partitions >= 1
    for _ in range(3):
        assert_matches(run(x), eager(x))
    assert torch.equal(model.state, torch.ones(4))
    run.reset()
    assert_matches((run(x), other(x)), (finish(1 + x),) * 2)


def test_buffers_that_swap_read_each_others_old_values():
    class Fibonacci(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("a", torch.arange(300.0))
            self.register_buffer("b", torch.ones(300))

        def forward(self, x):
            old = self.a.clone()
            self.a.copy_(self.b.flip(0))
            self.b.add_(old + x)
            return old + self.b

    eager, x = Fibonacci(), R(300)
    run = delegated(Fibonacci(), x)
    for _ in range(4):
        assert_matches(run(x), eager(x))


def test_a_mutated_input_is_copied_back():
    x, y = R(3, 4), R(4, 3).T
    run, expected = delegated(lambda x: x.mul_(2).sum(), x.clone()), y * 2
    assert_matches((run(y), y), (expected.sum(), expected))


@pytest.mark.parametrize(
    "variant",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.repeat_interleave(2, 3)[..., ::2],
        lambda x: x.clone().requires_grad_(),
        lambda x: x[:1].expand_as(x),
        nn.Parameter,
    ],
)
def test_inputs_as_users_produce_them(variant):
    model, x = nn.Conv2d(8, 4, 3), R(2, 8, 5, 5)
    assert_matches(delegated(model, x)(variant(x)), model(variant(x)))


def test_unknown_operators_run_between_partitions():
    def model(x):
        return (halve(x.relu()).exp() + x.sin()).tanh()

    exported = export(model, R(5))
    program, x = vkdelegate.lower(exported), R(5)
    (fallback,) = program.report.fallbacks
    assert (program.report.partitions, program.report.delegated) == (2, 5)
    assert (fallback.operator, fallback.node) == ("tests.halve.default", "halve")
    assert "no builder" in fallback.reason
    assert "self.function(*args)" in fallback.source
    assert fallback.operator in str(program.report)
    assert_matches(program.module()(x), model(x))
    with pytest.raises(vkdelegate.Error, match=r"tests\.halve"):
        vkdelegate.lower(exported, strict=True)


def test_parallel_fallbacks_do_not_multiply_partitions():
    assert lower(lambda x: sum(halve(x + n).exp() for n in range(10)), R(3)).report.partitions == 2


def test_cond_and_data_dependent_sizes_run_in_pytorch(tmp_path):
    def model(x):
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos() * 2, (x * 2,))
        return chosen + x[x > 0].square().sum(), (x > 0).nonzero()

    lower(model, R(6)).save(tmp_path / "model.vkd")
    run = vkdelegate.load(tmp_path / "model.vkd").module()
    assert run.report.partitions == 2
    for x in (R(6).abs(), -R(6).abs(), R(6)):
        assert_matches(run(x), model(x))


@pytest.mark.parametrize("entry", [torch.ops.aten.gelu, torch.ops.aten.gelu.default, "aten.gelu", "1"])
def test_blocklist(entry):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 2)), R(3, 4)
    program = lower(model, x, blocklist=[entry])
    assert [(fallback.operator, "blocklist" in fallback.reason) for fallback in program.report.fallbacks] == [
        ("aten.gelu.default", True)
    ]
    assert_matches(program.module()(x), model(x))


@pytest.mark.parametrize("entry", ["aten.batch_norm", "aten.transpose", "aten.relu_"])
def test_blocklist_takes_operators_by_the_name_they_have_in_the_export(entry):
    layers, x = (
        nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(inplace=True)).eval().requires_grad_(False),
        R(3, 4, 2),
    )
    program = lower(lambda x: layers(x).transpose(0, 1), x, blocklist=[entry])
    assert [fallback.reason for fallback in program.report.fallbacks] == [f"{entry} is on the blocklist"]
    assert_matches(program.module()(x), layers(x).transpose(0, 1))


def test_lowering_leaves_the_caller_alone_and_keeps_its_own_weights():
    model, x = (
        nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2)).eval(),
        R(1, 8, 2, 2),
    )
    exported = export(model, x)
    before, weights, expected = str(exported), copy.deepcopy(exported.state_dict), model(x)
    program = vkdelegate.lower(exported)
    assert str(exported) == before
    assert not any("delegation_tag" in node.meta for node in exported.graph.nodes)
    torch.testing.assert_close(exported.state_dict, weights, rtol=0, atol=0)
    model[3].weight.data.zero_()
    assert_matches(program.module()(x), expected)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((R(2, 4),), r"shape \(3, 4\), but it has \(2, 4\)"),
        ((R(12),), "shape"),
        ((R(3, 4).double(),), "must be float32, but it is float64"),
        ((R(3, 4).numpy(),), "must be a tensor"),
        ((R(3, 4).to("meta"),), "on the CPU"),
        ((), "1 items"),
    ],
)
def test_wrong_inputs(inputs, message):
    run = check(F.relu, R(3, 4))
    with pytest.raises(vkdelegate.Error, match=message):
        run(*inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precission": "fp16"}, "no option 'precission'"),
        ({"precision": "fp8"}, "'fp32' or 'fp16'"),
        ({"quantize": "int2"}, "'int8' or 'int4'"),
        ({"blocklist": ["encoder"]}, "'encoder' is neither"),
        ({"passes_after": ["nothing"]}, "No pass is named 'nothing'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(vkdelegate.Error, match=message):
        lower(F.relu, R(3), **options)


def test_wrong_program_and_device():
    with pytest.raises(vkdelegate.Error, match=r"torch\.export\.export"):
        vkdelegate.lower(nn.ReLU())
    program = lower(F.relu, R(3))
    for device in (99, "no such GPU"):
        with pytest.raises(vkdelegate.Error, match="No Vulkan device matches"):
            program.module(device)
    with pytest.raises(vkdelegate.Error, match="cannot be copied"):
        copy.deepcopy(program.module())
    name = program.module().device_name
    assert program.module(name[:4].upper()).device_name == name


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ("os.environ['VK_DRIVER_FILES'] = os.devnull", "No Vulkan driver was found"),
        ("sys.modules['vulkan'] = None", "loader library was not found"),
        ("import vulkan; vulkan.vkEnumeratePhysicalDevices = lambda instance: []", "No device with Vulkan 1.2"),
    ],
)
def test_no_driver_or_device(setup, message, tmp_path):
    lower(F.relu, R(3)).save(tmp_path / "model.vkd")
    script = (
        f"import os, sys, vkdelegate.runtime\n{setup}\ntry: "
        "vkdelegate.runtime.load(sys.argv[1])\nexcept vkdelegate.Error as error: print(error)"
    )
    assert (
        message
        in subprocess.run(
            [sys.executable, "-c", script, tmp_path / "model.vkd"], capture_output=True, text=True, check=True
        ).stdout
    )


@pytest.mark.slow
def test_lowering_opens_no_device():
    script = (
        "import sys, torch, vkdelegate; vkdelegate.lower(torch.export.export(torch.nn.ReLU(), "
        "(torch.ones(2),))); assert 'vulkan' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"VK_DRIVER_FILES": os.devnull})
