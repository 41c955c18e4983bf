"""The Muon update rule."""

import collections
import math
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.compiler.optimizers.gradients import storage_axes
from meshformer.compiler.optimizers.rules import AdamW, Parameter, Scalars
from meshformer.config.groups import OptimizerConfig, PrecisionConfig
from meshformer.ops.base import Devices, LaidOut, to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.variables import matrix_of

# The quintic polynomial of Jordan et al. (2024), which takes singular values to about 1 in a few
# steps.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7


@fused
def _nesterov(old: tf.Tensor, grad: tf.Tensor, decay: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    momentum = grad + (old - grad) * decay
    return momentum, grad + (momentum - grad) * decay


@fused
def _change(
    weight: tf.Tensor, update: tf.Tensor, size: float, rate: tf.Tensor, shrink_rate: tf.Tensor
) -> tf.Tensor:
    return weight * shrink_rate + to_float32(update) * (size * rate)


@fused
def _weighted_sum(a: float, x: tf.Tensor, b: float, y: tf.Tensor) -> tf.Tensor:
    """Computes `a * x + b * y` in float32, since bfloat16 would round the coefficients."""
    return tf.cast(a * to_float32(x) + b * to_float32(y), x.dtype)


def _orthogonalized(x: tf.Tensor, steps: int) -> tf.Tensor:
    """Runs Newton-Schulz steps on [matrices, rows, columns], where rows <= columns."""
    norm = tf.sqrt(tf.reduce_sum(tf.square(to_float32(x)), [1, 2], keepdims=True))
    x = tf.cast(to_float32(x) / tf.maximum(norm, _LEAST_NORM), x.dtype)
    for _ in range(steps):
        gram = tf.matmul(x, x, transpose_b=True)
        polynomial = _weighted_sum(_B, gram, _C, tf.matmul(gram, gram))
        x = _weighted_sum(_A, x, 1.0, tf.matmul(polynomial, x))
    return x


class _Sharding(NamedTuple):
    """How a matrix is split over the mesh. Matrices with equal shardings share collectives."""

    rows: int
    columns: int
    # Each split of the matrix, as its mesh axis and 1 for the rows or 2 for the columns.
    cuts: tuple[tuple[int, int], ...]
    # The mesh axes along which devices hold the same part.
    copies: tuple[int, ...]


class _Matrices:
    """Reshapes a weight's slices to [matrices, rows, columns], and back."""

    def __init__(self, on: Devices, parameter: Parameter) -> None:
        dims, shape = parameter.variable.shape.dims, parameter.grad.slice_shape
        sides = sorted(matrix_of(parameter.variable), key=lambda side: mtf.Shape(side).size)
        self.longer_side = mtf.Shape(sides[1]).size
        indices = [[dims.index(dim) for dim in side] for side in sides]
        # In a loop, an axis for the blocks comes before the variable's own axes.
        rows, columns = ([i + len(shape) - len(dims) for i in side] for side in indices)
        self._order = [i for i in range(len(shape)) if i not in rows + columns] + rows + columns
        self._shape = [shape[i] for i in self._order]
        taken = parameter.weight.partition.cut_by
        self.sharding = _Sharding(
            math.prod(shape[i] for i in rows),
            math.prod(shape[i] for i in columns),
            tuple(
                (axis, side)
                for side, own in enumerate(indices, 1)
                for axis in storage_axes(on, parameter.weight, own)
            ),
            tuple(axis for axis, (name, _) in enumerate(on.impl.shape) if name not in taken),
        )
        self.count = math.prod(shape) // (self.sharding.rows * self.sharding.columns)

    def flattened(self, x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        x = tf.transpose(tf.cast(x, dtype), self._order)
        return tf.reshape(x, [self.count, self.sharding.rows, self.sharding.columns])

    def restored(self, x: tf.Tensor) -> tf.Tensor:
        inverse = sorted(range(len(self._order)), key=self._order.__getitem__)
        return tf.transpose(tf.reshape(x, self._shape), inverse)


def _orthogonalized_on_mesh(on: Devices, x: LaidOut, sharding: _Sharding, steps: int) -> LaidOut:
    """Orthogonalises each matrix whole on one device, so that no result depends on the mesh.

    All-to-alls turn each device's shards of all matrices into a few whole matrices, and replicas
    divide the work between them. Joining the shards may permute rows or columns. That is harmless,
    because orthogonalising commutes with such permutations.
    """
    count, sizes = x.slice_shape[0], on.impl.shape.to_integer_list
    workers, helping = math.prod(sizes[axis] for axis, _ in sharding.cuts), []
    for axis in sharding.copies:
        if workers < workers * sizes[axis] <= count:
            workers *= sizes[axis]
            helping.append(axis)
    x = on.map(tf.pad, x, [[0, -count % workers], [0, 0], [0, 0]])
    for axis in helping:
        x = on.impl.allsplit(x, axis, 0)
    for axis, side in sharding.cuts:
        x = on.impl.alltoall(x, axis, 0, side)
    x = on.map(_orthogonalized, x, steps)
    for axis, side in reversed(sharding.cuts):
        x = on.impl.alltoall(x, axis, side, 0)
    for axis in reversed(helping):
        x = on.impl.allconcat(x, axis, 0)
    return on.map(lambda x: x[:count], x)


class Muon(AdamW):
    """Uses Muon for the matrices of a stack's layers, and AdamW for all other weights.

    Muon's updates are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate and
    one weight decay serve both.
    """

    def __init__(self, config: OptimizerConfig, precision: PrecisionConfig) -> None:
        super().__init__(config)
        self._precision = precision

    def slots(self, weight: mtf.Variable) -> dict[str, list[mtf.Dimension]]:
        return {"momentum": weight.shape.dims} if matrix_of(weight) else super().slots(weight)

    def apply(self, on: Devices, parameters: list[Parameter], scalars: Scalars) -> None:
        super().apply(on, [p for p in parameters if not matrix_of(p.variable)], scalars)
        groups = collections.defaultdict(list)
        for p in parameters:
            if matrix_of(p.variable):
                matrices = _Matrices(on, p)
                groups[matrices.sharding].append((p, matrices))
        for sharding, group in groups.items():
            self._apply_together(on, group, sharding, scalars)

    def _apply_together(
        self,
        on: Devices,
        group: list[tuple[Parameter, _Matrices]],
        sharding: _Sharding,
        scalars: Scalars,
    ) -> None:
        # The entries of a matrix of norm 1 are too small for float16.
        dtype = tf.bfloat16 if self._precision.activation_dtype == "bfloat16" else tf.float32
        parts = []
        for p, matrices in group:
            slot = p.slots["momentum"]
            momentum, update = on.map(_nesterov, slot.read(), p.grad, scalars["muon_decay"])
            slot.assign(momentum)
            parts.append(on.map(matrices.flattened, update, dtype))
        stack = on.map(lambda *xs: tf.concat(xs, 0), *parts)
        stack = _orthogonalized_on_mesh(on, stack, sharding, self.config.optimizer_muon_ns_steps)
        counts = [matrices.count for _, matrices in group]
        updates = on.map(lambda x: tuple(tf.split(x, counts)), stack)
        rates = scalars["muon_rate"], scalars["shrink_rate"]
        for (p, matrices), update in zip(group, updates, strict=True):
            update, size = on.map(matrices.restored, update), math.sqrt(matrices.longer_side)
            p.weight.subtract(on.map(_change, p.weight.read(), update, size, *rates))
