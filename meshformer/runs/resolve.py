"""From a request to a run's settings. Nothing here reads or writes anything."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from meshformer.checkpoint.migrate import first_evaluation, row_changes
from meshformer.checkpoint.settings import Change, RunSettings, fixed_changes
from meshformer.config import fine_tuning_defaults
from meshformer.config.groups import (
    MeshConfig,
    ScheduleConfig,
)
from meshformer.config.hparams import HParams
from meshformer.config.options import OnResume, Origin, differences
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.config.run_config import RunConfig
from meshformer.data.batching.order import DataOrder, Reader
from meshformer.data.store.source import StoredSource
from meshformer.decoding.options import DecodeOptions
from meshformer.errors import MeshformerError
from meshformer.runs.earlier import Earlier, Start
from meshformer.runs.inheritance import (
    displaced_hparams,
    fine_tunes,
    inherited_hparams,
    left_to_defaults,
    pre_training_rate_for,
    requested_hparams,
)
from meshformer.tasks import task_of

_SOURCES = ("warm_start_from", "teacher")


@dataclass(frozen=True)
class DataStatistics:
    """What a run's settings depend on of its prepared data."""

    problem_hparams: ProblemHParams
    # The hparams that the task takes from the data, such as lengths and labels.
    fitted: dict[str, Any]
    readers: list[Reader]
    sources: dict[str, StoredSource]
    fingerprint: str
    evaluation: str
    has_conversations: bool
    # How many pairs for training have inputs that are longer than a row.
    long_inputs: int = 0


@dataclass(frozen=True)
class Run:
    """`last_step` is the step to reach, and `changes` are those that this start has brought.

    `chosen` names the hparams that the defaults for fine-tuning decide.
    """

    settings: RunSettings
    last_step: int
    changes: list[Change]
    chosen: Collection[str] = ()


def resolve(
    request: RunConfig,
    named: HParams | None,
    earlier: Earlier | None,
    data: DataStatistics | None = None,
) -> Run:
    """Resolves a request, and refuses one that a resumed run cannot follow.

    `named` is the hparams set, where it applies. A run is resolved twice: without `data`, to learn
    how the data is to be prepared, and then with the statistics of the result.
    """
    resumed = earlier if earlier and earlier.start == Start.RESUME else None
    hparams = requested_hparams(request, named, earlier)
    known = earlier.settings if earlier else RunSettings(hparams, "mtf_transformer", seed=0)
    chosen: set[str] = set()
    if not resumed:
        inherited = inherited_hparams(request, named, earlier)
        left_open, pre_training_rate = set(), None
        if earlier and fine_tunes(request, earlier):
            left_open = left_to_defaults(request, earlier, inherited, hparams)
            pre_training_rate = pre_training_rate_for(request, earlier, inherited, hparams)
        if fine_tuning_defaults.apply_to(hparams):
            chosen = left_open
        elif "train_steps" in left_open:
            hparams.assign(Origin.DERIVED, train_steps=fine_tuning_defaults.POST_TRAINING_STEPS)
        known = RunSettings(
            hparams,
            known.model,
            known.seed,
            known.pretrained,
            source_fingerprint=earlier.fingerprint if earlier else None,
            trained_on_conversations=known.trained_on_conversations,
            hparams_set=known.hparams_set,
            displaced_hparams=displaced_hparams(inherited, hparams, request, left_open),
            pre_training_rate=pre_training_rate,
        )
    is_named = named or request.origin_of("hparams_set") == Origin.USER
    settings = dataclasses.replace(
        known,
        hparams=hparams,
        model=request.model or known.model,
        seed=known.seed if request.random_seed is None else request.random_seed,
        hparams_set=request.hparams_set if is_named else known.hparams_set,
        config=_stored_config(request, hparams, resumed),
    )
    if resumed:
        _refuse_fixed_changes(request, resumed, settings)

    last_step = request.train_steps
    if data:
        _follow_data(settings, data, resumed)
        if task_of(hparams).samples and hparams[MeshConfig].mesh_impl == "auto":
            # On a CPU too, the XLA mesh decodes several times as fast as TensorFlow's.
            hparams.assign(Origin.DERIVED, mesh_impl="xla")
        step_after, each = settings.data_orders[-1].step_after, task_of(hparams).steps_per_batch
        if request.epochs:
            last_step = step_after(request.epochs) * each
        elif "train_steps" in chosen:
            last_step = fine_tuning_defaults.run_length(step_after) * each
    # The schedule ends where the run stops, unless --hparams names another end for it.
    if last_step is not None and "train_steps" not in request.hparams:
        hparams.assign(Origin.DERIVED, train_steps=last_step)
    fine_tuning_defaults.choose(hparams, chosen, settings.pre_training_rate)
    # A run that fell back to an older checkpoint takes the lost steps with its latest settings.
    step = resumed.step if resumed else 0
    changes = [dataclasses.replace(x, step=step) for x in known.changes if x.step > step]
    changes += _recorded_changes(resumed, settings) if resumed else []
    changes += row_changes(known, data.long_inputs, step) if resumed and data else []
    settings.changes = [*(x for x in known.changes if x.step <= step), *changes]
    last_step = hparams[ScheduleConfig].train_steps if last_step is None else last_step
    return Run(settings, last_step, changes, chosen)


def with_data(hparams: HParams, problem: ProblemHParams, fitted: dict[str, Any]) -> HParams:
    """Gives hparams what they take from the data, apart from those that the user has set."""
    hparams.problem_hparams = problem
    given, values = hparams.built_in_values([Origin.USER]), hparams.built_in_values()
    taken = {name: x for name, x in fitted.items() if name not in given and x != values[name]}
    return hparams.assign(Origin.DERIVED, **taken)


def _stored_config(request: RunConfig, hparams: HParams, resumed: Earlier | None) -> RunConfig:
    """The request as the run keeps it: with typed overrides, and with its source."""
    config = request.copy()
    config.assign(
        Origin.DERIVED, hparams={name: getattr(hparams, name) for name in request.hparams}
    )
    if decoding := request.decode_hparams:
        # Tensor2Tensor's scripts give the trainer options that no metric here may ever read.
        known = {name: x for name, x in decoding.items() if name in DecodeOptions.declared}
        typed = decoding | DecodeOptions().parse(known).given()
        config.assign(request.origin_of("decode_hparams"), decode_hparams=typed)
    if not resumed:
        return config
    before = resumed.settings.config.specified()
    fixed = (name for name in (*_SOURCES, "vocab") if name in before and not request[name])
    return config.assign(Origin.STORED, **{name: before[name] for name in fixed})


def _refuse_fixed_changes(request: RunConfig, resumed: Earlier, settings: RunSettings) -> None:
    before, faults = resumed.settings.config, fixed_changes(resumed.settings, settings)
    # A run that was saved from Python may have no vocabulary yet.
    for name in (*_SOURCES, "vocab") if resumed.has_vocabulary else _SOURCES:
        if request[name] not in (None, before[name]):
            faults.append(str(Change(0, f"--{name}", before[name], request[name])))
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise MeshformerError(
            f"{'; '.join(faults[:5])}{more}. A run cannot change that, since its checkpoints would "
            f"then mean something else.\nTo resume {request.output_dir}, keep the earlier value, "
            "or leave it out. For a new run, name a new --output_dir, and add "
            f"--warm_start_from={request.output_dir} to begin from this one's weights."
        )


def _follow_data(settings: RunSettings, data: DataStatistics, resumed: Earlier | None) -> None:
    """Fills in what depends on the data: hparams, the place in it, and what is evaluated."""
    hparams = with_data(settings.hparams, data.problem_hparams, data.fitted)
    # An order counts batches, and a task may train on each of them for several steps.
    task = task_of(hparams)
    batch_size, step = (
        task.rows_per_batch,
        -(-(resumed.step if resumed else 0) // task.steps_per_batch),
    )
    is_same_data = settings.data_fingerprint == data.fingerprint
    # A run that fell back to an older checkpoint never took the steps after it.
    orders = [order for order in settings.data_orders if order.first_step <= step]
    if orders:
        order = orders[-1].continued(step, batch_size, data.readers, is_same_data)
        orders = [*(x for x in orders if x.first_step < order.first_step), order]
    settings.data_orders = orders or [DataOrder.start(batch_size, data.readers)]
    settings.sources, settings.data_fingerprint = data.sources, data.fingerprint
    settings.first_evaluation = (
        first_evaluation(resumed.settings, settings, data.evaluation)
        if resumed
        else data.evaluation
    )
    settings.trained_on_conversations |= data.has_conversations


def _recorded_changes(resumed: Earlier, settings: RunSettings) -> list[Change]:
    def recorded(settings: RunSettings) -> dict[str, Any]:
        hparams, config, rule = settings.hparams, settings.config, OnResume.RECORDED
        flags = {
            f"--{n}": x for n, x in config.values().items() if config.declared[n].on_resume == rule
        }
        values = {
            n: x for n, x in hparams.values().items() if hparams.option_of(n).on_resume == rule
        }
        if is_exact:
            # Each microbatch's gradient is rounded, so their number changes the last bits.
            values["num_microbatches"] = hparams[MeshConfig].num_microbatches
        fingerprint = settings.data_fingerprint
        return (
            flags | values | ({"the data's fingerprint": fingerprint[:12]} if fingerprint else {})
        )

    is_exact = settings.hparams[MeshConfig].exact
    changed = differences(recorded(resumed.settings), recorded(settings))
    return [Change(resumed.step, name, old, new) for name, (old, new) in changed.items()]
