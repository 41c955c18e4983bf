"""meshformer plan"""

import json
import shlex
from pathlib import Path
from typing import Any

import click

from meshformer.cli.command import Command, say
from meshformer.cli.flags import json_flag
from meshformer.cli.model_flags import described, model_flags
from meshformer.config.errors import MeshformerError
from meshformer.config.files import local_path
from meshformer.config.mesh import AUTO_LAYOUT, MAX_DEVICES, MeshSpec
from meshformer.config.options import assignments
from meshformer.config.registry import MODELS

VOCAB_SIZE = 32768


def _amount(name: str, parameter: str, unit: float, text: str) -> Any:
    def scaled(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
        return value and value * unit

    above_zero = click.FloatRange(0, min_open=True)
    return click.option(name, parameter, type=above_zero, callback=scaled, metavar="X", help=text)


@click.command("plan", cls=Command)
@model_flags(VOCAB_SIZE)
@click.option(
    "--devices",
    type=click.IntRange(1, MAX_DEVICES),
    metavar="N",
    help="Search meshes of N devices, layouts, storage, microbatches and recomputation.",
)
@click.option(
    "--hardware",
    metavar="NAME",
    help="cpu, a100, h100 or tpu_v4. Default: this machine for up to 8 devices, and else a100.",
)
@_amount("--memory_gb", "memory", 1e9, "A device's memory.")
@_amount("--tflops", "flops", 1e12, "A device's peak rate of matrix products.")
@_amount("--link_gb_per_s", "link", 1e9, "A device's link inside its host, one way.")
@_amount("--host_link_gb_per_s", "host_link", 1e9, "A device's link to other hosts, one way.")
@click.option("--devices_per_host", type=click.IntRange(1), metavar="N", help="Devices in a host.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page.")
@json_flag
def command(
    hparams_set: str,
    hparams: str,
    model: str,
    vocab_size: int | None,
    devices: int | None,
    hardware: str | None,
    html: Path | None,
    as_json: bool,
    **rates: float | None,
) -> None:
    """Estimate a layout's memory and time, or search for the best. Allocates nothing."""
    settings = described(hparams_set, hparams, vocab_size, VOCAB_SIZE)
    count = devices or MeshSpec.parse(settings.mesh_shape, "").size
    if html and not local_path(html).parent.is_dir():
        raise MeshformerError(f"--html names the folder {html.parent}, which does not exist.")

    from meshformer import planning
    from meshformer.planning import page, terminal

    model_class = MODELS.get(model)
    device = planning.profile(hardware, count).overridden(**rates)
    searches = bool(devices) or settings.layout == AUTO_LAYOUT
    if devices:
        plans = planning.rank_meshes(settings, model_class, device, devices)
    elif searches:
        plans = planning.rank_layouts(settings, model_class, device)
    else:
        plans = [planning.make_plan(settings, model_class, device)]
    kept = [f"{n}={value}" for n, value in assignments(hparams) if n not in planning.Choice._fields]
    pasted = ",".join([*kept, str(plans[0].choice)])

    if html:
        try:
            html.write_text(page.page(f"Plan of {hparams_set}", plans), encoding="utf-8")
        except OSError as error:
            raise MeshformerError(f"cannot write {html}: {error.strerror}.") from None
    if as_json:
        ranked = {"ranked": [plan.document() for plan in plans]} if searches else {}
        say(json.dumps(plans[0].document() | {"hparams": pasted} | ranked))
        return
    terminal.show(plans, searches)
    if searches and not plans[0].missing:
        say(f"\n--hparams={shlex.quote(pasted)}")
