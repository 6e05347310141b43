"""Streams a chat answer from a small language model. One program does the prompt and every later token."""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, TextStreamer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import vkdelegate


class NextToken(torch.nn.Module):
    """Returns only the last position's logits, so that the others are neither computed nor copied."""

    def __init__(self, model: torch.nn.Module, context: int) -> None:
        super().__init__()
        model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
        self.cached = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=context, device="cpu")

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.cached(input_ids=tokens, cache_position=positions)[0, -1]


def export(model: torch.nn.Module, context: int) -> torch.export.ExportedProgram:
    length = torch.export.Dim("length", max=context - 1)
    example = (torch.zeros(1, 8, dtype=torch.int64), torch.arange(8))
    return torch.export.export(NextToken(model, context), example, dynamic_shapes=({1: length}, {0: length}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--precision", default="fp16", choices=["fp32", "fp16"])
    parser.add_argument("--quantize", choices=["int8", "int4"])
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": options.prompt}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)[
        "input_ids"
    ]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    exported = export(model, tokens.shape[1] + options.tokens + 8)
    run = vkdelegate.lower(exported, precision=options.precision, quantize=options.quantize).module()

    streamer, position, count, start = TextStreamer(tokenizer, skip_special_tokens=True), 0, 0, time.perf_counter()
    while count < options.tokens and (not count or tokens.item() != tokenizer.eos_token_id):
        positions = torch.arange(position, position + tokens.shape[1])
        tokens = run(tokens, positions).argmax().view(1, 1)
        position, count = position + len(positions), count + 1
        streamer.put(tokens)
    streamer.end()
    print(f"{count / (time.perf_counter() - start):.1f} tokens a second on {run.device_name}", file=sys.stderr)


if __name__ == "__main__":
    main()
