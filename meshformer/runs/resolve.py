"""From a request to a run's settings. Nothing here reads or writes anything."""

import dataclasses
import enum
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from meshformer.checkpoint.migrate import first_evaluation, row_changes
from meshformer.checkpoint.settings import Change, RunSettings, fixed_changes
from meshformer.config import fine_tuning_defaults
from meshformer.config.groups import (
    BatchConfig,
    ExpertsConfig,
    LoraConfig,
    MeshConfig,
    OptimizerConfig,
    PositionsConfig,
    ScheduleConfig,
    TaskConfig,
)
from meshformer.config.groups.training import RATES
from meshformer.config.hparams import HParams
from meshformer.config.options import OnResume, Origin, differences
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.config.registry import TASKS
from meshformer.config.run_config import RunConfig
from meshformer.data.batching.order import DataOrder, Reader
from meshformer.data.cutting import PROMPT_SHARE
from meshformer.data.store.source import StoredSource
from meshformer.decoding.options import DecodeOptions
from meshformer.errors import MeshformerError
from meshformer.program.schedule import learning_rate
from meshformer.tasks import task_of

_SOURCES = ("warm_start_from", "teacher")


class Start(enum.Enum):
    """What a run has to do with the model that it starts from."""

    # It is that run, and goes on from one of its checkpoints.
    RESUME = "resume"
    # It goes on from Tensor2Tensor's checkpoint, in that program's folder.
    TAKE_OVER = "take over"
    # It is a new run, with the weights of another run of ours.
    FROM_RUN = "from a run"
    # It is a new run, with the weights of another program's model, which no set of ours describes.
    FROM_PRETRAINED = "from a pretrained model"


@dataclass(frozen=True)
class Earlier:
    """The model that a run starts from. `step` is that of the checkpoint which a resume takes."""

    start: Start
    settings: RunSettings
    has_vocabulary: bool
    step: int = 0
    # Tells the weights that a new run begins with from any others.
    fingerprint: str | None = None


@dataclass(frozen=True)
class DataStatistics:
    """What a run's settings depend on of its prepared data."""

    problem_hparams: ProblemHParams
    # The hparams that the task takes from the data, such as lengths and labels.
    fitted: dict[str, Any]
    readers: list[Reader]
    sources: dict[str, StoredSource]
    fingerprint: str
    evaluation: str
    has_conversations: bool
    # How many pairs for training have inputs that are longer than a row.
    long_inputs: int = 0


@dataclass(frozen=True)
class Run:
    """`last_step` is the step to reach, and `changes` are those that this start has brought.

    `chosen` names the hparams that the defaults for fine-tuning decide.
    """

    settings: RunSettings
    last_step: int
    changes: list[Change]
    chosen: Collection[str] = ()


def resolve(
    request: RunConfig,
    named: HParams | None,
    earlier: Earlier | None,
    data: DataStatistics | None = None,
) -> Run:
    """Resolves a request, and refuses one that a resumed run cannot follow.

    `named` is the hparams set, where it applies. A run is resolved twice: without `data`, to learn
    how the data is to be prepared, and then with the statistics of the result.
    """
    resumed = earlier if earlier and earlier.start == Start.RESUME else None
    hparams = _hparams(request, named, earlier)
    known = earlier.settings if earlier else RunSettings(hparams, "mtf_transformer", seed=0)
    chosen: set[str] = set()
    if not resumed:
        inherited = _inherited(request, named, earlier)
        left_open, pre_training_rate = set(), None
        if earlier and _fine_tunes(request, earlier):
            left_open = _left_open(request, earlier, inherited, hparams)
            pre_training_rate = _pre_training_rate(request, earlier, inherited, hparams)
        if fine_tuning_defaults.apply_to(hparams):
            chosen = left_open
        elif "train_steps" in left_open:
            hparams.assign(Origin.DERIVED, train_steps=fine_tuning_defaults.POST_TRAINING_STEPS)
        known = RunSettings(
            hparams,
            known.model,
            known.seed,
            known.pretrained,
            source_fingerprint=earlier.fingerprint if earlier else None,
            trained_on_conversations=known.trained_on_conversations,
            hparams_set=known.hparams_set,
            displaced_hparams=_displaced(inherited, hparams, request, left_open),
            pre_training_rate=pre_training_rate,
        )
    is_named = named or request.origin_of("hparams_set") == Origin.USER
    settings = dataclasses.replace(
        known,
        hparams=hparams,
        model=request.model or known.model,
        seed=known.seed if request.random_seed is None else request.random_seed,
        hparams_set=request.hparams_set if is_named else known.hparams_set,
        config=_stored_config(request, hparams, resumed),
    )
    if resumed:
        _refuse_fixed_changes(request, resumed, settings)

    last_step = request.train_steps
    if data:
        _follow_data(settings, data, resumed)
        if task_of(hparams).samples and hparams[MeshConfig].mesh_impl == "auto":
            # On a CPU too, the XLA mesh decodes several times as fast as TensorFlow's.
            hparams.assign(Origin.DERIVED, mesh_impl="xla")
        step_after, each = settings.data_orders[-1].step_after, task_of(hparams).steps_per_batch
        if request.epochs:
            last_step = step_after(request.epochs) * each
        elif "train_steps" in chosen:
            last_step = fine_tuning_defaults.run_length(step_after) * each
    # The schedule ends where the run stops, unless --hparams names another end for it.
    if last_step is not None and "train_steps" not in request.hparams:
        hparams.assign(Origin.DERIVED, train_steps=last_step)
    fine_tuning_defaults.choose(hparams, chosen, settings.pre_training_rate)
    # A run that fell back to an older checkpoint takes the lost steps with its latest settings.
    step = resumed.step if resumed else 0
    changes = [dataclasses.replace(x, step=step) for x in known.changes if x.step > step]
    changes += _recorded_changes(resumed, settings) if resumed else []
    changes += row_changes(known, data.long_inputs, step) if resumed and data else []
    settings.changes = [*(x for x in known.changes if x.step <= step), *changes]
    last_step = hparams[ScheduleConfig].train_steps if last_step is None else last_step
    return Run(settings, last_step, changes, chosen)


def with_data(hparams: HParams, problem: ProblemHParams, fitted: dict[str, Any]) -> HParams:
    """Gives hparams what they take from the data, apart from those that the user has set."""
    hparams.problem_hparams = problem
    given, values = hparams.built_in_values([Origin.USER]), hparams.built_in_values()
    taken = {name: x for name, x in fitted.items() if name not in given and x != values[name]}
    return hparams.assign(Origin.DERIVED, **taken)


def _inherited(request: RunConfig, named: HParams | None, earlier: Earlier | None) -> HParams:
    """What a run takes from the named set, or else from the earlier model."""
    before = earlier.settings.hparams if earlier else None
    hparams = (named or before or HParams()).copy()
    if earlier and before and named:
        hparams.problem_hparams = before.problem_hparams
        if earlier.start == Start.FROM_PRETRAINED:
            hparams.assign(Origin.SOURCE, **_architecture(before))
    elif earlier and earlier.start == Start.FROM_RUN:
        # The task of that run was for its own data, unless the set that both name has chosen it.
        hparams.assign(Origin.STORED, **earlier.settings.displaced_hparams)
        asked = earlier.settings.config
        if asked.task or "task" in asked.hparams or not request.hparams_set:
            hparams.assign(Origin.DEFAULT, task="")
    if (
        earlier
        and earlier.start == Start.FROM_RUN
        and hparams[TaskConfig].prompt_share == 1
        and not named
    ):
        # At that share examples can be dropped, which a new run must ask for itself.
        hparams.assign(Origin.DEFAULT, prompt_share=PROMPT_SHARE)
    if earlier and earlier.start == Start.FROM_RUN:
        hparams.assign(Origin.DEFAULT, teacher_hparams={})
    return hparams


def _fine_tunes(request: RunConfig, earlier: Earlier) -> bool:
    """Whether a new run starts from a Hugging Face model or a run of ours, and names no set."""
    is_hugging_face = earlier.start == Start.FROM_PRETRAINED and bool(earlier.settings.pretrained)
    return (is_hugging_face or earlier.start == Start.FROM_RUN) and not request.hparams_set


def _is_pre_training(earlier: Earlier) -> bool:
    """Whether the earlier model is a run of ours that was trained as a set or a program said."""
    settings = earlier.settings
    has_own_recipe = bool(settings.hparams_set) or not settings.pretrained
    return earlier.start == Start.FROM_RUN and has_own_recipe and settings.pre_training_rate is None


def _pre_training_rate(
    request: RunConfig, earlier: Earlier, inherited: HParams, hparams: HParams
) -> float | None:
    """The `pre_training_rate` of a run that fine-tunes the earlier model."""
    rate = earlier.settings.pre_training_rate
    if _is_pre_training(earlier):
        schedule = earlier.settings.hparams[ScheduleConfig]
        end = schedule.train_steps
        steps = [*range(0, end, end // 100 + 1), min(schedule.learning_rate_warmup_steps, end)]
        rate = max(learning_rate(earlier.settings.hparams, step) for step in steps)
    before, now = (x[OptimizerConfig].optimizer for x in (inherited, hparams))
    # A rate means something only with its optimizer.
    return 0.0 if rate and "optimizer" in request.hparams and now != before else rate


def _left_open(
    request: RunConfig, earlier: Earlier, inherited: HParams, hparams: HParams
) -> set[str]:
    """The hparams that are left to the defaults for fine-tuning."""
    has_end = request.train_steps is not None or request.epochs
    given = {*request.hparams, *(["train_steps"] if has_end else [])}
    names = fine_tuning_defaults.left_open(inherited, hparams, given)
    if earlier.start == Start.FROM_RUN and not _is_pre_training(earlier):
        # What a user chose for that run is inherited, and what was left open is so again. Its
        # length was for its own data, whoever chose it.
        again = {*earlier.settings.displaced_hparams, *fine_tuning_defaults.ADAPTERS, "train_steps"}
        if fine_tuning_defaults.SCHEDULE in again:
            again.update(fine_tuning_defaults.STAGES)
        names &= again
    return names


def _displaced(
    inherited: HParams, hparams: HParams, request: RunConfig, left_open: set[str]
) -> dict[str, Any]:
    """The inherited values that defaults replace, and that a run from this one gets back."""
    names = left_open - hparams.fixed_values().keys()
    names |= _replaced_by_task(hparams, request)
    return {name: x for name, x in inherited.built_in_values().items() if name in names}


def _replaced_by_task(hparams: HParams, request: RunConfig) -> set[str]:
    if not (task := TASKS.imported(hparams[TaskConfig].task)):
        return set()
    names = {*task.defaults}
    if task.needs_rewards and hparams[PositionsConfig].max_position_embeddings:
        names.add("max_length")
    names -= {*request.hparams, *hparams.fixed_values()}
    if task.learning_rates:
        # A rate for such a task is unfit for another, even if the user has chosen it.
        names |= {*RATES, *_task_defaults(hparams, has_set=False).keys() - task.defaults.keys()}
    return names


def _hparams(request: RunConfig, named: HParams | None, earlier: Earlier | None) -> HParams:
    """Later wins: the earlier model's hparams, the named set, and the request's overrides."""
    before = earlier.settings.hparams if earlier else None
    hparams = _inherited(request, named, earlier)
    if request.task:
        hparams.assign(request.origin_of("task"), task=request.task)
    hparams.parse(request.hparams)
    chosen = hparams[TaskConfig].task
    is_inherited = before and not named and before[TaskConfig].task not in ("", chosen)
    if is_inherited and (task := TASKS.imported(chosen)):
        # The earlier task may have meant something else by an hparam of the same name.
        hparams.update(**{n: x for n, x in task.own_hparams.items() if n not in request.hparams})
    if named or not (earlier and earlier.start == Start.RESUME):
        defaults = _task_defaults(hparams, has_set=named is not None)
        given = request.hparams
        hparams.assign(Origin.DERIVED, **{n: x for n, x in defaults.items() if n not in given})
    if task := TASKS.imported(chosen):
        known = {n: x for n, x in request.decode_hparams.items() if n in DecodeOptions.declared}
        hparams.assign(Origin.DERIVED, **task.hparams_for(DecodeOptions().parse(known).given()))
    if earlier and before and earlier.start == Start.RESUME:
        # Naming the task that the model and its data have chosen all along is no change.
        if not before[TaskConfig].task and TASKS.imported(hparams[TaskConfig].task) is type(
            task_of(before)
        ):
            hparams.assign(Origin.STORED, task="")
        old, new = before.built_in_values(), hparams.built_in_values()
        same = {name: x for name, x in new.items() if x == old[name]}
        # To name a rate says that it is the one that counts, even if its value is not new.
        asked = earlier.settings.config.specified().get("hparams", RATES)
        named_anew = (request.hparams.keys() & RATES).difference(asked)
        hparams.assign(Origin.STORED, **{n: x for n, x in same.items() if n not in named_anew})
    hparams[ScheduleConfig].note_given_rate()
    return hparams


def _task_defaults(hparams: HParams, has_set: bool) -> dict[str, Any]:
    """The hparams that suit the task. A set that the user has named says how to optimize."""
    if not (task := TASKS.imported(hparams[TaskConfig].task)):
        return {}
    if has_set or not task.learning_rates:
        return dict(task.defaults)
    whole, adapted = task.learning_rates
    # A rate means something only with its optimizer, and without the warm-up of pretraining.
    return {
        "optimizer": "AdamW",
        "learning_rate_schedule": "constant",
        "learning_rate": adapted if hparams[LoraConfig].lora_rank else whole,
        "learning_rate_is_peak": True,
        **task.defaults,
    }


def _architecture(source: HParams) -> dict[str, Any]:
    """What a pretrained model decides even where a set says how to train it."""
    lora = source[LoraConfig]
    left_to_the_set = ["task", *(() if lora.lora_rank else lora.declared)]
    values = {name: x for name, x in source.fixed_values().items() if name not in left_to_the_set}
    values |= source[ExpertsConfig].values() | {"lora_fused_qkv": lora.lora_fused_qkv}
    if source[PositionsConfig].position_encoding == "learned":
        values["max_length"] = source[BatchConfig].max_length
    return values


def _stored_config(request: RunConfig, hparams: HParams, resumed: Earlier | None) -> RunConfig:
    """The request as the run keeps it: with typed overrides, and with its source."""
    config = request.copy()
    config.assign(
        Origin.DERIVED, hparams={name: getattr(hparams, name) for name in request.hparams}
    )
    if decoding := request.decode_hparams:
        # Tensor2Tensor's scripts give the trainer options that no metric here may ever read.
        known = {name: x for name, x in decoding.items() if name in DecodeOptions.declared}
        typed = decoding | DecodeOptions().parse(known).given()
        config.assign(request.origin_of("decode_hparams"), decode_hparams=typed)
    if not resumed:
        return config
    before = resumed.settings.config.specified()
    fixed = (name for name in (*_SOURCES, "vocab") if name in before and not request[name])
    return config.assign(Origin.STORED, **{name: before[name] for name in fixed})


def _refuse_fixed_changes(request: RunConfig, resumed: Earlier, settings: RunSettings) -> None:
    before, faults = resumed.settings.config, fixed_changes(resumed.settings, settings)
    # A run that was saved from Python may have no vocabulary yet.
    for name in (*_SOURCES, "vocab") if resumed.has_vocabulary else _SOURCES:
        if request[name] not in (None, before[name]):
            faults.append(str(Change(0, f"--{name}", before[name], request[name])))
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise MeshformerError(
            f"{'; '.join(faults[:5])}{more}. A run cannot change that, since its checkpoints would "
            f"then mean something else.\nTo resume {request.output_dir}, keep the earlier value, "
            "or leave it out. For a new run, name a new --output_dir, and add "
            f"--warm_start_from={request.output_dir} to begin from this one's weights."
        )


def _follow_data(settings: RunSettings, data: DataStatistics, resumed: Earlier | None) -> None:
    """Fills in what depends on the data: hparams, the place in it, and what is evaluated."""
    hparams = with_data(settings.hparams, data.problem_hparams, data.fitted)
    # An order counts batches, and a task may train on each of them for several steps.
    task = task_of(hparams)
    batch_size, step = (
        task.rows_per_batch,
        -(-(resumed.step if resumed else 0) // task.steps_per_batch),
    )
    is_same_data = settings.data_fingerprint == data.fingerprint
    # A run that fell back to an older checkpoint never took the steps after it.
    orders = [order for order in settings.data_orders if order.first_step <= step]
    if orders:
        order = orders[-1].continued(step, batch_size, data.readers, is_same_data)
        orders = [*(x for x in orders if x.first_step < order.first_step), order]
    settings.data_orders = orders or [DataOrder.start(batch_size, data.readers)]
    settings.sources, settings.data_fingerprint = data.sources, data.fingerprint
    settings.first_evaluation = (
        first_evaluation(resumed.settings, settings, data.evaluation)
        if resumed
        else data.evaluation
    )
    settings.trained_on_conversations |= data.has_conversations


def _recorded_changes(resumed: Earlier, settings: RunSettings) -> list[Change]:
    def recorded(settings: RunSettings) -> dict[str, Any]:
        hparams, config, rule = settings.hparams, settings.config, OnResume.RECORDED
        flags = {
            f"--{n}": x for n, x in config.values().items() if config.declared[n].on_resume == rule
        }
        values = {
            n: x for n, x in hparams.values().items() if hparams.option_of(n).on_resume == rule
        }
        if is_exact:
            # Each microbatch's gradient is rounded, so their number changes the last bits.
            values["num_microbatches"] = hparams[MeshConfig].num_microbatches
        fingerprint = settings.data_fingerprint
        return (
            flags | values | ({"the data's fingerprint": fingerprint[:12]} if fingerprint else {})
        )

    is_exact = settings.hparams[MeshConfig].exact
    changed = differences(recorded(resumed.settings), recorded(settings))
    return [Change(resumed.step, name, old, new) for name, (old, new) in changed.items()]
