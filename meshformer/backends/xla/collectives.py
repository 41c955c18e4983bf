"""What fills a program's holes for collectives, and what Gloo needs to carry them between CPUs."""

import functools
from collections.abc import Callable

import numpy as np

from meshformer.backends.xla.runtime import jax

lax = jax.lax

_REDUCTIONS = {"SUM": lax.psum, "MAX": lax.pmax, "MIN": lax.pmin}
# Above the 1 MiB pieces of Gloo's all-reduce.
_WIDE_MESSAGE_BYTES = 2**21


def uses_gloo() -> bool:
    return jax.distributed.is_initialized() and jax.default_backend() == "cpu"


def _reduce_scatter(x: jax.Array, over: str, axis: int) -> jax.Array:
    if not uses_gloo():
        return lax.psum_scatter(x, over, scatter_dimension=axis, tiled=True)
    # Gloo's own is reported to give wrong sums now and then, from a few MiB on.
    shape = (*x.shape[:axis], lax.axis_size(over), -1, *x.shape[axis + 1 :])
    return lax.all_to_all(x.reshape(shape), over, axis, 0).sum(0, x.dtype)


COLLECTIVES: dict[str, Callable[..., jax.Array]] = {
    "all_reduce": lambda x, over, reduction: _REDUCTIONS[reduction](x, tuple(over)),
    "all_gather": lambda x, over, axis: lax.all_gather(x, over, axis=axis, tiled=True),
    "reduce_scatter": _reduce_scatter,
    "all_to_all": lambda x, over, split, concat: lax.all_to_all(x, over, split, concat, tiled=True),
    "permute": lambda x, over, pairs: lax.ppermute(x, over, list(map(tuple, pairs))),
}


@functools.cache
def widen_sockets(mesh: jax.sharding.Mesh, axes: tuple[str, ...]) -> None:
    """Gloo grows a socket's buffer to the largest message so far. One that only just fits then
    waits 40 ms for a delayed acknowledgement, each time. So each pair first sends a large one."""

    def on_device() -> jax.Array:
        shape = lax.axis_size(axes), _WIDE_MESSAGE_BYTES
        message = lax.full(shape, lax.axis_index(axes), np.uint8)
        return lax.all_to_all(message, axes, 0, 0).max(1)

    each = jax.sharding.PartitionSpec(mesh.axis_names)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=(), out_specs=each, check_vma=False)
    jax.block_until_ready(jax.jit(run)())
