"""Builds the Mesh TensorFlow graph of each kind of step."""

import functools
import math
import re
from collections.abc import Callable
from typing import cast

import numpy as np

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.compiler.balancing import Balance, collect_loads
from meshformer.compiler.checks import has_pipeline
from meshformer.compiler.features import ModelFeatures
from meshformer.compiler.generation import generate
from meshformer.compiler.optimizers.gradients import Collect
from meshformer.compiler.optimizers.update import Update, make_optimizer
from meshformer.compiler.recompute import recompute_for_backward
from meshformer.compiler.rollback import guard_state
from meshformer.compiler.step_graph import Build, step_graph
from meshformer.config.fine_tuning import is_adapter, is_frozen, is_head
from meshformer.config.groups import (
    BatchConfig,
    ExpertsConfig,
    FrozenConfig,
    MeshConfig,
    PrecisionConfig,
)
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.errors import MeshformerError
from meshformer.layers.cache import STEP_DIM, CacheEntries
from meshformer.layers.context import Mean
from meshformer.models.base import Features, MtfModel, ratio
from meshformer.models.transformer import MtfTransformer
from meshformer.ops import state
from meshformer.ops.graph import graph_state
from meshformer.ops.loop import blocks_of, carried_inputs, each_block, microbatch_of
from meshformer.ops.slicewise import mend_gradients
from meshformer.ops.variables import drop_assignments, is_trained, slot_variable
from meshformer.program import CacheShape, LossForm, Role, Step, Target, signature_of
from meshformer.program.batch_format import SAMPLE_WEIGHT
from meshformer.program.feed import make_feed
from meshformer.program.scalars import EARLIER_WEIGHT, PREFIX, PROCEED
from meshformer.program.shapes import mesh_spec

Outputs = dict[str, mtf.Tensor]

# cuBLAS cannot write into a slice of a stacked array, so a loop copies each saved activation in and
# out. Up to this many blocks, unrolling is cheaper.
_MOST_UNROLLED_ON_A_GPU = 16


def _check_sizes(graph: mtf.Graph) -> None:
    """Raises an error if an operation's inputs give one dimension name two different sizes.

    Mesh TensorFlow would treat them as two dimensions, and silently broadcast them.
    """
    for op in graph.operations:
        if isinstance(op, mtf.BinaryOpWithBroadcasting | mtf.EinsumOperation):
            sizes: dict[str, int] = {}
            for name, size in (dim for x in op.inputs for dim in x.shape):
                if sizes.setdefault(name, size) != size:
                    raise ValueError(
                        f"{op.name} gets {name} of the sizes {sizes[name]} and {size}."
                    )


def _if_finite(flag: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_finite(x), flag, 0.0)


class StepBuilder:
    """Builds graphs. Each kind of `Step` is a method that maps features to outputs."""

    def __init__(
        self,
        hparams: HParams,
        model_class: type[MtfModel],
        target: Target,
        has_cpu_kernels: Callable[[], bool],
        published_dtype: str | None,
    ) -> None:
        self.hparams, self._model_class, self._target = hparams, model_class, target
        self._has_cpu_kernels, self._published_dtype = has_cpu_kernels, published_dtype
        self._is_xla = target.mesh_impl == "xla"
        self.most_unrolled = _MOST_UNROLLED_ON_A_GPU if target.platform == "gpu" else 1
        self._caches: dict[CacheShape, CacheEntries] = {}
        # This is only a default until a graph with a loss has been built.
        self.loss_form = LossForm.MASKED

    def model(self, mode: ModeKeys) -> MtfModel:
        return self._model_class(self.hparams, mode, self.hparams.problem_hparams)

    def _loops_from(self) -> float:
        """The least number of equal blocks that are built as a loop instead of unrolled."""
        config, frozen = self.hparams[MeshConfig], self.hparams[FrozenConfig]
        if not (self._is_xla and config.scan_layers) or frozen.tells_blocks_apart:
            return math.inf
        saves_memory = config.recompute_grads or config.storage_layout
        return 2 if saves_memory else self.most_unrolled + 1

    def build(self, step: Step) -> Build:
        method = getattr(self, step.kind)
        if step.cache:
            method = functools.partial(method, entries=self.cache_entries(step.cache))
        # Only decoding uses the CPU kernels. Other steps have many rows, for which XLA's own
        # products are faster.
        return self._with_settings(method, bool(step.cache) and self._reads_weights_in_place())

    def _reads_weights_in_place(self) -> bool:
        """Whether decoding can use the CPU kernels, which cannot gather a sharded weight."""
        return (
            not (mesh_spec(self.hparams).storage or self._target.exact) and self._has_cpu_kernels()
        )

    def _held_dtype(self, name: str) -> tf.DType:
        """The type in which devices store a matrix. Inference may keep its published type."""
        frozen_dtype = self.hparams[FrozenConfig].frozen_dtype
        if frozen_dtype not in ("float32", "nf4") and is_frozen(self.hparams, name):
            return tf.as_dtype(frozen_dtype)
        if not self._published_dtype or is_adapter(name) or is_head(name):
            return tf.float32
        # Experts use XLA's own products, which on a CPU would convert a 16-bit weight to float32
        # again for every token.
        is_fast = self._target.platform != "cpu" or (
            self._reads_weights_in_place() and not re.search(r"/h?moe_|/x[01](_linear)?/", name)
        )
        return tf.as_dtype(self._published_dtype) if is_fast else tf.float32

    def _with_settings(
        self, method: Callable[[Features, mtf.Mesh], Outputs], has_cpu_kernels: bool = False
    ) -> Build:
        def build(features: Features, mesh: mtf.Mesh) -> Outputs:
            settings = graph_state(mesh.graph)
            settings.has_cpu_kernels = has_cpu_kernels
            settings.exact = self._target.exact
            settings.loops_from = self._loops_from()
            settings.is_frozen = functools.partial(is_frozen, self.hparams)
            settings.held_dtype = self._held_dtype
            settings.quantizes = self.hparams[FrozenConfig].frozen_dtype == "nf4"
            settings.row_mask = features.get("row_mask")
            settings.stages = mesh_spec(self.hparams).parts(LAYERS_DIM)
            settings.rounds = self.hparams[MeshConfig].pipeline_rounds
            outputs = method(features, mesh)
            if has_pipeline(mesh.graph):
                self._check_pipeline()
            return outputs

        return build

    def _check_pipeline(self) -> None:
        if self._target.mesh_impl == "placement":
            raise MeshformerError(
                f"the layout's rule for {LAYERS_DIM} makes a pipeline, which the placement mesh "
                "cannot run. Set mesh_impl=simd or mesh_impl=xla."
            )
        if self.hparams[FrozenConfig].tells_blocks_apart:
            raise MeshformerError(
                "the stages of a pipeline all run the same code, so frozen_weights cannot choose "
                f"layers by their numbers. Remove that pattern, or the rule for {LAYERS_DIM}."
            )

    def _forward(
        self, mode: ModeKeys, features: Features, mesh: mtf.Mesh
    ) -> tuple[mtf.Tensor, Outputs]:
        """Builds the forward pass. Returns the model's output, and a dict of loss and metrics."""
        model, seen = self.model(mode), ModelFeatures(features, mode)
        output, loss = model.mtf_model_fn(seen, mesh)
        _check_sizes(mesh.graph)
        if mode == ModeKeys.PREDICT:
            return output, {}
        if loss is None:
            raise MeshformerError(f"mtf_model_fn must return a loss in the mode {mode.name}.")
        if loss.shape.ndims:
            mean = model.mean(loss, features, weighted=True)
            loss, model.loss_weight = ratio(mean), mean.count
            self.loss_form = LossForm.FOR_EACH_ROW
        elif model.loss_weight is None:
            seen.require_read(SAMPLE_WEIGHT, "targets_mask")
            self.loss_form = LossForm.OPAQUE
        else:
            seen.require_read(SAMPLE_WEIGHT)
        metrics = {"loss": mtf.cast(loss, tf.float32)}
        if model.loss_weight is not None:
            metrics["loss_weight"] = model.loss_weight
        if model.token_count is not None:
            metrics["tokens"] = model.token_count
        for name, metric in model.metrics.items():
            metrics |= {f"{name}/{part}": x for part, x in zip(Mean._fields, metric, strict=True)}
        return output, metrics

    def evaluate(self, features: Features, mesh: mtf.Mesh) -> Outputs:
        return self._forward(ModeKeys.EVAL, features, mesh)[1]

    def predict(self, features: Features, mesh: mtf.Mesh) -> Outputs:
        """Returns the model's output with the batch dimension first, and floats as float32."""
        model, rows = self.model(ModeKeys.PREDICT), features["row_mask"].shape[0]
        output, batch = self._forward(ModeKeys.PREDICT, features, mesh)[0], ("batch", rows)
        if output.shape.dims[:1] != [batch]:
            output = model.batch_first(output, rows, "the model's output")
            output = ops.merge_batch(output, len(model.batch_axes(rows)))
        return {"outputs": ops.cast(output, tf.float32) if output.dtype.is_floating else output}

    def _stateless(self) -> MtfTransformer:
        """The model without recurrent state, for texts that are independent of each other."""
        hparams = self.hparams.copy().assign(Origin.DERIVED, stateful=False)
        model = self._model_class(hparams, ModeKeys.PREDICT, hparams.problem_hparams)
        return cast(MtfTransformer, model)

    def score(self, features: Features, mesh: mtf.Mesh) -> Outputs:
        best, losses = self._stateless().outputs(features, mesh).scores()
        return {"best": best, "losses": losses}

    def hidden_states(self, features: Features, mesh: mtf.Mesh) -> Outputs:
        return {"outputs": ops.cast(self._stateless().hidden_states(features, mesh), tf.float32)}

    def _backward(self, loss: mtf.Tensor, dy: mtf.Tensor | None) -> dict[mtf.Variable, mtf.Tensor]:
        graph = loss.graph
        weights, start = list(filter(is_trained, graph.trainable_variables)), len(graph.operations)
        values = [weight.value for weight in weights]
        mend_gradients(graph)
        grads = mtf.gradients([loss], values + carried_inputs(graph, values), dy and [dy])
        recompute_for_backward(graph, start, bool(mesh_spec(self.hparams).storage), self._is_xla)
        return {w: grad for w, grad in zip(weights, grads, strict=False) if grad is not None}

    def gradients(self, features: Features, mesh: mtf.Mesh) -> Outputs:
        """A training pass without the update. Returns the output, the loss and all gradients."""
        output, metrics = self._forward(ModeKeys.TRAIN, features, mesh)
        drop_assignments(mesh.graph.operations)
        if microbatch_of(output):
            batch = self.model(ModeKeys.TRAIN).batch_axes(features["row_mask"].shape[0])
            output = ops.merge_batch(output, len(batch))
        results = {"outputs": output, "loss": metrics["loss"]}
        for weight, grad in self._backward(metrics["loss"], None).items():
            name = f"gradients/{weight.name}"
            if blocks := blocks_of(weight):
                results.update(zip(blocks.names(name), each_block(grad, blocks), strict=True))
            else:
                results[name] = grad
        return results

    def accumulate(self, features: Features, mesh: mtf.Mesh) -> Outputs:
        """Adds one microbatch's gradients to the sums. The last microbatch uses `train`."""
        return self.train(features, mesh, last=False)

    def train(self, features: Features, mesh: mtf.Mesh, last: bool = True) -> Outputs:
        """The forward and backward passes and, in the `last` microbatch, the optimizer's update."""
        hparams, accumulates = self.hparams, self.model(ModeKeys.TRAIN).passes > 1
        scalars = {
            name.removeprefix(PREFIX): mtf.import_tf_tensor(mesh, x)
            for name, x in features.items()
            if name.startswith(PREFIX)
        }
        loss_scale, is_first = scalars.pop("loss_scale"), scalars.pop("is_first", None)
        earlier_weight = scalars.pop("earlier_weight", None)
        start = len(mesh.graph.operations)
        _, metrics = self._forward(ModeKeys.TRAIN, features, mesh)
        proceed = ops.local(_if_finite, [scalars.pop("proceed"), metrics["loss"]], [], tf.float32)

        # The backward pass differentiates `dy * loss`. `scale` is the sum of `dy` over all
        # microbatches, and the update divides the gradients by it.
        dy = scale = loss_scale if hparams[PrecisionConfig].activation_dtype == "float16" else None
        if accumulates:
            rows = float(features["row_mask"].shape[0])
            weight = metrics.get("loss_weight") or mtf.constant(mesh, rows)
            batch = hparams[BatchConfig]
            unit = loss_scale * (1 / (batch.batch_size * batch.max_length))
            metrics[EARLIER_WEIGHT] = earlier_weight + weight
            dy, scale = unit * weight, unit * metrics[EARLIER_WEIGHT]
        collected = {}
        for variable, grad in self._backward(metrics["loss"], dy).items():
            total = None
            if accumulates:
                # The last microbatch resets this sum, so it is zero between steps.
                total = slot_variable(variable, "gradient_sum", grad.shape.dims, Role.SCRATCH)
            collected[variable] = Collect(grad, variable, total, last).outputs
        loads = collect_loads(mesh.graph, accumulates, last)
        if last:
            factor = scale and ratio(Mean(mtf.constant(mesh, 1.0), scale))
            grads = {variable: grad for variable, (grad,) in collected.items()}
            metrics["gradient_norm"], proceed = Update(
                make_optimizer(hparams), grads, scalars, factor, proceed
            ).outputs
            if loads:
                Balance(loads, hparams[ExpertsConfig].moe_balance_rate, proceed)
        guard_state(mesh.graph, start, is_first, proceed if last else None)
        return metrics | {PROCEED: proceed}

    def _decoder(self) -> MtfTransformer:
        return cast(MtfTransformer, self.model(ModeKeys.PREDICT))

    def cache_entries(self, cache: CacheShape) -> CacheEntries:
        """Finds the entries that the layers store in a cache, by building a `prefill` graph."""
        if cache not in self._caches:
            model = self._decoder()
            entries = CacheEntries(cache, model.batch_dims(cache.rows))
            lengths = {"targets": cache.length}
            if model.has_encoder:
                lengths |= dict.fromkeys(["inputs", "inputs_mask"], cache.input_length)
            batch = {name: np.zeros((1, size), np.int32) for name, size in lengths.items()}
            signature = signature_of(make_feed(batch, cache.rows))
            prefill = self._with_settings(functools.partial(self.prefill, entries=entries))
            step_graph(prefill, signature, mesh_spec(self.hparams))
            self._caches[cache] = entries
        return self._caches[cache]

    def prefill(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> Outputs:
        """Fills rows of a cache from the encoder's inputs and the whole prompts."""
        self._decoder().start_decoding(features, mesh, entries)
        return {}

    def decode(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> Outputs:
        model = self._decoder()
        ids, position = (
            model.import_feature(mesh, features[n], STEP_DIM) for n in ("ids", "position")
        )
        return {"logits": model.decoding_step(ids, position, features, entries)}

    def extend(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> Outputs:
        """Appends the next part of a prompt to rows of a cache."""
        self.decode(features, mesh, entries)
        return {}

    def generate(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> Outputs:
        last = generate(self._decoder(), features, mesh, entries)
        return {"tokens": last.tokens, "log_probs": last.log_probs, "count": last.count}

    def copy(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> Outputs:
        """Copies rows of a cache to other rows, whose texts have the same prefix."""
        source, slot = (
            self._decoder().import_feature(mesh, features[n]) for n in ("source", "slot")
        )
        for name in entries.length_axes:
            state.copy(entries.variable(mesh, name), source, slot)
        return {}

    def reorder(self, features: Features, mesh: mtf.Mesh, entries: CacheEntries) -> Outputs:
        """For beam search, replaces row i of a cache with row i + moves[i]."""
        moves = self._decoder().import_feature(mesh, features["moves"])
        for name in entries.length_axes:
            state.reorder(entries.variable(mesh, name), moves)
        return {}
