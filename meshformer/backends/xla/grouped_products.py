"""Runs a grouped product as `ragged_dot` where XLA has a kernel for that, and else in tiles.

Without a kernel, XLA's `ragged_dot` would multiply every row by every group's matrix.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from meshformer.backends.xla.runtime import jax
from meshformer.program.grouped_product import GroupedProduct

log = logging.getLogger(__name__)
jnp, lax = jax.numpy, jax.lax
Method: TypeAlias = Callable[[GroupedProduct, jax.Array, jax.Array, jax.Array], jax.Array]

# With fewer rows than this, a product is limited by the time to read its weights.
_LEAST_TILE_ROWS = 128
# The most matrix entries that are copied for one batch of tiles.
_MOST_COPIED = 2**27
# The trial's groups have uneven sizes, one is empty, and some rows belong to no group.
_TRIAL_SIZES, _TRIAL_ROWS = (301, 0, 7, 420), 1024
# The error allowed, relative to the largest entry. Rounding errors are several times smaller, and a
# misplaced row gives a far larger one.
_TOLERANCE = 0.02


def _precision(product: GroupedProduct) -> str | None:
    # A GPU would otherwise multiply in TF32, and a TPU in bfloat16.
    return "highest" if product.dtype == "float32" else None


def ragged(product: GroupedProduct, x: jax.Array, y: jax.Array, sizes: jax.Array) -> jax.Array:
    """Computes the product with `ragged_dot`.

    A kernel may not write the rows that belong to no group, or the gradient of an empty group, so
    those are set to zero here.
    """
    if not product.is_gradient:
        result = lax.ragged_dot(x, y, sizes, _precision(product))
        return jnp.where(jnp.arange(product.rows)[:, None] < sizes.sum(), result, 0)
    over_rows = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    result = lax.ragged_dot_general(x, y, sizes, over_rows, _precision(product))
    return jnp.where(sizes[:, None, None] > 0, result, 0).astype("float32")


def tiled(product: GroupedProduct, x: jax.Array, y: jax.Array, sizes: jax.Array) -> jax.Array:
    """Pads each group to whole tiles, and multiplies batches of tiles by their matrices.

    The number of tiles is enough for any group sizes, so the host never has to read the sizes. A
    tile has about a quarter of an average group's rows, which keeps padding to about a fifth of all
    rows.
    """
    rows, groups = product.rows, product.groups
    share = 2 ** math.ceil(math.log2(rows / groups))
    size = max(share // 4, min(share, _LEAST_TILE_ROWS), 1)
    most = min(rows, rows // size + groups)
    batches = min(most, math.ceil(most * product.depth * product.width / _MOST_COPIED))
    tiles = jnp.arange(batches * math.ceil(most / batches)).reshape(batches, -1)

    counts, ends = -(-sizes // size), sizes.cumsum()
    # How far each group's rows move when the groups before it are padded.
    shifts = (counts.cumsum() - counts) * size - (ends - sizes)
    owners = (tiles[..., None] >= counts.cumsum()[:-1]).sum(-1)
    sources = (tiles * size - shifts[owners])[..., None] + jnp.arange(size)
    sources = jnp.where(sources < ends[owners][..., None], sources, rows)

    def take(values: jax.Array, places: jax.Array) -> jax.Array:
        return values.at[places].get(mode="fill", fill_value=0)

    multiply = functools.partial(jnp.matmul, precision=_precision(product))
    if product.is_gradient:

        def add(total: jax.Array, batch: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            owners, sources = batch
            parts = multiply(take(x, sources).mT, take(y, sources))
            return total.at[owners].add(parts.astype("float32")), None

        zeros = jnp.zeros((groups, product.depth, product.width), "float32")
        return lax.scan(add, zeros, (owners, sources))[0]
    results = lax.map(lambda batch: multiply(take(x, batch[1]), y[batch[0]]), (owners, sources))
    row, results = jnp.arange(rows), results.reshape(-1, product.width)
    places = row + shifts[(row[:, None] >= ends[:-1]).sum(-1)]
    return take(results, jnp.where(row < ends[-1], places, len(results)))


@functools.cache
def _passes_trial(product: GroupedProduct, device: jax.Device) -> bool:
    """Whether this device has a kernel for `ragged_dot`, and it gives the right results."""
    random, sizes = np.random.default_rng(0), np.array(_TRIAL_SIZES, np.int32)
    second = (product.rows,) if product.is_gradient else (product.groups, product.depth)
    x, y = (
        random.normal(size=shape).astype(product.dtype)
        for shape in ((product.rows, product.depth), (*second, product.width))
    )
    arguments = jax.device_put((x, y, sizes), device)
    try:
        kernel = jax.jit(functools.partial(ragged, product)).lower(*arguments).compile()
        # A TPU always has a kernel. Elsewhere, XLA replaces the instruction if it has none.
        if device.platform != "tpu" and " ragged-dot(" not in kernel.as_text():
            return False
        found = np.asarray(kernel(*arguments), np.float32)
    except jax.errors.JaxRuntimeError:
        return False
    x, y, ends = x.astype(np.float32), y.astype(np.float32), sizes.cumsum()
    wanted = np.zeros_like(found)
    for group, rows in enumerate(map(slice, ends - sizes, ends)):
        if product.is_gradient:
            wanted[group] = x[rows].T @ y[rows]
        else:
            wanted[rows] = x[rows] @ y[group]
    return bool(abs(found - wanted).max() < _TOLERANCE * abs(wanted).max())


def choose_method(product: GroupedProduct, mesh: jax.sharding.Mesh) -> Method:
    """Returns `ragged` if it passes a trial on one of the mesh's devices, and else `tiled`.

    The trial's widths have the same alignment as the product's. A topology has no device for a
    trial, so there a TPU uses `ragged` and a GPU uses `tiled`.
    """
    if devices := [x for x in jax.local_devices() if x in mesh.devices]:
        depth, width = (128 + size % 128 for size in (product.depth, product.width))
        small = product._replace(
            rows=_TRIAL_ROWS, groups=len(_TRIAL_SIZES), depth=depth, width=width
        )
        has_kernel = _passes_trial(small, devices[0])
    else:
        has_kernel = mesh.devices.flat[0].platform == "tpu"
    _log_once(product.is_gradient, has_kernel)
    return ragged if has_kernel else tiled


@functools.cache
def _log_once(is_gradient: bool, has_kernel: bool) -> None:
    what = "The gradients of dropless experts' weights" if is_gradient else "Dropless experts"
    log.info(f"{what} run as {'ragged_dot' if has_kernel else 'batches of tiles'}.")
