"""What a run asks of the planner before it starts."""

import logging
import math

from meshformer.compiler import Compiler
from meshformer.compiler.step_graph import StepGraph
from meshformer.config.groups import BatchConfig, MeshConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import MeshSpec
from meshformer.errors import MeshformerError
from meshformer.io.units import in_bytes, in_seconds
from meshformer.models.base import MtfModel
from meshformer.planning.costs import Choice, make_plan, training_step
from meshformer.planning.hardware import Hardware, at_hand, profile
from meshformer.planning.machine import memory_at_hand
from meshformer.planning.search import rank_layouts
from meshformer.planning.terms import StepTerms
from meshformer.program import Target

log = logging.getLogger(__name__)

# No step is taken to hold more than this many times all its tensors at once.
_SCRATCH = 4


def _remedy(devices: int) -> str:
    return (
        f"`meshformer plan --devices={devices}` also tries other meshes, storage_layout, "
        "num_microbatches and recompute_grads."
    )


def choose_layout(
    hparams: HParams, model_class: type[MtfModel], hardware: str | None = None
) -> str:
    """The fastest layout that fits on `mesh_shape`: on `hardware`, or what is at hand."""
    devices = MeshSpec.parse(hparams[MeshConfig].mesh_shape, "").size
    if devices == 1:
        log.info("layout=auto splits nothing, since the mesh has one device.")
        return ""
    device = profile(hardware, devices) if hardware else at_hand(devices)
    best = rank_layouts(hparams, model_class, device)[0]
    if best.missing:
        raise MeshformerError(
            f'no layout fits on the mesh "{hparams[MeshConfig].mesh_shape}". The smallest is '
            f'"{best.choice.layout}". {best.shortfall()}\n{_remedy(devices)}'
        )
    log.info(
        f'layout=auto chose "{best.choice.layout}": an estimated {in_seconds(best.seconds)} a '
        f"step and {in_bytes(best.memory.peak)} a device."
    )
    return best.choice.layout


def cannot_fit(
    hparams: HParams, model_class: type[MtfModel], hardware: Hardware, devices: int
) -> bool:
    """Whether the weights and the optimizer's state alone exceed the memory of all `devices`."""
    step = training_step(Compiler(Choice("", "").applied(hparams), model_class, Target("xla")))
    return sum(spec.slice_bytes for spec in step.variables.values()) > devices * hardware.memory


def tensor_bytes(step: StepGraph) -> float:
    """What one device would hold if it kept every tensor of a step."""
    terms = StepTerms(step)
    return sum(
        math.prod(step.mesh.partition(x.shape.dims).slice_shape) * x.dtype.size * terms.blocks(op)
        for op in step.graph.operations
        for x in op.outputs
    )


def warn_if_too_large(compiler: Compiler) -> None:
    """Warns if a step may exceed the free memory. One that plainly fits is not traced for this."""
    devices, step = compiler.mesh.size, compiler.check()
    memory = memory_at_hand(devices)
    if step is None or _SCRATCH * tensor_bytes(step) <= memory:
        return
    hardware = at_hand(devices, quietly=True).overridden(memory=memory)
    # The empty rows that fill a batch up for the mesh take memory too.
    hparams = compiler.hparams.copy()
    multiple = compiler.shapes.row_multiple * hparams[MeshConfig].num_microbatches
    hparams[BatchConfig].batch_size += -hparams[BatchConfig].batch_size % multiple
    plan = make_plan(hparams, compiler.model_class, hardware)
    if plan.missing:
        log.warning(f"this run may not fit in memory. {plan.shortfall()}\n{_remedy(devices)}")
