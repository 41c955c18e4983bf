"""Runs each kind of collective on known values at start-up, so that no wrong one goes unnoticed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from meshformer.backends.xla.collectives import collectives_for
from meshformer.backends.xla.runtime import jax
from meshformer.config.mesh import MeshSpec

_PRIME = 251


def _values(device: Any, places: Any) -> Any:
    """A device's test input, as NumPy or JAX integers that float32 can sum exactly."""
    return (device % _PRIME + 1) * (places % _PRIME + 2) % _PRIME


def _computed(mesh: jax.sharding.Mesh, axis: str) -> dict[str, jax.Array]:
    size, collectives = mesh.shape[axis], collectives_for(mesh.devices.flat[0].platform)

    def on_device() -> dict[str, jax.Array]:
        x = _values(jax.lax.axis_index(mesh.axis_names), np.arange(size)).astype(np.float32)
        return {
            "all-reduce": collectives["all_reduce"](x, [axis], "SUM"),
            "maximum": collectives["all_reduce"](x, [axis], "MAX"),
            "all-gather": collectives["all_gather"](x[:1], axis, 0),
            "reduce-scatter": collectives["reduce_scatter"](x, axis, 0),
            "all-to-all": collectives["all_to_all"](x, axis, 0, 0),
            "permute": collectives["permute"](x, axis, [(i, (i + 1) % size) for i in range(size)]),
        }

    each = jax.sharding.PartitionSpec(mesh.axis_names)
    run = jax.shard_map(on_device, mesh=mesh, in_specs=(), out_specs=each, check_vma=False)
    return jax.block_until_ready(jax.jit(run)())


def _expected(mesh: MeshSpec, axis: str, device: int) -> dict[str, np.ndarray]:
    own, places = mesh.coordinates(device)[axis], np.arange(mesh.axes[axis])
    rows = _values(np.array(mesh.group(device, axis))[:, None], places)
    return {
        "all-reduce": rows.sum(0),
        "maximum": rows.max(0),
        "all-gather": rows[:, 0],
        "reduce-scatter": rows.sum(0)[[own]],
        "all-to-all": rows[:, own],
        "permute": rows[own - 1],
    }


def wrong_collectives(mesh: jax.sharding.Mesh) -> Iterator[str]:
    """Describes each wrong result that a device of this process gets. All workers must run it."""
    spec = MeshSpec(dict(mesh.shape), {}, {}, ())
    numbers = {device: number for number, device in enumerate(mesh.devices.flat)}
    for axis in (axis for axis, size in mesh.shape.items() if size > 1):
        for kind, result in _computed(mesh, axis).items():
            for shard in result.addressable_shards:
                device = numbers[shard.device]
                if not np.array_equal(shard.data, _expected(spec, axis, device)[kind]):
                    yield f"the {kind} over mesh axis {axis} gives device {device} a wrong result"
