"""Elementwise kernels: traced once for each shape, and compiled with XLA where they are large.

Matrix products stay outside them, with oneDNN, which is faster on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from meshformer.compat import call_in_graph, eagerly, tf

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# Below this many elements, compiling a kernel costs more than fusing it ever saves.
COMPILE_FROM = 2**15


def _traced(kernel: Callable[..., Any], arguments: tuple[Any, ...], compiled: bool) -> Any:
    flat = tf.nest.flatten(arguments)
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in flat if isinstance(x, tf.Tensor)]
    constants = [[] if isinstance(x, tf.Tensor) else [x] for x in flat]
    structure = tf.nest.map_structure(lambda _: None, arguments)

    def on_tensors(*tensors: tf.Tensor) -> Any:
        given = iter(tensors)
        values = [constant[0] if constant else next(given) for constant in constants]
        return kernel(*tf.nest.pack_sequence_as(structure, values))

    on_tensors.__name__ = kernel.__name__.strip("_")
    # Left as a call, a kernel is set up once and not again at every place that uses it. But for
    # the single position of a decoding step, the call would cost more than the work.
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
    """Arguments are tensors, hashable constants, or tuples of those.

    A kernel that gains little by fusing is compiled only from `size_factor` times the usual size.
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
