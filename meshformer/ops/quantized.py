"""Frozen weights that devices hold in 4 bits, and dequantize each time that they use them."""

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
    """To the graph it is a float32 weight, whose value is made from its codes where it is read.

    `mark_matrix` says which dimensions are its matrices' inputs (the rows) and outputs (the
    columns). Any input that the operation has only tells it when to run: see `delay_reads`.
    """

    # The entries of its first dimension whose inputs are the columns.
    transposed: tuple[int, ...] = ()

    def matrices(self, partition: Partition) -> nf4.Matrices:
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
    """The same words, which XLA believes to depend on `x`.

    XLA drops from a barrier whatever is not read after it. So the words are made to read an element
    of `x`, under a condition that is false, which the barrier hides.
    """
    element = on.map(lambda x: tf.cast(tf.reshape(x, [-1])[0], tf.int32), x)
    element, never = on.after([element, on.map(tf.constant, False)])
    return on.map(tf.where, never, element, words)


def quantized_weight(mesh: mtf.Mesh, name: str, dims: Dims, initializer: Initializer) -> mtf.Tensor:
    """As `mtf.get_variable`, for a `QuantizedWeight`."""
    full_name, known = f"{tf1.get_variable_scope().name}/{name}", mesh.graph.name_to_variable
    if full_name not in known:
        shape, dtype = mtf.Shape(list(dims)), mtf.VariableDType(tf.float32)
        known[full_name] = QuantizedWeight(mesh, name, shape, dtype, initializer, trainable=True)
    return known[full_name].value


def mark_transposed(weight: mtf.Tensor, entries: Sequence[int]) -> None:
    """Says that these entries of a weight's first dimension map its columns to its rows.

    That is the opposite of what `mark_matrix` means, and it decides which values share a scale.
    """
    if isinstance(weight.operation, QuantizedWeight):
        weight.operation.transposed = tuple(entries)


def bytes_per_value(variable: mtf.Variable) -> float:
    """How much memory a variable takes for each of its elements."""
    is_quantized = isinstance(variable, QuantizedWeight)
    return nf4.BYTES_PER_VALUE if is_quantized else variable.slice_dtype.size


def delay_reads(graph: mtf.Graph) -> None:
    """Makes each quantized weight of a finished graph wait for the activations that it meets.

    Dequantizing would otherwise depend on nothing that a step computes. XLA could then do it for
    all layers at the start, or once for two passes or for all of decoding's tokens, and keep the
    whole model in float32.
    """
    operations = graph.operations
    times = {op: time for time, op in enumerate(operations)}

    def first_activation(weight: QuantizedWeight) -> list[mtf.Tensor]:
        """The first computed tensor from before the weight that is combined with its value."""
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
    """[slices, words] to the first `count` numbers of `bits` that each slice's words hold."""
    shifts = tf.range(0, 8 * nf4.WORD.itemsize, bits)
    fields = tf.bitwise.right_shift(words[..., None], shifts)
    return tf.reshape(tf.bitwise.bitwise_and(fields, 2**bits - 1), [words.shape[0], -1])[:, :count]


def _levels(codes: tf.Tensor) -> tf.Tensor:
    """Each bit of a code halves the candidates. Unlike a gather, that vectorizes on any device."""
    levels = list(nf4.LEVELS)
    for bit in range(nf4.CODE_BITS):
        is_set = tf.not_equal(tf.bitwise.bitwise_and(codes, 1 << bit), 0)
        pairs = zip(levels[::2], levels[1::2], strict=True)
        levels = [tf.where(is_set, high, low) for low, high in pairs]
    return levels[0]


@fused
def _unpack(words: tf.Tensor, packing: nf4.Packing) -> tf.Tensor:
    """[slices, words] to [slices, sizes...], as `Packing.unpack` does on the host."""
    count, sizes, order = words.shape[0], packing.sizes, packing.order
    codes, scales, phases = tf.split(words, packing.sections, 1)
    scales = tf.reshape(tf.bitcast(scales, tf.float32), [count * packing.runs, packing.blocks])
    if packing.has_phases:
        phases = tf.reshape(_fields(phases, nf4.PHASE_BITS, packing.runs), [-1, 1])
        places = phases + tf.range(0, packing.run_length, packing.group)
        scales = tf.gather(scales, places // nf4.BLOCK, batch_dims=1)

    # The scales are brought into the order of the codes while they are still few. Along the last
    # of the inputs' axes, each then serves `width` values.
    last = order[-1]
    width = math.gcd(packing.group, sizes[last])
    scales = tf.tile(tf.reshape(scales, [-1, 1]), [1, packing.group // width])
    scales = tf.reshape(scales, [count, *(sizes[axis] for axis in order[:-1]), -1])
    scales = tf.transpose(scales, [0, *(1 + order.index(axis) for axis in range(len(order)))])
    inner = math.prod(sizes[last + 1 :])
    codes = tf.reshape(_fields(codes, nf4.CODE_BITS, math.prod(sizes)), [-1, width, inner])
    return tf.reshape(_levels(codes) * tf.reshape(scales, [-1, 1, inner]), [count, *sizes])


def dequantize(words: tf.Tensor, held: nf4.Nf4, cuts: Sequence[tuple[int, int]]) -> tf.Tensor:
    """The values of the words of several slices, which follow each other in one vector.

    Each cut gives a number of slices and the axis along which to join them, the outermost first.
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
