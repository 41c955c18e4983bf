"""Calls a layer, and checks its signature and its result.

Without the check, such a mistake would fail later in our own code, and the traceback would show no
line of the layer.
"""

import inspect
from collections.abc import Callable

from meshformer.compat import mtf
from meshformer.errors import MeshformerError
from meshformer.layers.context import Context

Layer = Callable[[mtf.Tensor, Context], mtf.Tensor]


def _described(layer: Layer) -> str:
    if not inspect.isfunction(function := inspect.unwrap(layer)):
        return f"the layer {layer!r}"
    code = function.__code__
    return f"the layer {function.__name__} ({code.co_filename}, line {code.co_firstlineno})"


def call_layer(layer: Layer, x: mtf.Tensor, context: Context) -> mtf.Tensor:
    try:
        inspect.signature(layer).bind(x, context)
    except TypeError:
        raise MeshformerError(
            f"{_described(layer)} must take the arguments (x, context)."
        ) from None
    y = layer(x, context)
    if not isinstance(y, mtf.Tensor) or not set(y.shape.dims) <= set(x.shape.dims):
        given = y.shape if isinstance(y, mtf.Tensor) else f"{y!r:.80}"
        raise MeshformerError(
            f"{_described(layer)} must return a tensor of the same shape as its input, "
            f"{x.shape}, and returns {given}."
        )
    return y
