"""Position encodings that act inside attention: rotary, and T5's relative bias."""

import numpy as np
from numpy.typing import NDArray

from meshformer import ops
from meshformer.compat import mtf
from meshformer.config.groups import PositionsConfig
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.layers.context import Context
from meshformer.layers.rotary import rotary_tables


def relative_buckets(buckets: int, reach: int, causal: bool) -> NDArray[np.int32]:
    """Returns T5's bucket for each key-minus-query distance from -reach to reach.

    In each direction, half of the buckets hold one distance each. The others divide the remaining
    distances on a logarithmic scale.
    """
    distance = np.arange(-reach, reach + 1)
    if causal:
        size, first = np.maximum(-distance, 0), np.zeros_like(distance)
    else:
        buckets //= 2
        size, first = np.abs(distance), np.where(distance > 0, buckets, 0)
    exact = buckets // 2
    if reach <= exact:
        raise MeshformerError(
            f"relative_attention_max_distance ({reach}) must be above the "
            f"{counted(exact, 'distance')} that have a bucket each. Raise it, or lower "
            "relative_attention_num_buckets."
        )
    # This is float32 as in T5, so that a distance on the edge between two buckets rounds the same
    # way.
    growth = np.log(np.maximum(size, 1).astype(np.float32) / exact) / np.float32(
        np.log(reach / exact)
    )
    far = np.minimum(exact + (growth * (buckets - exact)).astype(np.int32), buckets - 1)
    return (first + np.where(size < exact, size, far)).astype(np.int32)


def rotated_part(d_kv: mtf.Dimension, share: float) -> mtf.Dimension:
    """Returns the dimension of a head's rotated entries. `share` is `partial_rotary_factor`."""
    width = int(d_kv.size * share)
    if share == 1 and width % 2:
        raise MeshformerError(f"rotary positions need an even d_kv, and it is {width}.")
    if width % 2 or not width:
        raise MeshformerError(
            f"partial_rotary_factor={share} rotates {width} of a head's {d_kv.size} entries. They "
            "rotate in pairs, so choose a factor that gives an even number above 0."
        )
    return d_kv if share == 1 else mtf.Dimension("rotated", width)


def rotation(context: Context, width: mtf.Dimension) -> list[mtf.Tensor]:
    """Returns the tables for `ops.rotate` of this `width`, by `rope_theta` and `rope_scaling`."""
    config, tokens = context.hparams[PositionsConfig], context.tokens
    return rotary_tables(
        tokens.position, width, config.rope_theta, config.rope_scaling, tokens.text_length
    )


def prepare_positions(context: Context) -> None:
    """Puts the rotary tables or the relative bias in the context, for all layers of a stack."""
    config, dims = context.hparams[PositionsConfig], context.dims
    if config.position_encoding == "rotary":
        rotated = rotated_part(dims.d_kv, config.partial_rotary_factor)
        context.rotary = rotation(context, rotated)
        if config.rope_local_theta:
            position = context.tokens.position
            context.local_rotary = rotary_tables(position, rotated, config.rope_local_theta)
    elif config.position_encoding == "relative":
        buckets = mtf.Dimension("buckets", config.relative_attention_num_buckets)
        table = context.weight("relative_attention_bias", [buckets, dims.heads], 1.0)
        ids = relative_buckets(buckets.size, config.relative_attention_max_distance, context.causal)
        distance = mtf.Dimension("distance", len(ids))
        bias = ops.lookup(table, mtf.import_tf_tensor(context.mesh, ids, [distance]))
        context.relative_bias = ops.transpose(bias, [dims.heads, distance])
