import models
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, export
from torch import nn

import vkdelegate

exir = pytest.importorskip("executorch.exir")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
R = torch.randn


def partitioner(owner, *args, **kwargs):
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner as Theirs

    from vkdelegate.executorch import VulkanPartitioner as Ours

    return {"ours": Ours, "theirs": Theirs}[owner](*args, **kwargs)


@pytest.fixture
def through_pte(tmp_path):
    def convert(exported, *partitioners):
        path = tmp_path / "a model.pte"
        path.write_bytes(
            exir.to_edge_transform_and_lower(exported, partitioner=list(partitioners)).to_executorch().buffer
        )
        return vkdelegate.load(path)

    return convert


@pytest.mark.parametrize("owner", ["ours", "theirs"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_image_model(name, owner, through_pte):
    model, inputs = models.make(name, 1)
    program = through_pte(export(model, *inputs), partitioner(owner))
    run = program.module()
    assert (program.report.partitions, program.report.fallbacks) == (1, [])
    assert_matches(run(*inputs), model(*inputs))
    assert run.stats.dispatches <= 60


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.table, self.mix, self.norm, self.out = (
            nn.Embedding(30, 16),
            nn.Linear(16, 48),
            nn.LayerNorm(16),
            nn.Linear(16, 5),
        )
        self.gain = nn.Parameter(R(16))

    def forward(self, tokens, *, scale):
        x = self.table(tokens)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.gain
        query, key, value = self.mix(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = self.norm(x + self.attend(query, key, value).transpose(1, 2).flatten(2))
        return {"logits": self.out(F.gelu(x)) * scale, "rest": (x.cumsum(1), x.argmax(2))}


@pytest.mark.parametrize("owner", ["ours", "theirs", None])
def test_transformer_block_with_containers(owner, through_pte):
    # ExecuTorch's Vulkan backend cannot serialize the infinity in decomposed attention.
    attend = (lambda q, k, v: (q @ k.mT).softmax(-1) @ v) if owner == "theirs" else F.scaled_dot_product_attention
    model, tokens, scale = Block(attend), torch.randint(0, 30, (2, 7)), R(5)
    program = through_pte(export(model, tokens, kwargs={"scale": scale}), *([partitioner(owner)] if owner else []))
    assert (program.report.delegated > 0, not program.report.fallbacks) == (owner is not None, owner == "ours")
    assert_matches(program.module()(tokens, scale=scale), model(tokens, scale=scale))


@pytest.mark.parametrize("owner", ["ours", "theirs"])
def test_fp16_and_a_dynamic_batch(owner, through_pte):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6(), nn.Flatten(), nn.Linear(72, 4))
    exported = export(model, R(3, 3, 5, 5), dynamic=({0: torch.export.Dim("batch", max=6)},))
    program = through_pte(exported, partitioner(owner, {"force_fp16": True}))
    assert (program.saved.record.precision, program.report.partitions) == ("fp16", 1)
    for x in (R(2, 3, 5, 5), R(6, 3, 5, 5)):
        assert_matches(program.module()(x), model(x), "fp16")


@pytest.mark.parametrize(
    "lists",
    [
        lambda: {"operator_blocklist": [exir.dialects._ops.ops.edge.aten.tanh.default]},
        lambda: {"operator_allowlist": [torch.ops.aten.linear.default]},
        lambda: {"nn_module_blocklist": ["Tanh"]},
        lambda: {"nn_module_allowlist": ["0", "2"]},
    ],
)
def test_allow_and_block_lists(lists, through_pte):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), R(3, 4)
    program = through_pte(export(model, x), partitioner("ours", **lists()))
    assert program.report.partitions == 2
    assert [(each.operator, each.reason) for each in program.report.fallbacks] == [
        ("aten.tanh.default", "the .pte file does not delegate it")
    ]
    assert_matches(program.module()(x), model(x))


def test_a_mutated_buffer(through_pte):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return self.total.add_(x.relu()) * 2

    run, eager, x = through_pte(export(Total(), R(3)), partitioner("ours")).module(), Total(), R(3).abs()
    assert run.report.partitions == 1
    for _ in range(3):
        assert_matches(run(x), eager(x))
    with pytest.raises(vkdelegate.Error, match="mutates a buffer"):
        through_pte(export(Total(), x), partitioner("theirs"))


def test_what_cannot_be_translated_is_named(through_pte, monkeypatch, tmp_path):
    from vkdelegate.executorch import vulkan_chain

    monkeypatch.delitem(vulkan_chain._FUSED, "conv_with_clamp")
    with pytest.raises(vkdelegate.Error, match=r"et_vk\.conv_with_clamp"):
        through_pte(export(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()), R(1, 4, 2, 2)), partitioner("theirs"))
    (tmp_path / "other.pte").write_bytes(b"not a program" * 9)
    with pytest.raises(vkdelegate.Error, match="as an ExecuTorch program"):
        vkdelegate.load(tmp_path / "other.pte")
