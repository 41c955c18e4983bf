"""Creates weights, whose initial values are the same on any mesh."""

import math
import re

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.fine_tuning import is_adapter
from meshformer.ops.base import Dims
from meshformer.ops.graph import graph_state
from meshformer.ops.quantized import quantized_weight
from meshformer.program.initializers import Initializer, Normal

# This matches the name of any weight that belongs to a layer of a stack.
_IN_A_LAYER = re.compile(r"/(encoder|decoder)/\w+_\d+/")


def _is_projection(name: str, dims: Dims) -> bool:
    """Whether a weight holds the matrices of a linear layer in a stack, which QLoRA quantizes.

    These are all of a layer's weights except its vectors, embeddings, adapters and routers.
    """
    if len(dims) < 2 or name.endswith(("scale", "bias", "embedding")) or is_adapter(name):
        return False
    is_router = re.fullmatch(r"expert\w*_unsplit", dims[-1].name)
    return bool(_IN_A_LAYER.search(name)) and not is_router


def weight(mesh: mtf.Mesh, name: str, dims: Dims, initializer: Initializer) -> mtf.Tensor:
    """Creates a trainable float32 variable in the current variable scope."""
    return mtf.get_variable(mesh, name, mtf.Shape(list(dims)), tf.float32, initializer=initializer)


def normal_weight(
    mesh: mtf.Mesh,
    name: str,
    dims: Dims,
    deviation: float | tuple[float, ...],
    truncated: bool = False,
) -> mtf.Tensor:
    """Creates a weight drawn from a normal distribution, and returns it as float32.

    `deviation` is the standard deviation. A tuple gives one for each entry of the first dimension.
    The result is float32 even if `frozen_dtype` stores the weight in another type.
    """
    key = f"{tf1.get_variable_scope().name}/{name}"
    initializer, state = Normal(key, deviation, truncated), graph_state(mesh.graph)
    if state.quantizes and state.is_frozen(key) and _is_projection(key, dims):
        return quantized_weight(mesh, name, dims, initializer)
    held = state.held_dtype(key.lstrip("/"))
    x = mtf.get_variable(mesh, name, mtf.Shape(list(dims)), held, initializer=initializer)
    return ops.cast(x, tf.float32)


def kernel(mesh: mtf.Mesh, name: str, dims: Dims, deviation: float = 0.0) -> mtf.Tensor:
    """Creates the weight `name/kernel`, whose last two dimensions are a matrix's input and output.

    If `deviation` is 0, it starts truncated normal with a deviation of 1 / sqrt(fan-in).
    """
    spread = deviation or 1 / math.sqrt(dims[-2].size)
    with tf1.variable_scope(name):
        return normal_weight(mesh, "kernel", dims, spread, truncated=not deviation)
