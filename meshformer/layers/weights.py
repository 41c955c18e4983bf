"""Weights, and the dense layer."""

import math

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.ops.base import Dims
from meshformer.ops.graph import graph_state
from meshformer.program.initializers import Constant, Initializer, Normal


def weight(mesh: mtf.Mesh, name: str, dims: Dims, initializer: Initializer) -> mtf.Tensor:
    """A trainable float32 variable in the current variable scope."""
    return mtf.get_variable(mesh, name, mtf.Shape(list(dims)), tf.float32, initializer=initializer)


def normal_weight(
    mesh: mtf.Mesh,
    name: str,
    dims: Dims,
    deviation: float | tuple[float, ...],
    truncated: bool = False,
) -> mtf.Tensor:
    key = f"{tf1.get_variable_scope().name}/{name}"
    initializer, state = Normal(key, deviation, truncated), graph_state(mesh.graph)
    held = state.frozen_dtype if state.is_frozen(key.lstrip("/")) else tf.float32
    x = mtf.get_variable(mesh, name, mtf.Shape(list(dims)), held, initializer=initializer)
    return ops.cast(x, tf.float32)


def kernel(mesh: mtf.Mesh, name: str, dims: Dims, deviation: float = 0.0) -> mtf.Tensor:
    """`name/kernel`, a stack of matrices. Without a `deviation`, it starts truncated normal,
    scaled by its fan-in."""
    spread = deviation or 1 / math.sqrt(dims[-2].size)
    with tf1.variable_scope(name):
        return normal_weight(mesh, "kernel", dims, spread, truncated=not deviation)


def dense(
    x: mtf.Tensor,
    reduced: mtf.Dimension,
    new: mtf.Dimension,
    name: str = "dense",
    use_bias: bool = False,
    deviation: float = 0.0,
) -> mtf.Tensor:
    """Replaces the dimension `reduced` by `new`, which comes last."""
    if not x.dtype.is_floating:
        raise TypeError(f"{name} needs floats, and was given {x.dtype.name}.")
    matrix = ops.cast(kernel(x.mesh, name, [reduced, new], deviation), x.dtype)
    y = ops.contract(x, matrix, [*(x.shape - reduced), new])
    bias = weight(x.mesh, f"{name}/bias", [new], Constant(0.0)) if use_bias else None
    return ops.add_bias(y, bias)
