"""A classifier's losses, and the sums from which its metrics are made."""

from collections.abc import Sequence

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.layers.context import Mean


def squared_error(logits: mtf.Tensor, wanted: mtf.Tensor) -> mtf.Tensor:
    """Returns each text's squared error, averaged over the model's outputs."""
    return mtf.reduce_mean(mtf.square(logits - wanted), reduced_dim=logits.shape[-1])


def binary_cross_entropy(logits: mtf.Tensor, wanted: mtf.Tensor) -> mtf.Tensor:
    """Returns each text's binary cross-entropy, averaged over the classes."""

    # Mesh TensorFlow's sigmoid cross-entropy uses relu and abs, so its gradient is wrong at a logit
    # of 0.
    def gradient(op: mtf.Operation, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [dy * mtf.sigmoid(op.inputs[0])]

    softplus = mtf.cwise(tf.math.softplus, [logits], grad_function=gradient, name="softplus")
    return mtf.reduce_mean(softplus - logits * wanted, reduced_dim=logits.shape[-1])


def class_metrics(
    guesses: mtf.Tensor, wanted: mtf.Tensor, real: mtf.Tensor, labels: Sequence[str]
) -> dict[str, Mean]:
    """Returns the accuracy and each class's F1 score, from predicted and true class ids.

    F1 is twice the true positives, divided by the class's predictions plus its examples.
    """

    def tally(best: tf.Tensor, wanted: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return _tallies(tf.one_hot(best, len(labels)), tf.one_hot(wanted, len(labels)), real)

    dims = [mtf.Dimension("tallies", 2 + 2 * len(labels))]
    return _from_tallies(ops.count(tally, [guesses, wanted, real], dims), labels)


def multi_label_metrics(
    guesses: mtf.Tensor, wanted: mtf.Tensor, real: mtf.Tensor, labels: Sequence[str]
) -> dict[str, Mean]:
    """Returns accuracy and F1 from logits. A text is correct only if all its classes are."""

    def tally(logits: tf.Tensor, wanted: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return _tallies(tf.cast(logits > 0, tf.float32), tf.cast(wanted > 0.5, tf.float32), real)

    dims = [mtf.Dimension("tallies", 2 + 2 * len(labels))]
    return _from_tallies(ops.count(tally, [*_with_all_labels(guesses, wanted), real], dims), labels)


def regression_metrics(
    guesses: mtf.Tensor, wanted: mtf.Tensor, real: mtf.Tensor, labels: Sequence[str]
) -> dict[str, Mean]:
    """Returns the mean absolute error, and the moments that give each output's correlation."""
    names = [f"_{moment}/{label}" for moment in ("x", "y", "xx", "yy", "xy") for label in labels]

    def tally(x: tf.Tensor, y: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        error = tf.reduce_mean(tf.abs(x - y), -1, keepdims=True)
        return _joined([tf.ones_like(error), error, x, y, x * x, y * y, x * y], real)

    dims = [mtf.Dimension("tallies", 2 + len(names))]
    by_row = ops.local(
        tally, [*_with_all_labels(guesses, wanted), real], [*real.shape, *dims], tf.float32
    )
    count, *sums = ops.unstack(mtf.reduce_sum(by_row, output_shape=dims))
    return {name: Mean(total, count) for name, total in zip(["mae", *names], sums, strict=True)}


def _with_all_labels(*tensors: mtf.Tensor) -> list[mtf.Tensor]:
    """Gives each device all of the classes, even where a layout splits them."""
    return [mtf.rename_dimension(x, "labels", "all_labels") for x in tensors]


def _tallies(guessed: tf.Tensor, wanted: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
    """Sums the correct texts, all texts, and each class's numerator and denominator of F1."""
    is_right = 1 - tf.reduce_max(tf.abs(guessed - wanted), -1, keepdims=True)
    columns = [is_right, tf.ones_like(is_right), 2 * guessed * wanted, guessed + wanted]
    return tf.reduce_sum(tf.cast(_joined(columns, real), tf.int32), list(range(real.shape.rank)))


def _joined(columns: list[tf.Tensor], real: tf.Tensor) -> tf.Tensor:
    """Concatenates the columns, so that one all-reduce sums them all, and zeroes the padding."""
    return tf.concat(columns, -1) * real[..., None]


def _from_tallies(tallies: mtf.Tensor, labels: Sequence[str]) -> dict[str, Mean]:
    hits, count, *parts = ops.unstack(tallies)
    f1 = {f"f1/{label}": Mean(*parts[i :: len(labels)]) for i, label in enumerate(labels)}
    return {"accuracy": Mean(hits, count), **f1}
