"""`Op`, the base class of our operations, and `Devices`, the mesh as their lowering sees it.

A *slice* is one device's part of a tensor, and a *laid-out* value holds a slice for each device.
*Lowering* an operation builds the TensorFlow ops that turn its inputs' slices into its outputs'
slices. A *pending* sum is a laid-out value whose all-reduce is deferred until it is first read.

Lowerings use only Mesh TensorFlow's `MeshImpl` and our `Capabilities`, so they also run on Mesh
TensorFlow's own meshes.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from meshformer.compat import mtf, tf
from meshformer.ops.capabilities import LaidOut, capabilities_of

Dims = Sequence[mtf.Dimension]


def to_float32(x: tf.Tensor) -> tf.Tensor:
    """Casts `x` to float32, in which sums, norms and softmax are taken for any activation type."""
    return tf.cast(x, tf.float32)


def aligned(x: tf.Tensor, dims: Dims, target: Dims) -> tf.Tensor:
    """Reshapes a slice with the dimensions `dims` to broadcast against one with those of `target`.

    The dimensions must have the same order in both.
    """
    sizes = dict(zip(dims, x.shape, strict=True))
    return reshape(x, [sizes.get(dim, 1) for dim in target])


def reshape(x: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    """Reshapes `x`, and adds nothing to the graph if it already has that shape."""
    return x if x.shape.as_list() == list(shape) else tf.reshape(x, shape)


def as_rows(x: tf.Tensor) -> tf.Tensor:
    """Flattens `x` of [..., width] into a matrix of [rows, width]."""
    return tf.reshape(x, [-1, x.shape[-1]])


def unreduced(x: LaidOut) -> tuple[LaidOut, list[int]]:
    """Returns each device's term of a pending sum, and the mesh axes still to be summed over.

    A value that is not a pending sum is returned as it is, with no axes.
    """
    if isinstance(x, mtf.LazyAllreduceSum):
        return x.laid_out_input, sorted(x.mesh_axes)
    return x, []


class Devices:
    """The mesh, as the lowering of an operation sees it."""

    def __init__(self, impl: mtf.MeshImpl) -> None:
        self.impl, self.capabilities = impl, capabilities_of(impl)
        self.target = self.capabilities.target

    def variable(self, variable: mtf.Variable) -> Any:
        """Returns the laid-out variable, through which a lowering reads and changes its slices."""
        return self.impl.LaidOutVariable(variable, self.impl)

    def after(self, earlier: list[LaidOut], *xs: LaidOut) -> list[LaidOut]:
        """Returns `[*earlier, *xs]` behind a barrier, so no reader of `xs` starts before `earlier`.

        Only XLA needs the barrier, since it reorders and fuses operations. The other meshes run
        operations one after another.
        """
        return self.capabilities.barrier([*earlier, *xs])

    def map(self, fn: Callable[..., Any], *xs: Any) -> LaidOut:
        """Runs `fn` on each device's slices. Arguments that are not laid out pass unchanged."""
        return self.impl.slicewise(fn, *xs)

    def map_linear(self, fn: Callable[..., Any], x: LaidOut, *others: Any) -> LaidOut:
        """Works like `map` for an `fn` that is linear in `x`, and keeps a pending sum pending."""
        if isinstance(x, mtf.LazyAllreduceSum):
            return self.pending(self.map(fn, x.laid_out_input, *others), x.mesh_axes)
        return self.map(fn, x, *others)

    def axis(self, dim: mtf.Dimension) -> int | None:
        """Returns the mesh axis that splits `dim`, or None if each device holds all of it."""
        axis = self.impl.tensor_dimension_to_mesh_axis(dim)
        return axis if axis is not None and self.impl.shape[axis].size > 1 else None

    def axes(self, dims: Iterable[mtf.Dimension]) -> list[int]:
        """Returns the mesh axes that split any of `dims`, in ascending order."""
        return sorted(axis for axis in map(self.axis, dims) if axis is not None)

    def dtype(self, x: LaidOut) -> tf.DType:
        return unreduced(x)[0].to_laid_out_tensor().tensor_list[0].dtype

    def size(self, dim: mtf.Dimension) -> int:
        """Returns how many entries of `dim` one device holds."""
        return self.impl.slice_shape(mtf.Shape([dim]))[0]

    def offset(self, dim: mtf.Dimension) -> LaidOut:
        """Returns the global index at which each device's part of `dim` begins."""
        axis, size = self.axis(dim), self.size(dim)
        if axis is None:
            return 0
        coordinate = self.impl.laid_out_pcoord(axis)
        return self.map(lambda coordinate: tf.convert_to_tensor(coordinate * size), coordinate)

    def indices(self, dim: mtf.Dimension) -> LaidOut:
        """Returns the global indices of the entries of `dim` that each device holds."""
        local = self.map(tf.constant, np.arange(self.size(dim), dtype=np.int32))
        if self.axis(dim) is not None:
            return self.map(tf.add, local, self.offset(dim))
        # Without the barrier, XLA's tracer would fold masks made from the indices into huge
        # constants.
        return self.capabilities.barrier([local])[0]

    def pending(self, x: LaidOut, axes: Iterable[int]) -> LaidOut:
        """Marks `x` as needing an all-reduce over the mesh `axes`, deferred until it is read."""
        if isinstance(x, mtf.LazyAllreduceSum):
            x, axes = x.laid_out_input, [*x.mesh_axes, *axes]
        axes = sorted(axes)
        return mtf.LazyAllreduceSum(self.impl, x, axes) if axes else x

    def summed(self, x: LaidOut, dims: Iterable[mtf.Dimension]) -> LaidOut:
        """Completes a sum over `dims` with a deferred all-reduce of the devices' partial sums."""
        return self.pending(x, self.axes(dims))

    def scattered(
        self, x: LaidOut, axes: Sequence[int], cuts: Iterable[tuple[int, int]]
    ) -> tuple[LaidOut, list[int]]:
        """Shards `x`, a partial sum over the mesh `axes`, by each (mesh axis, tensor axis) cut.

        A cut along one of `axes` is a reduce-scatter, and any other only takes a slice. Returns the
        result and those of `axes` that still need an all-reduce.
        """
        left = list(axes)
        for axis, index in cuts:
            if axis in left:
                left.remove(axis)
                x = self.capabilities.reduce_scatter(x, axis, index)
            else:
                x = self.impl.allsplit(x, axis, index)
        return x, left

    def stacked(self, x: LaidOut, dim: mtf.Dimension) -> LaidOut:
        """All-gathers `x` over the mesh axis that splits `dim`, into a new first axis."""
        axis = self.axis(dim)
        x = self.map(lambda x: tf.expand_dims(x, 0), x)
        return x if axis is None else self.impl.allconcat(x, axis, 0)


class Op(mtf.Operation):
    """The base class of an operation, which keeps its shape rule, gradient and lowering together.

    A subclass passes its inputs, and the dimensions and type of each output, to this constructor.
    It defines `compute` and, if it has a gradient, `backward`. An input may be None. `whole` lists
    the dimensions that no layout may split.
    """

    # Whether the operation frees memory, and so should run as soon as its inputs exist.
    runs_early = False
    # Whether the operation's temporaries grow with the number of tokens, because it does not
    # process them in tiles. The planner's estimate of memory reads this.
    is_untiled = False
    # Why the dimensions in `whole` cannot be split. These sentences, with a space after the last,
    # become part of the error that refuses a layout.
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
        """The inputs in the constructor's order, with None for each optional one that is absent."""
        inputs = iter(self.inputs)
        return [next(inputs) if given else None for given in self._given]

    @property
    def output(self) -> mtf.Tensor:
        return self._outputs[0]

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        """Lowers the operation: returns the laid-out output, or a tuple if there are several."""
        raise NotImplementedError

    def backward(self, *grads: mtf.Tensor) -> Sequence[mtf.Tensor | None]:
        """Returns the gradients of the `arguments`, given those of the outputs.

        The list may end early if the remaining arguments have no gradient.
        """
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
    """Returns the dimensions and the type of `x`, which is how `Op` describes an output."""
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
    """Applies the TensorFlow function `fn` to each device's slices. The result has no gradient.

    The result has the dimensions `dims`. If it lacks a dimension of the inputs, `fn` must sum over
    that dimension, since the devices' results are then added. No layout may split a dimension that
    only the result has.
    """
    return _Local(fn, inputs, dims, dtype).output


def count(fn: Callable[..., tf.Tensor], inputs: Sequence[mtf.Tensor], dims: Dims) -> mtf.Tensor:
    """Works like `local` for an `fn` that returns int32 counts, and casts the result to float32.

    Integer sums are the same in any order, so the result does not depend on the mesh.
    """
    return mtf.cast(local(fn, inputs, dims, tf.int32), tf.float32)
