"""What every operation of ours is made of.

Lowerings use only Mesh TensorFlow's `MeshImpl` and our `Capabilities`, so they also run on its
stock meshes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from meshformer.compat import mtf, tf
from meshformer.ops.capabilities import LaidOut, capabilities_of

Dims = Sequence[mtf.Dimension]


def to_float32(x: tf.Tensor) -> tf.Tensor:
    """Sums, norms and softmax are taken in float32, whatever the activations are."""
    return tf.cast(x, tf.float32)


def aligned(x: tf.Tensor, dims: Dims, target: Dims) -> tf.Tensor:
    """A slice with `dims`, which keep their order in `target`, shaped to broadcast against it."""
    sizes = dict(zip(dims, x.shape, strict=True))
    return reshape(x, [sizes.get(dim, 1) for dim in target])


def reshape(x: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return x if x.shape.as_list() == list(shape) else tf.reshape(x, shape)


def as_rows(x: tf.Tensor) -> tf.Tensor:
    """Flattens `x` of [..., width] into a matrix of [rows, width]."""
    return tf.reshape(x, [-1, x.shape[-1]])


def unreduced(x: LaidOut) -> tuple[LaidOut, list[int]]:
    """Each device's own term, and the mesh axes over which a sum is still to be taken."""
    if isinstance(x, mtf.LazyAllreduceSum):
        return x.laid_out_input, sorted(x.mesh_axes)
    return x, []


class Devices:
    """The mesh, as the lowering of an operation sees it."""

    def __init__(self, impl: mtf.MeshImpl) -> None:
        self.impl, self.capabilities = impl, capabilities_of(impl)
        self.target = self.capabilities.target

    def variable(self, variable: mtf.Variable) -> Any:
        """Its slices, to read and to change."""
        return self.impl.LaidOutVariable(variable, self.impl)

    def after(self, earlier: list[LaidOut], *xs: LaidOut) -> list[LaidOut]:
        """All of them, such that nothing that reads `xs` starts before the `earlier` ones exist.

        XLA orders and fuses as it likes. The other meshes run operations in turn.
        """
        return self.capabilities.barrier([*earlier, *xs])

    def map(self, fn: Callable[..., Any], *xs: Any) -> LaidOut:
        """Runs `fn` on each device's slices. Arguments that are not laid out pass unchanged."""
        return self.impl.slicewise(fn, *xs)

    def map_linear(self, fn: Callable[..., Any], x: LaidOut, *others: Any) -> LaidOut:
        """As `map` for a function that is linear in `x`, so that a pending sum stays pending."""
        if isinstance(x, mtf.LazyAllreduceSum):
            return self.pending(self.map(fn, x.laid_out_input, *others), x.mesh_axes)
        return self.map(fn, x, *others)

    def axis(self, dim: mtf.Dimension) -> int | None:
        axis = self.impl.tensor_dimension_to_mesh_axis(dim)
        return axis if axis is not None and self.impl.shape[axis].size > 1 else None

    def axes(self, dims: Iterable[mtf.Dimension]) -> list[int]:
        return sorted(axis for axis in map(self.axis, dims) if axis is not None)

    def dtype(self, x: LaidOut) -> tf.DType:
        return unreduced(x)[0].to_laid_out_tensor().tensor_list[0].dtype

    def size(self, dim: mtf.Dimension) -> int:
        """How much of a dimension one device holds."""
        return self.impl.slice_shape(mtf.Shape([dim]))[0]

    def offset(self, dim: mtf.Dimension) -> LaidOut:
        """Where each device's part of a dimension begins."""
        axis, size = self.axis(dim), self.size(dim)
        if axis is None:
            return 0
        coordinate = self.impl.laid_out_pcoord(axis)
        return self.map(lambda coordinate: tf.convert_to_tensor(coordinate * size), coordinate)

    def indices(self, dim: mtf.Dimension) -> LaidOut:
        """Each device's indices along a dimension, counted in the whole tensor."""
        local = self.map(tf.constant, np.arange(self.size(dim), dtype=np.int32))
        if self.axis(dim) is not None:
            return self.map(tf.add, local, self.offset(dim))
        # XLA's tracer would fold the masks that are made from these into huge constants.
        return self.capabilities.barrier([local])[0]

    def pending(self, x: LaidOut, axes: Iterable[int]) -> LaidOut:
        """Defers an all-reduce of `x` over mesh axes until it is first read."""
        if isinstance(x, mtf.LazyAllreduceSum):
            x, axes = x.laid_out_input, [*x.mesh_axes, *axes]
        axes = sorted(axes)
        return mtf.LazyAllreduceSum(self.impl, x, axes) if axes else x

    def summed(self, x: LaidOut, dims: Iterable[mtf.Dimension]) -> LaidOut:
        """Completes a sum over `dims` of which each device has taken its own part."""
        return self.pending(x, self.axes(dims))

    def scattered(
        self, x: LaidOut, axes: Sequence[int], cuts: Iterable[tuple[int, int]]
    ) -> tuple[LaidOut, list[int]]:
        """Shards a partial sum by (mesh axis, tensor axis), with a reduce-scatter for those among
        its `axes`. Also gives the axes that still need an all-reduce."""
        left = list(axes)
        for axis, index in cuts:
            if axis in left:
                left.remove(axis)
                x = self.capabilities.reduce_scatter(x, axis, index)
            else:
                x = self.impl.allsplit(x, axis, index)
        return x, left

    def stacked(self, x: LaidOut, dim: mtf.Dimension) -> LaidOut:
        """The `x` of every device along `dim`'s axis, on a new first axis."""
        axis = self.axis(dim)
        x = self.map(lambda x: tf.expand_dims(x, 0), x)
        return x if axis is None else self.impl.allconcat(x, axis, 0)


class Op(mtf.Operation):
    """Subclasses give the shapes here, and define `compute` and, if they have one, `backward`.

    An input may be None. `whole` lists the dimensions that no layout may split.
    """

    # Whether the operation frees memory, and so should run as soon as its inputs exist.
    runs_early = False
    # Whether its temporaries grow with its tokens, because it does not work on them in tiles.
    is_untiled = False
    # The reason for `whole`, as sentences for the error that refuses a layout.
    why_whole = ""

    def __init__(
        self,
        name: str,
        inputs: Sequence[mtf.Tensor | None],
        outputs: Sequence[tuple[Dims, tf.DType]],
        whole: Dims = (),
        mesh: mtf.Mesh | None = None,
    ) -> None:
        self._given = [x is not None for x in inputs]
        super().__init__([x for x in inputs if x is not None], mesh=mesh, name=name)
        for dims, dtype in outputs:
            self.add_output(dims, dtype)
        self._splittable_dims, self._unsplittable_dims = (
            self._initialize_splittable_and_unsplittable_dims("splittable", [d.name for d in whole])
        )
        self._whole = whole

    def add_output(self, dims: Dims, dtype: tf.DType) -> mtf.Tensor:
        output = mtf.Tensor(self, mtf.Shape(list(dims)), dtype, index=len(self._outputs))
        self._outputs.append(output)
        return output

    @property
    def arguments(self) -> list[mtf.Tensor]:
        """The inputs, with None where none was given."""
        inputs = iter(self.inputs)
        return [next(inputs) if given else None for given in self._given]

    @property
    def output(self) -> mtf.Tensor:
        return self._outputs[0]

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        """Laid-out inputs to a laid-out output, or to a tuple of them."""
        raise NotImplementedError

    def backward(self, *grads: mtf.Tensor) -> Sequence[mtf.Tensor | None]:
        """Gradients of the outputs to gradients of the leading arguments."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def gradient(self, grad_ys: Sequence[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        grads = self.backward(*grad_ys)
        return [grad for grad, given in zip(grads, self._given, strict=False) if given]

    def lower(self, lowering: mtf.Lowering) -> None:
        on = Devices(lowering.mesh_impl(self))
        for dim in self._whole:
            if on.axis(dim) is not None:
                raise ValueError(
                    f"{self.name} needs all of {dim.name} on each device, but the layout splits "
                    "it. Remove that rule."
                )
        inputs = [None if x is None else lowering.tensors[x] for x in self.arguments]
        results = self.compute(on, *inputs)
        if not isinstance(results, tuple):
            results = (results,)
        for output, result in zip(self.outputs, results, strict=True):
            lowering.set_tensor_lowering(output, result)


def like(x: mtf.Tensor) -> tuple[Dims, tf.DType]:
    return x.shape.dims, x.dtype


class _Local(Op):
    has_gradient = False

    def __init__(
        self,
        fn: Callable[..., tf.Tensor],
        inputs: Sequence[mtf.Tensor],
        dims: Dims,
        dtype: tf.DType,
    ) -> None:
        added = [dim for dim in dims if all(dim not in x.shape.dims for x in inputs)]
        super().__init__(fn.__name__.strip("<>_"), inputs, [(dims, dtype)], whole=added)
        self._fn = fn

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        dropped = {dim for x in self.inputs for dim in x.shape} - set(self.output.shape)
        return on.summed(on.map(self._fn, *inputs), dropped)


def local(
    fn: Callable[..., tf.Tensor], inputs: Sequence[mtf.Tensor], dims: Dims, dtype: tf.DType
) -> mtf.Tensor:
    """`fn` on each device's slices, without a gradient. It must sum the dimensions it drops."""
    return _Local(fn, inputs, dims, dtype).output


def count(fn: Callable[..., tf.Tensor], inputs: Sequence[mtf.Tensor], dims: Dims) -> mtf.Tensor:
    """`local` for an `fn` that counts in int32, whose sums no order changes. Gives float32."""
    return mtf.cast(local(fn, inputs, dims, tf.int32), tf.float32)
