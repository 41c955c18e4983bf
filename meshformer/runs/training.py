"""Trains a run: resumes it if there is one, and drives the loop."""

import contextlib
import dataclasses
import itertools
import logging
import math
import signal
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from meshformer.api.trainer import Trainer
from meshformer.backends import cluster_spec
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config import fine_tuning_defaults
from meshformer.config.groups import BatchConfig, ScheduleConfig
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.data import Mixture, PreparedData, TrainBatches, prefetch
from meshformer.io.units import counted
from meshformer.model.metrics import Logs
from meshformer.program.schedule import warn_if_short, warn_of_jump
from meshformer.runs.batches import EVAL_STEPS, evaluation_batches
from meshformer.runs.earlier import Earlier, Start
from meshformer.runs.eval_metric import metric_callbacks, metric_of
from meshformer.runs.evaluation import evaluate_on_schedule
from meshformer.runs.lengths import pads_batches
from meshformer.runs.opening import stored_programs
from meshformer.runs.request import folder_of, store_request, storing_request, with_config_file
from meshformer.runs.resolve import Run
from meshformer.runs.rewards import RewardError, Rewards
from meshformer.runs.rollouts import Rollouts, for_training
from meshformer.runs.setup import PendingRun, Setup, set_up
from meshformer.runs.signals import Interrupted, fatal_if_repeated, handling
from meshformer.tracebacks import shortening_tracebacks
from meshformer.training import loops
from meshformer.training.callbacks import (
    Callback,
    Callbacks,
    EarlyStopping,
    ModelCheckpoint,
    listed,
    needs_no_results,
)
from meshformer.training.optimizer import StepResult
from meshformer.training.reporting import MetricsLog, Profiler, Progress, TensorBoard
from meshformer.training.restoring import Purpose, naming_changes, resume
from meshformer.training.trackers import Tracking, trackers_for

if TYPE_CHECKING:
    from meshformer.compiler import Compiler

log = logging.getLogger(__name__)


class StopOnSignal(Callback):
    """After Ctrl-C or SIGTERM on any worker, all stop at the same step. A second one is fatal."""

    def __init__(self) -> None:
        self.number = 0

    def handle(self, number: int, _: FrameType | None) -> None:
        self.number = number
        for stop_signal in fatal_if_repeated():
            signal.signal(stop_signal, signal.SIG_DFL)

    @needs_no_results
    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if number := int(self.model.model.cluster.gather(self.number).max()):
            self.number, self.model.stop_training = number, True
            log.info(f"Stopping at step {self.model.step}. Press Ctrl-C again to exit unsaved.")

    def on_test_batch_end(self, batch: int, logs: Logs) -> None:
        self.on_train_batch_end(batch, logs)
        if self.number and self.model.stop_training:
            raise loops.Abandon


class ResumedStopping(EarlyStopping):
    """Counts the evaluations from before the run was resumed too."""

    def __init__(self, folder: RunFolder, patience: int, metric: str) -> None:
        super().__init__(f"val_{metric}", patience=patience)
        self._folder, self._metric = folder, metric

    def on_train_begin(self, logs: Logs) -> None:
        super().on_train_begin(logs)
        first, now = self.model.settings.first_evaluation, self.params["evaluation"]
        logged = (r for r in self._folder.read_metrics() if r["split"] == "eval")
        records = (r for r in logged if r.get("evaluation", first) == now)
        by_step = {r["step"]: r for r in records if r.get(self._metric) is not None}
        own = [(step, r[self._metric], r.get("loss")) for step, r in by_step.items()]
        results = self.model.model.cluster.exchange(own)[0]
        best = min((x[1] for x in results), key=lambda value: self._sign * value, default=None)
        for step, value, loss in itertools.dropwhile(lambda x: x[1] != best, results):
            if not self.model.stop_training:
                self._observe(step, value, loss)


class EpochCounts(Callback):
    """Adds to each step's metrics how often each source of a mixture has been read."""

    def __init__(self, names: list[str], batches: TrainBatches) -> None:
        self._names, self._batches = [f"{name}/epochs" for name in names], batches

    def on_step_result(self, result: StepResult) -> None:
        result.logs.update(zip(self._names, self._batches.epochs(result.step), strict=True))


def _announce_defaults(run: Run) -> None:
    if values := fine_tuning_defaults.described(run.settings.hparams, run.chosen):
        log.info(f"Defaults for this model and data: {values}.")


def _announce_epochs(data: PreparedData, batches: TrainBatches, last_step: int) -> None:
    names = data.train.parts if isinstance(data.train, Mixture) else ["the training data"]
    counts = zip(names, batches.epochs(last_step), strict=True)
    parts = ", ".join(f"{counted(round(count, 3), 'epoch')} of {name}" for name, count in counts)
    log.info(f"By step {last_step:,} the run reads {parts}.")


def _warn_of_empty_rows(trainer: Trainer) -> None:
    if empty := trainer.model.feeder.empty_rows:
        size = trainer.hparams[BatchConfig].batch_size
        log.warning(
            f"the mesh does not divide batch_size ({size:,}), so each step has "
            f"{counted(empty, 'empty row')}, and the same numbers as on one device. With "
            f"--hparams=batch_size={size + empty}, a step would train on more in the same time."
        )


def _rows_to_read(trainer: Trainer) -> list[int] | None:
    """This process's rows of a batch, or None for all, since filling moves rows between devices."""
    return None if trainer.model.feeder.empty_rows else trainer.model.local_rows()


def _restore(trainer: Trainer, pending: PendingRun) -> list[int]:
    """Gives the trainer its first weights, and returns the steps of any damaged checkpoints."""
    folder, source, earlier = pending.folder, pending.source, pending.earlier
    if not (source and earlier):
        if folder.read_metrics():
            log.warning(
                f"{folder.path} has a log but no checkpoint, so training starts from step 0."
            )
    elif earlier.start == Start.RESUME:
        with naming_changes(source.settings.hparams, trainer.hparams):
            damaged = resume(trainer.optimizer, folder.checkpoints)
        log.info(f"Resuming from step {trainer.step}.")
        return damaged
    elif earlier.start == Start.TAKE_OVER:
        source.restore(trainer, Purpose.RESUME)
        log.info(f"Resuming from step {trainer.step} of {source.name}.")
    else:
        source.restore(trainer, Purpose.NEW_RUN)
    if pending.teacher:
        pending.teacher.load_into(trainer)
    return []


def _announce_changes(setup: Setup, earlier: Earlier | None, step: int) -> None:
    if not earlier or earlier.start != Start.RESUME:
        return
    run = setup.run
    before, after = earlier.settings, run.settings
    for change in run.changes:
        log.info(f"From step {change.step + 1:,} on, {change}.")
    warn_of_jump(before.hparams, after.hparams, step)
    if before.data_fingerprint not in (None, after.data_fingerprint):
        log.warning("the data has changed since the checkpoint, so the batches to come differ too.")
    if after.label_of(setup.statistics.evaluation):
        log.info(
            "The evaluation is not the run's first, so only its own results count for the best "
            "checkpoint and the patience."
        )
    if step >= run.last_step:
        log.info(f"The run was to stop at step {run.last_step:,}. Raise --train_steps to go on.")


def _epochs(
    trainer: Trainer, setup: Setup, source: TrainBatches, rollouts: Rollouts | None
) -> Iterator[loops.Epoch]:
    """The stretches between checkpoints, which end at the same steps if a run is resumed."""
    config, last_step = setup.run.settings.config, setup.run.last_step
    every, rows = config.local_eval_frequency, _rows_to_read(trainer)
    steps = range(trainer.step, last_step)
    read = prefetch(source.get(step, rows) for step in steps)
    batches = map(rollouts.training_batch, steps, read) if rollouts else read

    def validation() -> loops.Named:
        named = evaluation_batches(setup.data.eval, setup.task, config.eval_steps or EVAL_STEPS)
        return rollouts.evaluation_batches(named) if rollouts else named

    with contextlib.closing(read):
        while trainer.step < last_step and not trainer.stop_training:
            number, done = divmod(trainer.step, every)
            stretch = itertools.islice(batches, every - done)
            yield loops.Epoch(number, stretch, None if config.schedule == "train" else validation)


def _callbacks(setup: Setup, folder: RunFolder, board: TensorBoard) -> list[Callback]:
    config, path = setup.run.settings.config, folder.path
    every, metric = config.log_step_count_steps, metric_of(config, setup.task)
    steps = config.eval_steps or EVAL_STEPS
    callbacks: list[Callback] = [
        *metric_callbacks(config, setup.task, setup.data.eval, steps, board),
        Progress(setup.run.last_step, every),
        MetricsLog(path, every),
        board,
        ModelCheckpoint(path, config.keep_checkpoint_max, f"val_{metric}"),
    ]
    if config.eval_early_stopping_steps:
        patience = math.ceil(config.eval_early_stopping_steps / config.local_eval_frequency)
        callbacks.append(ResumedStopping(folder, patience, metric))
    if config.profile:
        callbacks.append(Profiler(path / "train"))
    return callbacks


def _trainer(pending: PendingRun, setup: Setup) -> Trainer:
    settings, config = setup.run.settings, pending.config
    trainer = Trainer(
        settings.hparams,
        seed=settings.seed,
        model=settings.model,
        vocabulary=setup.data.vocabulary,
        precompiled=stored_programs(config, pending.usr_dir) if config.precompiled else None,
        pads_batches=pads_batches(config.hparams),
    )
    model = trainer.model
    timing = ("schedule", "eval_steps", "local_eval_frequency", "eval_early_stopping_steps")
    model.cluster.require_agreement(
        {"the data's fingerprint": setup.data.fingerprint, "--train_steps": setup.run.last_step}
        | {"--eval_metric": config.eval_metric, **{name: config[name] for name in timing}}
    )
    if example := model.feeder.example:
        rows = trainer.hparams[BatchConfig].batch_size + model.feeder.empty_rows
        model.feeder.require_memory(ModeKeys.TRAIN, example, rows)
    log.info(trainer.summary())
    schedule = trainer.hparams[ScheduleConfig]
    warn_if_short(schedule, schedule.train_steps)
    # XLA's own compiler knows what a step needs.
    if model.backend.target.mesh_impl != "xla":
        from meshformer.planning import warn_if_too_large

        warn_if_too_large(cast("Compiler", model.programs))
    return trainer


@contextlib.contextmanager
def _saving_if_a_reward_fails(trainer: Trainer, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except RewardError:
        if trainer.step > trainer.model.cluster.exchange(max([0, *folder.checkpoints.steps()]))[0]:
            trainer.save(folder.path)
            log.info(f"Step {trainer.step} is saved in {folder.path}.")
        raise


@shortening_tracebacks
def train(output_dir: str | Path | None = None, *, callbacks: Any = None, **flags: Any) -> Trainer:
    """Runs `meshformer train`, with its flags as keywords, and returns the `Trainer`.

    The same call resumes the run. On Ctrl-C or SIGTERM it saves a checkpoint, and raises a
    `KeyboardInterrupt` whose attribute `trainer` is the trainer.
    """
    given = RunConfig.of(flags | {"output_dir": output_dir}, FLAGS["train"])
    return run_training(with_config_file(given), listed(callbacks))


def run_training(flags: RunConfig, callbacks: list[Callback]) -> Trainer:
    folder = folder_of(flags)
    if cluster_spec().is_evaluator:
        flags = flags.copy().update(schedule="continuous_eval")
    if not flags.trains:
        return evaluate_on_schedule(flags, callbacks)
    folder.require_free()
    folder.require_own_log()
    is_chief = cluster_spec().index == 0
    pending, stop = PendingRun(flags, folder), StopOnSignal()
    trackers = trackers_for(pending.config.report_to, folder, is_chief)
    holding = storing_request(folder, pending.config) if is_chief else contextlib.ExitStack()
    with holding as undo:
        rewards = Rewards(pending.config)
        setup = set_up(pending)
        folder.require_free(setup.data.vocabulary, setup.run.settings.pretrained)
        board = TensorBoard(folder.path, pending.config.log_step_count_steps)
        own = _callbacks(setup, folder, board)
        trainer = _trainer(pending, setup)
        if is_chief:
            folder.checkpoints.clean_up()
        damaged = _restore(trainer, pending)
        if pending.resumed and pending.earlier and trainer.step != pending.earlier.step:
            # The place in the data, and so the end of an epoch, follow from the step.
            setup = dataclasses.replace(setup, run=pending.resolve(setup.statistics, trainer.step))
            last = setup.run.settings.hparams[ScheduleConfig].train_steps
            trainer.hparams.assign(Origin.DERIVED, train_steps=last)
            own = _callbacks(setup, folder, board)
        trainer.settings = dataclasses.replace(setup.run.settings, hparams=trainer.hparams)
        trainer.run_folders.add(folder.identity)
        _announce_changes(setup, pending.earlier, trainer.step)
        source, task = setup.training_batches(), setup.task
        if trainer.step < setup.run.last_step:
            # A request whose step cannot be built must not become the run's.
            model = trainer.model
            first = setup.stand_in(source.get(trainer.step, _rows_to_read(trainer)), model.shapes)
            model.compile(ModeKeys.TRAIN, for_training(first, task, pending.config, model))
        rollouts = None
        if task.samples:
            own.insert(0, rollouts := Rollouts(trainer, pending.config, task, rewards, board))

        undo.pop_all()
        if is_chief:
            for step in damaged:
                folder.checkpoints.set_aside(step)
            folder.forget_metrics_after(trainer.step)
            store_request(folder, trainer.settings.config)
        trainer.model.cluster.barrier()
        if isinstance(setup.data.train, Mixture):
            own.insert(0, EpochCounts(list(setup.data.train.parts), source))
        _announce_defaults(setup.run)
        _warn_of_empty_rows(trainer)
        _announce_epochs(setup.data, source, setup.run.last_step)
        every = pending.config.log_step_count_steps
        own += [Tracking(x, every, lambda: bool(stop.number)) for x in trackers]
        with handling(stop.handle), _saving_if_a_reward_fails(trainer, folder):
            listeners = [stop, trainer.history, *own, *callbacks]
            called = Callbacks(listeners, trainer, evaluation=setup.statistics.evaluation)
            loops.train(_epochs(trainer, setup, source, rollouts), called, None)
        if not folder.checkpoints.steps():
            trainer.save(folder.path)
    log.info(f"Step {trainer.step} is saved in {folder.path}.")
    if stop.number:
        raise Interrupted(stop.number, trainer)
    return trainer
