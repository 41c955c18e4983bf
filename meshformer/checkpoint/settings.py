"""A run's settings as they were last resolved, and their form in hparams.json."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from meshformer.checkpoint.pretrained import Pretrained
from meshformer.config.hparams import HParams
from meshformer.config.options import Origin, differences
from meshformer.config.overrides import value_text
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.config.run_config import RunConfig
from meshformer.data.batching.order import DataOrder
from meshformer.data.store.source import StoredSource
from meshformer.io.files import AnyPath

FORMAT_VERSION = 4
# Stands for the validation data of `Trainer.fit`, of which no fingerprint is taken.
PYTHON_EVALUATION = "python"


@dataclass(frozen=True)
class Change:
    """A setting whose value was changed after `step` steps."""

    step: int
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (
            "unset" if x in (None, (), [], "") else value_text(x) for x in (self.old, self.new)
        )
        return f"{self.name} was {old} and is now {new}"


@dataclass
class RunSettings:
    """All that is needed, beside a checkpoint and the vocabulary, to go on with a run."""

    hparams: HParams
    model: str
    seed: int
    pretrained: Pretrained | None = None
    # The fingerprint of the run's initial weights, if it took them from another model.
    source_fingerprint: str | None = None
    # The shape of a row and the type of each feature, for a model that learns them from its data.
    features: dict[str, tuple[list[int], str]] = field(default_factory=dict)
    trained_on_conversations: bool = False

    # The rest is known only of a run that `meshformer train` has trained.
    # The set that the hparams were made from, which may have been named for an earlier run.
    hparams_set: str | None = None
    # The values that hparams had before the run's task set them for itself.
    displaced_hparams: dict[str, Any] = field(default_factory=dict)
    # For a run that fine-tunes a model which was pre-trained here, the peak rate of that training.
    # It is 0 if that rate says nothing about this run's.
    pre_training_rate: float | None = None
    config: RunConfig = field(default_factory=RunConfig)
    changes: list[Change] = field(default_factory=list)
    sources: dict[str, StoredSource] = field(default_factory=dict)
    # Each order applies until the next begins. All are kept, since a run may fall back to an older
    # checkpoint.
    data_orders: list[DataOrder] = field(default_factory=list)
    data_fingerprint: str | None = None
    # The fingerprint of what the run evaluated first, if that is known.
    first_evaluation: str | None = PYTHON_EVALUATION

    def label_of(self, evaluation: str | None) -> dict[str, str]:
        """The label that marks which `evaluation` gave the metrics of a checkpoint or log line.

        Only metrics with the same label are compared. Those of the run's first evaluation have no
        label.
        """
        evaluation = evaluation or PYTHON_EVALUATION
        return {} if evaluation == self.first_evaluation else {"evaluation": evaluation}

    def to_json(self) -> dict[str, Any]:
        run = {name: x for name, x in vars(self).items() if name not in ("hparams", "config")}
        problem = self.hparams.problem_hparams
        return {
            **self.hparams.built_in_values(),
            "own_hparams": self.hparams.own_values(),
            "problem_hparams": problem and dataclasses.asdict(problem),
            "run": {
                **run,
                "flags": self.config.stored(),
                "pretrained": self.pretrained and self.pretrained.to_json(),
                "changes": list(map(dataclasses.asdict, self.changes)),
                "sources": {name: dataclasses.asdict(x) for name, x in self.sources.items()},
                "data_orders": list(map(dataclasses.asdict, self.data_orders)),
            },
        }

    @classmethod
    def from_json(cls, document: dict[str, Any], folder: AnyPath) -> "RunSettings":
        """Reads the settings from the hparams.json, in today's format, of the run in `folder`."""
        values = dict(document)
        own, problem, run = map(values.pop, ["own_hparams", "problem_hparams", "run"])
        del values["format_version"]
        hparams = HParams.from_values(values, own)
        hparams.problem_hparams = problem and ProblemHParams(**problem)
        config = RunConfig().assign(Origin.STORED, **run.pop("flags"))
        parts = {
            "pretrained": run["pretrained"] and Pretrained.restore(run["pretrained"], folder),
            "changes": [Change(**x) for x in run["changes"]],
            "sources": {name: StoredSource(**x) for name, x in run["sources"].items()},
            "data_orders": list(map(DataOrder.from_json, run["data_orders"])),
        }
        return cls(hparams, config=config, **run | parts)


def fixed_changes(before: RunSettings, after: RunSettings) -> list[str]:
    """Describes each changed setting that would invalidate the checkpoints of `before`."""
    old, new = (
        {"--model": x.model, "--random_seed": x.seed, **x.hparams.fixed_values()}
        for x in (before, after)
    )
    return [str(Change(0, name, *pair)) for name, pair in differences(old, new).items()]
