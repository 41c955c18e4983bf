"""Which hparams a run inherits, and which ones its request, its task and the defaults replace."""

from typing import Any

from meshformer.config import fine_tuning_defaults
from meshformer.config.groups import (
    BatchConfig,
    ExpertsConfig,
    LoraConfig,
    OptimizerConfig,
    PositionsConfig,
    ScheduleConfig,
    TaskConfig,
)
from meshformer.config.groups.training import RATES
from meshformer.config.hparams import HParams
from meshformer.config.options import Origin
from meshformer.config.registry import TASKS
from meshformer.config.run_config import RunConfig
from meshformer.data.cutting import PROMPT_SHARE
from meshformer.decoding.options import DecodeOptions
from meshformer.program.schedule import learning_rate
from meshformer.runs.earlier import Earlier, Start
from meshformer.tasks import task_of


def inherited_hparams(
    request: RunConfig, named: HParams | None, earlier: Earlier | None
) -> HParams:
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


def fine_tunes(request: RunConfig, earlier: Earlier) -> bool:
    """Whether a new run starts from a Hugging Face model or a run of ours, and names no set."""
    is_hugging_face = earlier.start == Start.FROM_PRETRAINED and bool(earlier.settings.pretrained)
    return (is_hugging_face or earlier.start == Start.FROM_RUN) and not request.hparams_set


def _is_pre_training(earlier: Earlier) -> bool:
    """Whether the earlier model is a run of ours that was trained as a set or a program said."""
    settings = earlier.settings
    has_own_recipe = bool(settings.hparams_set) or not settings.pretrained
    return earlier.start == Start.FROM_RUN and has_own_recipe and settings.pre_training_rate is None


def pre_training_rate_for(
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


def left_to_defaults(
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


def displaced_hparams(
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


def requested_hparams(
    request: RunConfig, named: HParams | None, earlier: Earlier | None
) -> HParams:
    """Later wins: the earlier model's hparams, the named set, and the request's overrides."""
    before = earlier.settings.hparams if earlier else None
    hparams = inherited_hparams(request, named, earlier)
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
