"""Whole models from `transformers`, unmodified."""

import subprocess
import sys

import models
import pytest
import torch
import transformers as hf
from helpers import assert_matches, check, export

import vkdelegate

pytestmark = pytest.mark.slow


def picture(side=224):
    return {"pixel_values": torch.randn(1, 3, side, side)}


def text(length=24, padding=0, vocabulary=20000):
    mask = (torch.arange(length) < length - padding).long()[None]
    return {"input_ids": torch.randint(5, vocabulary, (1, length)), "attention_mask": mask}


def pretrained(kind, name):
    return lambda: getattr(hf, kind).from_pretrained(name)


# The model, its inputs, and the most dispatches that it may take in fp16.
HEADLINE = {
    "resnet50": (pretrained("ResNetForImageClassification", "microsoft/resnet-50"), picture, 60),
    "mobilenet_v2": (lambda: models.make("mobilenet_v2", 1)[0].model, picture, 58),
    "vit": (pretrained("ViTForImageClassification", "google/vit-base-patch16-224"), picture, 92),
    "bert": (pretrained("BertModel", "google-bert/bert-base-uncased"), lambda: text(128, padding=37), 92),
    "distilgpt2": (pretrained("GPT2LMHeadModel", "distilbert/distilgpt2"), lambda: text() | {"use_cache": False}, 50),
}
IN_A_NEW_PROCESS = """
import sys, torch, vkdelegate
folder = sys.argv[1]
inputs, results = torch.load(f"{folder}/inputs.pt"), {}
for precision in ("fp32", "fp16"):
    run = vkdelegate.load(f"{folder}/{precision}.vkd").module()
    results[precision] = run(**inputs), run.stats, run.report
torch.save(results, f"{folder}/results.pt")
"""


@pytest.mark.parametrize("name", HEADLINE)
def test_headline_model_runs_from_a_file_in_a_new_process(name, tmp_path):
    build, make_inputs, most_dispatches = HEADLINE[name]
    model, inputs = build().eval(), make_inputs()
    exported = export(model, kwargs=inputs)
    for precision in ("fp32", "fp16"):
        vkdelegate.lower(exported, precision=precision).save(tmp_path / f"{precision}.vkd")
    torch.save(inputs, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path], check=True)
    for precision, (result, stats, report) in torch.load(tmp_path / "results.pt", weights_only=False).items():
        assert (report.partitions, report.fallbacks, stats.submits) == (1, [], 1)
        assert stats.dispatches <= most_dispatches
        assert_matches(result, model(**inputs), precision)


def decoder_inputs(vocabulary):
    return {"decoder_input_ids": torch.randint(5, vocabulary, (1, 6)), "use_cache": False}


def small(kind, config, **options):
    return lambda: getattr(hf, kind)(getattr(hf, config)(**options))


def detr():
    """The checkpoint's backbone is from timm, which needs torchvision, so this takes `transformers`' own."""
    backbone = hf.ResNetBackbone.from_pretrained("microsoft/resnet-50", out_features=["stage4"])
    config = hf.DetrConfig(backbone_config=backbone.config, num_labels=91)
    model = hf.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, ignore_mismatched_sizes=True
    )
    (holder,) = (module for module in model.modules() if isinstance(module, hf.ResNetBackbone))
    assert not holder.load_state_dict(backbone.state_dict(), strict=False).missing_keys
    return model


LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
OTHERS = {
    "whisper": (
        pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny"),
        lambda: {"input_features": torch.randn(1, 80, 3000) * 0.3} | decoder_inputs(50000),
    ),
    "t5": (
        pretrained("T5ForConditionalGeneration", "google-t5/t5-small"),
        lambda: text(padding=3) | decoder_inputs(30000),
    ),
    "wav2vec2": (
        pretrained("Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h"),
        lambda: {"input_values": torch.randn(1, 8000)},
    ),
    "detr": (detr, lambda: picture(160)),
    "swin": (pretrained("SwinForImageClassification", "microsoft/swin-tiny-patch4-window7-224"), picture),
    "convnext": (
        small(
            "ConvNextForImageClassification",
            "ConvNextConfig",
            hidden_sizes=[16, 32, 48, 64],
            depths=[1, 1, 2, 1],
            layer_scale_init_value=0.5,
        ),
        lambda: picture(64),
    ),
    "clip": (
        small(
            "CLIPModel", "CLIPConfig", text_config=LAYERS, vision_config=LAYERS | {"image_size": 64, "patch_size": 16}
        ),
        lambda: text(padding=2) | picture(64),
    ),
    "llama": (
        small("LlamaForCausalLM", "LlamaConfig", num_key_value_heads=2, **LAYERS),
        lambda: text(padding=4) | {"use_cache": False},
    ),
    "bert with written-out attention": (
        small("BertModel", "BertConfig", attn_implementation="eager", **LAYERS),
        lambda: text(padding=4),
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_model_is_delegated_whole(name):
    build, make_inputs = OTHERS[name]
    check(build(), kwargs=make_inputs())


def test_t5_survives_fp16_where_its_activations_pass_the_range_of_half():
    model, tokenizer = (
        hf.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval(),
        hf.AutoTokenizer.from_pretrained("google-t5/t5-small"),
    )
    inputs = dict(tokenizer("translate English to German: The house is wonderful.", return_tensors="pt"))
    inputs |= {"decoder_input_ids": torch.tensor([[0, 644, 4598, 229]]), "use_cache": False}
    with torch.no_grad():
        for block in model.encoder.block:  # as large as in the bigger T5 models
            block.layer[-1].DenseReluDense.wo.weight *= 16
        assert model(**inputs, output_hidden_states=True).encoder_hidden_states[-2].abs().max() > 65504
    check(model, kwargs=inputs, precision="fp16")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_unet(precision):
    check(models.UNet((16, 32)), torch.randn(2, 4, 16, 16), torch.tensor([3.0, 870.0]), precision=precision)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_network(kind):
    check(kind(12, 20, num_layers=2, bidirectional=True, batch_first=True), torch.randn(3, 9, 12))
