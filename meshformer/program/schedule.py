"""Tensor2Tensor's learning-rate schedules: named factors, multiplied together."""

import logging
import math
from collections.abc import Callable

from meshformer.config.groups import OptimizerConfig, ScheduleConfig
from meshformer.config.hparams import HParams
from meshformer.errors import MeshformerError, suggestion

log = logging.getLogger(__name__)

# This is below float32's largest value by enough to allow for Adam's bias correction.
_LARGEST_RATE = 1e36


def _warmup(config: ScheduleConfig) -> int:
    return max(config.learning_rate_warmup_steps, 1)


def _after_warmup(config: ScheduleConfig, step: int) -> int:
    return max(step - config.learning_rate_warmup_steps, 0)


def _cosine(fraction: float) -> float:
    return (1 + math.cos(math.pi * fraction)) / 2


def _linear_warmup(config: ScheduleConfig, step: int) -> float:
    return min(1, step / _warmup(config)) if config.learning_rate_warmup_steps else 1


def _single_cycle(config: ScheduleConfig, step: int) -> float:
    steps = _after_warmup(config, config.train_steps)
    if not steps:
        raise MeshformerError(
            f"single_cycle_cos_decay needs train_steps ({config.train_steps}) above "
            f"learning_rate_warmup_steps ({config.learning_rate_warmup_steps})."
        )
    return _cosine(min(1, _after_warmup(config, step) / steps))


def _exponential(config: ScheduleConfig, step: int) -> float:
    periods = _after_warmup(config, step) / config.learning_rate_decay_steps
    staircase = config.learning_rate_decay_staircase
    return config.learning_rate_decay_rate ** (math.floor(periods) if staircase else periods)


def _legacy(config: ScheduleConfig, step: int) -> float:
    scheme, warmup = config.learning_rate_decay_scheme, _warmup(config)
    if scheme == "noam":
        factor = 5000 * min((step + 1) * warmup**-1.5, (step + 1) ** -0.5) / config.hidden_size**0.5
    elif step < config.learning_rate_warmup_steps:
        factor = 0.01 ** (1 - step / warmup)
    else:
        factor = {
            "none": lambda: 1.0,
            "exp": lambda: _exponential(config, step),
            "cosine": lambda: _cosine(step / config.learning_rate_cosine_cycle_steps),
            "sqrt": lambda: 500 / max(_after_warmup(config, step), 1) ** 0.5,
        }[scheme]()
    return factor * config.learning_rate


FACTORS: dict[str, Callable[[ScheduleConfig, int], float]] = {
    "constant": lambda h, step: h.learning_rate_constant,
    "linear_warmup": _linear_warmup,
    "linear_decay": lambda h, step: min(
        1, max(0, h.train_steps - step) / h.learning_rate_decay_steps
    ),
    "cosdecay": lambda h, step: (
        _cosine(step / h.learning_rate_decay_steps) if _after_warmup(h, step) else 1
    ),
    "single_cycle_cos_decay": _single_cycle,
    "multi_cycle_cos_decay": lambda h, step: _cosine(
        _after_warmup(h, step) / h.learning_rate_decay_steps
    ),
    "rsqrt_decay": lambda h, step: max(step, _warmup(h)) ** -0.5,
    "rsqrt_normalized_decay": lambda h, step: (_warmup(h) / max(step, _warmup(h))) ** 0.5,
    "exp_decay": _exponential,
    "rsqrt_hidden_size": lambda h, step: h.hidden_size**-0.5,
    "legacy": _legacy,
}


def _product(config: ScheduleConfig, factors: list[str], step: int) -> float:
    for name in factors:
        if name not in FACTORS:
            raise MeshformerError(
                f"unknown factor {name!r} in the schedule. {suggestion(name, FACTORS)}"
            )
    return math.prod(FACTORS[name](config, step) for name in factors)


def _share_of_peak(config: ScheduleConfig, step: int) -> float:
    """Returns the schedule's value at `step`, divided by its highest value."""
    factors = [name for name in config.factors if name != "constant"]
    # Only the warm-up rises. So the peak is at its end, unless a linear decay begins before that.
    end = config.train_steps
    turns = 0, _warmup(config), end - config.learning_rate_decay_steps, end // 2
    peak = max(_product(config, factors, min(max(x, 0), _warmup(config))) for x in turns)
    return _product(config, factors, step) / peak if peak else 0.0


def learning_rate(hparams: HParams, step: int) -> float:
    """Returns the learning rate of the step that follows `step` completed ones."""
    config = hparams[ScheduleConfig]
    if config.is_scaled_to_peak:
        rate = config.learning_rate * _share_of_peak(config, step)
    else:
        rate = _product(config, config.factors, step)
    optimizer = hparams[OptimizerConfig].optimizer
    if "legacy" in config.factors and optimizer not in ("SGD", "Adafactor"):
        rate *= 0.002
    if not rate <= _LARGEST_RATE:
        raise MeshformerError(
            f"the learning rate is {rate:g} at step {step + 1}, which float32 cannot hold. Lower "
            f"the factors of {config.learning_rate_schedule!r}."
        )
    return rate


def warn_if_short(config: ScheduleConfig, last_step: int) -> None:
    """Warns if a run that ends at `last_step` is too short to reach its peak rate."""
    factors = config.factors
    if config.is_scaled_to_peak and "linear_decay" in factors and last_step >= config.train_steps:
        return
    stages = {
        "learning_rate_warmup_steps": "linear_warmup" in factors or "legacy" in factors,
        "learning_rate_decay_steps": "linear_decay" in factors and last_step >= config.train_steps,
    }
    steps = {name: config[name] for name, is_used in stages.items() if is_used}
    if 0 < last_step < sum(steps.values()):
        parts = " plus ".join(f"{name} ({count:,})" for name, count in steps.items())
        log.warning(
            f"this run ends at step {last_step:,}, short of {parts}, so the learning rate never "
            f"reaches its peak. Lower {'them' if len(steps) > 1 else 'that'}, or train for longer."
        )


def warn_of_jump(before: HParams, after: HParams, step: int) -> None:
    """Warns if the rate jumps at `step` because a resumed run has extended its schedule."""
    ended, ends = (hparams[ScheduleConfig].train_steps for hparams in (before, after))
    if not 0 < step < ends or ends <= ended:
        return
    old, new = learning_rate(before, step - 1), learning_rate(after, step)
    if new > 1.1 * max(old, learning_rate(before, step)):
        log.warning(
            f"the learning rate jumps from {old:.3g} to {new:.3g} at step {step + 1:,}, since its "
            f"schedule ended at step {ended:,} and now ends at {ends:,}. "
            "To run one schedule in stages, name its end each time: --hparams=train_steps=N."
        )
