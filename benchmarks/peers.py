"""The same model on other runtimes, each as a call from CPU input to CPU output."""

import contextlib
import copy
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

Call = Callable[[], torch.Tensor]


def cuda_calls(model: nn.Module, inputs: tuple[torch.Tensor, ...], precision: str) -> dict[str, Call]:
    """Eager, and replay of a captured CUDA graph. TF32 is off, so fp32 is true fp32."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    dtype = torch.float16 if precision == "fp16" else torch.float32
    model = copy.deepcopy(model).to("cuda", dtype)

    def forward(tensors: list[torch.Tensor]) -> torch.Tensor:
        return model(*(tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors)).float()

    def eager() -> torch.Tensor:
        return forward([tensor.cuda() for tensor in inputs]).cpu()

    eager()
    graph, captured_inputs = torch.cuda.CUDAGraph(), [tensor.cuda() for tensor in inputs]
    try:
        with torch.cuda.graph(graph):
            captured_output = forward(captured_inputs)
    except RuntimeError:  # the model copies from the host as it runs
        return {"cuda_eager": eager}

    def replay() -> torch.Tensor:
        for target, source in zip(captured_inputs, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return captured_output.cpu()

    return {"cuda_eager": eager, "cuda_graph": replay}


def ncnn_call(model: nn.Module, inputs: tuple[torch.Tensor, ...], precision: str, folder: Path) -> Call:
    """ncnn on its first Vulkan device, converted with pnnx. It has no batch axis, and needs attention written out."""
    import ncnn
    import pnnx

    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")
        if hasattr(module, "_create_attention_masks"):
            module._create_attention_masks = lambda **_: (None, None)
    with contextlib.chdir(folder):
        torch.jit.trace(model, inputs).save("peer.pt")
        shapes = ",".join(
            f"{list(tensor.shape)}{'f32' if tensor.is_floating_point() else 'i64'}".replace(" ", "")
            for tensor in inputs
        )
        subprocess.run([pnnx.EXEC_PATH, "peer.pt", f"inputshape={shapes}", "fp16=0"], check=True, capture_output=True)
        network = ncnn.Net()
        network.opt.use_vulkan_compute = True
        network.opt.use_fp16_packed = network.opt.use_fp16_storage = network.opt.use_fp16_arithmetic = (
            precision == "fp16"
        )
        if network.load_param("peer.ncnn.param") or network.load_model("peer.ncnn.bin"):
            raise RuntimeError("ncnn cannot load the converted model")
    arrays = [(tensor if tensor.is_floating_point() else tensor.int())[0].numpy() for tensor in inputs]

    def call() -> torch.Tensor:
        with network.create_extractor() as extractor:
            for number, array in enumerate(arrays):
                extractor.input(f"in{number}", ncnn.Mat(array).clone())
            return torch.tensor(extractor.extract("out0")[1].numpy())[None]

    return call
