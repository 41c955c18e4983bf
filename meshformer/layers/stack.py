"""A stack of pre-norm residual layers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.registry import LAYERS
from meshformer.layers.context import Context, Mean, repeatable
from meshformer.layers.positions import prepare_positions
from meshformer.layers.weights import weight
from meshformer.ops.graph import graph_state
from meshformer.ops.loop import Blocks, LayerLoop, Sum, each_block
from meshformer.ops.recompute import recomputable
from meshformer.program.initializers import Constant

Layer = Callable[[mtf.Tensor, Context], mtf.Tensor]
# A norm's scale and, if there is one, its bias; or those of several norms, stacked.
Norm = Sequence[mtf.Tensor]


@LAYERS.register
@repeatable
def none(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Holds a place in the list of layers, and adds nothing."""
    return mtf.zeros_like(x)


class Repeats(NamedTuple):
    """Equal `blocks` of `period` layers each, from the layer `start` on."""

    start: int
    period: int
    blocks: int


def longest_repeats(layers: Sequence[Layer]) -> Repeats | None:
    """The run of equal blocks that, as a loop, leaves the fewest layers to compile."""
    best, saved = None, 0
    for period in range(1, len(layers) // 2 + 1):
        if len(layers) - period <= saved:
            break
        matched = 0
        for index in range(period, len(layers)):
            repeats = layers[index] is layers[index - period]
            matched = matched + 1 if repeats and hasattr(layers[index], "repeatable") else 0
            if matched > saved and matched % period == 0:
                start = index + 1 - matched - period
                best, saved = Repeats(start, period, matched // period + 1), matched
    return best


def _norm(x: mtf.Tensor, norm: Norm, context: Context) -> mtf.Tensor:
    hparams, (scale, *bias) = context.hparams, norm
    normalize = ops.layer_norm if hparams.normalization == "layer" else ops.rms_norm
    return ops.add_bias(normalize(x, scale, hparams.norm_epsilon), *bias or [None])


def _residual(x: mtf.Tensor, scope: str, layer: Layer, norm: Norm, context: Context) -> mtf.Tensor:
    with tf1.variable_scope(scope), recomputable(x.graph, context.hparams.recompute_grads):
        y = context.dropout(layer(_norm(x, norm, context), context))
    return ops.residual(x, y)


def _loop(
    x: mtf.Tensor, blocks: Blocks, layers: Sequence[Layer], norms: Norm, context: Context
) -> mtf.Tensor:
    loop, inner = LayerLoop(blocks, x.mesh), dataclasses.replace(context, losses={}, metrics={})

    def block(x: mtf.Tensor) -> mtf.Tensor:
        own = zip(*(ops.unstack(loop.part(stacked)) for stacked in norms), strict=True)
        for scope, layer, norm in zip(blocks.scopes[0], layers, own, strict=True):
            x = _residual(x, scope, layer, norm, inner)
        return x

    x = loop.run(block, x)
    for name, total in inner.losses.items():
        context.add_loss(name, Sum(total, blocks).output)
    for name, mean in inner.metrics.items():
        if len(set(names := blocks.names(name))) == 1:
            context.add_metric(name, Mean(*(Sum(part, blocks).output for part in mean)))
        else:
            for own, *parts in zip(names, *(each_block(p, blocks) for p in mean), strict=True):
                context.add_metric(own, Mean(*parts))
    return x


def layer_stack(x: mtf.Tensor, layer_types: list[str], context: Context) -> mtf.Tensor:
    """`x += layer(norm(x))` for each layer, and one more norm at the end."""
    mesh = context.mesh
    layers = [LAYERS.get(layer_type) for layer_type in layer_types]
    scopes = [f"{layer_type}_{index}" for index, layer_type in enumerate(layer_types)]
    # How many layers each stage of the stack has: None for one, or those of the loop.
    sizes: list[int | None] = [None] * (len(layers) + 1)
    least = graph_state(mesh.graph).loops_from
    repeats = longest_repeats(layers) if least <= len(layers) else None
    if repeats and repeats.blocks >= least:
        size = repeats.period * repeats.blocks
        sizes[repeats.start : repeats.start + size] = [size]

    shape = [mtf.Dimension("layer_norms", len(layers) + 1), context.dims.d_model]
    stacked = [weight(mesh, "layer_norm_scale", shape, Constant(1.0))]
    if context.hparams.use_bias:
        stacked.append(weight(mesh, "layer_norm_bias", shape, Constant(0.0)))
    *norms, last = zip(*(ops.split(part, sizes) for part in stacked), strict=True)

    prepare_positions(context)
    x, index = context.dropout(x), 0
    for count, norm in zip(sizes, norms, strict=False):
        if repeats and count:
            starts = range(index, index + count, repeats.period)
            blocks = Blocks(tuple(tuple(scopes[i : i + repeats.period]) for i in starts))
            x = _loop(x, blocks, layers[index : index + repeats.period], norm, context)
        else:
            x = _residual(x, scopes[index], layers[index], norm, context)
        index += count or 1
    return context.dropout(_norm(x, last, context))
