"""Initializers that can draw any slice of a weight alone, with the same bits as in the whole."""

import functools
import math
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from meshformer import process
from meshformer.config.mesh import Region, whole_region
from meshformer.program.hashing import fold, fold_array, salt, seed_key

# The number of elements hashed at a time, which is small enough for the CPU's cache.
_CHUNK = 2**16
# Below this many values, one thread draws them faster than a compilation or a thread pool could
# start.
MANY_VALUES = 2**22


class Lookup(NamedTuple):
    """A slice as a matrix, whose elements are picked from a table by a hash of row and column.

    Drawing it takes only 32-bit integer arithmetic, so every device gives the same bits. All
    rounding was done on the host, when the table was made. `keys` has a hash for each row, and
    `columns` has each column's index. `choices` is broadcast to the matrix, and says which row of
    `table` each element picks from.
    """

    table: Any
    choices: Any
    keys: Any
    columns: Any

    def draw(self) -> Any:
        """Computes the matrix with NumPy or JAX, whichever the fields' arrays belong to."""
        width = np.uint32(self.table.shape[1])
        places = (fold(self.keys, self.columns) >> np.uint32(16)) & (width - np.uint32(1))
        return self.table.take(self.choices * width + places, mode="clip")


class Initializer:
    """Draws slices of a weight. It can also be called as an ordinary TensorFlow initializer."""

    def slice(self, region: Region, seed: int) -> NDArray[np.float32]:
        raise NotImplementedError

    def lookup(self, region: Region, seed: int) -> Lookup | None:
        """Returns what a device needs to draw the slice itself, or None if only the host can."""
        return None

    def __call__(self, shape: Sequence[int], dtype: Any = "float32", **_: Any) -> Any:
        from meshformer.compat import tf, tf1

        whole = whole_region(shape)
        return tf.cast(self.slice(whole, tf1.get_default_graph().seed or 0), dtype)


def _by_first_axis(values: float | tuple[float, ...], region: Region) -> NDArray[np.float32]:
    array = np.array(values, np.float32)
    return array[region[0]].reshape([-1] + [1] * (len(region) - 1)) if array.ndim else array


def _lookup(
    key: int, values: NDArray[np.float32], factor: float | tuple[float, ...], region: Region
) -> Lookup:
    """Returns a `Lookup` that picks from `values` times `factor`.

    The number of `values` is a power of two. A tuple has a factor for each entry of the first axis.
    """
    *leading, columns = [np.arange(part.start, part.stop) for part in region] or [np.arange(1)]
    keys = np.array([key], np.uint32)
    for indices in leading:
        keys = fold_array(keys[:, None], indices).ravel()
    factors = _by_first_axis(factor, region).reshape(-1, 1)
    choices = np.arange(len(factors), dtype=np.uint32)
    choices = choices.repeat(len(keys) // len(choices))[:, None] if leading else choices[None]
    return Lookup(values * factors, choices, keys[:, None], columns.astype(np.uint32))


@dataclass(frozen=True)
class Constant(Initializer):
    """Fills a weight with `value`. A tuple has a value for each entry of the first axis."""

    value: float | tuple[float, ...]

    def slice(self, region: Region, seed: int) -> NDArray[np.float32]:
        return np.full(
            [part.stop - part.start for part in region], _by_first_axis(self.value, region)
        )

    def lookup(self, region: Region, seed: int) -> Lookup:
        return _lookup(0, np.ones(1, np.float32), self.value, region)


@functools.cache
def _quantiles(truncated: bool) -> NDArray[np.float32]:
    """Returns 2**16 quantiles of a normal distribution, scaled to a standard deviation of 1.

    Values are picked from this table and not computed, because a vectorised logarithm may round
    differently depending on an element's place in its slice.
    """
    normal = statistics.NormalDist()
    tail = normal.cdf(-2) if truncated else 0.0
    levels = tail + (1 - 2 * tail) * (np.arange(2**16) + 0.5) / 2**16
    values = np.array([normal.inv_cdf(level) for level in levels.tolist()])
    return (values / values.std()).astype(np.float32)


@dataclass(frozen=True)
class Normal(Initializer):
    """Draws normal values that depend on the seed and on `name`.

    With `truncated`, they are cut off at two standard deviations, and rescaled so that their
    standard deviation is still `deviation`. A tuple has a deviation for each entry of the first
    axis.
    """

    name: str
    deviation: float | tuple[float, ...]
    truncated: bool = False

    def lookup(self, region: Region, seed: int) -> Lookup:
        key = seed_key(seed, salt(self.name))
        return _lookup(key, _quantiles(self.truncated), self.deviation, region)

    def slice(self, region: Region, seed: int) -> NDArray[np.float32]:
        whole = self.lookup(region, seed)
        values = np.empty((len(whole.keys), len(whole.columns)), np.float32)
        stride = math.ceil(_CHUNK / len(whole.columns))

        def draw(starts: Sequence[int]) -> None:
            for start in starts:
                rows = np.s_[start : start + stride]
                part = whole._replace(choices=whole.choices[rows], keys=whole.keys[rows])
                values[rows] = part.draw()

        starts = range(0, len(values), stride)
        if values.size < MANY_VALUES:
            draw(starts)
        else:
            with ThreadPoolExecutor(cores := process.cores()) as pool:
                list(pool.map(draw, np.array_split(starts, cores)))
        return values.reshape([part.stop - part.start for part in region])
