"""Single steps of training."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from meshformer import process
from meshformer.config.groups import OptimizerConfig, PrecisionConfig, ScheduleConfig
from meshformer.config.modes import ModeKeys
from meshformer.errors import MeshformerError, suggestion
from meshformer.model.metrics import Logs, Totals
from meshformer.model.model import Loaded, Model
from meshformer.program import (
    Batch,
    Role,
    Step,
    joint_feed,
    signature_of,
)
from meshformer.program.feed import as_arrays, real_rows
from meshformer.program.scalars import EARLIER_WEIGHT, IS_FIRST, PROCEED, step_scalars
from meshformer.program.schedule import learning_rate
from meshformer.training.counting import step_flops
from meshformer.training.state import DataPass, TrainingState

log = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """A training step's number and metrics, and its sums for those who average them.

    `ended` is when the step was first seen to have ended, on the clock of `time.perf_counter`.
    """

    step: int
    logs: Logs
    totals: Totals
    ended: float


class _Pass(NamedTuple):
    """One program of a training step. Its feed holds one microbatch, or several."""

    loaded: Loaded
    feed: Batch


class _Running(NamedTuple):
    """A training step that the devices have been given, with the outputs of each microbatch."""

    feeds: list[Batch]
    passes: list[_Pass]
    rate: float
    outputs: list[dict[str, Any]]


class Optimizer:
    """Takes steps. Its slots are among the model's variables, and the rest is `state`."""

    def __init__(self, model: Model) -> None:
        self.model, self._hparams = model, model.hparams
        precision = model.hparams[PrecisionConfig]
        self.scales_loss = precision.activation_dtype == "float16"
        scale = precision.mixed_precision_optimizer_init_loss_scale if self.scales_loss else 1.0
        self.state = TrainingState(loss_scale=scale)
        self.data_pass: DataPass | None = None
        # A task's samples, as `batch`, with their `logs`, if the next step trains on them again.
        self.rollout: dict[str, Any] | None = None
        # The generator of the last `fit`, which keeps its own place.
        self.generator: Iterator[Any] | None = None
        self._running: _Running | None = None
        self._ended: float | None = None
        self._said_rate_is_zero = False

    @property
    def state(self) -> TrainingState:
        return self._state

    @state.setter
    def state(self, state: TrainingState) -> None:
        self._state, self.model.uses_averages = state, state.averaged > 0

    @property
    def step(self) -> int:
        """Training steps completed, or under way."""
        return self.state.step + bool(self._running)

    def slot(self, weight: str, slot: str) -> np.ndarray:
        """One part of the optimizer's state for a weight, whole."""
        if weight not in (weights := self.model.weights()):
            raise MeshformerError(f"unknown weight {weight!r}. {suggestion(weight, weights)}")
        slots = {
            name.removeprefix(f"{weight}_slot_"): name
            for name, variable in self.model.variables(Role.OPTIMIZER_SLOT).items()
            if variable.spec.owner == weight
        }
        if slot not in slots:
            raise MeshformerError(
                f"{self._hparams[OptimizerConfig].optimizer} keeps no {slot!r} for {weight}. "
                f"It keeps: {', '.join(slots) or 'nothing'}."
            )
        return self.model.backend.whole(slots[slot])

    def train_step(self, batch: Mapping[str, Any]) -> StepResult:
        """One update."""
        try:
            self.start_step(batch)
        finally:
            result = self.finish_step()
        assert result
        return result

    def start_step(self, batch: Mapping[str, Any], rows: int | None = None) -> StepResult | None:
        """Queues an update behind the one that is running, and only then waits for that one.

        It counts on the earlier update being applied. If that is not so, the devices leave this
        one out too, and it is queued again. So no result depends on when metrics are read.
        """
        feeds = self.model.feeder.feeds(ModeKeys.TRAIN, batch, rows, self.model.seed, self.step)
        scalars = step_scalars(self._hparams)
        passes = [
            _Pass(self.model.load(step, signature_of(feed | scalars), batch), feed)
            for step, feed in self.model.feeder.passes(feeds)
        ]
        # A step is all or nothing: it leaves no gradient sum behind, and no update uncounted.
        with process.holding_interrupts():
            if not (earlier := self._running):
                self._running = self._queue(feeds, passes, self.state, {})
                return None
            expected = self.state.after_update(self.scales_loss)
            queued = self._queue(feeds, passes, expected, {PROCEED: earlier.outputs[-1][PROCEED]})
            result = self.finish_step()
            is_void = self.state != expected
            self._running = self._queue(feeds, passes, self.state, {}) if is_void else queued
        return result

    def _queue(
        self, feeds: list[Batch], passes: list[_Pass], state: TrainingState, given: dict[str, Any]
    ) -> _Running:
        rate, outputs = self._rate(state.step), list[dict[str, Any]]()
        scalars = step_scalars(self._hparams, rate, state.updates, state.loss_scale, state.averaged)
        scalars |= given
        for (_, run), feed in passes:
            self._note_end()
            outputs += joint_feed.split(run(feed | scalars))
            if len(feeds) > 1:
                scalars |= {name: outputs[-1][name] for name in (PROCEED, EARLIER_WEIGHT)}
                scalars[IS_FIRST] = np.zeros((), np.float32)
        return _Running(feeds, passes, rate, outputs)

    def _note_end(self) -> None:
        """Notes the time if the running step has ended, before the next one is queued.

        Queueing may return only when that one has ended too, as it always does in TensorFlow.
        """
        running = self._running if self._ended is None else None
        if running and self.model.backend.has_finished(running.outputs[-1]):
            self._ended = time.perf_counter()

    def _rate(self, step: int) -> float:
        # A callback may have assigned one since the last step.
        self._hparams[ScheduleConfig].note_given_rate()
        rate, last = learning_rate(self._hparams, step), self._hparams[ScheduleConfig].train_steps
        if not rate and step >= last and not self._said_rate_is_zero:
            self._said_rate_is_zero = True
            log.warning(
                f"the learning rate is 0 from train_steps ({last:,}) on, so these steps change no "
                "weight. Raise that hparam."
            )
        return rate

    def finish_step(self) -> StepResult | None:
        """Waits for the update that is running, if any."""
        with process.holding_interrupts():
            running, ended, self._running, self._ended = self._running, self._ended, None, None
            if not running:
                return None
            totals, last = self.model.totals(), running.outputs[-1]
            for feed, outputs in zip(running.feeds, running.outputs, strict=True):
                totals.add(outputs, real_rows(feed))
            logs = totals.means() | {
                "learning_rate": running.rate,
                "gradient_norm": float(last["gradient_norm"]),
                "flops": sum(step_flops(program, feed) for (program, _), feed in running.passes),
            }
            if totals.tokens is not None:
                logs["tokens"] = totals.tokens
            self._advance(logs, applied=bool(float(last[PROCEED])))
            return StepResult(self.state.step, logs, totals, ended or time.perf_counter())

    def _advance(self, logs: Logs, applied: bool) -> None:
        state, limit = self.state, self._hparams[OptimizerConfig].max_skipped_steps
        if self.scales_loss:
            logs["loss_scale"] = state.loss_scale
        if self.scales_loss or limit:
            logs["skipped"] = not applied
        if applied:
            self.state = state.after_update(self.scales_loss)
        elif self.scales_loss:
            self.state = state.after_overflow()
        else:
            what = "gradient" if math.isfinite(logs["loss"]) else "loss"
            self.state = state.after_skip(what, limit)
            log.warning(
                f"step {self.state.step} is skipped, since its {what} is not finite "
                f"({self.state.skipped_in_a_row} in a row, of at most {limit})."
            )

    def gradients(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        arrays, feeder = as_arrays(batch), self.model.feeder
        (feed,) = feeder.feeds(ModeKeys.TRAIN, arrays, None, self.model.seed, self.step, parts=1)
        outputs = self.model.run(Step("gradients"), feed, batch)
        values = {name: np.array(x) for name, x in outputs.items()}
        finish = feeder.formats[ModeKeys.TRAIN].finish_predictions
        return values | {"outputs": finish(values["outputs"][: real_rows(feed)], arrays)}
