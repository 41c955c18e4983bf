"""Frozen weights that the devices store in 4 bits (NF4), and dequantize at each use."""

import math
from collections.abc import Sequence

from meshformer.compat import mtf, rewire, tf, tf1
from meshformer.config.mesh import Partition
from meshformer.errors import MeshformerError
from meshformer.ops.base import Devices, Dims, LaidOut
from meshformer.ops.fusion import fused
from meshformer.ops.variables import matrix_of
from meshformer.program import nf4
from meshformer.program.initializers import Initializer


class QuantizedWeight(mtf.Variable):
    """A variable that the graph sees as float32, and that is dequantized wherever it is read.

    `mark_matrix` says which dimensions are its matrices' inputs (the rows) and outputs (the
    columns). If the operation has an input, that input only determines when it runs: see
    `delay_reads`.
    """

    # The indices along the first dimension whose matrices have their inputs in the columns.
    transposed: tuple[int, ...] = ()

    def matrices(self, partition: Partition) -> nf4.Matrices:
        """Returns the axes of its matrices, and refuses a `partition` that cannot be stored."""
        dims = self.shape.dims
        if self.transposed and partition.axes[0]:
            raise MeshformerError(
                f"storage_layout splits {dims[0].name}, which {self.name} needs whole under "
                "frozen_dtype=nf4. Split another dimension in storage_layout, such as d_model."
            )
        inputs, outputs = matrix_of(self) or (dims[-2:-1], dims[-1:])
        return nf4.Matrices(
            tuple(map(dims.index, inputs)), tuple(map(dims.index, outputs)), self.transposed
        )

    def lower(self, lowering: mtf.Lowering) -> None:
        on = Devices(lowering.mesh_impl(self))
        held = on.variable(self)
        words = held.read()
        if self.inputs and on.target.mesh_impl == "xla":
            words = _depending_on(on, lowering.tensors[self.inputs[0]], words)
        lowering.set_tensor_lowering(self.value, held.decoded(held.gathered(words)))


def _depending_on(on: Devices, x: LaidOut, words: LaidOut) -> LaidOut:
    """Returns `words` unchanged, but with a false dependency on `x` that XLA cannot remove.

    A plain barrier is not enough, since XLA drops from it whatever is not read afterwards. So a
    `tf.where` chooses between an element of `x` and the words, under a condition that is always
    false and that a barrier hides from XLA.
    """
    element = on.map(lambda x: tf.cast(tf.reshape(x, [-1])[0], tf.int32), x)
    element, never = on.after([element, on.map(tf.constant, False)])
    return on.map(tf.where, never, element, words)


def quantized_weight(mesh: mtf.Mesh, name: str, dims: Dims, initializer: Initializer) -> mtf.Tensor:
    """Creates or reuses a `QuantizedWeight`, as `mtf.get_variable` does a plain variable."""
    full_name, known = f"{tf1.get_variable_scope().name}/{name}", mesh.graph.name_to_variable
    if full_name not in known:
        shape, dtype = mtf.Shape(list(dims)), mtf.VariableDType(tf.float32)
        known[full_name] = QuantizedWeight(mesh, name, shape, dtype, initializer, trainable=True)
    return known[full_name].value


def mark_transposed(weight: mtf.Tensor, entries: Sequence[int]) -> None:
    """Marks `entries` of a weight's first dimension as matrices whose inputs are the columns.

    `mark_matrix` takes the rows as the inputs. The difference matters only to a quantized weight,
    where it decides which values share a scale.
    """
    if isinstance(weight.operation, QuantizedWeight):
        weight.operation.transposed = tuple(entries)


def bytes_per_value(variable: mtf.Variable) -> float:
    """Returns the bytes of device memory that a variable takes for each of its elements."""
    is_quantized = isinstance(variable, QuantizedWeight)
    return nf4.BYTES_PER_VALUE if is_quantized else variable.slice_dtype.size


def delay_reads(graph: mtf.Graph) -> None:
    """Makes each quantized weight of a finished graph wait for the activations it is used with.

    Dequantizing would otherwise depend on nothing that a step computes. XLA could then do it for
    all layers at the start, or once for both passes or for all decoded tokens, and would keep the
    whole model in float32.
    """
    operations = graph.operations
    times = {op: time for time, op in enumerate(operations)}

    def first_activation(weight: QuantizedWeight) -> list[mtf.Tensor]:
        """Returns a list of the first earlier computed tensor that is combined with `weight`."""
        start, reached = times[weight], {weight}
        for op in operations[start + 1 :]:
            if any(x.operation in reached for x in op.inputs):
                reached.add(op)
                for x in op.inputs:
                    if x.operation.inputs and times[x.operation] < start:
                        return [x]
        return []

    for op in operations:
        if isinstance(op, QuantizedWeight):
            rewire(op, first_activation(op))


def _fields(words: tf.Tensor, bits: int, count: int) -> tf.Tensor:
    """Unpacks the first `count` integers of `bits` bits from each row of [slices, words]."""
    shifts = tf.range(0, 8 * nf4.WORD.itemsize, bits)
    fields = tf.bitwise.right_shift(words[..., None], shifts)
    return tf.reshape(tf.bitwise.bitwise_and(fields, 2**bits - 1), [words.shape[0], -1])[:, :count]


def _levels(codes: tf.Tensor) -> tf.Tensor:
    """Returns the NF4 level of each code.

    Each bit of a code selects half of the remaining levels. Unlike a gather, that vectorizes on any
    device.
    """
    levels = list(nf4.LEVELS)
    for bit in range(nf4.CODE_BITS):
        is_set = tf.not_equal(tf.bitwise.bitwise_and(codes, 1 << bit), 0)
        pairs = zip(levels[::2], levels[1::2], strict=True)
        levels = [tf.where(is_set, high, low) for low, high in pairs]
    return levels[0]


@fused
def _unpack(words: tf.Tensor, packing: nf4.Packing) -> tf.Tensor:
    """Dequantizes [slices, words] to [slices, sizes...], as `Packing.unpack` does on the host."""
    count, sizes, order = words.shape[0], packing.sizes, packing.order
    codes, scales, phases = tf.split(words, packing.sections, 1)
    scales = tf.reshape(tf.bitcast(scales, tf.float32), [count * packing.runs, packing.blocks])
    if packing.has_phases:
        phases = tf.reshape(_fields(phases, nf4.PHASE_BITS, packing.runs), [-1, 1])
        places = phases + tf.range(0, packing.run_length, packing.group)
        scales = tf.gather(scales, places // nf4.BLOCK, batch_dims=1)

    # The scales are transposed into the codes' order before they are broadcast, while they are
    # still few. Each then serves `width` values along the last of the input axes.
    last = order[-1]
    width = math.gcd(packing.group, sizes[last])
    scales = tf.tile(tf.reshape(scales, [-1, 1]), [1, packing.group // width])
    scales = tf.reshape(scales, [count, *(sizes[axis] for axis in order[:-1]), -1])
    scales = tf.transpose(scales, [0, *(1 + order.index(axis) for axis in range(len(order)))])
    inner = math.prod(sizes[last + 1 :])
    codes = tf.reshape(_fields(codes, nf4.CODE_BITS, math.prod(sizes)), [-1, width, inner])
    return tf.reshape(_levels(codes) * tf.reshape(scales, [-1, 1, inner]), [count, *sizes])


def dequantize(words: tf.Tensor, held: nf4.Nf4, cuts: Sequence[tuple[int, int]]) -> tf.Tensor:
    """Dequantizes several slices, whose `words` are concatenated in one vector, and joins them.

    Each of `cuts` is a number of slices and the axis along which to join them, the outermost first.
    """
    counts = [count for count, _ in cuts]
    sections = tf.split(tf.reshape(words, [math.prod(counts), -1]), held.lengths, 1)
    pairs = zip(sections, held.parts(), strict=True)
    values = tf.concat([_unpack(own, packing) for own, (_, packing) in pairs], 1)

    order, shape = list[int](), list(held.sizes)
    for axis in range(len(shape)):
        for index, (count, cut) in enumerate(cuts):
            if cut == axis:
                order.append(index)
                shape[axis] *= count
        order.append(len(cuts) + axis)
    return tf.reshape(tf.transpose(tf.reshape(values, [*counts, *held.sizes]), order), shape)
