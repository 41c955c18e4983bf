"""Counts the attention FLOPs that cuDNN may skip, because they lie between packed segments."""

from collections.abc import Iterable

from meshformer.compat import inner_graph, tf, trip_count
from meshformer.compiler.flops import custom_call_settings, flops_of
from meshformer.program.attention import Block


def _may_skip(op: tf.Operation) -> bool:
    settings = custom_call_settings(op)
    block = Block(*settings["block"]) if "block" in settings else None
    if not block or block.kernel != "cudnn" or block.unfit or block.dtype == "float32":
        return False
    # A windowed block's FLOP count already leaves out most of the scores between segments.
    return block.segments and block.counted and not block.window


def _new_ancestors(tensors: Iterable[tf.Tensor], seen: set[tf.Operation]) -> list[tf.Operation]:
    """Returns the ops that `tensors` depend on and that are not yet in `seen`, and adds them."""
    found, waiting = [], [x.op for x in tensors]
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            found.append(op)
            waiting += [x.op for x in op.inputs]
    return found


def packed_flops(graph: tf.Graph) -> int:
    """The part of `graph_flops` that is attention over whole rows of several segments.

    The last operands of attention's custom call are the results of the unfused attention. So
    attention's products are the ones that these operands depend on, and the other operands do not.
    """
    total, seen = 0, set[tf.Operation]()
    for op in graph.get_operations():
        if _may_skip(op):
            operands, count = list(op.inputs), len(op.outputs)
            _new_ancestors(operands[:-count], seen)
            total += sum(map(flops_of, _new_ancestors(operands[-count:], seen)))
        elif inner := inner_graph(op):
            trips, idle = trip_count(op)
            total += round((trips - idle) * packed_flops(inner))
    return total
