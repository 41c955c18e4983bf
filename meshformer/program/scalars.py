"""The scalar inputs of a training step, such as the learning rate and the loss scale.

They are computed on the host and fed in, so one program serves a whole run. To skip an update
without branching, a device replaces each scalar whose name ends in `rate` by zero, and each other
one by one.

Two scalars are also outputs, which are fed to the next program without leaving the devices.
`proceed` is 0 once a loss or a gradient was not finite, and `earlier_weight` is the sum of the loss
weights of the microbatches so far.
"""

import numpy as np

from meshformer.config.groups import MeshConfig, OptimizerConfig
from meshformer.config.hparams import HParams

PREFIX = "settings/"
PROCEED, EARLIER_WEIGHT, IS_FIRST = (PREFIX + x for x in ("proceed", "earlier_weight", "is_first"))


def _adam(config: OptimizerConfig, rate: float, updates: int) -> dict[str, float]:
    beta1, beta2 = config.optimizer_adam_beta1, config.optimizer_adam_beta2
    root = (1 - beta2 ** (updates + 1)) ** 0.5
    rate *= root / (1 - beta1 ** (updates + 1))
    epsilon = config.optimizer_adam_epsilon
    if config.optimizer_adam_corrected_epsilon:
        epsilon *= root
    return {"rate": rate, "m_decay": beta1, "v_decay": beta2, "epsilon": epsilon}


def _adamw(config: OptimizerConfig, rate: float, updates: int) -> dict[str, float]:
    return _adam(config, rate, updates) | {"shrink_rate": rate * config.weight_decay}


def _muon(config: OptimizerConfig, rate: float, updates: int) -> dict[str, float]:
    return _adamw(config, rate, updates) | {
        "muon_rate": rate * config.optimizer_muon_update_rms,
        "muon_decay": config.optimizer_muon_momentum,
    }


def _adafactor(config: OptimizerConfig, rate: float, updates: int) -> dict[str, float]:
    if config.optimizer_adafactor_decay_type == "pow":
        decay = 1 - (updates + 1) ** -config.optimizer_adafactor_memory_exponent
    else:
        beta2 = config.optimizer_adafactor_beta2
        decay = beta2 * (1 - beta2**updates) / (1 - beta2 ** (updates + 1))
    beta1 = config.optimizer_adafactor_beta1
    return {"rate": rate, "v_decay": decay, "m_decay": beta1, "momentum_rate": 1.0}


def _sgd(config: OptimizerConfig, rate: float, updates: int) -> dict[str, float]:
    return {"rate": rate}


_OPTIMIZERS = {"SGD": _sgd, "Adam": _adam, "AdamW": _adamw, "Adafactor": _adafactor, "Muon": _muon}


def step_scalars(
    hparams: HParams, rate: float = 0, updates: int = 0, loss_scale: float = 1, averaged: int = 0
) -> dict[str, np.ndarray]:
    """Returns the scalars for the first microbatch of a training step.

    `rate` is the learning rate. `updates` counts the earlier updates, and `averaged` counts those
    of them that the moving average includes.
    """
    config = hparams[OptimizerConfig]
    scalars = _OPTIMIZERS[config.optimizer](config, rate, updates)
    if decay := config.ema_decay:
        # The average is bias-corrected like Adam's moments, so the initial weights have no part in
        # it.
        scalars["average_rate"] = (1 - decay) / (1 - decay ** (averaged + 1))
    scalars |= {"loss_scale": loss_scale, "proceed": 1}
    if hparams[MeshConfig].num_microbatches > 1:
        scalars |= {"earlier_weight": 0, "is_first": 1}
    return {PREFIX + name: np.array(x, np.float32) for name, x in scalars.items()}
