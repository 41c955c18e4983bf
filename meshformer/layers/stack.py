"""A stack of residual layers, with their norms."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.groups import MeshConfig, TransformerConfig
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError, either
from meshformer.io.units import counted
from meshformer.layers.calling import Layer, call_layer
from meshformer.layers.context import Context, Mean, WholeBlock, is_repeatable, repeatable
from meshformer.layers.exact_stack import one_layer, share_with_layers, summing_over_layers
from meshformer.layers.positions import prepare_positions
from meshformer.layers.weights import weight
from meshformer.ops.graph import GraphState, graph_state
from meshformer.ops.loop import Blocks, LayerLoop, Sum, each_block
from meshformer.ops.recompute import recomputable
from meshformer.ops.variables import marking_matrices
from meshformer.program.initializers import Constant

# Whichever of `norm_scale`, `norm_bias`, `post_norm_scale` and `post_norm_bias` a layer has. For a
# loop, each tensor stacks those of all its layers.
Norms = dict[str, mtf.Tensor]


@LAYERS.register
@repeatable
def none(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """A layer that adds nothing, as a placeholder in the list of layers."""
    return mtf.zeros_like(x)


class Repeats(NamedTuple):
    """A run of `blocks` equal blocks of `period` layers each, which begins at layer `start`."""

    start: int
    period: int
    blocks: int


def longest_repeats(layers: Sequence[Layer]) -> Repeats | None:
    """Finds the run of equal blocks that, as a loop, leaves the fewest layers to compile."""
    best, saved = None, 0
    for period in range(1, len(layers) // 2 + 1):
        if len(layers) - period <= saved:
            break
        matched = 0
        for index in range(period, len(layers)):
            repeats = layers[index] is layers[index - period]
            matched = matched + 1 if repeats and is_repeatable(layers[index]) else 0
            if matched > saved and matched % period == 0:
                start = index + 1 - matched - period
                best, saved = Repeats(start, period, matched // period + 1), matched
    return best


def equal_groups(layers: Sequence[Layer]) -> list[int]:
    """Returns every number of identical groups into which the layers can be divided."""
    layers, counts = list(layers), range(1, len(layers) + 1)
    return [n for n in counts if layers == layers[: len(layers) // n] * n]


def _pipeline(layer_types: list[str], stages: int, rounds: int) -> Repeats:
    """Returns the blocks of a pipeline, or raises if the layers cannot form equal stages."""
    layers, wanted = [LAYERS.get(name) for name in layer_types], stages * rounds
    for name, layer in zip(layer_types, layers, strict=True):
        if isinstance(layer, WholeBlock) and layer.shares:
            raise MeshformerError(
                f"later layers read the keys and values of the layer {name}, and a pipeline passes "
                "only the residual stream from stage to stage. Remove the layout's rule for layers."
            )
        if not is_repeatable(layer):
            raise MeshformerError(
                f"the stages of a pipeline all run the same code, and the layer {name} may depend "
                "on its depth. If it does not, mark it with @mf.layers.repeatable."
            )
    if wanted not in (counts := equal_groups(layers)):
        stack = tf1.get_variable_scope().name.rpartition("/")[2] or "stack"
        asked = f"{stages} stages of {rounds} rounds" if rounds > 1 else f"{stages} stages"
        remedy = "No group of them repeats, so remove the layout's rule for layers."
        if len(counts) > 1:
            remedy = (
                f"They can be cut into {either(counts[1:])}: make the number of stages times "
                "pipeline_rounds one of those."
            )
        raise MeshformerError(
            f"a pipeline of {asked} needs {wanted} equal groups of layers, and the {stack}'s "
            f"{counted(len(layers), 'layer')} cannot be divided in that way.\n{remedy}"
        )
    return Repeats(0, len(layers) // counts[-1], counts[-1])


def _loop_of(layer_types: list[str], state: GraphState) -> Repeats | None:
    """Returns the layers that run as a loop or a pipeline, or None if all are unrolled."""
    if state.stages > 1 and layer_types:
        return _pipeline(layer_types, state.stages, state.rounds)
    if state.loops_from > len(layer_types):
        return None
    repeats = longest_repeats([LAYERS.get(name) for name in layer_types])
    return repeats if repeats and repeats.blocks >= state.loops_from else None


def normalize(
    x: mtf.Tensor, scale: mtf.Tensor, bias: mtf.Tensor | None, context: Context
) -> mtf.Tensor:
    config = context.hparams[TransformerConfig]
    norm = ops.layer_norm if config.normalization == "layer" else ops.rms_norm
    return ops.add_bias(norm(x, scale, config.norm_epsilon), bias)


def _norm(x: mtf.Tensor, norms: Norms, context: Context, name: str = "norm") -> mtf.Tensor:
    return normalize(x, norms[f"{name}_scale"], norms.get(f"{name}_bias"), context)


def _whole_block(x: mtf.Tensor, scope: str, block: WholeBlock, context: Context) -> mtf.Tensor:
    recomputes = context.hparams[MeshConfig].recompute_grads
    with tf1.variable_scope(scope), recomputable(x.graph, recomputes):
        x = block(x, context)
    # The residual stream is kept, since the next block's recomputation starts from it.
    graph_state(x.graph).recomputable.discard(x.operation)
    return x


def _layer(x: mtf.Tensor, scope: str, layer: Layer, norms: Norms, context: Context) -> mtf.Tensor:
    with one_layer(context) as own:
        if isinstance(layer, WholeBlock):
            return _whole_block(x, scope, layer, own)
        return _residual(x, scope, layer, norms, own)


def _residual(
    x: mtf.Tensor, scope: str, layer: Layer, norms: Norms, context: Context
) -> mtf.Tensor:
    position = context.hparams[TransformerConfig].norm_position
    recomputes = context.hparams[MeshConfig].recompute_grads
    with tf1.variable_scope(scope), recomputable(x.graph, recomputes):
        with marking_matrices(x.graph):
            normed = _norm(x, norms, context) if position in ("pre", "sandwich") else x
            y = call_layer(layer, normed, context)
        if position in ("sandwich", "output"):
            y = _norm(y, norms, context, "post_norm" if position == "sandwich" else "norm")
        y = context.dropout(y)
    x = ops.residual(x, y)
    return _norm(x, norms, context) if position == "post" else x


def _parts(stacked: Norms, cut: Callable[[mtf.Tensor], list[mtf.Tensor]]) -> list[Norms]:
    """Cuts each stacked tensor with `cut`, and returns the norms of each part."""
    parts = zip(*map(cut, stacked.values()), strict=True)
    return [dict(zip(stacked, part, strict=True)) for part in parts]


def _norm_weights(name: str, sizes: list[int | None], context: Context) -> list[Norms]:
    """Creates the norm weights of a whole stack, and returns those of each of its parts.

    All scales are one variable, and so are all biases. A size of None is a single layer's norm, a
    number is that many norms stacked for a loop, and 0 is a part without norms.
    """
    if not (held := [size for size in sizes if size != 0]):
        return [{} for _ in sizes]
    shape = [mtf.Dimension("layer_norms", sum(x or 1 for x in held)), context.dims.d_model]
    starts = {f"{name}_scale": 1.0}
    if context.hparams[TransformerConfig].use_bias:
        starts[f"{name}_bias"] = 0.0
    stacked = {n: weight(context.mesh, f"layer_{n}", shape, Constant(x)) for n, x in starts.items()}
    parts = iter(_parts(stacked, lambda x: ops.split(x, held)))
    return [{} if size == 0 else next(parts) for size in sizes]


def _has_norms(layer: Layer) -> bool:
    """Whether the stack gives the layer its norms."""
    return not isinstance(layer, WholeBlock)


def _loop(
    x: mtf.Tensor, blocks: Blocks, layers: Sequence[Layer], norms: Norms, context: Context
) -> mtf.Tensor:
    """Runs `blocks` as a loop whose body is `layers`, and collects their losses and metrics."""
    loop = LayerLoop(blocks, x.mesh)
    inner = context.mapped(loop.microbatch)

    def block(x: mtf.Tensor) -> mtf.Tensor:
        own = iter(_parts(norms, lambda stacked: ops.unstack(loop.part(stacked))))
        for scope, layer in zip(blocks.scopes[0], layers, strict=True):
            x = _layer(x, scope, layer, next(own) if _has_norms(layer) else {}, inner)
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
    """Applies the layers that `layer_types` names, with their norms and residual connections.

    With `norm_position=pre` each layer computes `x += layer(norm(x))`. With `output` it computes `x
    += norm(layer(x))`, and `sandwich` has a norm on both sides of the layer. In these cases one
    more norm follows the last layer. With `post` each layer computes `x = norm(x + layer(x))`, and
    the extra norm comes before the first layer.

    A `WholeBlock` gets neither a norm nor a residual connection from the stack.
    """
    mesh, position = context.mesh, context.hparams[TransformerConfig].norm_position
    layers = [LAYERS.get(layer_type) for layer_type in layer_types]
    scopes = [f"{layer_type}_{index}" for index, layer_type in enumerate(layer_types)]
    # A part of the stack is a single layer or the loop. Its size is None, or the loop's number of
    # layers.
    sizes: list[int | None] = [None] * len(layers)
    # The number of norms in each part, as `_norm_weights` takes it.
    rows: list[int | None] = [None if _has_norms(layer) else 0 for layer in layers]
    state = graph_state(mesh.graph)
    if repeats := _loop_of(layer_types, state):
        size = repeats.period * repeats.blocks
        looped = slice(repeats.start, repeats.start + size)
        sizes[looped], rows[looped] = [size], [sum(map(_has_norms, layers[looped]))]

    if position == "post":
        extra, *norms = _norm_weights("norm", [None, *rows], context)
        x = _norm(x, extra, context)
    else:
        *norms, extra = _norm_weights("norm", [*rows, None], context)
    if position == "sandwich":
        for norm, after in zip(norms, _norm_weights("post_norm", rows, context), strict=True):
            norm.update(after)

    prepare_positions(context)
    for prepare in dict.fromkeys(
        block.prepare for block in layers if isinstance(block, WholeBlock)
    ):
        prepare(x, context)
    x, index = context.dropout(x), 0
    with summing_over_layers(context) as inner:
        for count, norm in zip(sizes, norms, strict=True):
            share_with_layers(inner)
            if repeats and count:
                starts = range(index, index + count, repeats.period)
                groups = tuple(tuple(scopes[i : i + repeats.period]) for i in starts)
                depth = len(groups) // (state.stages * state.rounds) if state.stages > 1 else 1
                blocks = Blocks(groups, state.stages, depth)
                x = _loop(x, blocks, layers[index : index + repeats.period], norm, inner)
            else:
                x = _layer(x, scopes[index], layers[index], norm, inner)
            index += count or 1
    return x if position == "post" else context.dropout(_norm(x, extra, context))
