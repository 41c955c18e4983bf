"""Dropout and uniform noise that are the same on every mesh.

Each random value is a hash of its seed, a salt and its global indices, so every device computes its
slice of the same whole draw.
"""

from typing import Any, TypeAlias

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, like, to_float32
from meshformer.ops.capabilities import Index
from meshformer.ops.fusion import fused
from meshformer.ops.hashing import dropout_factor, fold

# For each axis of a slice: its size if the noise varies along it, and otherwise 1.
Sizes = tuple[int, ...]
# A number that distinguishes draws with the same seeds. In a loop it is a tensor, since each block
# needs its own.
Salt: TypeAlias = int | mtf.Tensor


def _keys(sizes: Sizes, seeds: tf.Tensor, salt: tf.Tensor, *offsets: Index | None) -> tf.Tensor:
    """Returns random uint32 keys that broadcast against a slice.

    The slice's leading axes are those of `seeds`. Each further axis has an offset, which is the
    global index of its first entry, or None if the noise is the same along that axis.
    """
    keys = tf.reshape(fold(seeds, salt), [*seeds.shape, *[1] * len(offsets)])
    for axis, (size, offset) in enumerate(zip(sizes, offsets, strict=True)):
        if offset is not None:
            index = tf.reshape(tf.range(size) + offset, [size, *[1] * (len(sizes) - axis - 1)])
            keys = fold(keys, index)
    return keys


class _Noise(Op):
    """The base of the random operations, whose output begins with the dimensions of the seeds."""

    def __init__(
        self,
        name: str,
        x: mtf.Tensor | None,
        seeds: mtf.Tensor,
        salt: Salt,
        varied: Dims,
        output: tuple[Dims, tf.DType],
    ) -> None:
        self._salt = salt if isinstance(salt, int) else None
        super().__init__(name, [x, seeds, salt if self._salt is None else None], [output])
        self.varied = varied

    def key_parts(self, on: Devices, seeds: LaidOut, salt: LaidOut) -> list[Any]:
        """Returns the arguments of `_keys` for the output's slices."""
        dims = self.output.shape[self.arguments[1].shape.ndims :]
        sizes = tuple(on.size(dim) if dim in self.varied else 1 for dim in dims)
        offsets = [on.offset(dim) if dim in self.varied else None for dim in dims]
        if salt is None:
            # The salt is passed as a tensor, so that all layers share one traced kernel.
            salt = on.map(lambda: tf.constant(self._salt, tf.uint32))
        return [sizes, seeds, salt, *offsets]


@fused
def _drop(x: tf.Tensor, rate: float, *key_parts: Any) -> tf.Tensor:
    return tf.cast(to_float32(x) * dropout_factor(_keys(*key_parts), rate), x.dtype)


class _Dropout(_Noise):
    def __init__(
        self, x: mtf.Tensor, seeds: mtf.Tensor, salt: Salt, rate: float, varied: Dims
    ) -> None:
        super().__init__("dropout", x, seeds, salt, varied, like(x))
        self.rate = rate

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        # The mask is drawn again, which is cheaper than keeping it.
        _, seeds, salt = self.arguments
        return [dropout(dy, seeds, self._salt if salt is None else salt, self.rate, self.varied)]

    def compute(self, on: Devices, x: LaidOut, *keys: LaidOut) -> LaidOut:
        return on.map(_drop, x, self.rate, *self.key_parts(on, *keys))


def dropout(x: mtf.Tensor, seeds: mtf.Tensor, salt: Salt, rate: float, varied: Dims) -> mtf.Tensor:
    """Zeroes entries of `x` with probability `rate`, and divides the others by `1 - rate`.

    `x` must begin with the dimensions of `seeds`. The mask varies along those and along `varied`,
    and is broadcast along all others. Each `salt` gives a different mask.
    """
    return _Dropout(x, seeds, salt, rate, varied).output if rate else x


_fused_keys = fused(_keys)


class _Keys(_Noise):
    def __init__(self, seeds: mtf.Tensor, salt: Salt, varied: Dims) -> None:
        output = [*seeds.shape, *varied], tf.uint32
        super().__init__("random_keys", None, seeds, salt, varied, output)

    def compute(self, on: Devices, _: None, *keys: LaidOut) -> LaidOut:
        return on.map(_fused_keys, *self.key_parts(on, *keys))


def random_keys(seeds: mtf.Tensor, salt: Salt, varied: Dims) -> mtf.Tensor:
    """Returns random uint32 values with the dimensions of `seeds`, followed by `varied`."""
    return _Keys(seeds, salt, varied).output


def uniform(seeds: mtf.Tensor, salt: Salt, varied: Dims) -> mtf.Tensor:
    """Returns random float32 in [0, 1) with the dimensions of `seeds`, followed by `varied`."""

    def to_unit(keys: tf.Tensor) -> tf.Tensor:
        return to_float32(tf.bitwise.right_shift(keys, 8)) * 2.0**-24

    return mtf.cwise(to_unit, [random_keys(seeds, salt, varied)], tf.float32)
