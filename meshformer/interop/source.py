"""What holds a model: its settings, its vocabulary and its weights."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshformer.checkpoint.run_folder import RunFolder, RunSettings
from meshformer.checkpoint.snapshot import Snapshot
from meshformer.config.errors import MeshformerError
from meshformer.config.hparams import ARCHITECTURE, HParams
from meshformer.config.modes import ModeKeys
from meshformer.data import DataSpec, Vocabulary, given_vocabulary, load_vocabulary
from meshformer.program.stored import Precompiled
from meshformer.program.token_format import TokenFormat
from meshformer.training.restoring import naming_changes, restore, restore_newest
from meshformer.training.trainer import Trainer

if TYPE_CHECKING:
    from meshformer.models.base import MtfModel

log = logging.getLogger(__name__)


def transformer_of(trainer: Trainer) -> TokenFormat:
    model = trainer.engine.feeder.formats[ModeKeys.PREDICT]
    if not isinstance(model, TokenFormat):
        raise MeshformerError(f"only a transformer can be exported, not {trainer.settings.model}.")
    return model


class WeightSource:
    name: str
    settings: RunSettings
    vocabulary: Vocabulary | None

    def _known_size(self) -> int | None:
        problem = self.settings.hparams.problem_hparams
        return problem.vocab_size["targets"] if problem else None

    def set_vocab_size(self, size: int) -> None:
        if size != self._known_size():
            raise MeshformerError(
                f"vocab_size is {size}, but {self.name} records {self._known_size()}. Leave it out."
            )

    def use_vocabulary(self, vocabulary: Vocabulary) -> None:
        problem = self.settings.hparams.problem_hparams
        if problem and vocabulary.size > (size := problem.vocab_size["targets"]):
            raise MeshformerError(
                f"the vocabulary has {vocabulary.size} ids, and the model only {size}. "
                "Give the vocabulary that the model was trained with as --vocab."
            )
        if problem:
            ids = vocabulary.special_ids()
            self.settings.hparams.problem_hparams = dataclasses.replace(problem, **ids)
        self.vocabulary = vocabulary

    def with_vocabulary_of(self, data: DataSpec) -> "WeightSource":
        """A model without a vocabulary takes the one that the data flags name."""
        if self.vocabulary and data.vocab:
            log.warning(f"--vocab={data.vocab} is not used: the model keeps its own vocabulary.")
        if (
            not self.vocabulary
            and (data.vocab or data.problem)
            and (given := given_vocabulary(data))
        ):
            self.use_vocabulary(given)
        return self

    def hparams_from(self, named: HParams) -> HParams:
        """The hparams to train with, where the user names a set."""
        return named.update(problem_hparams=self.settings.hparams.problem_hparams)

    def restore(self, trainer: Trainer, weights_only: bool = False) -> None:
        """Sets the weights and the step; unless `weights_only`, the optimizer's state too."""
        raise NotImplementedError

    def trainer(
        self,
        hparams: str = "",
        model: "type[MtfModel] | str | None" = None,
        precompiled: Precompiled | None = None,
        **values: Any,
    ) -> Trainer:
        """A trainer of the right shape, with overrides applied, that awaits its weights."""
        settings = self.settings
        trainer = Trainer(
            settings.hparams.copy().parse(hparams).update(**values),
            seed=settings.seed,
            model=model or settings.model,
            vocabulary=self.vocabulary,
            precompiled=precompiled,
            pads_batches=True,
        )
        features = settings.features.items()
        trainer.build({name: np.zeros([1, *shape], dtype) for name, (shape, dtype) in features})
        trainer.settings = dataclasses.replace(settings, hparams=trainer.hparams)
        return trainer


class ForeignSource(WeightSource):
    """Another program's model, which no set of ours describes."""

    def snapshot(self, trainer: Trainer) -> Snapshot:
        """Its tensors, under our names."""
        raise NotImplementedError

    def restore(self, trainer: Trainer, weights_only: bool = False) -> None:
        with naming_changes(self.settings.hparams, trainer.hparams):
            restore(trainer.engine, self.snapshot(trainer), weights_only)

    def hparams_from(self, named: HParams) -> HParams:
        own = self.settings.hparams
        if own.position_encoding == "learned":
            named.max_length = own.max_length
        named.update(**{name: getattr(own, name) for name in ARCHITECTURE})
        return super().hparams_from(named.settled(ARCHITECTURE))


class RunSource(WeightSource):
    """One of our own run folders, at `step` or else at its newest whole checkpoint."""

    def __init__(self, path: str | Path, step: int | None = None) -> None:
        self._folder, self._step = RunFolder(path), step
        self.name = str(path)
        self.settings = self._folder.read_settings()
        self.vocabulary = load_vocabulary(self._folder.path)

    def restore(self, trainer: Trainer, weights_only: bool = False) -> None:
        with naming_changes(self.settings.hparams, trainer.hparams):
            restore_newest(trainer.engine, self._folder.checkpoints, self._step, weights_only)
