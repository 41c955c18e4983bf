"""Checks, pads and divides a batch on the host, to make the arrays that a step is fed."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshformer.config.groups import BatchConfig, MeshConfig, OptimizerConfig, TransformerConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM
from meshformer.config.modes import ModeKeys
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.model.stored import user_entries
from meshformer.program import (
    Batch,
    LossForm,
    ModelSpec,
    ProgramSource,
    Role,
    Signature,
    Step,
    joint_feed,
    signature_of,
)
from meshformer.program.batch_format import SAMPLE_WEIGHT
from meshformer.program.feed import as_arrays, make_feed, row_count
from meshformer.program.program import require_same_shapes
from meshformer.program.scalars import step_scalars
from meshformer.tracebacks import is_our_bug

SHUFFLING_BREAKS_STATE = (
    "a stateful model continues each row in the same row of the next batch, which shuffling "
    "would break."
)
STEPS = {
    ModeKeys.TRAIN: Step("train"),
    ModeKeys.EVAL: Step("evaluate"),
    ModeKeys.PREDICT: Step("predict"),
}
# The step that runs each microbatch of a training step except the last.
ACCUMULATE = Step("accumulate")
_LARGE_FEED_BYTES = 2**27


class Feeder:
    """Turns batches into feeds. A batch with too few rows is padded with masked rows."""

    def __init__(self, hparams: HParams, source: ProgramSource, trains: bool = True) -> None:
        first_mode = ModeKeys.TRAIN if trains else ModeKeys.PREDICT
        self._hparams, self._source = hparams, source
        self._microbatches = hparams[MeshConfig].num_microbatches
        self.formats = {mode: source.batch_format(mode) for mode in ModeKeys}
        # One row of the batch that gave the weights their shapes, and the model that was built for
        # it.
        self.example: Batch | None = self.formats[first_mode].example_batch()
        self.model: ModelSpec | None = None
        self.is_stateful = False
        self._known_to_fit: set[tuple[Step, Signature]] = set()
        if self.example:
            self._adopt(source.model_spec(self.example, first_mode, trusted=True))

    def _adopt(self, model: ModelSpec) -> None:
        require_same_shapes(model.variables, self.model.variables if self.model else {})
        self.is_stateful = any(x.role == Role.RECURRENT_STATE for x in model.variables.values())
        if self._hparams[TransformerConfig].stateful and not self.is_stateful:
            raise MeshformerError(
                "stateful=True, and the model has no state to carry. Give it an lstm layer, or set "
                "stateful=False."
            )
        if self.is_stateful and self._microbatches > 1:
            raise MeshformerError(
                "a stateful model has one state for each row of a step, which microbatches would "
                "have to share. Set num_microbatches=1."
            )
        self.model = model

    def _runs_users_code(self) -> bool:
        """Whether the model, its task or one of its layers is the user's own."""
        is_built_in = type(self.formats[ModeKeys.TRAIN]).__module__.startswith("meshformer.")
        return not is_built_in or bool(user_entries(self._hparams, "mtf_transformer"))

    @contextlib.contextmanager
    def naming_features(self, batch: Mapping[str, Any]) -> Iterator[None]:
        """Adds the types and shapes of the features to an error in a user's graph.

        Unsuitable features are a common cause, and Mesh TensorFlow's errors do not name them. An
        error in our own code keeps its type and its traceback. So does any error in a built-in
        model, whose batches have been checked already.
        """
        try:
            yield
        except MeshformerError:
            raise
        except (TypeError, ValueError) as error:
            if is_our_bug(error) or not self._runs_users_code():
                raise
            arrays = as_arrays(batch).items()
            features = ", ".join(f"{name} {x.dtype}{list(x.shape[1:])}" for name, x in arrays)
            raise MeshformerError(f"the model fails on rows of {features}: {error}") from error

    def build(self, batch: Mapping[str, Any], mode: ModeKeys) -> None:
        """Gives the weights their shapes, for a model that learns them from its first batch."""
        if self.model and (self.model.loss_form or mode == ModeKeys.PREDICT):
            return
        example = {name: array[:1] for name, array in self._typed(batch).items()}
        with self.naming_features(example):
            self._adopt(self._source.model_spec(example, mode, trusted=False))
        self.example = example

    def _typed(self, batch: Mapping[str, Any]) -> Batch:
        """Converts a batch to arrays of the types that the model was built with.

        Integers become floats where the model expects floats. The reverse is an error.
        """
        arrays = as_arrays(batch)
        for name, known in (self.example or {}).items():
            if name not in arrays or name.endswith(("_mask", SAMPLE_WEIGHT)):
                continue
            if known.dtype.kind == "f":
                arrays[name] = arrays[name].astype(known.dtype, copy=False)
            elif arrays[name].dtype.kind == "f":
                found = np.asarray(batch[name]).dtype
                raise MeshformerError(f"{name} must hold integers, and holds {found}.")
        return arrays

    def prepare(self, mode: ModeKeys, batch: Mapping[str, Any]) -> Batch:
        """Checks a batch of any size, and pads its lengths."""
        self.build(batch, mode)
        arrays = self.formats[mode].prepare_batch(self._typed(batch), self._source.shapes.lengths)
        must_be_finite = (
            mode == ModeKeys.TRAIN and not self._hparams[OptimizerConfig].max_skipped_steps
        )
        for name, array in arrays.items():
            if must_be_finite and array.dtype.kind == "f" and not np.isfinite(array).all():
                raise MeshformerError(
                    f"{name} holds NaN or infinity. Correct the data, or set max_skipped_steps."
                )
        return arrays

    @property
    def empty_rows(self) -> int:
        """How many rows of padding fill a batch of `batch_size` up to what the mesh divides."""
        size, multiple = self._hparams[BatchConfig].batch_size, self._source.shapes.row_multiple
        return self._padded_rows(size, None, self._microbatches, multiple, False) - size

    def _padded_rows(
        self, real: int, rows: int | None, parts: int, row_multiple: int, is_opaque: bool
    ) -> int:
        """Returns the number of rows to which a batch of `real` rows is padded.

        A full batch has `rows`, or `batch_size` if that is None. The result divides into `parts`
        microbatches, each a multiple of `row_multiple`. A batch whose loss `is_opaque` is never
        padded.
        """
        usual = self._hparams[BatchConfig].batch_size
        multiple = row_multiple * parts
        if self.is_stateful and (real > usual or rows not in (None, usual)):
            raise MeshformerError(
                f"a stateful model keeps a state for each of hparams.batch_size ({usual}) rows, "
                f"and this batch_size is {max(real, rows or 0)}. Make them the same."
            )
        if is_opaque:
            if real % parts or (self.is_stateful and real != usual):
                raise MeshformerError(
                    f"a batch of {counted(real, 'row')} must be padded for microbatches or a "
                    "carried state, and the model's scalar loss would count the padding. Return "
                    "the loss with its batch dimension, or mask it by row_mask and set "
                    "self.loss_weight."
                )
            return real
        # Doubling keeps the number of programs small where a dataset's batches vary in size.
        while rows and rows < real:
            rows *= 2
        return multiple * math.ceil(max(rows or usual, real) / multiple)

    def require_memory(self, mode: ModeKeys, batch: Batch, rows: int) -> None:
        """Refuses a step on `rows` rows like the first of `batch` if it is far too large.

        The check allocates no batch of that size.
        """
        row = make_feed(self.prepare(mode, {name: x[:1] for name, x in batch.items()}), 1)
        rows = max(1, rows // self.formats[mode].passes)
        feed = {name: np.broadcast_to(x, (rows, *x.shape[1:])) for name, x in row.items()}
        scalars = step_scalars(self._hparams) if mode == ModeKeys.TRAIN else {}
        if (key := (STEPS[mode], signature_of(feed | scalars))) not in self._known_to_fit:
            with self.naming_features(batch):
                self._source.require_memory(*key)
            self._known_to_fit.add(key)

    def feeds(
        self,
        mode: ModeKeys,
        batch: Mapping[str, Any],
        rows: int | None,
        seed: int = 0,
        step: int = 0,
        parts: int | None = None,
    ) -> list[Batch]:
        """Returns the feed of each pass over a batch.

        The batch is padded to `rows`, or by default to `batch_size`, and then to a number of rows
        that the mesh can split. `parts` overrides `num_microbatches`.
        """
        prepared, parts = self.prepare(mode, batch), parts or self._microbatches
        form = self.model.loss_form if self.model else None
        is_opaque = form == LossForm.OPAQUE and mode != ModeKeys.PREDICT
        wanted, multiple = rows, self._source.shapes.row_multiple
        rows = self._padded_rows(row_count(prepared), wanted, parts, multiple, is_opaque)
        if mode == ModeKeys.TRAIN and self._hparams[MeshConfig].exact:
            unsplit = self._padded_rows(row_count(prepared), wanted, parts, 1, is_opaque)
            if unsplit != rows:
                raise MeshformerError(
                    f"exact=true cannot fill a batch of {unsplit} rows with padding, since that "
                    "would change the last bits of the results. Make batch_size a multiple of "
                    f"{multiple * parts}."
                )
        if rows * sum(array[0].nbytes for array in prepared.values()) > _LARGE_FEED_BYTES:
            self.require_memory(mode, prepared, rows)
        feed = make_feed(prepared, rows, seed, step, repeat=form == LossForm.FOR_EACH_ROW)
        size = rows // min(parts, self.formats[mode].passes)
        return [{n: x[i : i + size] for n, x in feed.items()} for i in range(0, rows, size)]

    def passes(self, feeds: list[Batch]) -> list[tuple[Step, Batch]]:
        """Pairs each feed of a training step with the kind of step that runs it, in order."""
        *earlier, last = feeds
        if (
            earlier
            and self._hparams[MeshConfig].exact
            and self._source.shapes.mesh.parts(LAYERS_DIM) > 1
        ):
            earlier = [joint_feed.join(earlier)]
        return [*((ACCUMULATE, feed) for feed in earlier), (STEPS[ModeKeys.TRAIN], last)]

    def steps(
        self, mode: ModeKeys, batch: Mapping[str, Any], rows: int | None = None
    ) -> list[tuple[Step, Signature]]:
        """Returns the steps that must be compiled for batches like this one, with signatures."""
        feeds = self.feeds(mode, batch, rows)
        if mode != ModeKeys.TRAIN:
            return [(STEPS[mode], signature_of(feeds[-1]))]
        scalars, passes = step_scalars(self._hparams), dict(reversed(self.passes(feeds)))
        return [(step, signature_of(feed | scalars)) for step, feed in passes.items()]
