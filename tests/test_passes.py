import math

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, check, export, kernel_names, lower, operators
from torch import nn

import vkdelegate
from vkdelegate.capture import capture
from vkdelegate.partitioner import Blocklist
from vkdelegate.passes import Rewrite, match, register_pass
from vkdelegate.serialize import serialize

R, aten = torch.randn, torch.ops.aten


def rewritten(model, *inputs):
    """The operators that are left, once the result is known to be right."""
    return operators(vkdelegate.Program(check(model, *inputs).session.saved))


def test_batch_norm_folds_into_the_layer_before():
    norm = nn.BatchNorm2d(4)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    assert rewritten(nn.Sequential(nn.Conv2d(8, 4, 3, bias=False), norm), R(2, 8, 5, 5)) == ["conv2d"]
    assert "_native_batch_norm_legit_no_training" in rewritten(
        nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), R(2, 4, 3)
    )


def test_constants_fold_and_repeats_merge():
    assert rewritten(lambda x: x.exp() * torch.arange(4.0).cos() + x.exp(), R(4)) == ["exp", "mul", "add"]


def test_numbers_that_compare_equal_do_not_merge():
    check(lambda x: (x + 1, x + 1.0, x * 0.0, 1 / (x * -0.0)), torch.arange(1, 4))


def test_rms_norm_is_recognized():
    weight = R(8)
    assert rewritten(lambda x: weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)), R(3, 8)) == [
        "rms_norm"
    ]


def test_written_out_attention_is_recognized():
    def attend(query, key, value, bias, hidden):
        return (query @ key.mT / math.sqrt(8) + bias).masked_fill(hidden, -math.inf).softmax(-1) @ value

    left = rewritten(attend, R(2, 3, 5, 8), R(2, 3, 7, 8), R(2, 3, 7, 8), R(3, 5, 7), torch.eye(5, 7).bool())
    assert "scaled_dot_product_attention" in left
    assert not {"softmax", "matmul"} & set(left)


def test_repeated_heads_and_an_open_mask_leave_bare_attention():
    def attend(query, key, value):
        key, value = (x[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, torch.ones(5, 5, dtype=torch.bool))

    run = check(attend, R(1, 6, 5, 8), R(1, 2, 5, 8), R(1, 2, 5, 8))
    ((node,),) = (step.nodes for step in run.session.saved.record.steps)
    assert (node.arguments["enable_gqa"], node.arguments["attn_mask"]) == (True, None)


def test_sibling_projections_become_one_product():
    layers = nn.ModuleList([nn.Linear(8, 12), nn.Linear(8, 4, bias=False), nn.Linear(8, 4)]).requires_grad_(False)
    assert rewritten(lambda x: [layer(x) for layer in layers], R(5, 8)).count("linear") == 1


def test_a_gated_pair_is_one_dispatch():
    gate, up = nn.Linear(8, 12).requires_grad_(False), nn.Linear(8, 12).requires_grad_(False)
    assert len(kernel_names(check(lambda x: F.silu(gate(x)) * up(x), R(5, 8)))) == 1


def test_one_position_of_a_product_computes_only_that():
    layer = nn.Linear(8, 12).requires_grad_(False)
    assert rewritten(lambda x: layer(x)[:, -1], R(2, 5, 8)) == ["select", "linear"]


@pytest.mark.parametrize(("pick", "rows"), [(0, 2), (-1, 2), (slice(1, None, 2), 4)])
def test_unread_positions_skip_a_whole_block(pick, rows):
    up, down, shifts = nn.Linear(8, 12), nn.Linear(12, 8), [R(2, 1, 8), R(5, 8), R(8)]

    def block(x):
        for shift in shifts:
            x = x + shift
        return F.rms_norm(x + down(F.gelu(up(F.layer_norm(x, (8,))))), (8,))[:, pick]

    products = [name.split()[1] for name in kernel_names(check(block, R(2, 5, 8))) if name.startswith("gem")]
    assert products == [f"{rows}x12x8", f"{rows}x8x12"]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: F.layer_norm(y, (5, 8))[:, 0],
        lambda y: y[:, 0] + y[:, 1],
        lambda y: y[:, 0] + y.sum(1),
        lambda y: y.softmax(1)[:, 0],
    ],
)
def test_positions_that_are_read_are_still_computed(function):
    layer = nn.Linear(8, 8)
    assert kernel_names(check(lambda x: function(layer(x)), R(2, 5, 8)))[0].split()[1] == "10x8x8"


def test_as_strided_follows_eagers_layout():
    check(lambda x: (x.T + 1)[1:].as_strided((2, 3), (1, 2)), R(4, 5))


@register_pass("tests_relu_to_abs")
class ReluToAbs(Rewrite):
    def verify(self, node):
        return bool(match(node, aten.relu.default))

    def rewrite(self, node):
        return self.model.call(node, aten.abs.default, *node.args)


def test_a_users_passes_run_where_they_are_scheduled():
    seen = []
    register_pass("tests_count")(
        lambda model: seen.append(len(model.graph.find_nodes(op="call_function", target=aten.relu.default)))
    )
    x = R(4)
    program = lower(
        lambda x: x.relu() + x.relu(),
        x,
        passes_before=["tests_count"],
        passes_after=["tests_count", "tests_relu_to_abs"],
    )
    assert seen == [2, 1]
    assert_matches(program.module()(x), 2 * x.abs())
    with pytest.raises(vkdelegate.Error, match="already registered"):
        register_pass("fold_constants")(print)


def test_delegated_nodes_are_tagged_by_partition():
    model = capture(export(lambda x: x.sin().lgamma().max(0)[0], R(3)), Blocklist(()), "fp32")
    serialize(model)
    tags = [node.meta.get("delegation_tag") for node in model.graph.nodes if node.op == "call_function"]
    assert tags == ["vulkan_0", None, "vulkan_1", "vulkan_1"]


def test_the_operator_registry():
    assert vkdelegate.has_op(aten.add.Tensor)
    assert vkdelegate.get_op_fn("aten.add.Tensor") is vkdelegate.get_op_fn(aten.add.Scalar)
    assert not vkdelegate.has_op("aten.rand.default")
    with pytest.raises(vkdelegate.Error, match="no builder"):
        vkdelegate.get_op_fn("aten.rand.default")
    with pytest.raises(vkdelegate.Error, match="already has a builder"):
        vkdelegate.register_op(aten.add.Tensor)(print)
