import torch
from torch.utils import _pytree as pytree

import vkdelegate

# As a share of the largest expected value.
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2}
_DTYPE_TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def as_module(model):
    return (model if isinstance(model, torch.nn.Module) else Function(model)).eval()


def export(model, *args, kwargs=None, dynamic=None):
    module = as_module(model)
    wrapped = dynamic is not None and isinstance(module, Function)
    return torch.export.export(module, args, kwargs, dynamic_shapes=(dynamic,) if wrapped else dynamic)


def lower(model, *args, kwargs=None, dynamic=None, **options):
    return vkdelegate.lower(export(model, *args, kwargs=kwargs, dynamic=dynamic), **options)


def assert_matches(actual, expected, precision="fp32"):
    (actual, actual_tree), (expected, expected_tree) = pytree.tree_flatten(actual), pytree.tree_flatten(expected)
    assert actual_tree == expected_tree
    for got, wanted in zip(actual, expected, strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
        elif wanted.is_floating_point() and wanted.numel():
            largest = wanted.detach().nan_to_num(0, 0, 0).abs().max().item()
            tolerance = max(TOLERANCE[precision], _DTYPE_TOLERANCE.get(wanted.dtype, 0))
            torch.testing.assert_close(got, wanted.detach(), rtol=0, atol=tolerance * largest, equal_nan=True)
        else:
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def delegated(model, *args, kwargs=None, dynamic=None, precision="fp32", **options):
    """The model as a module that runs wholly on the device, in one partition."""
    program = lower(model, *args, kwargs=kwargs, dynamic=dynamic, precision=precision, strict=True, **options)
    run = program.module()
    assert (run.report.partitions, run.report.fallbacks) == (1, [])
    return run


def check(model, *args, kwargs=None, precision="fp32", **options):
    """Assert that the model is delegated whole and matches eager."""
    run = delegated(model, *args, kwargs=kwargs, precision=precision, **options)
    with torch.no_grad():
        assert_matches(run(*args, **kwargs or {}), as_module(model)(*args, **kwargs or {}), precision)
    return run


def kernel_names(run):
    """Of the last call, in order."""
    recordings = (recording for _, executable in run.session.executables for recording in executable.last)
    levels = (level for recording in recordings for level in recording.plan.levels)
    return [dispatch.kernel.name for level in levels for dispatch in level]


def operators(program):
    nodes = (node for step in program.saved.record.steps for node in getattr(step, "nodes", [step]))
    return [node.operator.split(".")[1] for node in nodes]
