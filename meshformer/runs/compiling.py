"""Compiles a run's steps ahead of time, for machines that have JAX and no TensorFlow."""

import functools
import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshformer.backends.accelerators import xla_platform
from meshformer.backends.chips import chip_name, chip_of_topology
from meshformer.checkpoint.settings import RunSettings
from meshformer.config.groups import MeshConfig
from meshformer.config.hparams import ALIASES, G, HParams
from meshformer.config.mesh import AUTO_LAYOUT, parse_mesh_shape
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.config.registry import HPARAMS, MODELS
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.decoding.feeds import decoding_steps
from meshformer.decoding.generation import cache_shape
from meshformer.decoding.generation_config import with_model_defaults
from meshformer.decoding.options import DecodeOptions
from meshformer.decoding.session import decoder_of
from meshformer.errors import MeshformerError
from meshformer.io.files import AnyPath
from meshformer.io.progress import Activity
from meshformer.io.units import counted
from meshformer.model.assembly import require_xla, target_for
from meshformer.model.feeder import Feeder
from meshformer.model.stored import Precompiled, store_programs, user_code
from meshformer.program import Program, Signature, Step, Target
from meshformer.program.shapes import BatchShapes
from meshformer.program.token_format import TokenFormat
from meshformer.runs.batches import evaluation_batches
from meshformer.runs.decoding import with_translation_beams
from meshformer.runs.lengths import pads_batches
from meshformer.runs.opening import stored_programs
from meshformer.runs.request import folder_of, with_config_file
from meshformer.runs.sampling import sampling_options
from meshformer.runs.setup import PendingRun, Setup, set_up
from meshformer.tracebacks import shortening_tracebacks

if TYPE_CHECKING:
    from meshformer.compiler import Compiler

log = logging.getLogger(__name__)

# What `layout=auto` plans for, where the devices are on another machine.
_HARDWARE = {"gpu": "a100", "tpu": "tpu_v4"}


def _recording(hparams: HParams, read: set[str]) -> HParams:
    """A copy of the hparams that adds each name that is read to `read`.

    A compiled program depends on those hparams, and on no others.
    """

    class Recording(HParams):
        def __getitem__(self, group: type[G]) -> G:
            # A program is for the XLA mesh whether or not that was asked for by name.
            read.update(group.declared.keys() - {"mesh_impl", "deterministic", "master_dtype"})
            return super().__getitem__(group)

        def __getattr__(self, name: str) -> Any:
            read.add(ALIASES.get(name, name))
            return super().__getattr__(name)

    copy = hparams.copy()
    object.__setattr__(copy, "__class__", Recording)
    return copy


def stored_decoding_steps(
    compiler: "Compiler", options: DecodeOptions
) -> list[tuple[Step, Signature]]:
    """The steps that decode with these options, where the compiler's shapes are fixed."""
    length = compiler.shapes.max_length
    input_length = length if decoder_of(compiler).has_encoder else 0
    cache = cache_shape(compiler.shapes, options, 1, input_length, length)
    return decoding_steps(compiler, cache, options.beam_size, compiler.target.platform)


def _steps(
    compiler: "Compiler", feeder: Feeder, setup: Setup, config: RunConfig
) -> list[tuple[Step, Signature]]:
    """The steps of `train`, `eval` and `decode`, always including greedy decoding and sampling."""
    model, first = feeder.formats[ModeKeys.PREDICT], setup.run.settings.data_orders[-1].first_step
    batch = setup.stand_in(setup.training_batches().get(first, [0]), compiler.shapes)
    steps = feeder.steps(ModeKeys.TRAIN, batch)
    named = evaluation_batches(setup.data.eval, setup.task, 1)
    for held_out in [batch] if setup.task.samples else itertools.chain(*named.values()):
        steps += [x for x in feeder.steps(ModeKeys.EVAL, held_out) if x not in steps]
    if isinstance(model, TokenFormat) and model.task.generates:
        given = DecodeOptions().parse(config.decode_hparams)
        options = with_model_defaults(given, setup.run.settings)
        options = with_translation_beams(options, model.has_encoder)
        for beams in sorted({1, options.beam_size}):
            steps += stored_decoding_steps(compiler, options.copy().update(beam_size=beams))
    if setup.task.samples:
        sampling = stored_decoding_steps(compiler, sampling_options(config, setup.task))
        steps += [x for x in sampling if x not in steps]
    return steps


def _platform(platform: str | None, topology: str | None) -> str:
    if not topology:
        return platform or xla_platform() or "cpu"
    own = chip.platform if (chip := chip_of_topology(topology)) else "tpu"
    if platform not in (None, own):
        raise MeshformerError(
            f"--topology={topology} describes {own.upper()}s, so it cannot go with {platform}."
        )
    return own


def store_steps(
    where: Precompiled,
    settings: RunSettings,
    platform: str,
    choose: Callable[["Compiler", Feeder], list[tuple[Step, Signature]]],
    own_set: str | None = None,
    hardware: str | None = None,
) -> tuple[AnyPath, list[tuple[Step, Program]]]:
    """Compiles the steps that `choose` returns, and stores their programs.

    `own_set` names a user's hparams set. Its values are stored too, since its code may not be
    importable where the programs run.
    """
    from meshformer import planning
    from meshformer.compat import hide_gpus
    from meshformer.compiler import Compiler

    hide_gpus()
    hparams, model_class = settings.hparams, MODELS.get(settings.model)
    if chose_layout := hparams[MeshConfig].layout == AUTO_LAYOUT:
        elsewhere = None if platform == xla_platform() else _HARDWARE.get(platform)
        layout = planning.choose_layout(hparams, model_class, hardware or elsewhere)
        hparams.assign(Origin.DERIVED, layout=layout)
    read: set[str] = set()
    target = target_for(hparams, Target("xla", platform))
    pads = pads_batches(settings.config.hparams)
    compiler = Compiler(_recording(hparams, read), model_class, target, pads_batches=pads)
    compiler.shapes = BatchShapes(compiler.hparams, fixed=True)
    feeder, programs = Feeder(compiler.hparams, compiler), []
    for step, signature in choose(compiler, feeder):
        rows = f" for {counted(step.cache.rows, 'row')}" if step.cache else ""
        log.info(f"Compiling {step.kind}{rows}.")
        with Activity("Compiling"):
            programs.append((step, compiler.program(step, signature)))

    named = HPARAMS.get(own_set)() if own_set else None
    made_for = {
        "platform": platform,
        "model": settings.model,
        "hparams": {name: value for name, value in hparams.values().items() if name in read},
        "chose_layout": chose_layout,
        "user_code": user_code(hparams, settings.model),
        "sets": {own_set: [named.built_in_values(), named.own_values()]} if named else {},
    }
    assert feeder.example and feeder.model
    model = feeder.formats[ModeKeys.TRAIN], feeder.example, feeder.model
    return store_programs(where, made_for, model, programs, settings.seed), programs


@shortening_tracebacks
def compile(output_dir: str | Path | None = None, **flags: Any) -> dict[str, Any]:
    """Runs `meshformer compile`, with its flags as keywords, and returns its report as a dict.

    It stores the programs that `train` would need with the same flags. With `topology`, the report
    also says whether the compiler for those devices accepts the training step.
    """
    given = RunConfig.of(flags | {"output_dir": output_dir}, FLAGS["compile"])
    return run_compilation(with_config_file(given))


def run_compilation(flags: RunConfig) -> dict[str, Any]:
    platform, topology = _platform(flags.platform, flags.topology), flags.topology
    DecodeOptions().parse(flags.decode_hparams)
    pending = PendingRun(flags.copy().update(precompiled=False), folder_of(flags))
    setup, config = set_up(pending), pending.config
    settings = setup.run.settings
    require_xla(settings.hparams)
    if topology:
        from meshformer.backends.xla.topology import Topology

        pod = Topology(topology, parse_mesh_shape(settings.hparams[MeshConfig].mesh_shape))
    choose = functools.partial(_steps, setup=setup, config=config)
    named = config.hparams_set if pending.usr_dir else None
    hardware = topology and chip_name(topology.partition(":")[0])
    where = stored_programs(config, pending.usr_dir)
    folder, programs = store_steps(where, settings, platform, choose, named, hardware)
    report = {"platform": platform, "folder": str(folder), "steps": [s.kind for s, _ in programs]}
    if topology:
        log.info(f"Asking the {platform.upper()}'s compiler about {topology}.")
        return report | pod.judge(
            [p for step, p in programs if step.kind in ("train", "accumulate")]
        )
    return report
