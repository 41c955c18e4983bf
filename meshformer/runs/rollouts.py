"""Samples the batches of a task that learns from the model's own outputs."""

import logging
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from meshformer.api.generation import before_stop, stop_rule, text_after
from meshformer.api.trainer import Trainer
from meshformer.config.groups import BatchConfig
from meshformer.config.registry import BUILT_IN_MODELS
from meshformer.config.run_config import RunConfig
from meshformer.data import Batch
from meshformer.data.cutting import cut_prompt
from meshformer.data.store.cache import digest
from meshformer.data.vocabularies.chat import Chat
from meshformer.decoding.search import Listener
from meshformer.model.metrics import Logs
from meshformer.model.model import Model
from meshformer.program.shared_prompts import can_share, share_prompts
from meshformer.runs.lengths import longest_row
from meshformer.runs.rewards import Rewards
from meshformer.runs.rollout_log import RolloutLog
from meshformer.runs.sampling import sampling_options, sampling_settings
from meshformer.tasks import Task
from meshformer.tasks.policy import Completion, Prompt
from meshformer.training.callbacks import Callback
from meshformer.training.loops import Batches, Named
from meshformer.training.optimizer import StepResult
from meshformer.training.reporting import TensorBoard

log = logging.getLogger(__name__)


def for_training(batch: Batch, task: Task, config: RunConfig, model: Model) -> Batch:
    """A rollout's batch as a step reads it. On a CPU, a group's prompt is computed only once.

    An accelerator keeps plain rows, since its fused attention takes no others.
    """
    group = task.hparams[BatchConfig].batch_size // task.rows_per_batch
    is_ours = model.name in BUILT_IN_MODELS and model.backend.target.platform == "cpu"
    is_whole = group > 1 and len(batch["targets"]) == group * task.rows_per_batch
    if not (is_ours and is_whole and can_share(model.hparams, model.shapes, group)):
        return batch
    return share_prompts(batch, group, sampling_options(config, task).max_new_tokens, model.shapes)


class Rollouts(Callback):
    """The `Policy` of a run. As a callback, it adds what the task has reported to the metrics."""

    def __init__(
        self,
        trainer: Trainer,
        config: RunConfig,
        task: Task,
        rewards: Rewards,
        board: TensorBoard | None,
    ) -> None:
        assert trainer.vocabulary
        self._trainer, self._task, self._rewards, self._board = trainer, task, rewards, board
        self._vocabulary, self._config = trainer.vocabulary, config
        self._options = sampling_options(config, task)
        self._longest = min(longest_row(task.hparams, config.hparams), trainer.generator.max_length)
        self._settings, self._has_warned = digest(sampling_settings(config, task)), False
        self._ends = trainer.generator.stop_ids
        if trainer.settings.trained_on_conversations:
            self._ends = [*self._ends, *Chat(self._vocabulary).end_of_answer()]
        self._log = RolloutLog(self._vocabulary)
        # The metrics of each step whose batch has been sampled, until its result arrives.
        self._pending: dict[int, Logs] = {}

    def _rollout(self, batch: Batch, training: bool, number: int) -> Batch:
        self.training, seeds = training, (self._trainer.seed, self._options.seed, number)
        self.random = np.random.default_rng([seed % 2**64 for seed in seeds])
        self._log.keep_samples([])
        return self._task.rollout(batch, self)

    def sample(self, prompts: Sequence[list[int]], count: int = 1) -> list[Completion]:
        model, options, start = self._trainer.model, self._options, self._task.start_ids
        cut = [
            cut_prompt(x, options.max_new_tokens, self._longest, start(self._vocabulary))
            for x in prompts
        ]
        seed = int(self.random.integers(2**63))
        text = text_after(self._vocabulary, self._ends, options.special_tokens == "parse")
        # The moving average stands in for the weights in an evaluation alone.
        uses_averages = model.uses_averages
        model.uses_averages &= not self.training
        try:
            results = self._trainer.generator.search(
                [ids for ids, _ in cut],
                options.copy().update(seed=seed, num_return_sequences=count),
                Listener(self._ends, is_enough=stop_rule(text, options.stop)),
                warns=False,
                score_temperature=options.sampling_temp,
            )
        finally:
            model.uses_averages = uses_averages
        completions = [
            Completion(
                prompt,
                x.ids[:limit],
                x.log_probs[:limit],
                before_stop(text(prompt, x.ids[:limit]), options.stop),
                x.is_cut or len(x.ids) > limit,
            )
            for (prompt, limit), line in zip(cut, results, strict=True)
            for x in line
        ]
        self.report("completion_length", [len(x.ids) for x in completions])
        self.report("cut", [x.is_cut for x in completions])
        self._log.keep_samples(completions)
        return completions

    def rewards(self, prompts: Sequence[Prompt], completions: Sequence[Completion]) -> np.ndarray:
        scores = self._rewards.scores(self._trainer, prompts, completions)
        table = np.array(list(scores.values()))
        totals = np.where(
            np.isnan(table).all(0), np.nan, self._rewards.weights @ np.nan_to_num(table)
        )
        if np.isnan(totals).all() and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"every reward is None in the batch that begins with {prompts[0].where}. Such a "
                "batch teaches nothing."
            )
        self.report("reward", totals)
        for name, values in scores.items() if len(scores) > 1 else ():
            self.report(f"reward/{name}", values)
        self._log.add_rewards(totals.tolist())
        return totals

    def report(self, name: str, values: Sequence[float] | np.ndarray) -> None:
        self._log.add_values(name, values)

    def _show(self, step: int, split: str) -> None:
        if (text := self._log.take_samples()) and self._trainer.model.cluster.is_chief:
            log.info(f"Samples of {split} at step {step:,}:\n{textwrap.indent(text, '  ')}")
            if self._board:
                self._board.report_text(step, split, "completions", text)

    def training_batch(self, step: int, batch: Batch) -> Batch:
        """The sampled batch to train on once `step` steps are done. It may be the previous one."""
        optimizer = self._trainer.optimizer
        number, used = divmod(step, self._task.steps_per_batch)
        rollout = optimizer.rollout
        if not (used and rollout and rollout["settings"] == self._settings):
            self._log.part = ""
            sampled = self._rollout(batch, True, 1 + number)
            rollout = {"batch": sampled, "logs": self._log.take_means(), "settings": self._settings}
        if (step + 1) % self._config.log_step_count_steps == 0:
            self._show(step + 1, "train")
        # The weights that sampled are gone after this step, so a checkpoint keeps the samples.
        optimizer.rollout = rollout if used + 1 < self._task.steps_per_batch else None
        self._pending[step + 1] = rollout["logs"]
        return for_training(rollout["batch"], self._task, self._config, self._trainer.model)

    def on_step_result(self, result: StepResult) -> None:
        result.logs.update(self._pending.pop(result.step, {}))

    def evaluation_batches(self, named: Named) -> Named:
        """The sampled batches of an evaluation, which draws the same random numbers each time."""

        def sampled(part: str, batches: Batches) -> Iterator[Batch]:
            self._log.part = part
            # A sample is seeded by its prompt too, so the size of a batch does not matter.
            yield from (self._rollout(dict(batch), False, 0) for batch in batches)

        return {part: sampled(part, batches) for part, batches in named.items()}

    def on_test_metrics(self, logs: Logs) -> None:
        logs |= self._log.take_means()
        self._show(self._trainer.step, "eval")
