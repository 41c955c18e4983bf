"""The `Compiler`, which builds the program for each step of a model."""

import logging
import math
from collections.abc import Callable

import numpy as np

from meshformer.compiler.checks import check_names, dimension_names, warn_of_idle_axes
from meshformer.compiler.features import MissingFeatureError
from meshformer.compiler.footprint import activation_bytes
from meshformer.compiler.lowering import lower
from meshformer.compiler.step_graph import StepGraph, step_graph
from meshformer.compiler.steps import StepBuilder
from meshformer.config.fine_tuning import check_choices
from meshformer.config.groups import (
    BatchConfig,
    FrozenConfig,
    MeshConfig,
    OptimizerConfig,
    TransformerConfig,
)
from meshformer.config.hparams import HParams
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.config.registry import MODELS
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.models.base import MtfModel
from meshformer.ops.graph import graph_state
from meshformer.ops.variables import matrix_of
from meshformer.program import (
    Batch,
    CacheShape,
    ModelSpec,
    Program,
    Signature,
    Step,
    Target,
    signature_of,
)
from meshformer.program.feed import make_feed
from meshformer.program.memory import require_memory
from meshformer.program.program import RECURRENT_ENTRY, rows_of
from meshformer.program.scalars import step_scalars
from meshformer.program.shapes import BatchShapes

log = logging.getLogger(__name__)

_DEFAULT_TARGET = Target()


def model_class_of(model: type[MtfModel] | str) -> type[MtfModel]:
    model_class = MODELS.get(model) if isinstance(model, str) else model
    if not (isinstance(model_class, type) and issubclass(model_class, MtfModel)):
        raise MeshformerError(f"model must be a subclass of MtfModel or a name, not {model!r}.")
    return model_class


class Compiler:
    """Builds a step's graph, checks that it fits the mesh, and lowers it for `target`.

    If `published_dtype` is given, the model is for inference only, and may keep its matrices in
    that type.
    """

    def __init__(
        self,
        hparams: HParams,
        model_class: type[MtfModel],
        target: Target = _DEFAULT_TARGET,
        memory: float = math.inf,
        pads_batches: bool = False,
        has_cpu_kernels: Callable[[], bool] = lambda: False,
        published_dtype: str | None = None,
    ) -> None:
        if hparams[MeshConfig].exact and not target.exact:
            # The planner and a SavedModel get the graph of the default mode.
            hparams = hparams.copy().assign(Origin.DERIVED, exact=False)
        self._memory = memory
        self._pads_batches = pads_batches and not hparams[TransformerConfig].stateful
        target = target.with_attention_kernel(hparams[MeshConfig].fused_attention)
        self.hparams, self.model_class, self.target = hparams, model_class, target
        self.shapes = BatchShapes(hparams)
        self.mesh = self.shapes.mesh
        self.builder = StepBuilder(hparams, model_class, target, has_cpu_kernels, published_dtype)
        self._trains = published_dtype is None
        # Graphs that were built to inspect the model are kept here until they are lowered.
        self._graphs: dict[tuple[Step, Signature], StepGraph] = {}

    def batch_format(self, mode: ModeKeys) -> MtfModel:
        return self.builder.model(mode)

    def graph(self, step: Step, signature: Signature) -> StepGraph:
        if known := self._graphs.get((step, signature)):
            return known
        mesh = self.shapes.mesh_for(rows_of(signature))
        return step_graph(self.builder.build(step), signature, mesh)

    def require_memory(self, step: Step, signature: Signature) -> None:
        """Raises an error if the step clearly cannot fit in a device's memory."""
        graph = self.graph(step, signature)
        stored = sum(spec.slice_bytes for spec in graph.variables.values())
        require_memory(stored, self._memory, "the variables", "Lower d_model or the other sizes")
        length = self.hparams[BatchConfig].max_length
        rows = f"a step of {counted(rows_of(signature), 'row')} of up to {length:,} tokens"
        remedy = "Lower batch_size or max_length, or raise num_microbatches"
        require_memory(stored + activation_bytes(graph), self._memory, rows, remedy)
        self._graphs[step, signature] = graph

    def reads_in_parts(self, cache: CacheShape) -> bool:
        return self.builder.cache_entries(cache).reads_in_parts

    def is_recurrent(self, cache: CacheShape) -> bool:
        entries = self.builder.cache_entries(cache)
        return any(name.startswith(RECURRENT_ENTRY) for name in entries.recorded)

    def program(self, step: Step, signature: Signature) -> Program:
        self.require_memory(step, signature)
        return lower(self._graphs.pop((step, signature)), self.target)

    def _example_graph(self, step: Step, mode: ModeKeys, example: Batch) -> StepGraph:
        """Builds the graph for one microbatch of rows like `example`, without allocating them."""
        row = {name: array[:1] for name, array in example.items()}
        row = make_feed(self.batch_format(mode).prepare_batch(row, self.shapes.lengths), 1)
        passes = self.batch_format(mode).passes
        rows = self.hparams[BatchConfig].batch_size // passes
        multiple = self.shapes.row_multiple * self.hparams[MeshConfig].num_microbatches // passes
        rows += -rows % multiple if self._pads_batches else 0
        feed = {name: np.broadcast_to(x, (rows, *x.shape[1:])) for name, x in row.items()}
        signature = signature_of(
            feed | step_scalars(self.hparams) if step.kind == "train" else feed
        )
        if (step, signature) not in self._graphs:
            graph = step_graph(self.builder.build(step), signature, self.mesh)
            check_names(graph.graph, self.mesh)
            self._graphs[step, signature] = graph
        return self._graphs[step, signature]

    def training_graph(self, example: Batch) -> StepGraph:
        """Builds the graph of a training step's last microbatch, for batches like `example`."""
        try:
            return self._example_graph(Step("train"), ModeKeys.TRAIN, example)
        except MeshformerError as error:
            parts = self.hparams[MeshConfig].num_microbatches
            if parts > 1 and "batch_size" in str(error):
                raise MeshformerError(
                    f"{error}\nThat batch is one of {parts} microbatches."
                ) from None
            raise

    def check(self) -> StepGraph | None:
        """Builds and checks the training graph. Returns None if the model has no example batch."""
        example = self.batch_format(ModeKeys.TRAIN).example_batch()
        return self.training_graph(example) if example else None

    def model_spec(self, example: Batch, mode: ModeKeys, trusted: bool) -> ModelSpec:
        try:
            trained = self.training_graph(example) if self._trains else None
        except MissingFeatureError:
            if mode != ModeKeys.PREDICT:
                raise
            trained = None
        graph = trained or self._example_graph(Step("predict"), mode, example)
        loss_form = self.builder.loss_form if trained else None
        check_choices(self.hparams, [n for n, x in graph.variables.items() if x.role.defines_model])
        self._check_quantized(graph)
        if not trusted:
            lower(graph, self.target)
        if len(self._graphs) == 1:
            self._warn(graph)
        return ModelSpec(graph.variables, frozenset(dimension_names(graph.graph)), loss_form)

    def _check_quantized(self, step: StepGraph) -> None:
        """Raises an error if the user asked for nf4 and no weight is quantized.

        A value of nf4 that was only stored with the run is allowed, because a later command may
        have switched the run's adapters off.
        """
        config = self.hparams[FrozenConfig]
        is_asked = config.frozen_dtype == "nf4" and "frozen_dtype" in config.given()
        if is_asked and not any(spec.quantized for spec in step.variables.values()):
            raise MeshformerError(
                "frozen_dtype=nf4 is for the matrices of a stack's layers, and none of them is "
                "frozen. Set lora_rank, or name some layers in frozen_weights, such as att_0. For "
                "embeddings and other weights, use frozen_dtype=bfloat16."
            )

    def _warn(self, step: StepGraph) -> None:
        warn_of_idle_axes(step.graph, step.mesh)
        if self.hparams[OptimizerConfig].optimizer == "Muon" and not any(
            map(matrix_of, step.graph.all_variables)
        ):
            log.warning(
                "Muon is for the matrices of a stack's layers, and this model has none, so all "
                "its weights train with AdamW. Mark matrices for Muon with mf.layers.mark_matrix."
            )
        if self.hparams[MeshConfig].recompute_grads and not graph_state(step.graph).recomputable:
            log.warning(
                "recompute_grads saves nothing, since the model marks no operation as "
                "recomputable. Build each layer in "
                "`with mf.ops.recompute.recomputable(mesh.graph, enabled):`."
            )
