"""A model's batches from prepared data."""

import itertools
from collections.abc import Iterable

from meshformer.config.hparams import HParams
from meshformer.data import Batch, Split, TrainBatches, eval_batches, prefetch


def _packs(hparams: HParams) -> bool:
    """An encoder alone needs each target at its input's position."""
    return hparams.transformer_type != "encoder"


def training_batches(split: Split, hparams: HParams, seed: int) -> TrainBatches:
    return TrainBatches(split, hparams.batch_size, hparams.max_length, seed, _packs(hparams))


def evaluation_batches(split: Split, hparams: HParams, steps: int | None) -> Iterable[Batch]:
    batches = eval_batches(split, hparams.batch_size, hparams.max_length, _packs(hparams))
    return prefetch(itertools.islice(batches, steps))
