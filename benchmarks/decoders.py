"""Times language models: a prefill of 512 tokens, 128 decoded tokens, and BERT at changing lengths.

python benchmarks/decoders.py --models smollm2_135m llama_3.2_1b dynamic_bert
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import models
import torch
import transformers as hf
from timing import TOLERANCE, compile_candidates, milliseconds, relative_error

import vkdelegate

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import generate

PREFILL, DECODE, CACHE = 512, 128, 1024
FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
ARCHITECTURES = {"smollm2_135m": (576, 1536, 30, 9, 3, 49152), "llama_3.2_1b": (2048, 8192, 16, 32, 8, 128256)}


def random_llama(name: str) -> torch.nn.Module:
    config = hf.LlamaConfig(**dict(zip(FIELDS, ARCHITECTURES[name], strict=True)), tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config).eval().requires_grad_(False)


def prepare(folder: Path, name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = random_llama(name)
    tokens = torch.randint(0, model.config.vocab_size, (1, PREFILL + DECODE))
    torch.save((tokens, model(tokens, use_cache=False, logits_to_keep=1).logits[0, -1]), folder / f"{name}.pt")
    exported = generate.export(model, CACHE)
    for weights in options.weights:
        program = vkdelegate.lower(
            exported, precision="fp16", quantize=None if weights == "fp16" else weights, strict=True
        )
        program.save(folder / f"{name}-{weights}.vkd")
        run = program.module(options.device)  # fills the disk cache
        for length in (PREFILL, 1) if options.tune else ():
            compile_candidates(run, options.tries, dict.fromkeys(program.saved.record.symbols, length))


def measure(folder: Path, name: str, options: argparse.Namespace) -> bool:
    (tokens, expected), positions, is_right = torch.load(folder / f"{name}.pt"), torch.arange(PREFILL + DECODE), True
    prompt = (tokens[:, :PREFILL], positions[:PREFILL])
    steps = [(tokens[:, at : at + 1], positions[at : at + 1]) for at in range(PREFILL, PREFILL + DECODE)]
    for weights in options.weights:
        program = vkdelegate.load(folder / f"{name}-{weights}.vkd")
        for inputs in (prompt, steps[DECODE // 2]) if options.tune else ():
            vkdelegate.tune(program.module(options.device), inputs, tries=options.tries)
        run = program.module(options.device)
        prefill = milliseconds(lambda: run(*prompt))  # noqa: B023
        decode = milliseconds(lambda: [run(*step) for step in steps])  # noqa: B023
        error, stats = relative_error(run(*steps[-1]), expected), run.stats
        is_right &= weights != "fp16" or error <= TOLERANCE["fp16"]
        print(
            f"\n{name}, {weights} weights, on {run.device_name}: "
            f"prefill {PREFILL / prefill * 1e3:,.0f} and decode {DECODE / decode * 1e3:,.0f} tokens a second; "
            f"error {error:.2g}, {stats.dispatches} dispatches a token, {stats.device_bytes / 1e6:,.0f} MB"
        )
        for inputs in (prompt, steps[-1]):
            print(vkdelegate.profile(run, inputs).table(rows=options.kernels), flush=True)
    return is_right


def time_dynamic_bert(device: str | None) -> bool:
    model, _ = models.make("bert_base", 1)
    sizes = {0: torch.export.Dim("batch", max=64), 1: torch.export.Dim("length", max=512)}
    exported = torch.export.export(model, models.tokens(128)(2), dynamic_shapes=((sizes,),))
    run, errors = vkdelegate.lower(exported, precision="fp16", strict=True).module(device), []
    print(f"\ndynamic_bert, fp16, on {run.device_name}")
    for batch, length in ((8, 512), (1, 128), (1, 16), (3, 77), (32, 128)):
        inputs = models.tokens(length)(batch)
        errors.append(relative_error(run(*inputs)[:1], model(inputs[0][:1])))
        print(f"  {batch} x {length}: {milliseconds(lambda: run(*inputs)):.3f} ms, error {errors[-1]:.2g}")  # noqa: B023
    extra = []
    for length in range(20, 40):
        inputs, times = models.tokens(length)(1), [time.perf_counter()]
        for _ in range(2):
            run(*inputs)
            times.append(time.perf_counter())
        extra.append(2 * times[1] - times[0] - times[2])
    print(f"  a new shape's first call takes {statistics.median(extra) * 1e3:.2f} ms more than its second")
    return max(errors) <= TOLERANCE["fp16"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*ARCHITECTURES, "dynamic_bert"]
    parser.add_argument("--models", nargs="+", default=names, choices=names)
    parser.add_argument("--weights", nargs="+", default=["fp16"], choices=["fp16", "int8", "int4"])
    parser.add_argument("--kernels", type=int, default=8, help="rows of each profile")
    parser.add_argument("--device", help="part of the Vulkan device's name")
    parser.add_argument("--tune", action="store_true", help="time candidate tiles first")
    parser.add_argument("--tries", type=int, default=8, help="tiles to time for each shape, when tuning")
    options, results = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in options.models:
            if name in ARCHITECTURES:
                prepare(Path(scratch), name, options)
                results.append(measure(Path(scratch), name, options))
            else:
                results.append(time_dynamic_bert(options.device))
    if not all(results):
        sys.exit("A result was wrong.")


if __name__ == "__main__":
    main()
