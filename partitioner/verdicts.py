"""Whether a node can be delegated: it can if its builder accepts it, on a graph with no device."""

from torch import fx

from vkdelegate.partitioner.blocklist import KEEP_ON_HOST
from vkdelegate.partitioner.records import Recorder
from vkdelegate.runtime.build import GraphBuilder
from vkdelegate.runtime.registry import get_op_fn
from vkdelegate.runtime.schema import Node, decode_symbols, node_inputs
from vkdelegate.shaders.errors import UnsupportedError


def judge(graph: fx.Graph, recorder: Recorder, precision: str) -> dict[fx.Node, Node]:
    """A record for each node that does work. A refused one has a reason."""
    symbols = decode_symbols(recorder.sizes.symbols)
    records = {node: recorder.record(node) for node in graph.nodes if not recorder.is_implied(node)}
    _drop_unused_scalars(records, recorder, graph)
    for node, record in records.items():
        record.reason = node.meta.get(KEEP_ON_HOST, "")
        if not record.reason:
            builder = GraphBuilder(precision, recorder.values, symbols)
            try:
                get_op_fn(record.operator)
                for value in dict.fromkeys(node_inputs(record)):
                    builder.add_input(value)
                builder.add_node(record)
            except UnsupportedError as refusal:
                record.reason = str(refusal)
    return records


def _drop_unused_scalars(records: dict[fx.Node, Node], recorder: Recorder, graph: fx.Graph) -> None:
    """Python arithmetic that only fed sizes and checks, which are formulas now."""
    used = {value for node in graph.output_node().all_input_nodes for value in recorder.results(node)}
    for node, record in reversed(list(records.items())):
        if record.operator.startswith("python.") and used.isdisjoint(record.results):
            del records[node]
        else:
            used.update(node_inputs(record))
