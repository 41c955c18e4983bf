"""The results of a transformer's forward pass, from which a task builds its loss."""

import dataclasses
import functools
from collections.abc import Callable

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.config.groups import BatchConfig, TaskConfig
from meshformer.config.modes import ModeKeys
from meshformer.config.registry import MODELS
from meshformer.config.teacher import teacher_of
from meshformer.errors import MeshformerError
from meshformer.layers.context import Context, Mean
from meshformer.models.base import Features, MtfModel, check_metric_name, ratio
from meshformer.models.heads import Factors
from meshformer.models.tokens import TokenFeature
from meshformer.ops import divergence
from meshformer.ops.graph import graph_state
from meshformer.ops.variables import teacher_weights
from meshformer.program.batch_format import SAMPLE_WEIGHT


def vocabulary_logits(factors: Factors, size: int) -> mtf.Tensor:
    """Returns float32 logits, with -1e9 added for the ids from `size` on, which are padding."""
    logits = factors.logits()
    *batch, _, vocab = logits.shape.dims
    if size < vocab.size:
        mask = tf.where(tf.range(vocab.size) < size, 0.0, -1e9)
        logits = ops.add_bias(logits, mtf.import_tf_tensor(logits.mesh, mask, [vocab]))
    return ops.merge_batch(logits, len(batch)) if len(batch) > 1 else logits


@dataclasses.dataclass
class _LossTerms:
    """What the passes that make one loss have in common."""

    # Its `losses` are those of the layers that no term has taken yet.
    context: Context
    taken: dict[str, mtf.Tensor] = dataclasses.field(default_factory=dict)
    # What the terms so far are means over, in the words of an error.
    over: str | None = None


class Outputs:
    """The results of a forward pass, which `Task.loss` is given.

    `hidden_states` is the output of the last layer, [batch, length, d_model].
    """

    def __init__(
        self,
        model: MtfModel,
        features: Features,
        targets: TokenFeature,
        hidden_states: mtf.Tensor,
        factors: Factors,
        context: Context,
        run_again: Callable[..., "Outputs"],
    ) -> None:
        self.hidden_states, self._model, self._features = hidden_states, model, features
        self._targets, self._factors, self._context = targets, factors, context
        self._run_again, self._size = run_again, targets.problem.vocab_size["targets"]
        self._terms = _LossTerms(context)

    @functools.cached_property
    def reference(self) -> "Outputs":
        """The `Outputs` of the model that the run started from, frozen and without dropout."""
        return self._run_again(self._targets.name, as_reference=True)

    @functools.cached_property
    def teacher(self) -> "Outputs":
        """The `Outputs` of the model that --teacher names, frozen and without dropout."""
        model, mesh = self._model, self.hidden_states.mesh
        if not (described := model.hparams[TaskConfig].teacher_hparams):
            raise MeshformerError("the task needs a teacher. Give mf.train one as teacher=SOURCE.")
        # The student may be of a user's own class, but the teacher is always the built-in
        # transformer.
        teacher = MODELS.get("mtf_transformer")(teacher_of(model.hparams), ModeKeys.EVAL)
        with teacher_weights(mesh.graph, tf.as_dtype(described["frozen_dtype"])):
            outputs: Outputs = teacher.outputs(self._features, mesh, self._targets.name)
        outputs._size = min(self._size, described["vocab_size"])
        return outputs

    def of(self, side: str) -> "Outputs":
        """Returns the `Outputs` of a second pass, on another of the task's `token_features`."""
        other = self._run_again(side)
        other._terms = self._terms
        for name, loss in other._context.losses.items():
            self._terms.context.add_loss(name, loss)
        return other

    @functools.cached_property
    def mask(self) -> mtf.Tensor:
        """A mask of [batch, length]: 1.0 for a target in the loss, 0.0 for prompts and padding."""
        return self._targets.real

    @functools.cached_property
    def _ids(self) -> mtf.Tensor:
        ids = self._targets.ids
        if ids.shape.dims != self._factors.x.shape.dims[:-1]:
            raise MeshformerError("an encoder needs one target for each input position.")
        return ids

    @functools.cached_property
    def _token_weights(self) -> mtf.Tensor:
        if SAMPLE_WEIGHT not in self._features:
            return self.mask
        return self.mask * self._targets.imported(self._features[SAMPLE_WEIGHT])

    @functools.cached_property
    def _token_count(self) -> mtf.Tensor:
        return mtf.reduce_sum(self.mask)

    @functools.cached_property
    def _rows(self) -> mtf.Tensor:
        return self.feature("row_mask")

    @functools.cached_property
    def _row_count(self) -> mtf.Tensor:
        return mtf.reduce_sum(self._rows)

    def feature(self, name: str) -> mtf.Tensor:
        """Returns one of the task's `features`, as [batch] or [batch, length]."""
        feature = self._features[name]
        names = ["length"] if feature.shape.rank > 1 else []
        return self._model.import_feature(self.hidden_states.mesh, feature, *names)

    def logits(self) -> mtf.Tensor:
        """Returns the logits, [batch, length, vocab]. They are large: prefer `log_probs`."""
        return vocabulary_logits(self._factors, self._size)

    def _factors_at(self, temperature: float) -> divergence.Factors:
        """Returns the factors and the cap of the logits divided by `temperature`."""
        x, table, bias, cap = self._factors
        if temperature == 1:
            return x, table, bias, cap
        x = x / temperature
        return x, table, None if bias is None else bias / temperature, cap / temperature

    def log_probs(self, temperature: float = 1.0) -> mtf.Tensor:
        """Returns each target's log-probability, [batch, length], with 0.0 where `mask` is 0."""
        # Dividing the factors is cheaper than dividing the logits. Exact mode divides the logits
        # anyway, to round as the sampler does.
        exact = graph_state(self.mask.graph).exact
        of_factors, of_logits = (1, temperature) if exact else (temperature, 1)
        x, table, bias, cap = self._factors_at(of_factors)
        return (
            ops.token_log_probs(x, table, self._ids, self._size, bias, cap, of_logits) * self.mask
        )

    def scores(self) -> list[mtf.Tensor]:
        """Returns the most likely id and the target's cross-entropy at each position.

        Neither has a gradient.
        """
        x, table, bias, cap = self._factors_at(1)
        return ops.token_losses(x, table, self._ids, self._size, bias, cap)

    def _sum(self, values: mtf.Tensor, weighted: bool) -> Mean:
        values = ops.cast(values, tf.float32)
        if set(values.shape.dims) == set(self.mask.shape.dims):
            weights = self._token_weights if weighted else self.mask
            return Mean(mtf.reduce_sum(values * weights), self._token_count)
        if set(values.shape.dims) != set(self.mask.shape.dims[:-1]):
            raise MeshformerError(
                f"a loss or a metric must have one value for each token or for each row, and is "
                f"{values.shape}."
            )
        return Mean(mtf.reduce_sum(values * self._rows), self._row_count)

    def _as_loss(self, mean: Mean) -> mtf.Tensor:
        """Turns a mean into a term of the loss, together with the layers' losses that are left.

        All terms must have the same count, since microbatches could not be added up otherwise.
        """
        model, terms, is_per_token = self._model, self._terms, mean.count is self._token_count
        over = f"the tokens of {self._targets.name}" if is_per_token else "rows"
        if terms.over not in (None, over):
            raise MeshformerError(
                f"the loss has a mean over {terms.over} and a mean over {over}, which microbatches "
                "could not add up. Give all its terms one value for each token of the same text, "
                "or all one for each row."
            )
        terms.over = over
        model.loss_weight, model.token_count, total = mean.count, self._token_count, mean.total
        # The layers' losses, such as the one that balances experts, are sums over tokens. A mean
        # over rows divides them by max_length, because the padded length depends on the mesh.
        losses, terms.context.losses = terms.context.losses, {}
        for name, loss in losses.items():
            terms.taken[name] = terms.taken[name] + loss if name in terms.taken else loss
            model.metrics[name] = Mean(terms.taken[name], self._token_count)
            if self._context.training:
                total += loss if is_per_token else loss / model.hparams[BatchConfig].max_length
        return ratio(Mean(total, mean.count))

    def mean(self, values: mtf.Tensor) -> mtf.Tensor:
        """Averages `values` to a scalar, which is the loss or one of its terms.

        Values of [batch, length] are averaged over the targets where `mask` is 1, and values of
        [batch] over the real rows.
        """
        return self._as_loss(self._sum(values, weighted=True))

    def add_metric(self, name: str, values: mtf.Tensor) -> None:
        """Reports the mean of `values`, which are [batch, length] or [batch] as for `mean`."""
        check_metric_name(name)
        self._model.metrics[name] = self._sum(values, weighted=False)

    def divergence(self, other: "Outputs", beta: float, temperature: float = 1.0) -> mtf.Tensor:
        """Returns the generalised Jensen-Shannon divergence from `other`, as a term of the loss.

        `other` is the `teacher` or the `reference`. The result is a mean over the targets where
        `mask` is 1. With a `beta` of 0 it is KL(other ‖ self), and with 1 it is KL(self ‖ other).
        """
        sides = self._factors_at(temperature), other._factors_at(temperature)
        total = divergence.divergence(*sides, self._token_weights, other._size, beta)
        return self._as_loss(Mean(total, self._token_count))

    def cross_entropy(self) -> mtf.Tensor:
        """Returns the mean cross-entropy in nats per target, as a term of the loss.

        In training it includes label smoothing and `z_loss`. In evaluation it also reports the
        perplexity and the accuracy.
        """
        (x, table, bias, cap), training = self._factors_at(1), self._context.training
        config, count = self._model.hparams[TaskConfig], self._token_count
        total, best = ops.softmax_loss(
            x,
            table,
            self._ids,
            self._token_weights,
            self._size,
            smoothing=config.label_smoothing if training else 0.0,
            z_loss=config.z_loss if training else 0.0,
            with_accuracy=not training,
            bias=bias,
            cap=cap,
        )
        if best is not None:
            self._model.metrics.update(self._targets.accuracy(best, count))
            self._model.metrics["cross_entropy"] = Mean(total, count)
        return self._as_loss(Mean(total, count))
