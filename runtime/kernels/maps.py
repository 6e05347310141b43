"""Kernels for Maps and scatters: see map.slang."""

from collections.abc import Callable

from vkdelegate.runtime.graph.expr import Expr, below
from vkdelegate.runtime.graph.index import Size, ceil_divide, coordinate, product, unflatten
from vkdelegate.runtime.graph.values import Scatter, bind
from vkdelegate.runtime.kernels.function import Function
from vkdelegate.runtime.kernels.kernel import Job, Kernel, KernelWriter, default_threads, vector_width


def elementwise(job: Job, name: str, count: Size, write: Callable[[Function, Size, Expr], None]) -> Kernel:
    """A kernel that runs `write(function, position, mask)` for each position below `count`."""
    writer, threads, width = KernelWriter(job), default_threads(job.device), vector_width(count)
    groups = ceil_divide(count // width, threads)
    chunk = coordinate("chunk", groups * threads)
    with writer.function("void compute(int chunk)", width) as function:
        write(function, chunk * width + function.lane, below(chunk, count // width))
    return writer.finish(name, "map.slang", threads=threads, groups=groups, constants={})


def map_kernel(job: Job) -> Kernel:
    fusion = job.storages.fusion

    def write(function: Function, position: Size, mask: Expr) -> None:
        index = fusion.index_at(job.form, position)
        job.write(function, index, [fusion.compute(job.form, index)], mask)

    return elementwise(job, "map", job.form.numel, write)


def scatter_kernel(job: Job) -> Kernel:
    scatter, storages = job.form, job.storages
    assert isinstance(scatter, Scatter)

    def write(function: Function, position: Size, mask: Expr) -> None:
        bound = bind(scatter.domain, unflatten(position, scatter.domain))
        target, update, condition = (
            storages.loads(storages.fusion.inline(body, bound))
            for body in (scatter.base.unchecked(scatter.target), scatter.update, scatter.condition)
        )
        function.store(target.detail, target.indices[0], update, mask & condition)

    return elementwise(job, "scatter", product(scatter.domain), write)
