"""Opens a run's model for a job that does not train it."""

import logging
import math
from pathlib import Path
from typing import Any

from meshformer import process
from meshformer.backends import cluster_spec
from meshformer.backends.accelerators import visible_gpus, xla_platform
from meshformer.config.files import local_path
from meshformer.config.mesh import join_pairs, parse_mesh_shape
from meshformer.config.options import assignments
from meshformer.data import DataSpec
from meshformer.interop.loading import open_source
from meshformer.interop.source import WeightSource
from meshformer.runs import usr_dir
from meshformer.runs.flags import Overrides, as_text, stored_programs
from meshformer.training.trainer import Trainer

log = logging.getLogger(__name__)

_EMULATED_DEVICES = 16


def _at_hand(mesh_shape: str) -> str:
    """The mesh, with its first axes cut down until one process has the devices for it."""
    if cluster_spec().size > 1 or (platform := xla_platform()) == "tpu":
        return mesh_shape
    most = len(visible_gpus()) if platform else max(_EMULATED_DEVICES, process.cores())
    axes = parse_mesh_shape(mesh_shape)
    if math.prod(axes.values()) <= most:
        return mesh_shape
    for axis, size in axes.items():
        others = math.prod(axes.values()) // size
        axes[axis] = max(n for n in range(1, max(1, most // others) + 1) if size % n == 0)
    log.info(f'The mesh "{mesh_shape}" is too large here, so "{join_pairs(axes.items())}" is used.')
    return join_pairs(axes.items())


def open_run(
    output_dir: str | Path,
    hparams: Overrides,
    data: DataSpec,
    checkpoint_step: int | None,
    t2t_usr_dir: str | Path | None,
    precompiled: bool = False,
    decode_hparams: str = "",
    **values: Any,
) -> tuple[Trainer, WeightSource]:
    """A trainer that awaits its weights, and their source. `values` override hparams too."""
    folder, hparams = local_path(output_dir), as_text(hparams)
    code = usr_dir.load(t2t_usr_dir, folder)
    programs = stored_programs(folder, code, data, hparams=hparams, decode_hparams=decode_hparams)
    source = open_source(folder, checkpoint_step).with_vocabulary_of(data)
    # An evaluator is given the flags of the cluster that trains.
    is_chosen = "mesh_shape" in dict(assignments(hparams)) and not cluster_spec().is_evaluator
    if not (precompiled or is_chosen or "mesh_shape" in values):
        values["mesh_shape"] = _at_hand(source.settings.hparams.copy().parse(hparams).mesh_shape)
    return source.trainer(hparams, None, programs if precompiled else None, **values), source
