"""The Adafactor update rule."""

from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.base import SlicedVariable
from meshformer.compiler.optimizers.gradients import storage_axes, summed_together
from meshformer.compiler.optimizers.rules import Optimizer, Parameter, Scalars
from meshformer.ops import sums
from meshformer.ops.base import Devices, LaidOut
from meshformer.ops.fusion import fused

_TINY = 1e-30


def _direction(grad: tf.Tensor, factors: tuple[tf.Tensor, ...]) -> tf.Tensor:
    for factor in factors:
        grad *= factor
    return grad


def _squares(x: tf.Tensor, *factors: tf.Tensor) -> tf.Tensor:
    return tf.square(_direction(x, factors))


def _sum_of_squares(on: Devices, p: Parameter, axes: Sequence[int], *xs: LaidOut) -> LaidOut:
    """Sums the squared product of `xs` along `axes`. `xs[0]` is split like the stored weight."""
    return sums.reduce_map(on, _squares, xs, axes, storage_axes(on, p.weight, axes))


@fused
def _scaled_direction(size: tf.Tensor, grad: tf.Tensor, *factors: tf.Tensor) -> tf.Tensor:
    return _direction(grad, factors) * size


def _mixed(old: tf.Tensor, new: tf.Tensor, decay: tf.Tensor) -> tf.Tensor:
    return decay * old + (1 - decay) * new


@fused
def _moment(old: tf.Tensor, squares: tf.Tensor, count: int, decay: tf.Tensor) -> tf.Tensor:
    return _mixed(old, squares / count + _TINY, decay)


@fused
def _step_size(
    squares: tf.Tensor, count: int, rate: tf.Tensor, threshold: float, least_scale: float | None
) -> tf.Tensor:
    weight_rms, direction_rms = tf.unstack(tf.sqrt(squares / count))
    if least_scale:
        rate *= tf.maximum(weight_rms, least_scale)
    return rate / tf.maximum(1.0, direction_rms / threshold)


@fused
def _inverse_root(x: tf.Tensor) -> tf.Tensor:
    # A moment is zero only if every step so far was skipped.
    return tf.math.rsqrt(tf.maximum(x, _TINY * 1e-6))


class Adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018), as Mesh TensorFlow implements it.

    Each phase handles all weights before the next begins, so that the phase's many small sums
    across devices share their all-reduces.
    """

    takes_stacks = False
    MIN_FACTORED_SIZE = 128
    MIN_PARAMETER_SCALE = 1e-3

    def _factored_axes(self, dims: list[mtf.Dimension]) -> tuple[int, int] | None:
        """The longest and second longest axes, or None if the second moment is not factored."""
        axes = sorted(range(len(dims)), key=lambda axis: -dims[axis].size)
        wanted = self.config.optimizer_adafactor_factored and len(dims) > 1
        return (
            (axes[0], axes[1]) if wanted and dims[axes[1]].size >= self.MIN_FACTORED_SIZE else None
        )

    def slots(self, weight: mtf.Variable) -> dict[str, list[mtf.Dimension]]:
        dims = weight.shape.dims
        slots = {"m": dims} if self.config.optimizer_adafactor_beta1 else {}
        if axes := self._factored_axes(dims):
            rest = (dims[:axis] + dims[axis + 1 :] for axis in axes)
            return slots | dict(zip(("vr", "vc"), rest, strict=True))
        return slots | {"v": dims}

    def apply(self, on: Devices, parameters: list[Parameter], scalars: Scalars) -> None:
        factors = self._factors(on, parameters, scalars["v_decay"])
        sizes = [
            _sum_of_squares(on, p, range(p.variable.shape.ndims), *xs)
            for p, own in zip(parameters, factors, strict=True)
            for xs in ([p.weight.read()], [p.grad, *own])
        ]
        totals = iter(summed_together(on, sizes))
        relative = self.config.optimizer_adafactor_multiply_by_parameter_scale
        limits = (
            self.config.optimizer_adafactor_clipping_threshold,
            self.MIN_PARAMETER_SCALE if relative else None,
        )
        for p, own in zip(parameters, factors, strict=True):
            squares = on.map(lambda *xs: tf.stack(xs), next(totals), next(totals))
            size = on.map(_step_size, squares, p.variable.size, scalars["rate"], *limits)
            update = on.map(_scaled_direction, size, p.grad, *own)
            if momentum := p.slots.get("m"):
                update = on.map(_mixed, momentum.read(), update, scalars["m_decay"])
                momentum.assign(update)
                update = on.map(tf.multiply, update, scalars["momentum_rate"])
            p.weight.subtract(update)

    def _factors(
        self, on: Devices, parameters: list[Parameter], decay: LaidOut
    ) -> list[list[LaidOut]]:
        """Updates the second moments, and returns the factors to multiply each gradient by."""

        def updated(slot: SlicedVariable, squares: LaidOut, count: int) -> LaidOut:
            moment = on.map(_moment, slot.read(), squares, count, decay)
            slot.assign(moment)
            return moment

        factored = [
            (p, axes) for p in parameters if (axes := self._factored_axes(p.variable.shape.dims))
        ]
        squares = [_sum_of_squares(on, p, [axis], p.grad) for p, axes in factored for axis in axes]
        moments, totals, parts = [], [], iter(summed_together(on, squares))
        for p, axes in factored:
            rows, columns = (
                on.map(
                    tf.expand_dims, updated(p.slots[n], next(parts), p.variable.shape[a].size), a
                )
                for n, a in zip(("vr", "vc"), axes, strict=True)
            )
            moments.append((rows, columns))
            over = storage_axes(on, p.weight, axes[1:])
            totals.append(sums.reduce(on, rows, axes[1:], over, keepdims=True))

        def row_factor(rows: tf.Tensor, total: tf.Tensor, count: int) -> tf.Tensor:
            return _inverse_root(rows) / _inverse_root(total / count)

        factors = {
            p.variable: [
                on.map(row_factor, rows, total, p.variable.shape[axes[1]].size),
                on.map(_inverse_root, columns),
            ]
            for (p, axes), (rows, columns), total in zip(
                factored, moments, summed_together(on, totals), strict=True
            )
        }
        return [
            factors.get(p.variable)
            or [on.map(_inverse_root, updated(p.slots["v"], on.map(tf.square, p.grad), 1))]
            for p in parameters
        ]
