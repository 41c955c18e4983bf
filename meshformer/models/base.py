"""The base class of every model."""

from collections.abc import Mapping

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import PrecisionConfig
from meshformer.config.hparams import HParams
from meshformer.config.modes import ModeKeys
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.errors import MeshformerError
from meshformer.layers.context import Mean
from meshformer.layers.noise import Noise
from meshformer.ops.base import aligned
from meshformer.ops.fusion import fused
from meshformer.ops.hashing import fold
from meshformer.program.batch_format import SAMPLE_WEIGHT, BatchFormat
from meshformer.program.hashing import seed_key

Features = Mapping[str, tf.Tensor]

_fold = fused(fold)


class FedFeatures(Features):
    """Features exactly as a trainer fed them, as opposed to any that a model derived from them."""


class MtfModel(BatchFormat):
    """The base class of models. Subclass it and define `mtf_model_fn`.

    A trainer makes a new instance for each graph. It adds three features to each batch, with one
    entry for each row: `row_mask` (0.0 for a row that is only padding), `row_index` and
    `step_seed`.
    """

    def __init__(
        self,
        hparams: HParams,
        mode: ModeKeys | str = ModeKeys.TRAIN,
        problem_hparams: ProblemHParams | None = None,
    ) -> None:
        super().__init__(hparams, mode, problem_hparams)
        # The model sets these while it builds the graph. `loss_weight` is the number of items that
        # the loss is a mean of.
        self.metrics: dict[str, Mean] = {}
        self.loss_weight: mtf.Tensor | None = None
        # A transformer that predicts tokens sets this to the number of targets in the loss.
        self.token_count: mtf.Tensor | None = None

    @property
    def dtype(self) -> tf.DType:
        """The type that `hparams.activation_dtype` names. Layers compute in their input's type."""
        return tf.as_dtype(self.hparams[PrecisionConfig].activation_dtype)

    def mtf_model_fn(self, features: Features, mesh: mtf.Mesh) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Builds the model's graph, and returns its output and its loss.

        If the loss has the batch dimension, the trainer averages it over the real rows, with their
        sample weights. For a prediction the loss may be None.

        A scalar loss is used unchanged. Set `self.loss_weight` to the number of items that it is a
        mean of, and leave out the rows of zeros that pad a short batch. If you do not set it,
        batches are never padded, and a batch that the mesh cannot split runs whole on every device.
        """
        raise NotImplementedError

    def batch_dims(self, rows: int) -> list[mtf.Dimension]:
        return [mtf.Dimension(*dim) for dim in self.batch_axes(rows)]

    def import_feature(self, mesh: mtf.Mesh, feature: tf.Tensor, *names: str) -> mtf.Tensor:
        """Returns a feature as a tensor on the mesh. `names` name its axes after the batch axis."""
        feature = tf.convert_to_tensor(feature)
        rows, *sizes = feature.shape.as_list()
        if len(sizes) != len(names):
            raise MeshformerError(
                f"the model expects a feature of [{', '.join(['batch', *names])}], and was given "
                f"one of shape {feature.shape.as_list()}."
            )
        shape = mtf.Shape([*self.batch_dims(rows), *zip(names, sizes, strict=True)])
        if shape.ndims != feature.shape.rank:
            feature = tf.reshape(feature, shape.to_integer_list)
        return mtf.import_tf_tensor(mesh, feature, shape)

    def batch_first(self, x: mtf.Tensor, rows: int, what: str) -> mtf.Tensor:
        batch = self.batch_dims(rows)
        if not set(batch) <= set(x.shape.dims):
            raise MeshformerError(f"{what} must have the batch dimension, and has {x.shape}.")
        return ops.transpose(x, [*batch, *(dim for dim in x.shape.dims if dim not in batch)])

    def noise(self, features: Features, mesh: mtf.Mesh, rows: int) -> Noise:
        """Returns the seeds of this pass's random draws.

        Without a trainer, they come from the graph's seed and from its global step, if it has one.
        """
        if "step_seed" in features:
            step_seed, row_index = features["step_seed"], features["row_index"]
        else:
            step = tf1.train.get_global_step()
            key = tf.constant([seed_key(tf1.get_default_graph().seed or 0)] * rows, tf.uint32)
            step_seed = fold(key, 0 if step is None else step)
            row_index = tf.range(rows)
        step_seeds, index = (self.import_feature(mesh, x) for x in (step_seed, row_index))
        row_seeds = ops.local(_fold, [step_seeds, index], step_seeds.shape.dims, tf.uint32)
        return Noise(row_seeds, step_seeds)

    def mean(self, values: mtf.Tensor, features: Features, weighted: bool = False) -> Mean:
        """Returns the mean of `values` over the real rows, as a `Mean(total, count)`.

        `values` must have the batch dimension. With `weighted`, the batch's sample weights apply.

        Positions where `targets_mask` is 0 are left out. As in Keras, sample weights scale the
        values and not their count.
        """
        rows = features["row_mask"].shape[0]
        values = self.batch_first(values, rows, "a loss or a metric")
        dims = values.shape.dims[len(self.batch_dims(rows)) :]

        def per_row(name: str) -> mtf.Tensor:
            feature = tf.cast(features[name], tf.float32)
            covered = dims[: feature.shape.rank - 1]
            if feature.shape[1:] != [dim.size for dim in covered]:
                raise MeshformerError(
                    f"{name} has rows of the shape {feature.shape[1:].as_list()}, which does not "
                    f"fit a loss or a metric of {values.shape}."
                )
            return self.import_feature(values.mesh, feature, *(dim.name for dim in covered))

        def spread(x: mtf.Tensor) -> mtf.Tensor:
            def broadcast(x_slice: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
                return tf.broadcast_to(
                    aligned(x_slice, x.shape.dims, values.shape.dims), like.shape
                )

            return ops.local(broadcast, [x, values], values.shape.dims, tf.float32)

        mask = spread(per_row("row_mask"))
        # Values with one entry for each row have no positions left to mask.
        if "targets_mask" in features and features["targets_mask"].shape.rank <= 1 + len(dims):
            mask *= per_row("targets_mask")
        weights = mask * per_row(SAMPLE_WEIGHT) if weighted and SAMPLE_WEIGHT in features else mask
        return Mean(mtf.reduce_sum(ops.cast(values, tf.float32) * weights), mtf.reduce_sum(mask))

    def add_metric(self, name: str, values: mtf.Tensor, features: Features) -> None:
        """Reports the mean of `values` over the real rows of every batch."""
        check_metric_name(name)
        self.metrics[name] = self.mean(values, features)


def check_metric_name(name: str) -> None:
    if name == "loss":
        raise MeshformerError('the name "loss" is taken by the loss. Give the metric another name.')


def ratio(mean: Mean) -> mtf.Tensor:
    """Divides a mean's total by its count. The result is 0 if the count is 0."""

    def inverse(count: tf.Tensor) -> tf.Tensor:
        return tf.math.divide_no_nan(1.0, count)

    return mean.total * ops.local(inverse, [mean.count], [], tf.float32)
