"""meshformer plan"""

import contextlib
import gc
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from meshformer.cli.command import Command, say
from meshformer.cli.flags import Flag, combined, flag, json_flag
from meshformer.cli.model_flags import described, model_flags, with_vocabulary
from meshformer.config.groups import BatchConfig, MeshConfig, PositionsConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import AUTO_LAYOUT, MAX_DEVICES, MeshSpec
from meshformer.config.options import Origin
from meshformer.config.overrides import Overrides, join_overrides, split_overrides
from meshformer.config.registry import MODELS
from meshformer.config.run_config import RunConfig
from meshformer.errors import MeshformerError
from meshformer.io.files import local_path
from meshformer.io.progress import Activity
from meshformer.model.unread import refuse_unread
from meshformer.runs import usr_dir
from meshformer.runs.plan_files import PlanFiles
from meshformer.runs.planned import training_flags, vocabulary_size

log = logging.getLogger(__name__)

VOCAB_SIZE = 32768
# For a Hugging Face model on accelerators, whose config says nothing of how it is trained.
_LONGEST_ROW, _TOKENS_A_DEVICE = 8192, 16384
# The flags that `plan` shares with `train`. It plans with the first, and passes all of them on.
_OF_THE_MODEL = ("hparams_set", "warm_start_from", "model", "t2t_usr_dir")
_OF_TRAIN = ("output_dir", "problem", "train_data", "eval_data", "vocab", "data_dir")
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_MOST_TOKENS = 10**18


def _amount(name: str, parameter: str, unit: float, text: str) -> Flag:
    def scaled(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
        return value and value * unit

    above_zero = click.FloatRange(0, min_open=True)
    return click.option(name, parameter, type=above_zero, callback=scaled, metavar="X", help=text)


def _file(name: str, text: str) -> Flag:
    def on_disk(_: click.Context, __: click.Parameter, path: str | None) -> Path | None:
        return local_path(path) if path else None

    return click.option(name, type=click.Path(dir_okay=False), callback=on_disk, help=text)


def _token_count(text: str) -> int:
    """Reads a count such as 300B, 1.5T, 2e9 or 1,000,000."""
    number = r"(?:[0-9]{1,3}(?:[,_][0-9]{3}){1,6}|[0-9]{1,19})(?:\.[0-9]{1,18})?(?:e\+?[0-9]{1,2})?"
    if match := re.fullmatch(rf"({number}) ?([kmbgt]?)", text.strip().lower()):
        count = Fraction(re.sub("[,_]", "", match[1])) * _MULTIPLES[match[2]]
        if 1 <= count <= _MOST_TOKENS:
            return math.ceil(count)
    raise MeshformerError(
        f"--tokens must be a count from 1 to 1e18, and is {text!r}. Write it as 300B, 1.5T or "
        "2e9. K is a thousand, M a million, B a billion and T a trillion."
    )


def _model(run: RunConfig, overrides: Overrides, vocab_size: int | None) -> tuple[HParams, bool]:
    """The hparams to plan, and whether they say how to train, as a Hugging Face config does not."""
    if bool(run.hparams_set) == bool(run.warm_start_from):
        raise MeshformerError("name the model by one of --hparams_set and --warm_start_from.")
    if run.hparams_set:
        size = vocabulary_size(run) if vocab_size is None else vocab_size
        return described(run.hparams_set, overrides, size, VOCAB_SIZE), True
    from meshformer.interop.describing import hparams_of

    settings, is_ours = hparams_of(str(run.warm_start_from), overrides)
    return with_vocabulary(settings, vocab_size, VOCAB_SIZE), is_ours


def _assumed(hparams: HParams, overrides: Overrides, devices: int) -> dict[str, Any]:
    """The usual precision and batch on accelerators, apart from what the user has set."""
    given, length = split_overrides(overrides), hparams[BatchConfig].max_length
    if "max_length" not in given:
        length = min(_LONGEST_ROW, hparams[PositionsConfig].max_position_embeddings or length)
    rows = devices * max(1, _TOKENS_A_DEVICE // length)
    usual = {"activation_dtype": "bfloat16", "max_length": length, "batch_size": rows}
    return {name: value for name, value in usual.items() if name not in given}


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Shows a search's progress: as a bar on a terminal, and elsewhere as a line for each stage."""
    with Activity("Planning", total=1) as activity:

        def begin_stage(share: float, name: str) -> None:
            activity.name = name
            activity.advance(share - activity.done)
            if not sys.stderr.isatty():
                log.info(f"{name}.")

        yield begin_stage


@click.command("plan", cls=Command)
@model_flags(VOCAB_SIZE, needs_set=False, usr_dir=flag("t2t_usr_dir"))
@click.option(
    "--warm_start_from",
    metavar="SOURCE",
    help="In place of a set: a run, or a Hugging Face model, of which only config.json is read.",
)
@click.option(
    "--devices",
    type=click.IntRange(1, MAX_DEVICES),
    metavar="N",
    help="Search meshes of N devices, layouts, pipelines, storage, microbatches and recomputation.",
)
@click.option(
    "--hardware",
    metavar="NAME",
    help="cpu, a100, h100, h200, b200, l4, tpu_v4, tpu_v5e, tpu_v5p, tpu_v6e, or any name with "
    "--memory_gb and --tflops. Default: this machine for up to 8 devices, and else a100.",
)
@_amount("--memory_gb", "memory", 1e9, "A device's memory.")
@_amount("--tflops", "flops", 1e12, "A device's peak rate of matrix products.")
@_amount("--memory_gb_per_s", "bandwidth", 1e9, "The bandwidth of a device's memory.")
@_amount("--link_gb_per_s", "link", 1e9, "A device's link inside its host, one way.")
@_amount("--host_link_gb_per_s", "host_link", 1e9, "A device's link to other hosts, one way.")
@click.option("--devices_per_host", type=click.IntRange(1), metavar="N", help="Devices in a host.")
@click.option(
    "--tokens",
    callback=lambda _, __, text: None if text is None else _token_count(text),
    metavar="N",
    help="Estimate the days and GPU-hours to train on N tokens, such as 300B, 1.5T or 2e9.",
)
@_file("--html", "Also write a page that draws the plan.")
@_file("--write_config", "Write the plan as a file for `meshformer train --config`.")
@_file("--write_slurm", "Write a Slurm script that trains with the plan.")
@click.option("--overwrite", is_flag=True, help="Replace the files to write, if they exist.")
@combined(*map(flag, _OF_TRAIN))
@json_flag
def command(
    hparams: Overrides,
    vocab_size: int | None,
    devices: int | None,
    hardware: str | None,
    tokens: int | None,
    html: Path | None,
    write_config: Path | None,
    write_slurm: Path | None,
    overwrite: bool,
    as_json: bool,
    **others: Any,
) -> None:
    """Estimate a layout's memory and time, or search for the best. Allocates nothing.

    --output_dir and the flags that name data are passed on to the `train` command that the plan
    ends with, and to the files that it writes. No data is read.
    """
    run = RunConfig.of({name: others.pop(name) for name in (*_OF_THE_MODEL, *_OF_TRAIN)})
    usr_dir.load(run.t2t_usr_dir)
    settings, is_ours = _model(run, hparams, vocab_size)
    count = devices or MeshSpec.parse(settings[MeshConfig].mesh_shape, "").size
    files = PlanFiles(html, write_config, write_slurm, overwrite)
    files.check(run)

    from meshformer import planning
    from meshformer.planning import advice, figures, page, slurm, terminal

    # Graphs are many small objects that live long, which the collector would go over and over.
    gc.set_threshold(100_000)
    model_class = MODELS.get(str(run.model))
    device = planning.profile(hardware, count, **others)
    if write_slurm:
        slurm.check(device, count)
    if write_config or write_slurm:
        # `train` would refuse these hparams, perhaps after hours in a queue.
        refuse_unread(planning.Choice("", "").applied(settings), str(run.model))
    assumed = {} if is_ours or device.platform == "cpu" else _assumed(settings, hparams, count)
    is_unrolled = device.platform == "cpu" and settings[MeshConfig].mesh_impl == "auto"
    if is_unrolled and not is_ours and advice.cannot_fit(settings, model_class, device, count):
        # The answer is the same on any mesh, and only XLA's traces equal blocks just once.
        assumed["mesh_impl"] = "xla"
    if assumed:
        settings.assign(Origin.DERIVED, **assumed)
        log.info(f"Assuming {join_overrides(assumed).replace(',', ', ')}.")
    searches = bool(devices) or settings[MeshConfig].layout == AUTO_LAYOUT
    with _progress_bar() as progress:
        if devices:
            plans = planning.rank_meshes(settings, model_class, device, devices, progress)
        elif searches:
            plans = planning.rank_layouts(settings, model_class, device, progress)
        else:
            plans = [planning.make_plan(settings, model_class, device)]

    best, changed = plans[0], [*split_overrides(hparams), *assumed]
    durations = [planning.Duration.of(plan, tokens) if tokens else None for plan in plans]
    duration = durations[0]
    flags = training_flags(run, settings, changed, best, duration)
    next_step = None if best.missing else files.next_step(flags)
    if files.html:
        title = f"Plan for {run.hparams_set or run.warm_start_from}"
        files.write_page(page.page(title, plans, duration, next_step))
    if as_json:
        documents = [
            plan.document() | ({"estimated_training": time.document()} if time else {})
            for plan, time in zip(plans, durations, strict=True)
        ]
        more = {"hparams": join_overrides(flags["hparams"]), "command": next_step and next_step[1]}
        ranked = {"ranked": documents} if searches else {}
        say(json.dumps(documents[0] | more | {"caveat": figures.CAVEAT} | ranked))
    else:
        terminal.show(plans, searches, duration)
    files.write_run(flags, best, duration)
    if next_step and not as_json:
        say("\n".join(["", *next_step]))
