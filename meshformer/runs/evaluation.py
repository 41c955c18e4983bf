"""Evaluates a run's checkpoints: one, or each as it appears."""

import contextlib
import functools
import logging
import math
import time
from pathlib import Path
from typing import Any

from meshformer.api.trainer import Trainer
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config.groups import (
    BatchConfig,
    ExpertsConfig,
    MeshConfig,
    ScheduleConfig,
    TransformerConfig,
)
from meshformer.config.hparams import HParams
from meshformer.config.mesh import parse_mesh_shape
from meshformer.config.options import Origin
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.data import prepare_eval
from meshformer.errors import MeshformerError
from meshformer.io.units import counted
from meshformer.model.metrics import Logs
from meshformer.runs.batches import EVAL_STEPS, evaluation_batches, evaluation_fingerprint
from meshformer.runs.eval_metric import check_metric, metric_callbacks, metric_inputs
from meshformer.runs.lengths import fitted_rows, longest_row
from meshformer.runs.opening import NO_VOCABULARY, open_run
from meshformer.runs.request import folder_of, with_absolute_paths
from meshformer.runs.rewards import Rewards
from meshformer.runs.rollouts import Rollouts
from meshformer.runs.setup import check_task_flags, data_spec, task_for
from meshformer.tracebacks import shortening_tracebacks
from meshformer.training import loops
from meshformer.training.callbacks import Callback, Callbacks, listed
from meshformer.training.reporting import MetricsLog, TensorBoard
from meshformer.training.restoring import Purpose, restore, use_checkpoint
from meshformer.training.trackers import tracking_evaluations

log = logging.getLogger(__name__)

POLL_SECONDS = 1
_FAR_LARGER = 8


class _Evaluation:
    """A run's model with its evaluation data. A flag that is not given is the run's own."""

    def __init__(
        self, flags: RunConfig, steps: int | None, board: TensorBoard | None = None
    ) -> None:
        self.trainer, self.source = trainer, source = open_run(flags, needs_loss=True)
        log.info(trainer.summary())
        if not (steps or flags.precompiled):
            _fit_batch(trainer.hparams, source.settings.hparams)
        if not trainer.hparams.problem_hparams or not trainer.vocabulary:
            raise MeshformerError(f"{NO_VOCABULARY} Trainer.evaluate takes ids.")
        config = source.settings.config.overridden_by(flags, trains=False)
        spec = data_spec(config, source.settings)
        # The model takes rows of any length within its context, so only the task's hparams change.
        self._task = task = task_for(trainer.hparams.copy(), spec)
        check_metric(config.eval_metric, task)
        check_task_flags(config, task)
        longest = longest_row(task.hparams, config.hparams)
        self._split = prepare_eval(spec, task, trainer.vocabulary, longest)
        fitted = fitted_rows(task.hparams, trainer.model.shapes, [self._split], config.hparams)
        task.hparams.assign(Origin.DERIVED, **fitted)
        # Without `_rows`, a batch of long rows would be filled up to the model's own batch_size.
        self._steps, self._rows = steps, fitted.get("batch_size")
        trainer.model.cluster.require_agreement({"the data's fingerprint": self._split.fingerprint})
        task.check_data(self._split)
        self._own = metric_callbacks(config, task, self._split, steps, board)
        self._rollouts = None
        if task.samples:
            self._rollouts = Rollouts(trainer, config, task, Rewards(config), board)
            self._own.insert(0, self._rollouts)
        of_metrics = metric_inputs(config, task, self._split, steps)
        self._fingerprint = evaluation_fingerprint(self._split, task, steps, of_metrics)

    def run(self, callbacks: list[Callback]) -> Logs:
        batches = evaluation_batches(self._split, self._task, self._steps)
        batches = self._rollouts.evaluation_batches(batches) if self._rollouts else batches
        called = Callbacks([*self._own, *callbacks], self.trainer, evaluation=self._fingerprint)
        with contextlib.closing(called):
            return loops.evaluate(batches, called, self._rows)


def _fit_batch(hparams: HParams, stored: HParams) -> None:
    """Shrinks the batch of a far larger mesh to fit this one, if no metric depends on its size."""
    meshes = (parse_mesh_shape(x[MeshConfig].mesh_shape) for x in (stored, hparams))
    (before, now), batch = (math.prod(x.values()) for x in meshes), hparams[BatchConfig]
    joins_rows = (
        hparams[TransformerConfig].stateful or hparams[ExpertsConfig].moe_padding_takes_capacity
    )
    # In exact mode the last bits of a metric count, and those do depend on it.
    is_free = not (joins_rows or hparams[MeshConfig].exact or "batch_size" in batch.given())
    if before > _FAR_LARGER * now and is_free:
        parts = hparams[MeshConfig].num_microbatches
        batch.assign(
            Origin.DERIVED, batch_size=parts * math.ceil(batch.batch_size * now / before / parts)
        )


@shortening_tracebacks
def evaluate(output_dir: str | Path, *, callbacks: Any = None, **flags: Any) -> Logs:
    """Runs `meshformer eval`, with its flags as keywords, and returns the step and the metrics."""
    config = RunConfig.of(flags | {"output_dir": output_dir}, FLAGS["eval"])
    return run_evaluation(config, listed(callbacks))


def run_evaluation(flags: RunConfig, callbacks: list[Callback]) -> Logs:
    evaluation = _Evaluation(with_absolute_paths(flags), flags.eval_steps)
    evaluation.source.restore(evaluation.trainer, Purpose.EVALUATION)
    return {"step": evaluation.trainer.step} | evaluation.run(callbacks)


def _await_checkpoint(folder: RunFolder, after: int, minutes: float) -> int:
    """Waits for a step later than `after`, or for `minutes`, and returns the newest step."""
    deadline = time.monotonic() + 60 * minutes if minutes >= 0 else math.inf
    while (newest := max(folder.checkpoints.steps(), default=-1)) <= after:
        if time.monotonic() >= deadline:
            log.info(f"No new checkpoint has come in {counted(minutes, 'minute')}.")
            break
        time.sleep(POLL_SECONDS)
    return newest


def evaluate_on_schedule(flags: RunConfig, callbacks: list[Callback]) -> Trainer:
    """Runs a schedule that only evaluates. It takes no lock, and appends to the run's logs."""
    folder, keeps_on = folder_of(flags), flags.schedule == "continuous_eval"
    if keeps_on and not folder.checkpoints.steps():
        log.info(f"Waiting for a checkpoint in {folder.path}.")
        _await_checkpoint(folder, -1, flags.eval_timeout_mins)
    stored = folder.read_settings().config if folder.exists() else RunConfig()
    board = TensorBoard(folder.path)
    flags = flags.copy().update(output_dir=str(folder.path.absolute()))
    with tracking_evaluations(flags.report_to or stored.report_to, folder) as trackers:
        # The figures go into the same log as the trainer's, so they must cover as many batches.
        evaluation = _Evaluation(flags, flags.eval_steps or stored.eval_steps or EVAL_STEPS, board)
        callbacks = [MetricsLog(folder.path), board, *trackers, *callbacks]
        if keeps_on:
            _evaluate_each_checkpoint(evaluation, folder, flags, callbacks)
        else:
            evaluation.source.restore(evaluation.trainer, Purpose.EVALUATION)
            evaluation.run(callbacks)
    return evaluation.trainer


def _evaluate_each_checkpoint(
    evaluation: _Evaluation, folder: RunFolder, flags: RunConfig, callbacks: list[Callback]
) -> None:
    trainer = evaluation.trainer
    last_step, cluster, seen = flags.train_steps, trainer.model.cluster, -1
    use = functools.partial(restore, trainer.optimizer, purpose=Purpose.EVALUATION)
    while seen < (trainer.hparams[ScheduleConfig].train_steps if last_step is None else last_step):
        newest = int(cluster.gather(_await_checkpoint(folder, seen, flags.eval_timeout_mins))[0, 0])
        if newest <= seen:
            break
        seen = newest
        try:
            use_checkpoint(folder.checkpoints, newest, use, cluster)
        except MeshformerError as error:
            # The trainer may have removed it meanwhile.
            log.warning(f"{error}\nSkipping it.")
            continue
        evaluation.run(callbacks)
