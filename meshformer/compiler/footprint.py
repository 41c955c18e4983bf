"""A quick lower bound on the memory that a step needs, from its graph alone."""

import math

from meshformer.compat import mtf
from meshformer.compiler.optimizers.gradients import Collect
from meshformer.compiler.schedule import hoisted, needed
from meshformer.compiler.step_graph import StepGraph


def activation_bytes(step: StepGraph) -> int:
    """The peak bytes of activations on one device, if each is freed after its last use."""
    operations = hoisted(needed(step.graph.operations, step.outputs))
    last_reader = {x: op for op in operations for x in op.inputs}
    held: dict[mtf.Tensor, int] = {}
    total = most = 0
    for op in operations:
        # Weights and collected gradients are counted with the variables.
        for x in () if isinstance(op, mtf.Variable | Collect) else op.outputs:
            if x in last_reader or x in step.outputs:
                held[x] = math.prod(step.mesh.partition(x.shape.dims).slice_shape) * x.dtype.size
                total += held[x]
        most = max(most, total)
        total -= sum(held.pop(x, 0) for x in op.inputs if last_reader[x] is op)
    return most
