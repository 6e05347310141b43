"""Two torch.library operators of your own on the device: one as a Slang function, and one as a whole Slang kernel."""

import torch

import vkdelegate
from vkdelegate.runtime.graph.expr import SlangFunction, call


@torch.library.custom_op("example::snake", mutates_args=())
def snake(x: torch.Tensor, frequency: float) -> torch.Tensor:
    return x + torch.sin(frequency * x) ** 2 / frequency


@torch.library.custom_op("example::row_range", mutates_args=())
def row_range(x: torch.Tensor) -> torch.Tensor:
    return x.amax(1) - x.amin(1)


snake.register_fake(lambda x, frequency: torch.empty_like(x))
row_range.register_fake(lambda x: x.new_empty(x.shape[0]))

SNAKE = SlangFunction("snake", "float snake(float x, float f) { return x + sine(f * x) * sine(f * x) / f; }")
ROW_RANGE = """
// One workgroup a row.
void run(int group, int thread) {
    float low = infinity(), high = -infinity();
    for (int column = thread; column < size0(); column += THREADS) {
        float value = input0(group * size0() + column);
        low = minimum(low, value);
        high = maximum(high, value);
    }
    for (int distance = 1; distance < THREADS; distance *= 2) {
        low = minimum(low, exchange(low, thread, distance));
        high = maximum(high, exchange(high, thread, distance));
    }
    if (thread == 0)
        output(group, high - low);
}
"""


@vkdelegate.register_op(torch.ops.example.snake.default)
def build_snake(graph, args):
    # A Map fuses with its neighbours, so this costs no dispatch of its own.
    return graph.map(args.x.shape, lambda i: call(SNAKE, args.x[i].to("float32"), args.frequency).to(args.result.dtype))


@vkdelegate.register_op(torch.ops.example.row_range.default)
def build_row_range(graph, args):
    if args.x.dtype != "float32":
        raise vkdelegate.UnsupportedError("the kernel is for float32")
    rows, length = args.x.shape
    return graph.kernel(ROW_RANGE, [args.x], (rows,), "float32", groups=rows, sizes=[length])


class Model(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return row_range(snake(x, 2.0))


x = torch.randn(5, 300)
run = vkdelegate.lower(torch.export.export(Model(), (x,)), strict=True).module()
torch.testing.assert_close(run(x), Model()(x))
print(run.report, f"{run.stats.dispatches} dispatch", sep="\n")
