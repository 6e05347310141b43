"""Classifies a picture with a pretrained model on Vulkan."""

import argparse
import statistics
import timeit

import numpy as np
import skimage.data
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import vkdelegate

# The statistics that ImageNet models are trained with.
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", nargs="?", help="the default is scikit-image's cat, by Stefan van der Walt (CC0)")
parser.add_argument("--precision", default="fp32", choices=["fp32", "fp16"])
options = parser.parse_args()

try:
    picture = (
        ImageOps.exif_transpose(Image.open(options.picture))
        if options.picture
        else Image.fromarray(skimage.data.chelsea())
    )
except OSError as error:
    parser.error(f"cannot read the picture: {error}")
square = ImageOps.fit(picture.convert("RGB"), (224, 224), bleed=0.06)
pixels = torch.from_numpy((np.float32(square) / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None]

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
program = vkdelegate.lower(torch.export.export(model, (pixels,)), precision=options.precision)
run = program.module()

confidence, label = run(pixels).logits[0].softmax(0).max(0)
seconds = statistics.median(timeit.repeat(lambda: run(pixels), number=1, repeat=7))
print(f"{model.config.id2label[label.item()]} ({confidence:.0%})")
print(program.report)
print(f"{seconds * 1e3:.2f} ms a call on {run.device_name}")
