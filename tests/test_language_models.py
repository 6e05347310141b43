"""Decoders with their cache on the device, and quantized weights."""

import generate
import pytest
import torch
import transformers as hf
from helpers import assert_matches, check, delegated, kernel_names, lower, operators
from torch import nn
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import vkdelegate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(1000, 8))

    def forward(self, positions, rows):
        self.rows[positions] = rows
        return self.rows[:4] + 1


def test_a_cache_is_written_in_place():
    inputs = torch.tensor([2]), torch.randn(1, 8)
    run, eager = delegated(Cache(), *inputs), Cache()
    for position in (2, 0):
        assert_matches(run(torch.tensor([position]), inputs[1]), eager(torch.tensor([position]), inputs[1]))
    assert kernel_names(run) == ["scatter", "map"]


def test_a_failed_call_asks_for_a_reset():
    run, row = delegated(Cache(), torch.tensor([2]), torch.randn(1, 8)), torch.randn(1, 8)
    with pytest.raises(vkdelegate.Error, match="shape"):
        run(torch.tensor([1, 2]), row)
    with pytest.raises(vkdelegate.Error, match="out of range"):
        run(torch.tensor([1000]), row)
    with pytest.raises(vkdelegate.Error, match=r"reset\(\)"):
        run(torch.tensor([1]), row)
    run.reset()
    assert_matches(run(torch.tensor([1]), row), Cache()(torch.tensor([1]), row))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_static_cache_wrapper_works_as_it_comes(precision):
    config = hf.LlamaConfig(
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=99,
    )
    model, tokens, length = (
        hf.LlamaForCausalLM(config).eval(),
        torch.randint(0, 99, (1, 300)),
        torch.export.Dim("length", max=399),
    )
    expected = model(tokens, use_cache=False).logits
    model.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static")
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=400)
    example = {"input_ids": tokens[:, :3].clone(), "cache_position": torch.arange(3)}
    run = delegated(
        wrapper, kwargs=example, dynamic={"input_ids": {1: length}, "cache_position": {0: length}}, precision=precision
    )
    for start, end in ((0, 5), (5, 6), (6, 8), (8, 298), (298, 299), (299, 300)):
        assert_matches(
            run(input_ids=tokens[:, start:end], cache_position=torch.arange(start, end)),
            expected[:, start:end],
            precision,
        )
    assert not any(buffer.any() for buffer in wrapper.buffers(recurse=False))


@pytest.fixture(scope="module")
def smol():
    tokenizer, model = (
        hf.AutoTokenizer.from_pretrained(SMOL),
        hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval(),
    )
    chat = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    greedy = model.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return model, prompt["input_ids"], greedy.tolist(), generate.export(model, 128)


@pytest.mark.slow
def test_smollm2_generates_what_transformers_does_and_quantizes_small(smol):
    model, prompt, greedy, exported = smol
    run, tokens, position, generated = vkdelegate.lower(exported, strict=True).module(), prompt, 0, []
    for _ in range(64):
        logits = run(tokens, torch.arange(position, position + tokens.shape[1]))
        position, tokens = position + tokens.shape[1], logits.argmax().view(1, 1)
        generated.append(tokens.item())
    assert generated == greedy
    assert (run.report.partitions, run.stats.submits) == (1, 1)
    assert run.stats.dispatches <= 8 * model.config.num_hidden_layers
    ((_, executable),) = run.session.executables
    assert (
        sum(array.nbytes for array in (*executable.last[0].inputs, *executable.last[0].outputs))
        == 16 + 4 * model.config.vocab_size
    )

    full_size = 4 * model.num_parameters()
    for mode, share in (("int8", 1 / 3), ("int4", 1 / 5)):
        run = vkdelegate.lower(exported, quantize=mode, strict=True).module()
        assert sum(buffer.size for buffer in run.session.executables[0][1].weights.buffers) < share * full_size
        assert greedy[0] in run(prompt, torch.arange(prompt.shape[1])).topk(3).indices


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.convolve, self.odd = nn.Embedding(50, 64), nn.Conv1d(64, 40, 3, padding=1), nn.Linear(40, 64)
        self.transposed = nn.Parameter(torch.randn(64, 64) / 8)

    def forward(self, tokens):
        hidden = self.odd(self.convolve(self.table(tokens).T).T.relu()) @ self.transposed
        return nn.functional.linear(hidden, self.table.weight)


@pytest.mark.parametrize(("mode", "loss"), [("int8", 0.02), ("int4", 0.2)])
@pytest.mark.parametrize("length", [1, 19])
def test_quantized_weights_are_unpacked_inside_the_kernels(mode, loss, length):
    model, tokens = Layers(), torch.randint(0, 50, (length,))
    program = lower(model, tokens, quantize=mode, strict=True)
    assert operators(program).count("dequantize") == 4
    run = program.module()
    result = run(tokens)
    assert 0 < (result - model(tokens)).norm() / result.norm() < loss
    assert len(kernel_names(run)) == 4

    # The same records, run by PyTorch, give the operator's plain definition.
    (partition,) = program.saved.record.steps
    program.saved.record.steps = partition.nodes
    assert_matches(result, program.module()(tokens))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("bits", "share"), [(8, 1 / 3), (4, 1 / 5)])
def test_torchao_weights_stay_small(bits, share):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 256))
    ao.quantize_(
        model,
        ao.Int8WeightOnlyConfig()
        if bits == 8
        else ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64), mapping_type=ao.MappingType.ASYMMETRIC),
    )
    for rows in (1, 9):
        run = check(model, torch.randn(rows, 256))
        assert run.stats.dispatches == 2
        assert sum(buffer.size for buffer in run.session.executables[0][1].weights.buffers) < share * 4 * 2 * 256 * 128
