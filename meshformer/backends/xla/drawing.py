"""Draws a variable's random initial values directly on the devices that hold it."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from meshformer.backends.xla.runtime import jax
from meshformer.program.initializers import Lookup

_AXIS = "holders"


@functools.cache
def _drawing(mesh: jax.sharding.Mesh) -> Callable[..., jax.Array]:
    """The function that draws one block. It is compiled once for each shape, for all devices."""

    def on_device(shard: jax.Array, block: jax.Array, lookup: Lookup) -> jax.Array:
        values = lookup.draw()
        if values.size == shard.size:
            return values.reshape(shard.shape)
        return jax.lax.dynamic_update_index_in_dim(shard, values.reshape(shard.shape[1:]), block, 0)

    own, same = jax.sharding.PartitionSpec(_AXIS), jax.sharding.PartitionSpec()
    function = jax.shard_map(on_device, mesh=mesh, in_specs=(own, same, own), out_specs=own)
    return jax.jit(function, donate_argnums=0, keep_unused=True)


def drawn(
    shards: Mapping[jax.Device, jax.Array | None],
    shape: tuple[int, ...],
    block: int,
    lookups: Sequence[Lookup],
) -> list[jax.Array]:
    """Returns each device's shard, with one `block` filled from that device's lookup.

    The old shards are donated. A device that has none yet starts from zeros. Only this process's
    devices take part, so no worker waits for another.
    """
    mesh = jax.sharding.Mesh(np.array(list(shards)), (_AXIS,))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(_AXIS))
    joined, dtype = (len(shards) * shape[0], *shape[1:]), lookups[0].table.dtype
    with jax.enable_x64(True):
        old = dict(shards)
        if any(shard is None for shard in shards.values()):
            zeros = jax.numpy.zeros(joined, dtype, device=sharding).addressable_shards
            old |= {x.device: x.data for x in zeros if shards[x.device] is None}
        whole = jax.make_array_from_single_device_arrays(joined, sharding, list(old.values()))
        lookup = jax.device_put(Lookup(*map(np.concatenate, zip(*lookups, strict=True))), sharding)
        result = _drawing(mesh)(whole, np.int32(block), lookup)
    new = {shard.device: shard.data for shard in result.addressable_shards}
    return [new[device] for device in shards]
