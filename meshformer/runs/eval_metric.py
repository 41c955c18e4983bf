"""`--eval_metric`: decodes the evaluation data, and compares the answers with its references."""

import collections
import itertools
import logging
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshformer.api.generation import continuation
from meshformer.api.trainer import Trainer
from meshformer.config.groups import BatchConfig, DecodingConfig
from meshformer.config.options import Origin, differences
from meshformer.config.registry import TASKS
from meshformer.config.run_config import RunConfig
from meshformer.data import Mixture, PairSplit, Sample, Split, Vocabulary, parts_of
from meshformer.data.readers.messages import is_trained
from meshformer.data.store.splits import named_parts
from meshformer.data.vocabularies.chat import Chat
from meshformer.decoding.generation_config import follow_model
from meshformer.decoding.options import DecodeOptions
from meshformer.decoding.search import Listener
from meshformer.decoding.text_metrics import TEXT_METRICS, without_reasoning
from meshformer.errors import MeshformerError, either
from meshformer.io.progress import Activity
from meshformer.io.units import agreeing, counted
from meshformer.model.metrics import Logs
from meshformer.runs.sampling import sampling_settings
from meshformer.tasks import Task
from meshformer.training.callbacks import Callback
from meshformer.training.reporting import TensorBoard

log = logging.getLogger(__name__)

_SAMPLES, _SHOWN_CHARACTERS = 3, 300
# A stand-in for an answer, which shows what a chat template writes around one.
_PLACEHOLDER = "7351"


def metric_of(config: RunConfig, task: Task) -> str:
    """The metric that ranks a run's checkpoints, and that early stopping watches."""
    return next(iter(config.eval_metric or task.metrics))


def check_metric(metrics: Sequence[str], task: Task) -> None:
    """Refuses any of `metrics` that the task's model cannot be measured by."""
    for metric in metrics:
        if metric in TEXT_METRICS and not task.generates:
            raise MeshformerError(
                f"--eval_metric={metric} decodes, which this model cannot. Use "
                f"{either(task.metrics)}."
            )
        if metric not in TEXT_METRICS and metric not in task.metrics:
            known = [*task.metrics, *(TEXT_METRICS if task.generates and not task.columns else ())]
            others = [name for name in TASKS.names() if metric in TASKS.get(name).metrics]
            whose = f" It is a metric of the task {others[0]}." if others else ""
            raise MeshformerError(f"eval_metric must be {either(known)}, not {metric!r}.{whose}")


class _Example(NamedTuple):
    part: str
    prompt: list[int]
    references: list[str]
    is_conversation: bool
    # The tokens that follow the prompt in training.
    answer_length: int


def _first_answer(sample: Sample) -> str:
    if "messages" not in sample:
        return sample["targets"]
    return next((x["content"] for x in sample["messages"] if is_trained(x)), "")


def _references(sample: Sample) -> list[str]:
    """The sample's different right answers, without their reasoning."""
    texts = [_first_answer(sample), *sample.get("references", ())]
    return list(dict.fromkeys(filter(None, (without_reasoning(x).strip() for x in texts))))


def _example(part: str, sample: Sample, prompt: np.ndarray, answer: np.ndarray) -> _Example:
    is_conversation = "messages" in sample or "is_instruction" in sample
    return _Example(part, prompt.tolist(), _references(sample), is_conversation, len(answer))


def _answer(prompt: list[int], ids: list[int], vocabulary: Vocabulary, ends: list[int]) -> str:
    """The text of an output, without its reasoning and its special tokens."""
    # The marks of reasoning may be special tokens, which show only when they are spelt out.
    spelt = continuation(prompt, ids, vocabulary, ends, parse=True)
    if (answer := without_reasoning(spelt)) != spelt:
        return vocabulary.special_pattern.sub("", answer).strip()
    return continuation(prompt, ids, vocabulary, ends, parse=False).strip()


def _template_text(vocabulary: Vocabulary) -> tuple[str, str]:
    """What the chat template has a model write before each answer, and after it."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
    pieces = itertools.dropwhile(lambda piece: not piece[1], Chat(vocabulary).pieces(turns))
    spelt = "".join(x if isinstance(x, str) else vocabulary.spell([x]) for x, _ in pieces)
    before, _, after = without_reasoning(spelt).partition(_PLACEHOLDER)
    special = vocabulary.special_pattern
    return special.sub("", before).strip(), special.split(after)[0].strip()


class DecodedMetrics(Callback):
    """Adds `metrics` to each evaluation, for the first `count` examples of each of its parts."""

    model: Trainer

    def __init__(
        self,
        metrics: Sequence[str],
        options: DecodeOptions,
        data: Split | Mixture,
        count: int,
        board: TensorBoard | None,
    ) -> None:
        self._metrics, self._options, self._board = metrics, options, board
        self._examples = [
            _example(name, x, *split[n])
            for name, split in named_parts(data).items()
            if isinstance(split, PairSplit)
            for n, x in enumerate(split.samples(count))
            if _references(x)
        ]
        if not self._examples:
            raise MeshformerError(
                f"the evaluation data has no answer in words to take {metrics[0]} of."
            )

    @property
    def _vocabulary(self) -> Vocabulary:
        assert self.model.vocabulary
        return self.model.vocabulary

    def _outputs(self) -> list[str]:
        generator, vocabulary = self.model.generator, self._vocabulary
        ends, prompts = generator.stop_ids, [x.prompt for x in self._examples]
        before = after = ""
        if not generator.translates and any(x.is_conversation for x in self._examples):
            ends = [*ends, *Chat(vocabulary).end_of_answer()]
            before, after = _template_text(vocabulary)
        options = follow_model(self._options, self.model.settings)
        if not (generator.translates or options.extra_length):
            # Under a limit that is below an answer's length, no output could be right.
            usual = self.model.hparams[DecodingConfig].decode_extra_length
            longest = max(x.answer_length for x in self._examples)
            options = options.copy().assign(Origin.DERIVED, extra_length=max(usual, longest))
        with Activity("Decoding", len(prompts), "example") as activity:
            results = generator.search(
                prompts, options, Listener(ends), warns=False, on_progress=activity.advance
            )
        if cut := sum(best.is_cut for best, *_ in results):
            log.info(
                f"{cut:,} of {counted(len(results), 'output')} had not ended at "
                f"{agreeing(cut, 'its', 'their')} limit, which --decode_hparams=max_new_tokens=N "
                "sets."
            )
        outputs = []
        for example, (best, *_) in zip(self._examples, results, strict=True):
            prompt = [] if generator.translates else example.prompt
            text = _answer(prompt, best.ids, vocabulary, ends)
            if example.is_conversation:
                text = text.removeprefix(before).removesuffix(after).strip()
            outputs.append(text)
        return outputs

    def on_test_metrics(self, logs: Logs) -> None:
        outputs, groups = self._outputs(), collections.defaultdict(list)
        for example, output in zip(self._examples, outputs, strict=True):
            for prefix in ["", f"{example.part}/"] if example.part else [""]:
                groups[prefix].append((output, example.references))
        for prefix, pairs in groups.items():
            answers, references = zip(*pairs, strict=True)
            for metric in self._metrics:
                logs[prefix + metric] = TEXT_METRICS[metric](answers, references)
        if self._is_chief:
            self._show(outputs)

    def _show(self, outputs: Sequence[str]) -> None:
        lines = []
        for example, output in zip(self._examples[:_SAMPLES], outputs, strict=False):
            prompt = self._vocabulary.decode(example.prompt)[-_SHOWN_CHARACTERS:]
            texts = {"input": prompt, "reference": example.references[0], "output": output}
            lines += [f"{role:10}{text[:_SHOWN_CHARACTERS]!r}" for role, text in texts.items()]
        text = "\n".join(lines)
        log.info(f"Samples at step {self.model.step:,}:\n{textwrap.indent(text, '  ')}")
        if self._board:
            self._board.report_text(self.model.step, "eval", "samples", text)


def _decode_options(config: RunConfig) -> DecodeOptions:
    """The options for decoded metrics, which are greedy unless --decode_hparams says otherwise."""
    options = DecodeOptions().assign(Origin.DERIVED, use_generation_config=False)
    options.parse(config.decode_hparams)
    if not (options.asks_to_sample or options.use_generation_config):
        options.assign(Origin.DERIVED, sampling_temp=0)
    return options


def metric_callbacks(
    config: RunConfig,
    task: Task,
    data: Split | Mixture,
    steps: int | None,
    board: TensorBoard | None,
) -> list[Callback]:
    """The callback for the decoded metrics, over as many examples as `steps` batches hold."""
    check_metric(config.eval_metric, task)
    for metric in config.eval_metric:
        task.check_metric(metric)
    if not (metrics := [name for name in config.eval_metric if name in TEXT_METRICS]):
        if config.origin_of("decode_hparams") == Origin.USER and not task.samples:
            log.warning("--decode_hparams changes nothing, since no --eval_metric here decodes.")
        return []
    if task.columns or not any(isinstance(split, PairSplit) for split in parts_of(data)):
        held = "a task's own records" if task.columns else "running text"
        raise MeshformerError(
            f"--eval_metric={metrics[0]} needs pairs, prompts or conversations, and the evaluation "
            f"data is {held}. Use {next(iter(task.metrics))}."
        )
    count = _example_count(task, data, steps)
    return [DecodedMetrics(metrics, _decode_options(config), data, count, board)]


def metric_inputs(
    config: RunConfig, task: Task, data: Split | Mixture, steps: int | None
) -> list[object]:
    """The options and extra references that the decoded metrics depend on, beside the tokens."""
    if task.needs_rewards:
        return sampling_settings(config, task)
    if task.columns or TEXT_METRICS.keys().isdisjoint(config.eval_metric):
        return []
    usual, own = (_decode_options(x).values() for x in (RunConfig(), config))
    options = [(name, x) for name, x in differences(usual, own).items() if name != "batch_size"]
    splits = (split for split in parts_of(data) if isinstance(split, PairSplit))
    samples = (x for split in splits for x in split.samples(_example_count(task, data, steps)))
    references = [(n, x["references"]) for n, x in enumerate(samples) if x.get("references")]
    return [*options, *references]


def _example_count(task: Task, data: Split | Mixture, steps: int | None) -> int:
    return steps * task.hparams[BatchConfig].batch_size if steps else max(map(len, parts_of(data)))
