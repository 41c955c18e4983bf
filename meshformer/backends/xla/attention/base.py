"""The interface and the masks that all attention kernels share.

Arrays are [rows, heads, length, d_kv]. A query's log sum is the logsumexp of its scores, and the
log sums are [rows, heads, length].
"""

import abc
from typing import NamedTuple, TypeAlias

from meshformer.backends.xla.runtime import jax
from meshformer.program.attention import Block

jnp = jax.numpy
Array: TypeAlias = jax.Array

# A query that sees no key gets the log sum `_FLOOR`, as in the unfused attention. A kernel's
# backward pass gets `_CEILING` for it, which makes all of its attention weights zero.
_FLOOR, _CEILING = -1e29, 1e9


class Segments(NamedTuple):
    """The segment ids of the queries, [rows, length], and of the keys, [rows, memory length]."""

    queries: Array
    keys: Array


def allowed(block: Block, segments: Segments) -> Array:
    """Which keys each query sees, as [rows or 1, length, memory length]."""
    queries = jnp.arange(block.length)[None, :, None] + block.lag
    ahead = queries - jnp.arange(block.memory_length)
    mask = ahead >= 0 if block.causal else jnp.ones(ahead.shape, bool)
    if block.window:
        mask &= abs(ahead) < block.window
    if block.segments:
        mask &= segments.queries[:, :, None] == segments.keys[:, None]
    return mask


class Kernel(abc.ABC):
    """A fused attention kernel.

    A subclass may return any values for a query that sees no key, and for a key that no query sees.
    `attend` and `gradients` overwrite those.
    """

    def for_trial(self) -> tuple["Kernel", int]:
        """The kernel to test in this one's place, and the segments in a packed row of the test."""
        return self, 3

    @abc.abstractmethod
    def refusal(self, block: Block) -> str | None:
        """Names the feature of this block that the kernel does not support, or returns None."""

    @abc.abstractmethod
    def forward(self, block: Block, segments: Segments, *qkv: Array) -> tuple[Array, Array]:
        """Returns attention's output and each query's log sum."""

    @abc.abstractmethod
    def backward(self, block: Block, segments: Segments, *arrays: Array) -> tuple[Array, ...]:
        """Takes dy, y, the log sums, q, k and v, and returns the gradients of q, k and v."""

    def attend(
        self, block: Block, segments: Segments, visible: Array, *qkv: Array
    ) -> tuple[Array, Array]:
        y, log_sum = self.forward(block, segments, *qkv)
        sees = _unmasked(block, segments, visible, -1)
        return _only(sees, y, 0), _only(sees, log_sum[..., None], _FLOOR)

    def gradients(
        self, block: Block, segments: Segments, visible: Array, *arrays: Array
    ) -> tuple[Array, ...]:
        dy, y, log_sum, *qkv = arrays
        sees, seen = (_unmasked(block, segments, visible, axis) for axis in (-1, -2))
        log_sum = _only(sees, log_sum, _CEILING)[..., 0]
        dq, dk, dv = self.backward(block, segments, dy, y, log_sum, *qkv)
        return _only(sees, dq, 0), _only(seen, dk, 0), _only(seen, dv, 0)


def _unmasked(block: Block, segments: Segments, visible: Array, axis: int) -> Array | None:
    """Marks the queries that see a key (`axis` -1), or the keys that are seen (`axis` -2).

    None means that all of them are marked.
    """
    if block.lag or (block.segments and not block.shared):
        return (allowed(block, segments).any(axis) & visible)[:, None, :, None]
    return visible if block.may_be_hidden else None


def _only(where: Array | None, x: Array, otherwise: float) -> Array:
    return x if where is None else jnp.where(where, x, otherwise)
