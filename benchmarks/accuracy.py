"""What each precision and quantization costs a language model, against eager float32, on Python's reference text."""

import argparse
from pydoc_data.topics import topics

import torch
import transformers as hf

import vkdelegate

MODES = {
    "fp32": {},
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "fp16", "quantize": "int8"},
    "int4": {"precision": "fp16", "quantize": "int4"},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options = parser.parse_args()

torch.set_grad_enabled(False)
tokenizer = hf.AutoTokenizer.from_pretrained(options.model)
model = hf.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
passages = [
    tokenizer(topics[name], return_tensors="pt")["input_ids"][:, :256]
    for name in ("objects", "naming", "exceptions", "import")
]
targets = torch.cat([tokens[0, 1:] for tokens in passages])
exported = torch.export.export(model, (passages[0].clone(),), {"use_cache": False})


def predictions(call: torch.nn.Module) -> torch.Tensor:
    return torch.cat([call(tokens, use_cache=False).logits[0, :-1].log_softmax(1) for tokens in passages])


eager = predictions(model)
print("| Mode | Weights, MB | Perplexity | Same top token | KL divergence |\n|---|---|---|---|---|")
print(f"| eager | | {torch.nn.functional.nll_loss(eager, targets).exp():.2f} | | |")
for mode, lowering in MODES.items():
    run = vkdelegate.lower(exported, strict=True, **lowering).module()
    weights, ours = run.stats.device_bytes, predictions(run)
    perplexity, agreement = (
        torch.nn.functional.nll_loss(ours, targets).exp(),
        (ours.argmax(1) == eager.argmax(1)).float().mean(),
    )
    divergence = (eager.exp() * (eager - ours)).sum(1).mean()
    print(f"| {mode} | {weights / 1e6:.0f} | {perplexity:.2f} | {agreement:.1%} | {divergence.abs():.4f} |", flush=True)
