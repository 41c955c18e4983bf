"""The gradient of a `mtf.cwise` or `mtf.slicewise` that has no `grad_function`.

Mesh TensorFlow's default calls `tf.gradients` on the forward pass's own tensors, which is wrong in
three cases. If one input was computed from another, it counts that path twice. In a loop it gives
zero, because the backward pass is another loop, which holds only copies of those tensors. And for
an input that is broadcast along a split dimension, such as a weight, it gives each device only the
gradient from that device's own slice.
"""

import functools
from collections.abc import Callable
from typing import Any

from meshformer.compat import function_without_gradient, mtf, set_gradient_function, tf, tf1
from meshformer.errors import MeshformerError
from meshformer.ops.base import Devices, LaidOut, Op, like


class _Gradient(Op):
    """The inputs' gradients through one output of a slicewise operation.

    It runs the operation's function again on copies of the inputs, and differentiates that.
    """

    def __init__(
        self, op: mtf.Operation, function: Callable[..., Any], index: int, dy: mtf.Tensor
    ) -> None:
        super().__init__(f"{op.name}_gradient", [dy, *op.inputs], list(map(like, op.inputs)))
        self._function, self._index = function, index

    def compute(self, on: Devices, dy: LaidOut, *inputs: LaidOut) -> LaidOut:
        grads = zip(on.map(self._gradients, dy, *inputs), self.outputs, strict=True)
        dims = set(self.inputs[0].shape)
        return tuple(on.summed(dx, dims - set(x.shape)) for dx, x in grads)

    def _gradients(self, dy: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        graph = tf1.get_default_graph()
        xs, start = [tf.identity(x) for x in inputs], len(graph.get_operations())
        y = tf.nest.flatten(self._function(*xs))[self._index]
        if any("Random" in op.type for op in graph.get_operations()[start:]):
            raise MeshformerError(
                f"{self.name} runs the operation's function again, which would draw different "
                "random numbers from those of the forward pass. Use context.dropout, or give the "
                "operation a grad_function."
            )
        return tuple(
            tf.zeros_like(x) if dx is None else tf.convert_to_tensor(dx)
            for x, dx in zip(xs, tf.gradients(y, xs, dy), strict=True)
        )


def _backward(
    function: Callable[..., Any], op: mtf.Operation, *grads: mtf.Tensor | None
) -> list[mtf.Tensor]:
    # Each output is taken by itself, because the outputs may be split along different mesh axes.
    terms = [_Gradient(op, function, i, dy).outputs for i, dy in enumerate(grads) if dy is not None]
    return [functools.reduce(mtf.add, parts) for parts in zip(*terms, strict=True)]


def give_gradient(op: mtf.Operation) -> None:
    """Gives `op` this module's gradient, if it is a slicewise operation without one of its own."""
    if function := function_without_gradient(op):
        set_gradient_function(op, functools.partial(_backward, function))


def mend_gradients(graph: mtf.Graph) -> None:
    """Gives this module's gradient to each operation outside a loop that needs it."""
    for op in graph.operations:
        # Outside a loop, the default gradient is right if the only input is not broadcast.
        if len(op.inputs) != 1 or any(y.shape != op.inputs[0].shape for y in op.outputs):
            give_gradient(op)
