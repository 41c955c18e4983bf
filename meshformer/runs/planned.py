"""The flags of `meshformer train` that make the run which a plan describes."""

import math
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshformer.config.fine_tuning_defaults import STAGES
from meshformer.config.groups import ScheduleConfig
from meshformer.config.hparams import HParams
from meshformer.config.overrides import join_overrides
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.data import DataSpec, given_vocabulary
from meshformer.data.spec import absolute
from meshformer.data.vocabularies.base import ByteVocabulary
from meshformer.io.files import as_path
from meshformer.runs.request import with_absolute_paths

if TYPE_CHECKING:
    from meshformer.planning import Duration, Plan


def vocabulary_size(run: RunConfig) -> int | None:
    """The number of ids in --vocab, or None if it is not given or only the data can tell."""
    if not run.vocab:
        return None
    spec = DataSpec(run)
    spec.check_vocabulary()
    if vocabulary := given_vocabulary(spec):
        return vocabulary.size
    _, _, size = run.vocab.partition(":")
    return int(size) if size else None


def training_flags(
    run: RunConfig,
    hparams: HParams,
    changed: Iterable[str],
    plan: "Plan",
    duration: "Duration | None",
) -> dict[str, Any]:
    """Adds the plan to the flags in `run`. `changed` names the hparams that were overridden."""
    flags = with_absolute_paths(run).specified()
    if run.model == "mtf_transformer":
        del flags["model"]
    if run.output_dir:
        flags["output_dir"] = absolute(run.output_dir)
    if run.warm_start_from and (model := as_path(flags["warm_start_from"])).is_file():
        # A plan needs only config.json, and a run needs the folder with the weights.
        flags["warm_start_from"] = str(model.parent)
    if run.hparams_set and not (run.vocab or run.problem) and hparams.problem_hparams:
        # Without --vocab a run reads bytes, and would train a smaller model than was planned.
        size = max(hparams.problem_hparams.vocab_size.values())
        flags |= {"vocab": f"bpe:{size}"} if size > ByteVocabulary.size else {}
    if duration:
        flags["train_steps"] = duration.steps
    # Unless the batch's shape is given, a run fits it to the data. The plan is valid for only one
    # shape, so we always give it.
    names = [
        name for name in (*changed, "max_length", "batch_size") if name not in plan.choice._fields
    ]
    flags = {name: flags[name] for name in FLAGS["train"] if name in flags}
    values = {name: getattr(hparams, name) for name in names}
    if duration and run.hparams_set and "train_steps" not in values:
        values = _shorter_stages(hparams[ScheduleConfig], duration.steps) | values
    return flags | {"hparams": values | plan.choice.overrides()}


def _shorter_stages(schedule: ScheduleConfig, steps: int) -> dict[str, int]:
    """A set's warm-up and decay, scaled down if a run of `steps` would never reach its peak rate.

    Under other factors, such as `rsqrt_decay`, a shorter warm-up would raise the peak.
    """
    if not set(schedule.factors) <= {"constant", *STAGES.values()}:
        return {}
    stages = {name: schedule[name] for name, factor in STAGES.items() if factor in schedule.factors}
    if steps >= sum(stages.values()):
        return {}
    whole = max(schedule.train_steps, sum(stages.values()))
    return {name: math.ceil(length * steps / whole) for name, length in stages.items()}


def lacking_flags(flags: dict[str, Any]) -> list[str]:
    """The flags that `train` needs and that are not among `flags`."""
    lacking = [] if flags.keys() & {"train_data", "problem"} else ["--train_data"]
    return lacking if "output_dir" in flags else [*lacking, "--output_dir"]


def train_command(flags: dict[str, Any], config: Path | None) -> str:
    """The command for a shell, with a flag on each line. `config` is a file that holds `flags`."""
    if config:
        return f"meshformer train --config={shlex.quote(absolute(str(config)))}"
    texts = flags | {"hparams": join_overrides(flags["hparams"])}
    arguments = [
        f"--{name}={shlex.quote(str(item))}"
        for name, value in texts.items()
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return " \\\n    ".join(["meshformer train", *arguments])
