"""Gathers what `resolve` needs: the user's code, the earlier model and the prepared data."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from meshformer.backends import resolve_mesh_impl
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.checkpoint.settings import RunSettings
from meshformer.config import fine_tuning_defaults
from meshformer.config.data_config import COLUMN_FLAGS
from meshformer.config.groups import LoraConfig, MeshConfig, TaskConfig, TransformerConfig
from meshformer.config.hparams import HParams, get_hparams
from meshformer.config.mesh import AUTO_LAYOUT, MeshSpec
from meshformer.config.options import Origin
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.config.registry import HPARAMS, MODELS, TASKS
from meshformer.config.run_config import RunConfig
from meshformer.data import (
    Batch,
    DataSpec,
    Mixture,
    PairSplit,
    PreparedData,
    Split,
    TrainBatches,
    parts_of,
    prepare,
)
from meshformer.data.batching.order import Reader
from meshformer.data.vocabularies.templates import with_chat_template
from meshformer.errors import MeshformerError, suggestion
from meshformer.interop.loading import open_source
from meshformer.interop.source import ForeignSource, WeightSource
from meshformer.interop.untrained_tokens import tokens_to_train
from meshformer.io.progress import Activity
from meshformer.model.feeder import SHUFFLING_BREAKS_STATE
from meshformer.model.stored import stored_indexes
from meshformer.model.unread import refuse_unread
from meshformer.program import Target
from meshformer.program.shapes import BatchShapes
from meshformer.runs import usr_dir
from meshformer.runs.batches import EVAL_STEPS, evaluation_fingerprint
from meshformer.runs.earlier import Earlier, Start
from meshformer.runs.eval_metric import check_metric, metric_inputs
from meshformer.runs.lengths import fitted_rows, longest_row, shortened_rows
from meshformer.runs.opening import NO_VOCABULARY
from meshformer.runs.request import request_for
from meshformer.runs.resolve import DataStatistics, Run, resolve, with_data
from meshformer.runs.sampling import StandInPolicy, sampling_options
from meshformer.runs.teacher import Teacher
from meshformer.tasks import Task, task_of

log = logging.getLogger(__name__)
_NEW = (Start.FROM_RUN, Start.FROM_PRETRAINED)


def data_spec(config: RunConfig, settings: RunSettings | None) -> DataSpec:
    """What a run stored of its sources holds for as long as the flags that read them do."""
    reading = (*COLUMN_FLAGS, "encoding", "special_tokens", "train_targets")
    is_same = settings and all(config[name] == settings.config[name] for name in reading)
    sources = settings.sources if settings else {}
    commits = {name: x for source in sources.values() for name, x in source.commits.items()}
    return DataSpec(config, sources if is_same else None, commits)


def task_for(hparams: HParams, spec: DataSpec) -> Task:
    return task_of(hparams, spec.config, has_inputs=spec.has_inputs is not False)


class PendingRun:
    """A run whose quick checks have passed. Making one writes nothing and loads no runtime.

    `config` is its request. `source` is the model that it starts from, once that has been opened,
    and `earlier` is what `resolve` needs to know of that model.
    """

    def __init__(self, flags: RunConfig, folder: RunFolder) -> None:
        self.folder, self.config = folder, request_for(folder, flags)
        self.usr_dir = usr_dir.load_for(self.config)
        _check_names(self.config, folder)
        self.source: WeightSource | None = None
        self.earlier: Earlier | None = None
        self.teacher: Teacher | None = None
        if steps := folder.checkpoints.steps():
            self._start_from(open_source(folder.path.absolute()), Start.RESUME, steps[-1])
        elif self.config.warm_start_from or folder.began_in_t2t:
            # The other checks need the source, which may take minutes to download.
            return
        elif not self.config.hparams_set:
            raise MeshformerError(
                "--hparams_set is missing. Try meshformer_demo, or see `meshformer list`."
            )
        hparams = self.resolve().settings.hparams
        MeshSpec.parse(hparams[MeshConfig].mesh_shape, "", hparams[MeshConfig].storage_layout)
        self.spec.check(task_for(hparams, self.spec))

    def _start_from(self, source: WeightSource, start: Start, step: int = 0) -> None:
        self.source = source
        fingerprint = source.fingerprint() if start in _NEW else None
        self.earlier = Earlier(start, source.settings, bool(source.vocabulary), step, fingerprint)

    def open_source(self) -> None:
        """Opens the model that a new run starts from, if there is one."""
        if self.source:
            return
        if self.folder.began_in_t2t:
            self._start_from(open_source(self.folder.path), Start.TAKE_OVER)
        elif self.config.warm_start_from:
            source, vocab = open_source(self.config.warm_start_from), self.config.vocab
            is_foreign = isinstance(source, ForeignSource)
            self._start_from(source, Start.FROM_PRETRAINED if is_foreign else Start.FROM_RUN)
            if source.vocabulary and vocab not in (None, source.settings.config.vocab):
                log.warning(f"--vocab={vocab} is not used: the model keeps its own vocabulary.")

    @property
    def resumed(self) -> RunSettings | None:
        """The settings that the run had, if it has a checkpoint of ours."""
        earlier = self.earlier
        return earlier.settings if earlier and earlier.start == Start.RESUME else None

    @property
    def spec(self) -> DataSpec:
        return data_spec(self.config, self.resumed)

    def _named_set(self) -> HParams | None:
        """The set, unless the earlier model was made from it and may have overridden some of it."""
        name, earlier = self.config.hparams_set, self.earlier
        if not name or not earlier:
            return get_hparams(name) if name else None
        made_from = earlier.settings.hparams_set
        # A run that was trained without a set keeps its hparams, whatever set is named for it.
        is_kept = earlier.start == Start.TAKE_OVER or (self.resumed and not made_from)
        return None if is_kept or name == made_from else get_hparams(name)

    def resolve(self, data: DataStatistics | None = None, step: int | None = None) -> Run:
        """`step` is that of the checkpoint which was restored, if it is not the newest."""
        earlier = self.earlier
        if earlier and step is not None:
            earlier = dataclasses.replace(earlier, step=step)
        return resolve(self.config, self._named_set(), earlier, data)


def _check_names(config: RunConfig, folder: RunFolder) -> None:
    if config.precompiled:
        for _, index in stored_indexes(folder.path):
            for name in index["sets"].keys() - set(HPARAMS.names()):
                HPARAMS.register(name)(lambda x=index["sets"][name]: HParams.from_values(*x))
    elif config.model and config.model not in MODELS.names():
        hint = suggestion(config.model, MODELS.names(), "meshformer list")
        raise MeshformerError(f"unknown model {config.model!r}. {hint}")
    if config.task:
        TASKS.get(config.task)
    if config.eval_early_stopping_steps and config.schedule == "train":
        raise MeshformerError("early stopping needs evaluations, and --schedule=train has none.")


def check_task_flags(config: RunConfig, task: Task) -> None:
    """Refuses a task without the flags that it needs, and flags that it would not read."""
    for flag, is_needed, owner, example in [
        ("teacher", task.needs_teacher, "distill", "a larger model with the same tokenizer"),
        ("reward", task.needs_rewards, "grpo", "FILE.py:FUNCTION, a reward model or exact_match"),
    ]:
        if is_needed and not config[flag]:
            raise MeshformerError(f"this task needs --{flag}, which is {example}.")
        if config[flag] and not is_needed:
            raise MeshformerError(f"this task would not read --{flag}. Add --task={owner}.")
    if task.samples:
        sampling_options(config, task)


@dataclass(frozen=True)
class Setup:
    """A resolved run with its prepared data."""

    run: Run
    data: PreparedData
    statistics: DataStatistics
    task: Task

    def training_batches(self) -> TrainBatches:
        settings, rows = self.run.settings, list(map(self.task.rows, parts_of(self.data.train)))
        return TrainBatches(
            rows, settings.data_orders[-1], settings.seed, self.task.steps_per_batch
        )

    def stand_in(self, batch: Batch, shapes: BatchShapes) -> Batch:
        """A batch with the features and the shape that a step would have for one of the data."""
        if not self.task.samples:
            return batch
        config = self.run.settings.config
        longest = min(longest_row(self.task.hparams, config.hparams), shapes.lengths[-1])
        return self.task.rollout(batch, StandInPolicy(config, self.task, longest))


def set_up(pending: PendingRun) -> Setup:
    """Resolves the request, prepares its data, and resolves it again with what the data shows."""
    pending.open_source()
    draft, source, spec = pending.resolve(), pending.source, pending.spec
    settings = draft.settings
    hparams, task = settings.hparams, task_for(settings.hparams, spec)
    if source and source.vocabulary and not pending.resumed:
        source.vocabulary = with_chat_template(source.vocabulary, spec.config.chat_template)
    vocabulary = source.vocabulary if source else None
    check_task_flags(pending.config, task)
    if pending.config.teacher and not pending.resumed:
        pending.teacher = Teacher(pending.config.teacher)
        if not (source or spec.config.vocab or spec.config.problem):
            vocabulary = pending.teacher.vocabulary
            vocabulary = vocabulary and with_chat_template(vocabulary, spec.config.chat_template)
        elif vocabulary:
            pending.teacher.check_vocabulary(vocabulary)
    spec.check(task)
    check_metric(pending.config.eval_metric, task)
    if isinstance(source, ForeignSource) and not (
        vocabulary or spec.config.vocab or spec.config.problem
    ):
        raise MeshformerError(NO_VOCABULARY)
    if hparams[TransformerConfig].stateful:
        raise MeshformerError(
            f"{SHUFFLING_BREAKS_STATE} This command shuffles its data: set stateful=false, or "
            "use Trainer.fit with shuffle=False."
        )
    has_prompts = (task.predicts_tokens or task.columns) and not task.has_encoder
    if "prompt_share" in hparams[TaskConfig].given() and not has_prompts:
        raise MeshformerError(
            "prompt_share is set, and this run would not read it: only a language model has "
            "prompts. max_length decides what is cut."
        )
    if task.predicts_tokens:
        # What a head reads depends on the data, so its hparams wait for the model to be opened.
        refuse_unread(hparams, settings.model)
    if not (source or pending.config.precompiled or hparams[MeshConfig].layout == AUTO_LAYOUT):
        _check_layout(settings, task)

    data = prepare(spec, task, vocabulary, longest_row(hparams, pending.config.hparams))
    if source and not vocabulary:
        source.use_vocabulary(data.vocabulary)
        hparams.problem_hparams = source.settings.hparams.problem_hparams
    is_new = not pending.earlier or pending.earlier.start in _NEW
    statistics = _measure(data, task, pending.config, is_new, draft)
    if source and is_new and data.has_conversations and hparams[LoraConfig].lora_rank:
        statistics.fitted["lora_tokens"] = tokens_to_train(source, data.vocabulary)
    if pending.teacher:
        if not vocabulary:
            pending.teacher.check_vocabulary(data.vocabulary)
        statistics.fitted["teacher_hparams"] = pending.teacher.description
    run = pending.resolve(statistics)
    return Setup(run, data, statistics, task_for(run.settings.hparams, spec))


def _check_layout(settings: RunSettings, task: Task) -> None:
    """Before any data is written, with a vocabulary that any mesh splits."""
    from meshformer.compiler import Compiler

    hparams = settings.hparams.copy()
    if not task.predicts_tokens or task.needs_teacher:
        # The shape of its head is not known before the data is, and a teacher is added later.
        hparams.assign(Origin.DEFAULT, task="")
    config = hparams[MeshConfig]
    target = Target(
        "xla" if config.exact else resolve_mesh_impl(config.mesh_impl), exact=config.exact
    )
    draft = Compiler(hparams, MODELS.get(settings.model), target)
    size = 2 * hparams[TransformerConfig].vocab_divisor * draft.mesh.parts("vocab")
    hparams.problem_hparams = hparams.problem_hparams or ProblemHParams.of_size(
        size, task.has_encoder
    )
    with Activity("Checking the model"):
        draft.check()


def _measure(
    data: PreparedData, task: Task, config: RunConfig, is_new: bool, run: Run
) -> DataStatistics:
    """Measures the prepared data. To count its rows, this fits the task's hparams to it first."""
    problem = task.hparams.problem_hparams or data.vocabulary.problem_hparams(task.has_encoder)
    fitted: dict[str, Any] = {}
    if data.fingerprint != run.settings.data_fingerprint:
        draft = task.hparams.copy()
        if draft[MeshConfig].layout == AUTO_LAYOUT or draft[MeshConfig].exact:
            # The planner will find a layout that suits the rows, and in exact mode their length
            # must not depend on the layout.
            draft.assign(Origin.DERIVED, layout="")
        given = {*config.hparams, *task.defaults}
        fitted = fitted_rows(draft, BatchShapes(draft), [data.train, data.eval], given)
        # A task that samples needs more of a row than its data shows.
        if not fitted and "max_length" in run.chosen and not task.samples:
            fitted = {"max_length": shortened_rows(draft, data.train, data.eval)}
        task.hparams.assign(Origin.DERIVED, **fitted)
    fitted |= task.fitted_hparams(data) if is_new else {}
    with_data(task.hparams, problem, fitted)
    task.check_data(data.train)
    task.check_data(data.eval)
    weights = data.train.weights if isinstance(data.train, Mixture) else [1]
    readers = [
        Reader(name, str(weight), split.fingerprint, len(task.rows(split)))
        for name, weight, split in zip(data.sources, weights, parts_of(data.train), strict=False)
    ]
    if "batch_size" in run.chosen and not task.samples:
        rows = sum(reader.rows_per_epoch or 0 for reader in readers)
        fitted["batch_size"] = fine_tuning_defaults.batch_size(task.hparams, rows)
        with_data(task.hparams, problem, fitted)
    steps = config.eval_steps or EVAL_STEPS
    of_metrics = metric_inputs(config, task, data.eval, steps)
    return DataStatistics(
        problem,
        fitted,
        readers,
        data.sources,
        data.fingerprint,
        evaluation_fingerprint(data.eval, task, steps, of_metrics),
        data.has_conversations,
        sum(_long_inputs(split, task.max_length) for split in parts_of(data.train)),
    )


def _long_inputs(split: Split, max_length: int) -> int:
    if type(split) is not PairSplit:
        return 0
    return sum(int((block[:, 0] > max_length).sum()) for block in split.lengths())
