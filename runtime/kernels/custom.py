"""Wraps a user's own kernel. It reaches tensors by row-major position, through functions that check the bounds."""

import functools

from vkdelegate.runtime.graph.compute_graph import require
from vkdelegate.runtime.graph.dtypes import math_dtype
from vkdelegate.runtime.graph.expr import guard, slot
from vkdelegate.runtime.graph.index import coordinate, maximum, unflatten
from vkdelegate.runtime.graph.values import Custom
from vkdelegate.runtime.kernels.function import slang_type
from vkdelegate.runtime.kernels.kernel import Job, Kernel, KernelWriter


def custom_kernel(job: Job) -> Kernel:
    custom, writer = job.form, KernelWriter(job)
    assert isinstance(custom, Custom)
    threads = custom.threads
    fits = job.device.subgroup_size <= threads <= job.device.max_threads and threads.bit_count() == 1
    require(fits, f"a workgroup of {threads} threads does not suit {job.device.name}")
    position = coordinate(
        "position", 1 + functools.reduce(maximum, [value.numel for value in (custom, *custom.inputs)])
    )
    for number, size in enumerate(custom.sizes):
        writer.integer(f"size{number}()", size)
    for number, value in enumerate(custom.inputs):
        with writer.function(f"{slang_type(value.dtype)} input{number}(int position)") as function:
            inside = slot(f"(uint(position) < uint({function.index(value.numel)}))", "bool")
            function.after(
                f"return {function.value(guard(inside, job.read(value, unflatten(position, value.shape)), 0))};"
            )
    with writer.function(f"void output(int position, {slang_type(custom.dtype)} value)") as function:
        inside = slot(f"(uint(position) < uint({function.index(custom.numel)}))", "bool")
        result = slot("value", math_dtype(custom.dtype)).to(custom.dtype)
        job.write(function, unflatten(position, custom.shape), [result], inside)
    writer.define('#include "exchange.slang"')
    writer.define(custom.source)
    return writer.finish("custom", "", threads=threads, groups=custom.groups, constants={}, uses_subgroups=True)
