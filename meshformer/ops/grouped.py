"""Dropless mixture-of-experts layers on a mesh. `expert_kernels` has each device's computation.

If a mesh axis splits both the experts and the tokens, the tokens are all-gathered and their results
are reduce-scattered. An all-to-all has a fixed shape, so it would need memory for the worst
routing.
"""

import itertools
import math
from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.ops.activation import Activation
from meshformer.ops.base import Devices, LaidOut, Op, like
from meshformer.ops.capabilities import Index
from meshformer.ops.expert_kernels import (
    GroupedKernel,
    Projection,
    TileKernel,
    parts_of,
    with_parts,
)
from meshformer.ops.routing import local_experts
from meshformer.ops.tiles import Buffers, InPlaceBuffers, Tiles
from meshformer.ops.variables import is_trained


def _is_trained(x: mtf.Tensor) -> bool:
    """Returns whether `x` is computed from any variable that the optimizer updates."""
    op = x.operation
    return is_trained(op) if isinstance(op, mtf.Variable) else any(map(_is_trained, op.inputs))


class _Resharding:
    """All-gathers the inputs that a device's experts need, and scatters results and gradients."""

    def __init__(self, on: Devices, op: "_Grouped") -> None:
        self._on, self._op = on, op
        self.gathered = [dim for dim in op.tokens if on.axis(dim) in on.axes(op.experts)]

    def _cuts(self, tensor: mtf.Tensor) -> list[tuple[int, int]]:
        """Returns each (mesh axis, tensor axis) along which `tensor` is all-gathered.

        They include d_model, because the loop over tiles cannot contain a collective.
        """
        dims = (dim for dim in (*self.gathered, self._op.d_model) if dim in tensor.shape.dims)
        pairs = ((self._on.axis(dim), tensor.shape.dims.index(dim)) for dim in dims)
        return [(axis, index) for axis, index in pairs if axis is not None]

    def gather(self, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
        for cut in self._cuts(tensor):
            x = self._on.impl.allconcat(x, *cut)
        return x

    def scatter(self, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
        """Completes the sum of the devices' partial results `x`, and shards it like `tensor`.

        A weight's gradient is summed over the tokens, and anything else over the experts. A tensor
        without the hidden dimension is summed over that too.
        """
        on, op, dims = self._on, self._op, tensor.shape.dims
        own_tokens = [dim for dim in op.tokens if dim not in self.gathered]
        summed = own_tokens if op.experts[0] in dims else op.experts
        axes = on.axes(summed if op.hidden in dims else [*summed, op.hidden])
        x, axes = on.scattered(x, axes, self._cuts(tensor))
        return on.pending(on.map(tf.cast, x, tensor.dtype), axes)


class _Grouped(Op):
    """The operation behind `apply_grouped_experts`.

    As in `ops.experts`, its second output carries the tensors that are saved for the backward pass.
    """

    def __init__(
        self,
        choices: mtf.Tensor,
        x: mtf.Tensor,
        gates: mtf.Tensor,
        projections: Sequence[Projection],
        activation: Activation,
    ) -> None:
        *self.tokens, _ = x.shape.dims
        *self.experts, self.hidden, self.d_model = projections[0].kernel.shape.dims
        inputs = [choices, x, gates, *parts_of(projections)]
        super().__init__("experts", inputs, [like(x), ([*self.tokens, self.hidden], x.dtype)])
        self.projections, self._activation = projections, activation
        self._gradient_op: Op | None = None

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor | None]:
        self._gradient_op = gradient = _GroupedGradient(dy, self)
        grads = iter(gradient.outputs)
        return [next(grads) if wanted else None for wanted in (False, True, True, *gradient.trains)]

    def kernel(self, on: Devices) -> TileKernel:
        gathered, experts = _Resharding(on, self).gathered, mtf.Shape(self.experts).size
        tokens = math.prod(dim.size if dim in gathered else on.size(dim) for dim in self.tokens)
        top_k = self.inputs[0].size // mtf.Shape(self.tokens).size
        num_local, rows = math.prod(map(on.size, self.experts)), on.target.tiling.expert_rows
        # Under recomputation, the gradient reads the saved tensors of a copy of this operation.
        is_read = self._gradient_op is not None and self._gradient_op.inputs[1].operation is self
        # Split experts save no activations, because the memory for the worst routing would grow
        # with the mesh.
        saves = is_read and num_local == experts
        buffers = Buffers() if on.target.mesh_impl == "xla" else InPlaceBuffers()
        settings = tokens, top_k, experts, num_local, rows, buffers, self._activation, saves
        if on.target.has_grouped_products:
            return GroupedKernel(*settings, on.impl.custom_call)
        return TileKernel(*settings)

    def lower(self, lowering: mtf.Lowering) -> None:
        on = Devices(lowering.mesh_impl(self))
        resharding, kernel = _Resharding(on, self), self.kernel(on)
        choices, *inputs = (resharding.gather(lowering.tensors[x], x) for x in self.inputs)
        sizes = [on.size(dim) for dim in self.experts]

        def sort(choices: tf.Tensor, *offsets: Index) -> Tiles:
            return kernel.sort(local_experts(choices, self.experts, sizes, offsets))

        def forward(*xs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            x, gates, *parts = xs[3:]
            return kernel.forward(Tiles(*xs[:3]), x, gates, with_parts(self.projections, parts))

        tiles = on.map(sort, choices, *map(on.offset, self.experts))
        y, *kept = on.map(forward, *tiles, *inputs)
        lowering.set_tensor_lowering(self.output, resharding.scatter(y, self.output))
        lowering.tensors[self.outputs[1]] = [*tiles, *kept]


class _GroupedGradient(Op):
    def __init__(self, dy: mtf.Tensor, forward: _Grouped) -> None:
        _, x, gates, *parts = forward.inputs
        self.trains = [_is_trained(part) for part in parts]
        wanted = [x, gates, *itertools.compress(parts, self.trains)]
        # `dy` comes first because a quantized weight waits for the first input, and the saved
        # tensors are not an ordinary tensor that it could wait for.
        inputs = [dy, forward.outputs[1], x, gates, *parts]
        super().__init__("experts_gradient", inputs, [like(tensor) for tensor in wanted])
        self._forward = forward

    def compute(self, on: Devices, dy: LaidOut, saved: list[LaidOut], *inputs: LaidOut) -> LaidOut:
        resharding, kernel = _Resharding(on, self._forward), self._forward.kernel(on)

        def backward(*xs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            tiles, kept = Tiles(*xs[:3]), xs[3 : len(saved)]
            dy, x, gates, *parts = xs[len(saved) :]
            projections = with_parts(self._forward.projections, parts)
            return kernel.backward(tiles, kept, dy, x, gates, projections, self.trains)

        gathered = map(resharding.gather, [dy, *inputs], [self.inputs[0], *self.inputs[2:]])
        grads = on.map(backward, *saved, *gathered)
        return tuple(map(resharding.scatter, grads, self.outputs))


def gathers_tokens(op: mtf.Operation) -> bool:
    """Returns whether `op` runs dropless experts or their gradient, and so all-gathers its inputs.

    It gathers them along d_model, and along any mesh axis that splits both the tokens and the
    experts.
    """
    return isinstance(op, _Grouped | _GroupedGradient)


def apply_grouped_experts(
    x: mtf.Tensor,
    gates: mtf.Tensor,
    choices: mtf.Tensor,
    ups: list[Projection],
    down: Projection,
    activation: Activation,
) -> mtf.Tensor:
    """Works like `apply_experts`, but without a capacity, so that it drops no choice.

    A token may choose an expert at most once. Any projection may have an adapter. `down` must have
    no bias, because every device that holds some of the hidden units would add it again.
    """
    assert down.bias is None
    return _Grouped(choices, x, gates, [down, *ups], activation).output
