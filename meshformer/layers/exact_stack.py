"""Exact mode's sums over the layers of a stack, which are taken in fixed point.

These sums are the gradient of each tensor that all layers read, such as the encoder's output, and
the losses and metrics that the layers add. `ops.fixed_point` explains why.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from meshformer.compat import mtf, tf
from meshformer.layers.context import Context, Mean
from meshformer.ops.fixed_point import from_words, read_with_words, to_words
from meshformer.ops.graph import graph_state

# The fields of a `Context` whose tensors may depend on weights, and so may have a gradient.
_SHARED_FIELDS = "memory", "relative_bias", "shared"


def _shared(context: Context) -> dict[str, Any]:
    return {name: getattr(context, name) for name in _SHARED_FIELDS}


@contextlib.contextmanager
def summing_over_layers(context: Context) -> Iterator[Context]:
    """Yields the context for a stack's layers, and then converts their sums back to floats."""
    if not graph_state(context.mesh.graph).exact:
        yield context
        return
    stack = dataclasses.replace(context, losses={}, metrics={})
    yield stack
    for name, words in stack.losses.items():
        context.add_loss(name, from_words(words, tf.float32))
    for name, mean in stack.metrics.items():
        context.add_metric(name, Mean(*(from_words(words, tf.float32) for words in mean)))


def share_with_layers(context: Context) -> None:
    """Gives each new shared tensor a fixed-point form, before a layer or a loop reads it."""
    state = graph_state(context.mesh.graph)
    if not state.exact:
        return
    for x in tf.nest.flatten(_shared(context)):
        if isinstance(x, mtf.Tensor) and x.dtype.is_floating and x not in state.words:
            state.words[x] = to_words(x)


@contextlib.contextmanager
def one_layer(context: Context) -> Iterator[Context]:
    """Yields the context for one layer, and then adds its losses and metrics in fixed point.

    Use it inside `summing_over_layers`.
    """
    state = graph_state(context.mesh.graph)
    if not state.exact:
        yield context
        return

    def read(x: Any) -> Any:
        is_shared = isinstance(x, mtf.Tensor) and x in state.words
        return read_with_words(x, state.words[x]) if is_shared else x

    fields = tf.nest.map_structure(read, _shared(context))
    given = dict(fields["shared"])
    layer = dataclasses.replace(context, losses={}, metrics={}, **fields)
    yield layer
    context.shared.update({name: x for name, x in layer.shared.items() if x is not given.get(name)})
    for name, loss in layer.losses.items():
        context.add_loss(name, to_words(loss))
    for name, mean in layer.metrics.items():
        context.add_metric(name, Mean(*map(to_words, mean)))
