"""What a job is told. The names are those of the command line's flags."""

import dataclasses
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshformer.config.errors import MeshformerError, check_count, either, suggestion
from meshformer.config.files import local_path
from meshformer.data import DataSpec
from meshformer.program.stored import Precompiled

SCHEDULES = (
    "continuous_train_and_eval",
    "train_and_evaluate",
    "train",
    "evaluate",
    "continuous_eval",
)
NO_VOCABULARY = (
    "this model has no vocabulary, so it cannot read text. Name the one it was trained with by "
    "--vocab, or by --problem and --data_dir."
)
# "a=1,b=2", or a mapping.
Overrides = str | Mapping[str, Any]

_DATA_FLAGS = [field.name for field in dataclasses.fields(DataSpec)]
_LEAST = {
    **dict.fromkeys(["train_steps", "keep_checkpoint_max"], 0),
    **dict.fromkeys(["eval_steps", "local_eval_frequency", "log_step_count_steps"], 1),
    "eval_early_stopping_steps": 1,
}


def as_text(overrides: Overrides) -> str:
    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{item}" for key, item in value.items()) + "}"
        if isinstance(value, list | tuple):
            return f"[{','.join(map(str, value))}]"
        # Between hparams a comma separates, and within a mesh or a layout ';' means the same.
        return str(value).replace(",", ";")

    if not isinstance(overrides, Mapping):
        return overrides
    return ",".join(f"{name}={text(value)}" for name, value in overrides.items())


def data_spec(flags: Mapping[str, Any], others: list[str] | None = None) -> DataSpec:
    """`others` are the names that the job takes beside the data flags."""
    for name in flags.keys() - {*_DATA_FLAGS}:
        if name in ("workers", "max_restarts", "worker_timeout"):
            raise MeshformerError(
                f"{name} starts processes, so only the command line has it. From Python, start "
                "each worker yourself, under TF_CONFIG, srun or mpirun."
            )
        known = [*_DATA_FLAGS, *(others or ())]
        hint = suggestion(name, known, "meshformer train --help")
        raise MeshformerError(f"unknown argument {name!r}. {hint}")
    return DataSpec(**flags)


def stored_programs(
    output_dir: Path, usr_dir: str | None, data: DataSpec, **flags: Any
) -> Precompiled:
    """Those of a run, with the command that compiles them for a job with these flags."""
    given = {"output_dir": output_dir, "t2t_usr_dir": usr_dir, **vars(data), **flags}
    words = [
        f"--{name}={shlex.quote(str(x))}"
        for name, value in given.items()
        for x in (value if isinstance(value, tuple) else [value])
        if x not in (None, "")
    ]
    return Precompiled(output_dir, " ".join(["meshformer compile", *words]), usr_dir)


@dataclass(frozen=True)
class TrainFlags:
    """None leaves the choice to the run that is resumed, or else to the default."""

    output_dir: Path
    data: DataSpec
    hparams_set: str | None = None
    hparams: str = ""
    model: str | None = None
    train_steps: int | None = None
    eval_steps: int = 100
    local_eval_frequency: int = 1000
    log_step_count_steps: int = 100
    keep_checkpoint_max: int | None = None
    eval_early_stopping_steps: int | None = None
    eval_timeout_mins: float = 240
    schedule: str = SCHEDULES[0]
    random_seed: int | None = None
    warm_start_from: str | None = None
    t2t_usr_dir: str | None = None
    profile: bool = False
    precompiled: bool = False

    @classmethod
    def of(cls, output_dir: str | Path | None, flags: Mapping[str, Any]) -> "TrainFlags":
        if output_dir is None:
            raise MeshformerError("--output_dir is missing. Name a folder for the run.")
        names = [field.name for field in dataclasses.fields(cls)][2:]
        data = data_spec({name: x for name, x in flags.items() if name not in names}, names)
        own = {name: x for name, x in flags.items() if name in names and x is not None}
        for name in own.keys() & _LEAST.keys():
            check_count(name, own[name], _LEAST[name])
        if own.get("schedule", SCHEDULES[0]) not in SCHEDULES:
            raise MeshformerError(f"schedule must be {either(SCHEDULES)}, not {own['schedule']!r}.")
        if not isinstance(own.get("model", ""), str):
            raise MeshformerError("model must be a name. @mf.register_model gives a class one.")
        own["hparams"] = as_text(own.get("hparams", ""))
        return cls(local_path(output_dir), data, **own)

    def programs(self) -> Precompiled:
        names = "hparams_set", "hparams", "model", "random_seed", "warm_start_from"
        flags = {name: getattr(self, name) for name in names}
        return stored_programs(self.output_dir, self.t2t_usr_dir, self.data, **flags)
