"""Device time of each operator family at a small and a large size, with the bandwidth or FLOP rate that it reaches.

Bandwidth counts each input and output byte once. Inputs and outputs stay in device memory.
"""

import argparse
from collections.abc import Iterable, Sequence
from unittest import mock

import torch
import torch.nn.functional as F

import vkdelegate
from vkdelegate.runtime import overlap, recording

R = torch.randn
SIDES = (256, 4096)


def picks(count: int, *shape: int) -> torch.Tensor:
    return torch.randint(0, count, shape)


def image(n: int) -> torch.Tensor:
    return R(1, 64, n // 8, n // 8)


# Each has a function, and its inputs for a side of n.
FAMILIES = {
    "pointwise": (lambda x, y: F.gelu(x + y), lambda n: (R(n, n), R(n, n))),
    "cast": (lambda x: x.half(), lambda n: (R(n, n),)),
    "transpose": (lambda x: x.T.contiguous(), lambda n: (R(n, n),)),
    "cat and pad": (lambda x, y: F.pad(torch.cat([x, y], 1), (4, 4)), lambda n: (R(n, n), R(n, n))),
    "sum of rows": (lambda x: x.sum(1), lambda n: (R(n, n),)),
    "sum of columns": (lambda x: x.sum(0), lambda n: (R(n, n),)),
    "sum of all": (lambda x: x.sum(), lambda n: (R(n, n),)),
    "argmax": (lambda x: x.argmax(1), lambda n: (R(n, n),)),
    "softmax": (lambda x: x.softmax(1), lambda n: (R(n, n),)),
    "layer norm": (lambda x: F.layer_norm(x, x.shape[1:]), lambda n: (R(n, n),)),
    "group norm": (lambda x: F.group_norm(x, 8), lambda n: (image(n),)),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), lambda n: (image(n),)),
    "bilinear upsampling": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), lambda n: (image(n // 2),)),
    "antialiased resizing": (
        lambda x: F.interpolate(x, scale_factor=0.3, mode="bicubic", antialias=True),
        lambda n: (image(n),),
    ),
    "grid sampling": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        lambda n: (image(n), torch.rand(1, n // 8, n // 8, 2) * 2 - 1),
    ),
    "embedding": (F.embedding, lambda n: (picks(n, n), R(n, n))),
    "gather": (lambda x, at: x.gather(1, at), lambda n: (R(n, n), picks(n, n, n))),
    "index_add": (lambda x, at, rows: x.index_add(0, at, rows), lambda n: (R(n, n), picks(n, n), R(n, n))),
    "scatter": (lambda x, at, values: x.scatter(1, at, values), lambda n: (R(n, n), picks(n, n, 64), R(n, 64))),
    "cumsum": (lambda x: x.cumsum(1), lambda n: (R(n, n),)),
    "cumsum of all": (lambda x: x.flatten().cumsum(0), lambda n: (torch.rand(n, n),)),
    "sort": (lambda x: x.sort()[0], lambda n: (R(n // 4, n),)),
    "topk": (lambda x: x.flatten().topk(40)[0], lambda n: (R(n // 4, n),)),
    "depthwise convolution": (lambda x, w: F.conv2d(x, w, padding=1, groups=64), lambda n: (image(n), R(64, 1, 3, 3))),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), lambda n: (image(n), R(64, 64, 3, 3))),
    "matrix-vector product": (F.linear, lambda n: (R(1, n), R(n, n))),
    "matrix product": (F.linear, lambda n: (R(n, n), R(n, n))),
    "attention": (F.scaled_dot_product_attention, lambda n: tuple(R(1, 8, n, 64) for _ in range(3))),
}
BOUND_BY_ARITHMETIC = ("convolution", "matrix product", "attention")


class Call(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.function = FAMILIES[name][0]

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


def measure(name: str, side: int, device: str | None) -> str:
    model, inputs = Call(name), FAMILIES[name][1](side)
    run = vkdelegate.lower(torch.export.export(model, inputs), strict=True).module(device)
    result, expected = run(*inputs), model(*inputs)
    torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())
    profile = vkdelegate.profile(run, inputs)
    if name in BOUND_BY_ARITHMETIC:
        rate = f"{sum(entry.flops for entry in profile.dispatches) / profile.seconds / 1e12:.3g} TFLOP/s"
    else:
        rate = f"{sum(tensor.nbytes for tensor in (*inputs, result)) / profile.seconds / 1e9:,.0f} GB/s"
    return f"{profile.seconds * 1e6:,.1f} µs, {rate}"


# Direct outputs would time the bus, and slices would time smaller kernels.
@mock.patch.object(recording, "DIRECT_OUTPUT_BYTES", 0)
@mock.patch.object(overlap, "best_counts", lambda *_: [])
def print_table(families: Iterable[str], sides: Sequence[int], device: str | None) -> bool:
    """A wrong result raises."""
    print("\n| Family (fp32) | " + " | ".join(f"n = {side}" for side in sides) + " |\n|---|" + "---|" * len(sides))
    for name in families:
        print(f"| {name} | " + " | ".join(measure(name, side, device) for side in sides) + " |", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", type=int, default=SIDES)
    parser.add_argument("--families", nargs="+", default=list(FAMILIES), choices=FAMILIES)
    parser.add_argument("--device", help="part of the Vulkan device's name")
    options = parser.parse_args()
    print_table(options.families, options.sides, options.device)


if __name__ == "__main__":
    main()
