"""How a pretrained model is fine-tuned where the user does not say: rules of the model and data.

docs/fine-tuning.md has the measurements behind the numbers.
"""

from collections.abc import Callable, Collection
from typing import Any

from meshformer.config.groups import (
    BatchConfig,
    GemmaConfig,
    LoraConfig,
    MeshConfig,
    PositionsConfig,
    ScheduleConfig,
    TaskConfig,
    TransformerConfig,
)
from meshformer.config.groups.training import RATES
from meshformer.config.hparams import HParams
from meshformer.config.options import Origin
from meshformer.config.overrides import value_text
from meshformer.config.registry import TASKS
from meshformer.io.units import counted

ADAPTERS = ("lora_targets", "lora_alpha", "lora_experts")
RATE, SCHEDULE = "learning_rate_constant", "learning_rate_schedule"
# The hparams for the lengths of the warm-up and the decay, each with the factor that reads it.
STAGES = {
    "learning_rate_warmup_steps": "linear_warmup",
    "learning_rate_decay_steps": "linear_decay",
}
ROWS = ("max_length", "batch_size")
# The length of a run whose task has rates of its own.
POST_TRAINING_STEPS = 1000

_ALPHA = 16
_SCHEDULE = "constant*linear_warmup*linear_decay"
# AdamW moves each weight by about the rate, so a layer's output moves in proportion to its width.
# These are the rate times d_model, when every weight trains and with LoRA. T5's weights are larger
# than a decoder's, and so is its usual rate.
_RATES_TIMES_WIDTH = {"decoder": (0.04, 0.8), "encdec": (0.1, 0.8), "encoder": (0.03, 0.3)}
# Narrower models get the rate of this width, since nothing narrower has been measured.
_NARROWEST = 512
# For a model that was pre-trained here, the rate as a share of that training's peak, when every
# weight trains and with LoRA. Unlike a rule of the width, this holds for any optimizer.
_SHARES_OF_PRE_TRAINING = 0.1, 1.0
_EPOCHS, _MOST_EPOCHS = 3, 8
_FEWEST_STEPS, _ENOUGH_STEPS, _LONGEST_WARM_UP = 40, 1000, 100
# A batch shrinks until an epoch has between half of this many steps and all of them.
_STEPS_IN_AN_EPOCH = 32
_FEWEST_ROWS = 8


def left_open(base: HParams, hparams: HParams, given: Collection[str]) -> set[str]:
    """The hparams that these rules may choose, for a run with `hparams` from the model `base`.

    `given` names those that the user has set.
    """
    task = TASKS.imported(hparams[TaskConfig].task)
    taken = {*given, *(task.defaults if task else ())}
    names, factors = {"train_steps", "batch_size"}, hparams[ScheduleConfig].factors
    if SCHEDULE in taken:
        names |= {name for name, factor in STAGES.items() if factor in factors}
    else:
        names |= {SCHEDULE, *STAGES}
    # Tensor2Tensor's legacy schedule has a rate of its own.
    if not taken.intersection(RATES) and (SCHEDULE in names or "legacy" not in factors):
        names |= {*RATES, "learning_rate_is_peak"}
    if hparams[LoraConfig].lora_rank and not base[LoraConfig].lora_rank:
        names |= {"lora_alpha"} if "lora_targets" in taken else {*ADAPTERS}
    # Without a known context, max_length is also the most that the model can ever read.
    is_decoder = hparams[TransformerConfig].transformer_type == "decoder"
    if is_decoder and hparams[PositionsConfig].max_position_embeddings:
        names.add("max_length")
    return names - taken


def apply_to(hparams: HParams) -> bool:
    """Whether the rules apply. A task with rates of its own has been measured without them."""
    task = TASKS.imported(hparams[TaskConfig].task)
    return not (task and task.learning_rates)


def choose(hparams: HParams, names: Collection[str], pre_training_rate: float | None) -> None:
    """Sets those of `names` that follow from the other hparams, which may come from the data.

    `pre_training_rate` is the peak rate at which the model was pre-trained, if that is known.
    """

    def assign(values: dict[str, Any]) -> None:
        hparams.assign(Origin.DERIVED, **{n: x for n, x in values.items() if n in names})

    assign(_adapters(hparams))
    rate = _rate(hparams, pre_training_rate)
    assign({RATE: rate, SCHEDULE: _SCHEDULE, "learning_rate_is_peak": False})
    if hparams[ScheduleConfig].learning_rate_schedule not in (_SCHEDULE, "constant"):
        # A user's schedule may lack the factor `constant`, or multiply it by far less than 1.
        assign({"learning_rate": rate, "learning_rate_is_peak": True})
    # A short run learns less under a decay that begins early.
    steps = hparams[ScheduleConfig].train_steps
    warm_up, decay = min(steps // 10, _LONGEST_WARM_UP), max(1, steps // 5)
    assign({"learning_rate_warmup_steps": warm_up, "learning_rate_decay_steps": decay})


def for_model(base: HParams, hparams: HParams, given: Collection[str]) -> HParams:
    """Gives `hparams` the adapters and the rate, which need no data. The rate stays constant."""
    if apply_to(hparams):
        names = {*ADAPTERS, *RATES, "learning_rate_is_peak"}
        choose(hparams, left_open(base, hparams, given) & names, None)
    return hparams


def _adapters(hparams: HParams) -> dict[str, Any]:
    values: dict[str, Any] = {"lora_targets": ["all-linear"], "lora_alpha": _ALPHA}
    if "moe" in hparams.stack_layers("decoder") or hparams[GemmaConfig].gemma_experts:
        # An adapter for each routed expert can add up to hundreds of millions of parameters.
        values["lora_experts"] = "shared"
    return values


def _rate(hparams: HParams, pre_training_rate: float | None) -> float:
    model, lora = hparams[TransformerConfig], hparams[LoraConfig]
    is_classifier = bool(hparams.built_in_values()["class_labels"])
    if pre_training_rate:
        whole, adapted = (share * pre_training_rate for share in _SHARES_OF_PRE_TRAINING)
    else:
        products = _RATES_TIMES_WIDTH["encoder" if is_classifier else model.transformer_type]
        whole, adapted = (product / max(model.d_model, _NARROWEST) for product in products)
    # An adapter's first updates grow with alpha times the rate, whatever its rank.
    rate = adapted * min(1, _ALPHA / lora.lora_alpha) if lora.lora_rank else whole
    return float(f"{rate:.2g}")


def row_length(hparams: HParams, tokens: int, shortest: int) -> int:
    """The `max_length` for training data of so many `tokens`, which needs rows of `shortest`.

    Small data gets short rows, and so more steps. To give it fewer rows would do the same, but
    would leave devices without any.
    """
    batch = hparams[BatchConfig]
    wanted = max(shortest, tokens // (batch.batch_size * _STEPS_IN_AN_EPOCH), 1)
    return min(batch.max_length, 1 << (wanted - 1).bit_length())


def batch_size(hparams: HParams, rows: int) -> int:
    """The `batch_size` for training data of so many `rows`.

    A batch of pre-training may hold all of a small data set, which would leave a run few steps.
    """
    wanted = 1 << (max(_FEWEST_ROWS, rows // _STEPS_IN_AN_EPOCH) - 1).bit_length()
    wanted += -wanted % hparams[MeshConfig].num_microbatches
    return min(hparams[BatchConfig].batch_size, wanted)


def run_length(step_after: Callable[[float], int]) -> int:
    """The batches of a run. `step_after` gives those that read the data so many times."""
    usual = min(max(step_after(_EPOCHS), _FEWEST_STEPS), _ENOUGH_STEPS)
    return min(max(usual, step_after(1)), step_after(_MOST_EPOCHS))


def described(hparams: HParams, names: Collection[str]) -> str:
    """The values of the chosen `names`, for the log."""
    values = hparams.built_in_values()
    shown = [x for x in (*ADAPTERS, *ROWS, "train_steps", RATE) if x in names]
    if values["lora_experts"] == "all":
        shown = [x for x in shown if x != "lora_experts"]
    texts = {name: value_text(values[name]).removesuffix(".0") for name in shown}
    parts = [f"{name.removesuffix('_constant')}={text}" for name, text in texts.items()]
    warm_up, decay = STAGES
    if warm_up in names and decay in names:
        parts.append(
            f"{counted(values[warm_up], 'step')} of warm-up and {values[decay]:,} of decay"
        )
    else:
        parts += [f"{name}={values[name]}" for name in STAGES if name in names]
    return ", ".join(parts)
