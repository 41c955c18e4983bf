"""The linear layer, through which every projection goes."""

from collections.abc import Sequence

from meshformer import ops
from meshformer.compat import mtf
from meshformer.layers import weights
from meshformer.layers.lora import Adapter
from meshformer.ops.base import Dims
from meshformer.program.initializers import Constant


def linear(
    x: mtf.Tensor,
    kernel: mtf.Tensor,
    reduced: Dims,
    bias: mtf.Tensor | None = None,
    adapter: Adapter | None = None,
) -> mtf.Tensor:
    """Computes `x @ kernel + bias` in the type of `x`, summing over the dimensions `reduced`.

    The result has the other dimensions of `x`, followed by the other dimensions of `kernel`.
    """
    if not x.dtype.is_floating:
        raise TypeError(f"the product with {kernel.name} needs floats, and got {x.dtype.name}.")
    dims = [dim for dim in (*x.shape, *kernel.shape) if dim not in reduced]
    y = ops.add_bias(ops.contract(x, ops.cast(kernel, x.dtype), dims), bias)
    return adapter.add_to(y, x, reduced) if adapter else y


def unstack_projections(
    y: mtf.Tensor, x: mtf.Tensor, reduced: Dims, adapters: Sequence[Adapter | None]
) -> list[mtf.Tensor]:
    """Separates projections of `x` that one `linear` computed, and adds each one's own adapter.

    The first dimension of `y` counts the projections.
    """
    pairs = zip(ops.unstack(y), adapters, strict=True)
    return [adapter.add_to(part, x, reduced) if adapter else part for part, adapter in pairs]


def dense(
    x: mtf.Tensor,
    reduced: mtf.Dimension,
    new: mtf.Dimension,
    name: str = "dense",
    use_bias: bool = False,
    deviation: float = 0.0,
    adapter: Adapter | None = None,
) -> mtf.Tensor:
    """Applies a linear layer with weights of its own, which replaces `reduced` by `new`.

    `new` is the last dimension of the result. The kernel starts normal with the standard deviation
    `deviation`, or, if that is 0, truncated normal with a deviation of 1 / sqrt(fan-in).
    """
    kernel = weights.kernel(x.mesh, name, [reduced, new], deviation)
    bias = weights.weight(x.mesh, f"{name}/bias", [new], Constant(0.0)) if use_bias else None
    return linear(x, kernel, [reduced], bias, adapter)
