"""Mixture-of-experts layers in which each expert has a fixed capacity.

Tokens are gathered by index into a buffer with a fixed number of slots for each expert, and their
results are gathered back. This is a single operation because the sharding of the buffers depends on
the layout in a way that named dimensions cannot express.

If a mesh axis splits both the experts and the tokens, the buffers move by all-to-all. If it splits
only the experts, each device runs its own experts and the results are summed.
"""

import math
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.activation import Activation, activated, activation_gradients
from meshformer.ops.base import Devices, Dims, LaidOut, Op, as_rows, like, to_float32
from meshformer.ops.capabilities import Index
from meshformer.ops.fusion import fused
from meshformer.ops.routing import Groups, local_experts, queue_positions


@fused
def _weighted_sum(rows: tf.Tensor, slots: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    pairs = zip(tf.unstack(slots, axis=1), tf.unstack(weights, axis=1), strict=True)
    total = sum(to_float32(tf.gather(rows, slot)) * weight[:, None] for slot, weight in pairs)
    return tf.cast(total, rows.dtype)


@fused
def _weighted_rows(rows: tf.Tensor, sources: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return tf.cast(to_float32(tf.gather(rows, sources)) * weights[..., None], rows.dtype)


@fused
def _products(rows: tf.Tensor, slots: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(to_float32(tf.gather(rows, slots)) * to_float32(dy)[:, None], -1)


class ExpertAssignment(NamedTuple):
    """The mapping between one device's choices and the slots of its buffer, in both directions."""

    # [tokens, choices]: the index of each choice's slot in the flattened buffer.
    slots: tf.Tensor
    # [tokens, choices]: 1.0 if the choice has a slot in this buffer. Other choices point at slot 0.
    assigned: tf.Tensor
    # [experts..., slots]: the index of each slot's choice among the flattened choices, or -1.
    sources: tf.Tensor


class _Exchange:
    """Moves rows between [batch..., length, width] and buffers of [experts..., slots, width]."""

    # The laid-out fields of an `ExpertAssignment`.
    assignment: tuple[LaidOut, ...]

    def __init__(self, on: Devices, tokens: Dims, experts: Dims, groups: Groups) -> None:
        self._on, self._experts = on, experts
        self._shape = [on.size(dim) for dim in tokens]
        self._exchanged = [dim for dim in experts if on.axis(dim) in on.axes(tokens)]
        # A token's result is all-reduced over the first of these, and a weight's gradient over the
        # second.
        self.over_experts = [dim for dim in experts if dim not in self._exchanged]
        self.over_tokens = [dim for dim in tokens if on.axis(dim) not in on.axes(experts)]
        self._slots_per_expert = groups.slots(on, tokens)

    def assign(self, choices: LaidOut) -> None:
        offsets = [0 if dim in self._exchanged else self._on.offset(dim) for dim in self._experts]
        self.assignment = self._on.map(self._assign, choices, *offsets)

    def _assign(self, choices: tf.Tensor, *offsets: Index) -> ExpertAssignment:
        sizes = [d.size if d in self._exchanged else self._on.size(d) for d in self._experts]
        number = local_experts(choices, self._experts, sizes, offsets)
        assigned, slots = number >= 0, number * self._slots_per_expert + queue_positions(number)
        sources = tf.math.unsorted_segment_sum(
            tf.range(number.shape[0]) + 1,
            tf.where(assigned, slots, -1),
            math.prod(sizes) * self._slots_per_expert,
        )
        by_token = [math.prod(self._shape), -1]
        return ExpertAssignment(
            tf.reshape(tf.where(assigned, slots, 0), by_token),
            tf.reshape(to_float32(assigned), by_token),
            tf.reshape(sources - 1, [*sizes, self._slots_per_expert]),
        )

    def send(self, x: LaidOut, gates: LaidOut = None) -> LaidOut:
        """Copies each token's row of `x` into its slots, and sends the buffer to the experts.

        With `gates`, each row is multiplied by its gate and an empty slot gets zeros. Without them,
        an empty slot gets an arbitrary row.
        """

        def fill(x: tf.Tensor, gates: tf.Tensor | None, *assignment: tf.Tensor) -> tf.Tensor:
            slots, _, sources = assignment
            choices = tf.maximum(sources, 0)
            tokens = choices // slots.shape[1]
            if gates is None:
                return tf.gather(as_rows(x), tokens)
            weights = tf.gather(tf.reshape(gates, [-1]), choices) * to_float32(sources >= 0)
            return _weighted_rows(as_rows(x), tokens, weights)

        buffer = self._on.map(fill, x, gates, *self.assignment)
        for dim in self._exchanged:
            axes = self._experts.index(dim), len(self._experts)
            buffer = self._on.impl.alltoall(buffer, self._on.axis(dim), *axes)
        return buffer

    def send_back(self, buffer: LaidOut) -> LaidOut:
        """Returns a buffer from the experts' devices to those of its tokens."""
        for dim in reversed(self._exchanged):
            axes = len(self._experts), self._experts.index(dim)
            buffer = self._on.impl.alltoall(buffer, self._on.axis(dim), *axes)
        return buffer

    def combine(self, buffer: LaidOut, gates: LaidOut = None) -> LaidOut:
        """Sums each token's slots of a buffer from `send_back`, weighted by any `gates`."""

        def combine(
            buffer: tf.Tensor, gates: tf.Tensor | None, *assignment: tf.Tensor
        ) -> tf.Tensor:
            slots, assigned, _ = assignment
            weights = assigned if gates is None else assigned * tf.reshape(gates, assigned.shape)
            return tf.reshape(_weighted_sum(as_rows(buffer), slots, weights), [*self._shape, -1])

        return self._on.map(combine, buffer, gates, *self.assignment)

    def gate_gradients(self, buffer: LaidOut, dy: LaidOut, shape: list[int]) -> LaidOut:
        def gradients(buffer: tf.Tensor, dy: tf.Tensor, *assignment: tf.Tensor) -> tf.Tensor:
            slots, assigned, _ = assignment
            return tf.reshape(_products(as_rows(buffer), slots, as_rows(dy)) * assigned, shape)

        return self._on.map(gradients, buffer, dy, *self.assignment)


class _SavedTensors(NamedTuple):
    """The tensors that the forward pass saves for the backward pass."""

    assignment: tuple[LaidOut, ...]
    inputs: LaidOut
    linear: list[LaidOut]
    hidden: LaidOut
    outputs: LaidOut


class _Experts(Op):
    """The operation behind `apply_experts`.

    Its second output is not an ordinary tensor, and is lowered to `_SavedTensors`. The dimensions
    that it declares only make the layout check refuse two of them on one mesh axis.
    """

    def __init__(self, inputs: list[mtf.Tensor], activation: Activation, groups: Groups) -> None:
        x, _, _, down, *_ = inputs
        *self._tokens, _ = x.shape.dims
        *self._experts, self.hidden, self.d_model = down.shape.dims
        super().__init__("experts", inputs, [like(x), ([*self._tokens, self.hidden], x.dtype)])
        self.activation, self._groups = activation, groups

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor | None]:
        dx, dgates, *dkernels = _ExpertsGradient(dy, self).outputs
        return [dx, dgates, None, *dkernels]

    def exchange(self, on: Devices) -> _Exchange:
        return _Exchange(on, self._tokens, self._experts, self._groups)

    def lower(self, lowering: mtf.Lowering) -> None:
        on = Devices(lowering.mesh_impl(self))
        x, gates, choices, down, *ups = (lowering.tensors[x] for x in self.inputs)
        exchange = self.exchange(on)
        exchange.assign(choices)
        inputs = exchange.send(x)
        linear = [on.summed(on.map(tf.matmul, inputs, up), [self.d_model]) for up in ups]
        hidden = on.map(activated, self.activation, *linear)
        outputs = exchange.send_back(on.map(tf.matmul, hidden, down))
        y = on.summed(exchange.combine(outputs, gates), [self.hidden, *exchange.over_experts])
        lowering.set_tensor_lowering(self.output, y)
        saved = _SavedTensors(exchange.assignment, inputs, linear, hidden, outputs)
        lowering.tensors[self.outputs[1]] = saved


class _ExpertsGradient(Op):
    def __init__(self, dy: mtf.Tensor, forward: _Experts) -> None:
        x, gates, _, *kernels = forward.inputs
        outputs = [like(tensor) for tensor in (x, gates, *kernels)]
        super().__init__("experts_gradient", [dy, forward.outputs[1], gates, *kernels], outputs)
        self._forward = forward

    def compute(
        self,
        on: Devices,
        dy: LaidOut,
        saved: _SavedTensors,
        gates: LaidOut,
        down: LaidOut,
        *ups: LaidOut,
    ) -> LaidOut:
        exchange, forward = self._forward.exchange(on), self._forward
        exchange.assignment = saved.assignment

        def kernel_gradient(x: LaidOut, dy: LaidOut) -> LaidOut:
            gradient = on.map(lambda x, dy: tf.matmul(x, dy, transpose_a=True), x, dy)
            return on.summed(gradient, exchange.over_tokens)

        def input_gradient(dy: LaidOut, kernel: LaidOut) -> LaidOut:
            return on.map(lambda dy, kernel: tf.matmul(dy, kernel, transpose_b=True), dy, kernel)

        doutputs = exchange.send(dy, gates)
        dhidden = on.summed(input_gradient(doutputs, down), [forward.d_model])
        dlinear = on.map(activation_gradients, forward.activation, dhidden, *saved.linear)
        dinputs = on.map(lambda *parts: tf.add_n(parts), *map(input_gradient, dlinear, ups))
        dgates = exchange.gate_gradients(
            saved.outputs, dy, on.impl.slice_shape(self.outputs[1].shape)
        )
        partial = [forward.hidden, *exchange.over_experts]
        return (
            on.summed(exchange.combine(exchange.send_back(dinputs)), partial),
            on.summed(dgates, [*partial, forward.d_model]),
            kernel_gradient(saved.hidden, doutputs),
            *(kernel_gradient(saved.inputs, part) for part in dlinear),
        )


def apply_experts(
    x: mtf.Tensor,
    gates: mtf.Tensor,
    choices: mtf.Tensor,
    ups: list[mtf.Tensor],
    down: mtf.Tensor,
    activation: Activation,
    groups: Groups,
) -> mtf.Tensor:
    """Returns, for each token, the sum over its choices of `gate * activation(x @ up) @ down`.

    `x` is [batch..., length, d_model], and `gates` and `choices` are [batch..., length, choice...].
    `choices` must come from `admit` with the same `groups`. Each of `ups` is
    [experts..., d_model, hidden], and a second one makes a gated unit. `down` is
    [experts..., hidden, d_model].
    """
    return _Experts([x, gates, choices, down, *ups], activation, groups).output
