"""Initial weights of which any slice can be made alone, bit for bit."""

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshformer.config.mesh import Region, whole_region
from meshformer.program.hashing import fold_array, salt, seed_key

# Elements hashed at a time: few enough to stay in the cache.
_CHUNK = 2**16


class Initializer:
    """Makes slices for a trainer, and serves as a TensorFlow initializer for a master copy."""

    def slice(self, region: Region, seed: int) -> NDArray[np.float32]:
        raise NotImplementedError

    def __call__(self, shape: Sequence[int], dtype: Any = "float32", **_: Any) -> Any:
        from meshformer.compat import tf, tf1

        whole = whole_region(shape)
        return tf.cast(self.slice(whole, tf1.get_default_graph().seed or 0), dtype)


def _by_first_axis(values: float | tuple[float, ...], region: Region) -> NDArray[np.float32]:
    array = np.array(values, np.float32)
    return array[region[0]].reshape([-1] + [1] * (len(region) - 1)) if array.ndim else array


@dataclass(frozen=True)
class Constant(Initializer):
    """A tuple gives one value to each entry of the first axis."""

    value: float | tuple[float, ...]

    def slice(self, region: Region, seed: int) -> NDArray[np.float32]:
        return np.full(
            [part.stop - part.start for part in region], _by_first_axis(self.value, region)
        )


@functools.cache
def _quantiles(truncated: bool) -> NDArray[np.float32]:
    """A table, because a vectorised logarithm may round by an element's place in its slice."""
    normal = statistics.NormalDist()
    tail = normal.cdf(-2) if truncated else 0.0
    levels = tail + (1 - 2 * tail) * (np.arange(2**16) + 0.5) / 2**16
    values = np.array([normal.inv_cdf(level) for level in levels.tolist()])
    return (values / values.std()).astype(np.float32)


@dataclass(frozen=True)
class Normal(Initializer):
    """Normal values keyed by `name`, optionally cut off at two deviations and widened again.

    A tuple of deviations gives one to each entry of the first axis.
    """

    name: str
    deviation: float | tuple[float, ...]
    truncated: bool = False

    def slice(self, region: Region, seed: int) -> NDArray[np.float32]:
        *leading, columns = [np.arange(part.start, part.stop) for part in region] or [np.arange(1)]
        rows = np.array([seed_key(seed, salt(self.name))], np.uint32)
        for indices in leading:
            rows = fold_array(rows[:, None], indices).ravel()
        values = np.empty((len(rows), len(columns)), np.float32)
        stride = math.ceil(_CHUNK / len(columns))
        for start in range(0, len(rows), stride):
            keys = fold_array(rows[start : start + stride, None], columns)
            values[start : start + stride] = _quantiles(self.truncated).take(keys >> np.uint32(16))
        values = values.reshape([part.stop - part.start for part in region])
        values *= _by_first_axis(self.deviation, region)
        return values
