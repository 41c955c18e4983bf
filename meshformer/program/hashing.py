"""Random numbers as hashes of a key and an index, so that any slice of a draw can be made alone.

Each dimension's index is hashed in separately. So there is no flat index to overflow, and a value
does not depend on the sizes of the dimensions. `ops.hashing` computes the same hashes in a model's
graph.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Chris Wellons's "lowbias32" constants. Each round xors with a right shift, and then multiplies.
ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
GOLDEN = 0x9E3779B9


def salt(name: str) -> int:
    return zlib.crc32(name.encode())


def _mix(x: Any) -> Any:
    for shift, factor in ROUNDS:
        x ^= x >> np.uint32(shift)
        x *= np.uint32(factor)
    return x


def fold(key: Any, index: Any) -> Any:
    """Hashes a key and an index to a new key. Both are uint32 arrays of NumPy or JAX, broadcast."""
    return _mix(key + _mix(index + np.uint32(GOLDEN)))


def fold_array(key: ArrayLike, index: ArrayLike) -> NDArray[np.uint32]:
    """Applies `fold` to any integers, and returns a NumPy array with at least one axis."""
    return fold(*(np.atleast_1d(x).astype(np.uint32) for x in (key, index)))


def seed_key(seed: int, *indices: int) -> int:
    """Hashes a seed of any size and sign, and any further `indices`, to a 32-bit key."""
    key = fold_array(salt(str(seed)), 0)
    for index in indices:
        key = fold_array(key, index % 2**32)
    return int(key[0])
