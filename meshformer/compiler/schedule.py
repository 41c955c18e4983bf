"""Decides which operations run, and in what order.

On TensorFlow's meshes, a device runs one operation at a time, in a fixed order. That keeps data in
the CPU's cache, gives every device the same order of collectives, and makes peak memory a property
of the graph.
"""

import collections
from collections.abc import Iterable

from meshformer.compat import is_stateful, mtf, run_after, tf
from meshformer.ops.base import Op
from meshformer.ops.loop import End
from meshformer.ops.reshaping import is_cast


def needed(operations: list[mtf.Operation], outputs: Iterable[mtf.Tensor]) -> list[mtf.Operation]:
    """Keeps only the operations that `outputs` or a side effect depend on.

    An operation without outputs is taken to have a side effect.
    """
    live = {x.operation for x in outputs}
    for op in reversed(operations):
        if op in live or not op.outputs or isinstance(op, End):
            live.update([op], (x.operation for x in op.inputs))
            if isinstance(op, mtf.Assign):
                live.update(op.variables)
    return [op for op in operations if op in live]


def users_of(operations: Iterable[mtf.Operation]) -> dict[mtf.Tensor, list[mtf.Operation]]:
    users = collections.defaultdict(list)
    for op in operations:
        for x in op.inputs:
            users[x].append(op)
    return users


def gathered_dtypes(
    operations: list[mtf.Operation], outputs: Iterable[mtf.Tensor]
) -> dict[mtf.Variable, tf.DType]:
    """Maps each weight whose only use is a cast to that type, in which it can be all-gathered."""
    users, wanted, dtypes = users_of(operations), set(outputs), {}
    for op in operations:
        if isinstance(op, mtf.Variable) and op.outputs[0] not in wanted:
            readers = users[op.outputs[0]]
            if len(readers) == 1 and is_cast(readers[0]):
                dtypes[op] = readers[0].output.dtype
    return dtypes


def hoisted(operations: list[mtf.Operation]) -> list[mtf.Operation]:
    """Moves each operation that frees memory to just after the last of its inputs."""
    rank = {op: (index, 0) for index, op in enumerate(operations)}
    for op in operations:
        if isinstance(op, Op) and op.runs_early:
            rank[op] = max(rank[x.operation] for x in op.inputs)[0], rank[op][0]
    return sorted(operations, key=rank.__getitem__)


def serialize(graph: tf.Graph, outputs: list[tf.Tensor]) -> list[tf.Operation]:
    """Chains each device's TensorFlow ops in order of creation, and returns the last of each."""
    operations = [op for op in graph.get_operations() if op.type not in ("Const", "Placeholder")]
    live = {x.op for x in outputs}
    for op in reversed(operations):
        if op in live or is_stateful(op):
            live.update([op], (x.op for x in op.inputs))
    last: dict[str, list[tf.Operation]] = {}
    sending = []
    for op in filter(live.__contains__, operations):
        device = op.device
        for earlier in last.get(device, ()):
            run_after(op, earlier)
        if op.type == "CollectiveBcastSendV2":
            # A send ends only when the neighbour receives it, so this device's own receive must not
            # wait for it.
            sending.append(op)
        else:
            last[device], sending = [op, *sending], []
    return [op for ops in last.values() for op in ops]
