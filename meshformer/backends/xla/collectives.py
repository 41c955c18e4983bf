"""The JAX collectives that replace a program's custom calls, with workarounds for CPUs."""

import functools
from collections.abc import Callable

import numpy as np

from meshformer.backends.xla.runtime import jax

jnp, lax = jax.numpy, jax.lax

_REDUCTIONS = {"SUM": lax.psum, "MAX": lax.pmax, "MIN": lax.pmin}
# This is larger than the 1 MiB pieces in which Gloo sends an all-reduce.
_WIDE_MESSAGE_BYTES = 2**21


def uses_gloo() -> bool:
    return jax.distributed.is_initialized() and jax.default_backend() == "cpu"


def _flat_all_to_all(x: jax.Array, over: str, split: int, concat: int) -> jax.Array:
    """An all-to-all that exchanges one vector, in which the devices' parts follow each other.

    XLA's CPU compiler makes each device's part an operand of its own, and may then choose different
    memory layouts for them, such as where one is the result of a transpose. Its own verifier
    rejects that. The parts of a vector have only one possible layout.
    """
    parts = jnp.moveaxis(_unflattened(x, split, lax.axis_size(over)), split, 0)
    parts = lax.all_to_all(parts.ravel(), over, 0, 0, tiled=True).reshape(parts.shape)
    return lax.collapse(jnp.moveaxis(parts, 0, concat), concat, concat + 2)


def _unflattened(x: jax.Array, axis: int, count: int) -> jax.Array:
    """Splits `axis` into two axes, of which the first has the size `count`."""
    return x.reshape(*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])


def _reduce_scatter(x: jax.Array, over: str, axis: int) -> jax.Array:
    if not uses_gloo():
        return lax.psum_scatter(x, over, scatter_dimension=axis, tiled=True)
    # Gloo's own reduce-scatter is reported to sometimes give wrong sums above a few MiB.
    parts = _flat_all_to_all(x, over, axis, axis)
    return _unflattened(parts, axis, lax.axis_size(over)).sum(axis, x.dtype)


COLLECTIVES: dict[str, Callable[..., jax.Array]] = {
    "all_reduce": lambda x, over, reduction: _REDUCTIONS[reduction](x, tuple(over)),
    "all_gather": lambda x, over, axis: lax.all_gather(x, over, axis=axis, tiled=True),
    "reduce_scatter": _reduce_scatter,
    "all_to_all": lambda x, over, split, concat: lax.all_to_all(x, over, split, concat, tiled=True),
    "permute": lambda x, over, pairs: lax.ppermute(x, over, list(map(tuple, pairs))),
}


def collectives_for(platform: str) -> dict[str, Callable[..., jax.Array]]:
    """The function for each kind of collective, on devices of this platform."""
    return COLLECTIVES | {"all_to_all": _flat_all_to_all} if platform == "cpu" else COLLECTIVES


@functools.cache
def widen_sockets(mesh: jax.sharding.Mesh, axes: tuple[str, ...]) -> None:
    """Sends one large message between each pair of devices, to enlarge Gloo's socket buffers.

    Gloo grows a socket's buffer to the largest message so far. A message that only just fits then
    waits 40 ms for a delayed acknowledgement every time.
    """

    def on_device() -> jax.Array:
        shape = lax.axis_size(axes), _WIDE_MESSAGE_BYTES
        message = lax.full(shape, lax.axis_index(axes), np.uint8)
        return lax.all_to_all(message, axes, 0, 0).max(1)

    each = jax.sharding.PartitionSpec(mesh.axis_names)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=(), out_specs=each, check_vma=False)
    jax.block_until_ready(jax.jit(run)())
