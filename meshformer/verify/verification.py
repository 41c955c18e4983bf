"""Runs a model on its mesh and on one device, and tells rounding errors from real faults."""

import dataclasses
import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from meshformer.api.trainer import Trainer
from meshformer.compiler import Compiler
from meshformer.config.groups import BatchConfig, MeshConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM, join_pairs, parse_layout
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.errors import InexactError, MeshformerError
from meshformer.io.units import in_bytes
from meshformer.models.base import MtfModel
from meshformer.planning.advice import tensor_bytes
from meshformer.planning.costs import example_row, training_step
from meshformer.planning.machine import memory_at_hand
from meshformer.program import Batch
from meshformer.training.optimizer import Optimizer
from meshformer.verify.divergence import (
    TOLERANCE,
    Difference,
    difference,
    first_divergence,
    magnitude,
)
from meshformer.verify.positions import check_positions

# A value that rounds across a kink, such as ReLU's, changes a few entries by much more than a
# rounding error. So do optimizers that divide by tiny gradients. Such results may differ by this
# much in relative Euclidean norm.
NORM_TOLERANCE = 0.05
# A gradient that is zero in theory holds only rounding error. So each gradient is measured against
# at least this share of the largest one.
_LEAST_SCALE = 0.01
# The rate is constant, since the first steps of a warm-up would hardly move the weights.
_CONSTANT_RATE: dict[str, object] = {
    "learning_rate_schedule": "constant",
    "learning_rate_constant": 1e-3,
}
# TensorFlow's own result is the reference for every mesh, the XLA mesh too.
_UNSPLIT = {
    "mesh_impl": "simd",
    "mesh_shape": "",
    "layout": "",
    "storage_layout": "",
    "recompute_grads": False,
}

# In exact mode, the reference is the XLA mesh on one device, without loops.
_UNSPLIT_EXACT = _UNSPLIT | {"mesh_impl": "xla", "scan_layers": False}


@dataclass
class Verdict:
    """The result of `verify`.

    `largest` has the largest difference of each kind, such as the logits, the loss, the gradients
    and the update. `first` is the first tensor of the last step that differs by more than rounding,
    if any does. `fault` explains a problem other than a difference between the meshes: a layer that
    mixes positions wrongly on both, or an operation that exact mode refuses.
    """

    layout: str
    mesh_impl: str
    steps: int = 0
    largest: dict[str, Difference] = dataclasses.field(default_factory=dict)
    first: Difference | None = None
    fault: str | None = None
    # Whether the results were compared bit for bit, so that any difference is a fault.
    exact: bool = False

    @property
    def tolerance(self) -> float:
        return 0.0 if self.exact else TOLERANCE

    @property
    def norm_tolerance(self) -> float:
        return 0.0 if self.exact else NORM_TOLERANCE

    def note(self, kind: str, found: Difference) -> None:
        self.largest[kind] = max(self.largest.get(kind, found), found, key=lambda d: d.relative)


def random_batch(compiler: Compiler, random: np.random.Generator) -> Batch:
    """Returns a random batch shaped like the model's example. Rows of tokens vary in length."""
    rows, problem = compiler.hparams[BatchConfig].batch_size, compiler.hparams.problem_hparams
    batch = {}
    for name, row in example_row(compiler).items():
        row = np.asarray(row)
        shape = (rows, *row.shape[1:])
        if name.endswith(("_mask", "_segmentation", "_position", "_weight")):
            values = np.broadcast_to(row[:1], shape)
        elif row.dtype.kind == "f":
            values = row[:1] + random.normal(size=shape)
        elif (
            problem
            and name in problem.vocab_size
            and row.shape[1:] == (compiler.hparams[BatchConfig].max_length,)
        ):
            values = random.integers(1, problem.vocab_size[name], shape)
            is_real = np.arange(shape[1]) <= random.integers(shape[1] // 2, shape[1], (rows, 1))
            values = values if problem.pad_id is None else np.where(is_real, values, problem.pad_id)
        else:
            values = random.integers(min(0, int(row.min())), int(row.max()) + 1, shape)
        batch[name] = values.astype(row.dtype)
    return batch


def _check_memory(unsplit: Compiler) -> None:
    """Refuses a model that is too large to verify, since that keeps every tensor of a step."""
    needed = tensor_bytes(training_step(unsplit))
    if 3 * needed > (free := memory_at_hand(1)):
        raise MeshformerError(
            f"the tensors of one unsplit step take {in_bytes(needed)}. Verifying needs about three "
            f"times that, and {in_bytes(free)} is free. Add --shrink, or choose smaller hparams."
        )


def _without_loops(trainer: Trainer) -> Optimizer:
    """Returns the optimizer of a model like the trainer's, with its layers unrolled.

    That model has the same weights, and is at the same step.
    """
    if not any(x.spec.stack for x in trainer.model.variables().values()):
        return trainer.optimizer
    model = type(trainer.model.feeder.formats[ModeKeys.TRAIN])
    rules = (
        rule for rule in parse_layout(trainer.hparams[MeshConfig].layout) if rule[0] != LAYERS_DIM
    )
    hparams = trainer.hparams.copy().assign(
        Origin.DERIVED, scan_layers=False, layout=join_pairs(rules)
    )
    twin = Trainer(hparams, seed=trainer.seed, model=cast(type[MtfModel], model))
    twin.build(trainer.model.feeder.example or {}, ModeKeys.TRAIN)
    twin.set_weights(trainer.get_weights())
    twin.optimizer.state = trainer.optimizer.state
    return twin.optimizer


def _compare_step(split: Trainer, unsplit: Trainer, batch: Batch, verdict: Verdict) -> None:
    """Compares the logits, the loss and the gradients, and traces any difference to its source."""
    found, wanted = split.gradients(batch), unsplit.gradients(batch)
    gradients = [name for name in wanted if name.startswith("gradients/")]
    floor = _LEAST_SCALE * max((magnitude(wanted[name]) for name in gradients), default=0)
    results = [
        ("logits", difference("logits", found["outputs"], wanted["outputs"])),
        ("loss", difference("loss", found["loss"], wanted["loss"])),
        *(("gradients", difference(n, found[n], wanted[n], floor)) for n in gradients),
    ]
    for kind, result in results:
        verdict.note(kind, result)
    if any(result.relative > verdict.tolerance for _, result in results):
        optimizers = _without_loops(split), unsplit.optimizer
        verdict.first = first_divergence(*optimizers, batch, True, verdict.tolerance)
        large = [result for _, result in results if result.in_norm > verdict.norm_tolerance]
        if large and not verdict.first:
            verdict.first = (
                first_divergence(*optimizers, batch, False, verdict.tolerance) or large[0]
            )


def _compare_update(split: Trainer, unsplit: Trainer, batch: Batch, verdict: Verdict) -> None:
    """Takes a training step with both models, and compares the changes in their weights."""

    def flat(trainer: Trainer) -> np.ndarray:
        return np.concatenate([x.ravel() for _, x in sorted(trainer.get_weights().items())])

    before = flat(unsplit)
    split.train_on_batch(batch)
    unsplit.train_on_batch(batch)
    update = difference("update", flat(split) - before, flat(unsplit) - before)
    verdict.note("update", dataclasses.replace(update, relative=update.in_norm))
    if update.in_norm > verdict.norm_tolerance:
        verdict.first = update
    # Rounding would otherwise grow from step to step, and look like a fault.
    split.set_weights(unsplit.get_weights())


def verify(hparams: HParams, model_class: type[MtfModel], steps: int, seed: int) -> Verdict:
    """Compares up to `steps` training steps on random batches with those of the unsplit model.

    If they agree, it also runs `check_positions`. Exact mode is compared bit for bit, in the
    model's own precision. Any other model is compared in float32.
    """
    config = hparams[MeshConfig]
    verdict = Verdict(config.layout, "xla", exact=config.exact)
    # Half precision would round away small faults, unless bits are compared.
    settings = _CONSTANT_RATE if config.exact else _CONSTANT_RATE | {"activation_dtype": "float32"}
    try:
        _compare(
            hparams.copy().assign(Origin.DERIVED, **settings), model_class, steps, seed, verdict
        )
    except InexactError as error:
        verdict.first = Difference(error.name, math.inf, math.inf, math.inf)
        verdict.fault = str(error)
    return verdict


def _compare(
    hparams: HParams, model_class: type[MtfModel], steps: int, seed: int, verdict: Verdict
) -> None:
    reference = _UNSPLIT_EXACT if verdict.exact else _UNSPLIT
    one_device = hparams.copy().assign(Origin.DERIVED, **reference)
    whole = Compiler(one_device, model_class)
    _check_memory(whole)
    split = Trainer(hparams, seed=seed, model=model_class)
    unsplit = Trainer(one_device, seed=seed, model=model_class)
    verdict.layout = split.hparams[MeshConfig].layout
    verdict.mesh_impl = split.backend.target.mesh_impl
    random = np.random.default_rng(seed)
    while verdict.steps < steps and not verdict.first:
        verdict.steps += 1
        batch = random_batch(whole, random)
        for trainer in (split, unsplit):
            trainer.build(batch, ModeKeys.TRAIN)
        _compare_step(split, unsplit, batch, verdict)
        if not verdict.first:
            _compare_update(split, unsplit, batch, verdict)
    if verdict.first:
        return
    for check in check_positions(split, random):
        verdict.note(check.kind, check.difference)
        if check.difference.relative > verdict.tolerance and not verdict.first:
            verdict.first, verdict.fault = check.difference, check.fault
