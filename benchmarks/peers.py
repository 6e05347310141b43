"""The same model on other runtimes, each as a call from CPU input to CPU output."""

import copy
from collections.abc import Callable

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
