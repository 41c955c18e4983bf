"""The gradient of a `mtf.cwise` or `mtf.slicewise` that has no `grad_function`.

Mesh TensorFlow's default calls `tf.gradients` on the forward pass's own tensors, which is wrong in
two cases. If one input was computed from another, it counts that path twice. In a loop it gives
zero, because the backward pass is another loop, which holds only copies of those tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

from meshformer.compat import function_without_gradient, mtf, set_gradient_function, tf, tf1
from meshformer.errors import MeshformerError
from meshformer.ops.base import Devices, LaidOut, Op, like


class _Gradient(Op):
    """Runs the operation's function again on copies of its inputs, and differentiates that."""

    def __init__(
        self, op: mtf.Operation, function: Callable[..., Any], grads: Sequence[mtf.Tensor | None]
    ) -> None:
        super().__init__(f"{op.name}_gradient", [*op.inputs, *grads], list(map(like, op.inputs)))
        self._function = function

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(self._gradients, *inputs)

    def _gradients(self, *inputs: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
        graph, count = tf1.get_default_graph(), len(self.outputs)
        xs, start = [tf.identity(x) for x in inputs[:count]], len(graph.get_operations())
        ys = zip(tf.nest.flatten(self._function(*xs)), inputs[count:], strict=True)
        if any("Random" in op.type for op in graph.get_operations()[start:]):
            raise MeshformerError(
                f"{self.name} runs the operation's function again, which would draw different "
                "random numbers from those of the forward pass. Use context.dropout, or give the "
                "operation a grad_function."
            )
        outputs, grads = zip(*((y, dy) for y, dy in ys if dy is not None), strict=True)
        found = tf.gradients(list(outputs), xs, list(grads))
        return tuple(
            tf.zeros_like(x) if dx is None else tf.convert_to_tensor(dx)
            for x, dx in zip(xs, found, strict=True)
        )


def give_gradient(op: mtf.Operation) -> None:
    """Gives `op` this module's gradient, if it is a slicewise operation without one of its own."""
    if function := function_without_gradient(op):
        set_gradient_function(op, lambda op, *grads: _Gradient(op, function, grads).outputs)
