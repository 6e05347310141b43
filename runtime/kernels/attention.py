"""The kernel for attention: see attention.slang."""

import itertools
import math
from dataclasses import dataclass

from vkdelegate.runtime.device.capabilities import Capabilities
from vkdelegate.runtime.graph.expr import constant, guard, in_range, slot
from vkdelegate.runtime.graph.index import ceil_divide, coordinate, unflatten
from vkdelegate.runtime.graph.values import Attention
from vkdelegate.runtime.kernels.contractions import fragment_constants, read_operand
from vkdelegate.runtime.kernels.function import literal
from vkdelegate.runtime.kernels.kernel import Job, Kernel, KernelWriter
from vkdelegate.runtime.kernels.tiles import CHUNK_BYTES, chunk_elements, joined, resident_groups


@dataclass(frozen=True)
class AttentionProblem:
    heads: int
    queries: int
    keys: int
    features: int
    value_features: int
    cooperative: bool


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int
    threads: int
    row_threads: int

    def __str__(self) -> str:
        return f"{self.queries}x{self.keys} t{self.threads}/{self.row_threads}"

    def padded_features(self, problem: AttentionProblem) -> tuple[int, int]:
        step = max(16, 4 * self.row_threads)
        return -(-problem.features // 16) * 16, -(-problem.value_features // step) * step

    def shared_bytes(self, problem: AttentionProblem) -> int:
        features, value_features = self.padded_features(problem)
        key_line, value_line = (
            (count // chunk_elements(problem.cooperative) + 1) * CHUNK_BYTES for count in (features, value_features)
        )
        weights = (
            4 * (max(self.keys, value_features) + 8) + 2 * (self.keys + 8)
            if problem.cooperative
            else 4 * (self.keys + 4)
        )
        return self.queries * (key_line + weights) + self.keys * max(key_line, value_line) + 4 * self.threads + 16


def attention_candidates(problem: AttentionProblem, device: Capabilities) -> list[AttentionTile]:
    found = []
    for queries, keys, threads, row_threads in itertools.product(
        (8, 16, 32, 64), (16, 32, 64, 128), (64, 128, 256, 512), (4, 8, 16)
    ):
        tile = AttentionTile(queries, keys, threads, row_threads)
        features, value_features = tile.padded_features(problem)
        if (
            device.subgroup_size <= threads <= device.max_threads
            and queries * row_threads % threads == 0
            and (queries >= 16 or not problem.cooperative)
            and queries * (keys + value_features) <= 64 * threads
            and keys * (features + value_features) <= 16 * threads * chunk_elements(problem.cooperative)
            and tile.shared_bytes(problem) <= device.shared_bytes
        ):
            found.append(tile)
    return found


@dataclass(frozen=True)
class AttentionCosts:
    """Microseconds, as in tiles.Costs."""

    product: float  # a million multiply-adds
    load: float  # a million elements of keys and values
    shared_read: float  # a million reads by a thread
    softmax: float  # a thousand threads through one query's step
    score: float  # a thousand scores
    step_wait: float
    launch: float
    busy_threads: float
    base_registers: float
    shared_per_unit: float
    overlap: float


ATTENTION_COSTS = {
    True: AttentionCosts(
        product=1.4,
        load=3.89,
        shared_read=0.0777,
        softmax=0.0724,
        score=0.131,
        step_wait=0.624,
        launch=2.75,
        busy_threads=172.0,
        base_registers=39.9,
        shared_per_unit=0.698,
        overlap=17.3,
    ),
    False: AttentionCosts(
        product=0.895,
        load=13.6,
        shared_read=4.95,
        softmax=0.00586,
        score=0.0532,
        step_wait=0.0268,
        launch=4.43,
        busy_threads=205.0,
        base_registers=172.0,
        shared_per_unit=3.0,
        overlap=0.692,
    ),
}


def estimate_attention(
    problem: AttentionProblem, tile: AttentionTile, device: Capabilities, costs: AttentionCosts | None = None
) -> float:
    """Microseconds."""
    costs, (key_features, value_features) = costs or ATTENTION_COSTS[problem.cooperative], tile.padded_features(problem)
    elements, queries = tile.keys * (key_features + value_features), tile.queries * tile.row_threads / tile.threads
    per_unit = math.ceil(problem.heads * math.ceil(problem.queries / tile.queries) / device.compute_units)
    steps = math.ceil(problem.keys / tile.keys)
    reads = (
        tile.queries * (key_features * tile.row_threads + tile.keys * tile.row_threads)
        + elements * tile.threads / tile.row_threads
    )
    work = (costs.product * elements * tile.queries + costs.load * elements + costs.shared_read * reads) / 1e6
    work += (costs.softmax * queries * tile.threads + costs.score * tile.queries * tile.keys) / 1e3
    registers = (
        costs.base_registers
        + (tile.queries * (2 * tile.keys + value_features) + 4 * elements / chunk_elements(problem.cooperative))
        / tile.threads
    )
    resident = resident_groups(tile.threads, registers, tile.shared_bytes(problem) / costs.shared_per_unit, device)
    wait = max(1.0, per_unit / resident) * (
        (steps + 1) * costs.step_wait + steps * work * max(1.0, costs.busy_threads / tile.threads)
    )
    return costs.launch + joined(per_unit * steps * work, wait, costs.overlap, registers)


def attention_kernel(job: Job, problem: AttentionProblem, tile: AttentionTile) -> Kernel:
    attention, writer, cooperative = job.form, KernelWriter(job), problem.cooperative
    assert isinstance(attention, Attention)
    (batches, heads, queries, _), keys = attention.shape, attention.key.shape[2]
    width, (features, value_features) = chunk_elements(cooperative), tile.padded_features(problem)
    query_tiles, steps = ceil_divide(queries, tile.queries), ceil_divide(keys, tile.keys)
    groups = batches * heads * query_tiles

    tile_head, tile_query = unflatten(coordinate("group", groups), (batches * heads, query_tiles))
    writer.integer("tileHead(int group)", tile_head)
    writer.integer("tileQuery(int group)", tile_query * tile.queries)
    writer.integer("stepCount()", steps)
    head = unflatten(coordinate("head", batches * heads), (batches, heads))
    for name, operand, lines, count in (
        ("Query", attention.query, query_tiles * tile.queries, features),
        ("Key", attention.key, steps * tile.keys, features),
        ("Value", attention.value, steps * tile.keys, value_features),
    ):
        with writer.function(f"uint4 load{name}(int head, int line, int chunk)", width) as function:
            index = (*head, coordinate("line", lines), coordinate("chunk", count // width) * width + function.lane)
            function.after(
                f"return {function.chunk(read_operand(job, operand, index), 'float16' if cooperative else 'float32')};"
            )
    query, key = coordinate("query", query_tiles * tile.queries), coordinate("key", steps * tile.keys)
    with writer.function("float bias(int head, int query, int key)") as function:
        bias = job.read(attention.bias, (*head, query, key)) if attention.bias else constant(0, "float32")
        function.after(f"return {function.value(guard(in_range((query, key), (queries, keys)), bias, -math.inf))};")
    with writer.function("void write(int head, int query, int quad, float4 sums)", 4) as function:
        index = (*head, query, coordinate("quad", value_features // 4) * 4 + function.lane)
        job.write(function, index, [slot("sums[lane]", "float32")], in_range(index[2:], attention.shape[2:]))

    constants: dict[str, int | str] = {
        **fragment_constants(job, cooperative),
        "TILE_QUERIES": tile.queries,
        "TILE_KEYS": tile.keys,
        "ROW_THREADS": tile.row_threads,
        "KEY_CHUNKS": features // width,
        "VALUE_CHUNKS": value_features // width,
        "VALUE_FEATURES": value_features,
        "SCALE": literal(attention.scale, "float32"),
        "SKIPS_MASKED": "true" if attention.bias and steps not in (1, 2) else "false",
    }
    return writer.finish(
        f"{'attention_cooperative' if cooperative else 'attention'} {queries}x{keys}x{problem.features} [{tile}]",
        "attention.slang",
        threads=tile.threads,
        groups=groups,
        constants=constants,
        uses_subgroups=True,
        flops=2 * batches * heads * queries * keys * (problem.features + problem.value_features),
    )
