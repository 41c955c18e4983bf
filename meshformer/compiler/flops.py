"""Counts the FLOPs of the matrix products in a traced TensorFlow graph."""

import json
import math
import re
from typing import Any

from meshformer.compat import inner_graph, tf, trip_count
from meshformer.program.grouped_product import GroupedProduct

_TRANSPOSES_FIRST = {"MatMul": "transpose_a", "BatchMatMulV2": "adj_x", "BatchMatMulV3": "adj_x"}


def elements(x: tf.Tensor) -> int:
    return x.shape.num_elements() or 0


def custom_call_settings(op: tf.Operation) -> dict[str, Any]:
    """The settings of one of our custom calls, or an empty dict for any other op."""
    if op.type != "XlaCustomCallV2":
        return {}
    return json.loads(bytes.fromhex(op.get_attr("backend_config").decode()))


def flops_of(op: tf.Operation) -> int:
    """The FLOPs of an op's matrix products, not counting a pipeline's idle ticks."""
    if op.type in _TRANSPOSES_FIRST:
        depth = op.inputs[0].shape[-2 if op.get_attr(_TRANSPOSES_FIRST[op.type]) else -1] or 0
        return 2 * depth * elements(op.outputs[0])
    if op.type == "Einsum" and len(op.inputs) == 2:
        left, _, result = re.split(",|->", op.get_attr("equation").decode())
        sizes = zip(left, op.inputs[0].shape, strict=False)
        depth = math.prod(size or 0 for label, size in sizes if label not in result)
        return 2 * depth * elements(op.outputs[0])
    if product := custom_call_settings(op).get("product"):
        return GroupedProduct(*product).flops
    if not (inner := inner_graph(op)):
        return 0
    trips, idle = trip_count(op)
    return round((trips - idle) * graph_flops(inner))


def graph_flops(graph: tf.Graph) -> int:
    return sum(map(flops_of, graph.get_operations()))
