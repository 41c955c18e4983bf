"""Attention's inputs and outputs in the graph, which the default and the exact operation share."""

from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, aligned, like

# How many leading arguments of attention have a gradient: q, k, v, the bias and the sinks.
_DIFFERENTIABLE = 5


class Conditions(NamedTuple):
    """The optional tensors that affect attention, besides q, k and v.

    The fields that have a gradient come first, as `_DIFFERENTIABLE` assumes.
    """

    # [heads, distance]: a relative position bias on the scores, centred on distance 0.
    bias: mtf.Tensor | None = None
    # Float32 [heads]: the score of one extra key, whose value is zeros.
    sinks: mtf.Tensor | None = None
    # A query sees only the keys of its own segment or, without `query_segment`, of segment 1.
    query_segment: mtf.Tensor | None = None
    key_segment: mtf.Tensor | None = None
    # The positions of the queries in a decoding step.
    query_position: mtf.Tensor | None = None
    # Random uint32 [batch..., heads, length], from which the weights' dropout mask is drawn.
    dropout_keys: mtf.Tensor | None = None
    # For each query, how many extra keys and values of zeros it sees.
    zero_keys: mtf.Tensor | None = None
    # Each row's place in the KV cache. `attention` sets this itself.
    cache_slot: mtf.Tensor | None = None


def output_specs(
    q: mtf.Tensor, v: mtf.Tensor, conditions: Conditions
) -> tuple[list[tuple[Dims, tf.DType]], Dims]:
    """Returns the shapes and types of attention's two outputs, and its unsplittable dimensions."""
    rows = q.shape.dims[:-1]
    outputs: list[tuple[Dims, tf.DType]] = [([*rows, v.shape[-1]], q.dtype), (rows, tf.float32)]
    distance = conditions.bias.shape[1:] if conditions.bias else []
    return outputs, [q.shape[-1], v.shape[-1], *distance]


class GradientOp(Op):
    """The base of attention's gradients. It reads `dy` and the inputs and outputs of `forward`."""

    def __init__(self, dy: mtf.Tensor, forward: Op) -> None:
        outputs = [like(x) for x in forward.arguments[:_DIFFERENTIABLE] if x is not None]
        super().__init__("attention_gradient", [dy, *forward.outputs, *forward.arguments], outputs)
        self._forward = forward

    def by_argument(self) -> list[mtf.Tensor | None]:
        """Returns the gradients of q, k, v, the bias and the sinks, with None for absent ones."""
        gradients, arguments = iter(self.outputs), self._forward.arguments[:_DIFFERENTIABLE]
        return [None if x is None else next(gradients) for x in arguments]


class LoweredConditions:
    """Shapes the laid-out `values` of attention's conditions to broadcast against the scores.

    `arguments` are the graph's tensors: q, k and v, followed by the fields of `Conditions`.
    """

    def __init__(self, on: Devices, arguments: list[mtf.Tensor], values: Conditions) -> None:
        q, k, _, *conditions = arguments
        self._on, self._conditions, self._values = on, Conditions(*conditions), values
        *self._leading, self.length, _ = q.shape.dims
        self.memory = k.shape[-2]

    def per_query(self, name: str) -> LaidOut:
        """Returns the condition `name`, broadcastable to [batch..., heads, length, 1], or None."""
        if (tensor := getattr(self._conditions, name)) is None:
            return None
        target = [*self._leading, self.length, None]
        return self._on.map(aligned, getattr(self._values, name), tensor.shape.dims, target)

    def query_fields(self) -> list[LaidOut]:
        """Returns the fields of the kernel's `Queries`. The default position is the index."""
        position = self.per_query("query_position")
        if position is None:
            position = self._on.map(lambda index: index[:, None], self._on.indices(self.length))
        return [position, self.per_query("query_segment"), self.per_query("dropout_keys")]
