"""meshformer, through its public interface."""

import dataclasses
import os

import meshformer.compat  # noqa: F401  TensorFlow's import is no part of a step's memory.
from benchmarks.workloads import WORKLOADS, Workload
from meshformer import Trainer


def trainer_for(model: Workload, hparams: str) -> Trainer:
    return Trainer(model.hparams(hparams), vocab_size=model.vocab)


def make(workload: str, hparams: str, cores: int | None = None, **changes):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    model = dataclasses.replace(WORKLOADS[workload], **changes)
    trainer, batch = trainer_for(model, hparams), model.features()
    trainer.set_weights(model.weights())
    return lambda: trainer.train_on_batch(batch)["loss"]
