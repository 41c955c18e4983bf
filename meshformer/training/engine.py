"""Single steps of training, evaluation and prediction."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshformer import process
from meshformer.config.errors import MeshformerError, RunError
from meshformer.config.hparams import HParams
from meshformer.config.modes import ModeKeys
from meshformer.config.schedule import learning_rate
from meshformer.program import (
    Batch,
    Executor,
    ModelSpec,
    Role,
    Signature,
    Step,
    Variable,
    signature_of,
)
from meshformer.program.executor import Loaded
from meshformer.program.feed import as_arrays
from meshformer.program.scalars import step_scalars
from meshformer.training.feeder import ACCUMULATE, STEPS, Feeder, naming_features
from meshformer.training.metrics import Logs, Totals
from meshformer.training.state import TrainingState

log = logging.getLogger(__name__)


def _real_rows(feed: Batch) -> int:
    return int(feed["row_mask"].sum())


class Engine:
    def __init__(self, hparams: HParams, executor: Executor) -> None:
        self.hparams, self.executor, self.backend = hparams, executor, executor.backend
        self.seed = self.backend.seed
        self.feeder = Feeder(hparams, executor.source)
        self._declared: ModelSpec | None = None
        self.state = TrainingState()
        if self._scales_loss:
            self.state.loss_scale = hparams.mixed_precision_optimizer_init_loss_scale
        # The metrics of the latest training step alone.
        self.step_logs: Logs = {}
        self._said_rate_is_zero = False

    @property
    def step(self) -> int:
        """Training steps completed."""
        return self.state.step

    @property
    def _scales_loss(self) -> bool:
        return self.hparams.activation_dtype == "float16"

    def _declare(self) -> None:
        """The back end learns of the model's variables first, in the roles that training gives."""
        if not (model := self.feeder.model):
            raise MeshformerError(
                "this model has no weights until it has seen a batch: call build."
            )
        if model is not self._declared:
            self.backend.declare(model.variables)
            self._declared = model

    def variables(self, *roles: Role) -> dict[str, Variable]:
        """Those of `roles`, or else all that a checkpoint holds."""
        wanted = roles or set(Role) - {Role.SCRATCH}
        self._declare()
        return {name: x for name, x in self.backend.variables.items() if x.spec.role in wanted}

    def local_rows(self) -> list[int]:
        """The rows of a full batch that this process's devices read."""
        parts = self.hparams.num_microbatches
        dims = self.feeder.formats[ModeKeys.TRAIN].batch_axes(self.hparams.batch_size // parts)
        partition = self.executor.source.shapes.mesh.partition(dims)
        is_read = np.zeros((parts, *partition.shape), bool)
        for device in self.backend.devices:
            is_read[(slice(None), *partition.region(device))] = True
        return np.flatnonzero(is_read).tolist()

    def totals(self) -> Totals:
        return Totals(counts_tokens=self.hparams.problem_hparams is not None)

    def _load(self, step: Step, signature: Signature, batch: Mapping[str, Any]) -> Loaded:
        self._declare()
        with naming_features(batch):
            return self.executor.load(step, signature)

    def compile(self, mode: ModeKeys, batch: Mapping[str, Any], rows: int | None = None) -> None:
        """Compiles the steps for batches like this one without running them, to find faults."""
        for step, signature in self.feeder.steps(mode, batch, rows):
            self._load(step, signature, batch)

    def train_step(self, batch: Mapping[str, Any], rows: int | None = None) -> tuple[Logs, Totals]:
        """One update. Gives the step's metrics, and its sums for those who average them."""
        hparams, state, totals = self.hparams, self.state, self.totals()
        feeds = self.feeder.feeds(ModeKeys.TRAIN, batch, rows, self.seed, state.step)
        signature = signature_of(feeds[0] | step_scalars(hparams))
        steps = [*[ACCUMULATE] * (len(feeds) - 1), STEPS[ModeKeys.TRAIN]]
        loaded = [self._load(step, signature, batch) for step in steps]
        rate = self._rate()
        # A step is all or nothing: it leaves no gradient sum behind, and no update uncounted.
        with process.holding_interrupts():
            for feed, (_, run) in zip(feeds, loaded, strict=True):
                earlier = totals.loss_weight
                scalars = step_scalars(hparams, rate, state.updates, state.loss_scale, earlier)
                outputs = run(feed | scalars)
                totals.add(outputs, _real_rows(feed))
            flops = sum(program.flops for program, _ in loaded)
            self.step_logs = self._finish(totals, float(outputs["gradient_norm"]), rate, flops)
        return self.step_logs, totals

    def _rate(self) -> float:
        rate, last = learning_rate(self.hparams, self.step), self.hparams.train_steps
        if not rate and self.step >= last and not self._said_rate_is_zero:
            self._said_rate_is_zero = True
            log.warning(
                f"the learning rate is 0 from train_steps ({last:,}) on, so these steps change no "
                "weight. Raise that hparam."
            )
        return rate

    def _finish(self, totals: Totals, norm: float, rate: float, flops: int) -> Logs:
        state, logs = self.state, totals.means()
        overflowed = self._scales_loss and not math.isfinite(norm)
        if not overflowed and not math.isfinite(logs["loss"] + norm):
            raise RunError(
                f"the loss is not finite at step {state.step + 1}, so training stops. Checkpoints "
                "are left as they were. Lower the learning rate or set clip_grad_norm, and resume."
            )
        logs |= {"learning_rate": rate, "flops": flops}
        if self.hparams.problem_hparams:
            logs["tokens"] = round(totals.loss_weight)
        if self.hparams.clip_grad_norm:
            logs["gradient_norm"] = norm
        if self._scales_loss:
            logs |= {"loss_scale": state.loss_scale, "skipped": overflowed}
        state.advance(self._scales_loss, overflowed)
        return logs

    def _run_in_parts(
        self, mode: ModeKeys, batch: Mapping[str, Any], rows: int | None
    ) -> list[tuple[dict[str, Any], int]]:
        """Each microbatch's outputs and its real rows, so that no step needs more memory."""
        feeds = self.feeder.feeds(mode, batch, rows, self.seed)
        _, run = self._load(STEPS[mode], signature_of(feeds[0]), batch)
        return [(run(feed), real) for feed in feeds if (real := _real_rows(feed))]

    def test_step(self, batch: Mapping[str, Any], rows: int | None = None) -> Totals:
        totals = self.totals()
        for outputs, real_rows in self._run_in_parts(ModeKeys.EVAL, batch, rows):
            totals.add(outputs, real_rows)
        return totals

    def predict_step(self, batch: Mapping[str, Any], rows: int | None = None) -> np.ndarray:
        parts = self._run_in_parts(ModeKeys.PREDICT, batch, rows)
        outputs = np.concatenate([np.asarray(part["outputs"])[:real] for part, real in parts])
        return self.feeder.formats[ModeKeys.PREDICT].finish_predictions(outputs, as_arrays(batch))

    def gradients(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        arrays = as_arrays(batch)
        (feed,) = self.feeder.feeds(ModeKeys.TRAIN, arrays, None, self.seed, self.step, parts=1)
        _, run = self._load(Step("gradients"), signature_of(feed), batch)
        values = {name: np.array(x) for name, x in run(feed).items()}
        finish = self.feeder.formats[ModeKeys.TRAIN].finish_predictions
        return values | {"outputs": finish(values["outputs"][: _real_rows(feed)], arrays)}
