"""Tests a kernel on the device before a run relies on it.

What cuDNN supports depends on the GPU and on the versions of three pieces of software. For an
unsupported case, it may return wrong numbers without an error.
"""

import functools

import numpy as np

from meshformer.backends.xla.attention.base import Array, Kernel, Segments, allowed, jnp
from meshformer.backends.xla.options import compiled
from meshformer.backends.xla.runtime import jax
from meshformer.program.attention import Block

_LONGEST = 512
# The error allowed, relative to the largest entry. Rounding errors are several times smaller, and a
# wrong mask gives a far larger one.
_TOLERANCE = 0.05


def _shrunk(block: Block) -> Block:
    length, group = min(block.length, _LONGEST), block.heads // block.memory_heads
    memory_heads = min(block.memory_heads, 2)
    return block._replace(
        rows=3,
        heads=memory_heads * group,
        memory_heads=memory_heads,
        length=length,
        memory_length=min(block.memory_length, _LONGEST),
        window=block.window and min(block.window, _LONGEST // 2),
        lag=int(np.sign(block.lag)) * length,
    )


def _segments(block: Block, count: int) -> Segments:
    """Makes segment ids for the trial's three rows.

    The first row has `count` segments, with a long one in the middle. The other two rows have one
    each, and the second row's queries are padded.
    """

    def ids(length: int, power: float, padding: float) -> np.ndarray:
        place = np.arange(length) / length
        padded = (place < 1 - padding) | (count == 1)
        share = np.interp(place**power, [0, 0.3, 0.6, 1], [0, 0.5, 0.5, 1])
        return np.stack([1 + count * share, padded, np.ones(length)])

    queries = ids(block.length, 1.5, 0.3)
    keys = queries if block.shared else ids(block.memory_length, 0.7, 0)
    return Segments(queries.astype(np.int32), keys.astype(np.int32))


def reference(block: Block, segments: Segments, *qkv: Array) -> tuple[Array, Array]:
    """Computes attention by its definition, in float32."""
    q, k, v = (jnp.repeat(x.astype("float32"), block.heads // x.shape[1], 1) for x in qkv)
    mask = allowed(block, segments)[:, None]
    scores = jnp.where(mask, jnp.matmul(q, k.mT, precision="highest"), -1e30)
    y = jnp.matmul(jax.nn.softmax(scores) * mask, v, precision="highest")
    return y, jax.nn.logsumexp(scores, -1, keepdims=True)


def _error(kernel: Kernel, block: Block, segments: Segments, dy: Array, *qkv: Array) -> Array:
    y, pull, log_sum = jax.vjp(functools.partial(reference, block, segments), *qkv, has_aux=True)
    found, found_sum = kernel.attend(block, segments, True, *qkv)
    grads = kernel.gradients(block, segments, True, dy, found, found_sum, *qkv)
    wanted = y, jnp.maximum(log_sum, -1), *pull(dy.astype("float32"))
    pairs = zip((found, jnp.maximum(found_sum, -1), *grads), wanted, strict=True)
    errors = [abs(a.astype("float32") - b).max() / (abs(b).max() + 0.1) for a, b in pairs]
    return jnp.stack(errors).max()


@functools.cache
def _failure(
    kernel: Kernel, block: Block, count: int, device: jax.Device, deterministic: bool
) -> str | None:
    random = np.random.default_rng(0)
    queries, keys = (block.heads, block.length), (block.memory_heads, block.memory_length)
    arrays = [
        (random.normal(size=(block.rows, *shape, block.d_kv)) * block.d_kv**-0.25).astype(
            block.dtype
        )
        for shape in (queries, queries, keys, keys)
    ]
    arguments = jax.device_put((_segments(block, count), *arrays), device)
    try:
        lowered = jax.jit(functools.partial(_error, kernel, block)).lower(*arguments)
        error = float(compiled(lowered, device.platform, deterministic)(*arguments))
    except Exception as refusal:
        return str(refusal).strip().partition("\n")[0][:200]
    return None if error < _TOLERANCE else f"its results are off by {error:.2g}"


def failure(
    kernel: Kernel, block: Block, count: int, device: jax.Device, deterministic: bool
) -> str | None:
    """Tests the kernel on a small block like this one, with `count` segments in a row.

    Returns a description of the failure, or None if the kernel passes.
    """
    return _failure(kernel, _shrunk(block), count, device, deterministic)
