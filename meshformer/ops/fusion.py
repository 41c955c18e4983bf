"""Fused elementwise kernels, which are traced once for each shape and compiled by XLA if large.

Matrix products generally stay outside these kernels, because oneDNN runs them faster on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from meshformer.compat import call_in_graph, eagerly, tf

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Below this many elements, compiling a kernel costs more than fusing it ever saves.
COMPILE_FROM = 2**15


def _traced(kernel: Callable[..., Any], arguments: tuple[Any, ...], compiled: bool) -> Any:
    """Traces `kernel` into a function of the tensors in `arguments`, with the rest as constants."""
    flat = tf.nest.flatten(arguments)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in flat if isinstance(x, tf.Tensor)]
    constants = [[] if isinstance(x, tf.Tensor) else [x] for x in flat]
    structure = tf.nest.map_structure(lambda _: None, arguments)

    def on_tensors(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        values = [constant[0] if constant else next(given) for constant in constants]
        return kernel(*tf.nest.pack_sequence_as(structure, values))

    on_tensors.__name__ = kernel.__name__.strip("_")
    # A kernel that is not inlined is set up once, however many places call it. But for the single
    # position of a decoding step, the call would cost more than the work.
    inlined = not compiled and specs[0].shape.as_list()[-2:-1] == [1]
    function = tf.function(
        on_tensors,
        jit_compile=compiled,
        autograph=False,
        experimental_attributes={"_noinline": not inlined},
    )
    with eagerly():
        return function.get_concrete_function(*specs)


def fused(kernel: Kernel, size_factor: int = 1) -> Kernel:
    """Decorates a TensorFlow function so that it runs as one fused kernel.

    The function's arguments must be tensors, hashable constants, or tuples of those. XLA compiles
    it if its largest tensor has at least `size_factor * COMPILE_FROM` elements. Raise `size_factor`
    for a kernel that gains little from fusion.
    """
    functions: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(kernel)
    def call(*arguments: Any) -> Any:
        flat = tf.nest.flatten(arguments)
        tensors = [x for x in flat if isinstance(x, tf.Tensor)]
        compiled = max(x.shape.num_elements() for x in tensors) >= size_factor * COMPILE_FROM
        key = compiled, *((*x.shape, x.dtype.name) if isinstance(x, tf.Tensor) else x for x in flat)
        if key not in functions:
            functions[key] = _traced(kernel, arguments, compiled)
        return call_in_graph(functions[key], tensors)

    return cast(Kernel, call)
