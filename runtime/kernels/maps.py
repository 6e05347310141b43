"""Kernels for Maps and scatters: see map.slang."""

from collections.abc import Callable

from vkdelegate.runtime.graph.expr import Expr, below
from vkdelegate.runtime.graph.index import Shape, Size, ceil_divide, coordinate, product, typical, unflatten
from vkdelegate.runtime.graph.values import Scatter, bind
from vkdelegate.runtime.kernels.function import Function
from vkdelegate.runtime.kernels.kernel import Job, Kernel, KernelWriter, default_threads, vector_width

# A transposing Map goes by patches, so that neighbouring threads use whole memory sectors on both sides.
_PATCH_READ, _PATCH_WRITE = 8, 16


def _elementwise(job: Job, name: str, count: Size, write: Callable[[Function, Size, Expr], None]) -> Kernel:
    """A kernel that runs `write(function, position, mask)` for each position below `count`."""
    writer, threads, width = KernelWriter(job), default_threads(job.device), vector_width(count)
    groups = ceil_divide(count // width, threads)
    chunk = coordinate("chunk", groups * threads)
    with writer.function("void compute(int chunk)", width) as function:
        write(function, chunk * width + function.lane, below(chunk, count // width))
    return writer.finish(name, "map.slang", threads=threads, groups=groups, constants={})


def _transposed_axes(job: Job) -> tuple[int, int] | None:
    """The axes along which the Map reads and writes neighbours, if they differ and both are long enough."""
    fusion, shape = job.storages.fusion, job.form.shape
    strides = fusion.read_strides(job.form)
    written = next((axis for axis in reversed(fusion.order[job.form]) if shape[axis] != 1), None)
    if written is None or 1 not in strides or strides[written] < _PATCH_READ:
        return None
    return (
        (strides.index(1), written)
        if min(typical(shape[axis]) for axis in (strides.index(1), written)) >= _PATCH_WRITE
        else None
    )


def map_kernel(job: Job) -> Kernel:
    fusion, shape = job.storages.fusion, job.form.shape

    def write_at(function: Function, index: Shape, mask: Expr) -> None:
        job.write(function, index, [fusion.compute(job.form, index)], mask)

    if not (axes := _transposed_axes(job)):
        return _elementwise(
            job,
            "map",
            job.form.numel,
            lambda function, position, mask: write_at(function, fusion.index_at(job.form, position), mask),
        )
    (read, written), patches = axes, list(shape)
    patches[read], patches[written] = ceil_divide(shape[read], _PATCH_READ), ceil_divide(shape[written], _PATCH_WRITE)

    def write_patch(function: Function, position: Size, mask: Expr) -> None:
        *index, along_read, along_written = unflatten(position, [*patches, _PATCH_READ, _PATCH_WRITE])
        index[read], index[written] = (
            index[read] * _PATCH_READ + along_read,
            index[written] * _PATCH_WRITE + along_written,
        )
        write_at(function, tuple(index), mask & below(index[read], shape[read]) & below(index[written], shape[written]))

    return _elementwise(job, "map", product(patches) * _PATCH_READ * _PATCH_WRITE, write_patch)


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

    return _elementwise(job, "scatter", product(scatter.domain), write)
