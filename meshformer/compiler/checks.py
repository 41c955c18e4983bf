"""Checks that a layout fits a graph, and explains how to change it if it does not."""

import logging

from meshformer.compat import mtf
from meshformer.config.mesh import LAYERS_DIM, MeshSpec
from meshformer.errors import MeshformerError, either, suggestion
from meshformer.ops.base import Dims, Op
from meshformer.ops.loop import Begin, loops_of

log = logging.getLogger(__name__)

# The hparam that sets each standard dimension. A layout may name these dimensions even if the model
# lacks them, because one layout serves many models.
STANDARD_DIMS = {
    "batch": "batch_size",
    "outer_batch": "outer_batch_size",
    "inner_batch": "batch_size / outer_batch_size",
    "length": "max_length",
    "vocab": "vocab_divisor",
    "d_model": "d_model",
    "d_ff": "d_ff",
    "heads": "num_heads",
    "memory_heads": "num_memory_heads",
    "experts": "moe_num_experts",
    "expert_hidden": "moe_hidden_size",
    "expert_x": "moe_expert_x",
    "expert_y": "moe_expert_y",
    LAYERS_DIM: "the number of layers",
}


def _shapes(operations: list[mtf.Operation]) -> list[tuple[mtf.Dimension, ...]]:
    return list(dict.fromkeys(tuple(x.shape) for op in operations for x in op.outputs))


def has_pipeline(graph: mtf.Graph) -> bool:
    return any(isinstance(op, Begin) and op.blocks.stages > 1 for op in graph.operations)


def _check_stages(graph: mtf.Graph, mesh: MeshSpec) -> None:
    """Refuses a layout that splits a pipeline's tensors over the mesh axis of its stages."""
    axis = mesh.layout[LAYERS_DIM]
    inside = _shapes([op for loop in loops_of(graph.operations) for op in loop[:-1]])
    for name in (name for dims in inside for name, _ in dims if mesh.layout.get(name) == axis):
        raise MeshformerError(
            f'layout "{LAYERS_DIM}:{axis};{name}:{axis}" puts different layers on each device '
            f"along {axis}, so that axis cannot also split {name}.\nRemove one of the rules, or "
            "give each its own axis in mesh_shape."
        )


def check_layout(graph: mtf.Graph, mesh: MeshSpec) -> None:
    """Raises an error unless the layout can split every tensor and variable of the graph."""
    if has_pipeline(graph):
        _check_stages(graph, mesh)
    for dims in _shapes(graph.operations):
        _check_shape(dims, mesh)
    for op in graph.operations:
        for dim in sorted(op.unsplittable_dims & mesh.layout.keys()):
            raise MeshformerError(
                f'layout "{dim}:{mesh.layout[dim]}" splits {dim}, which {op.name} needs whole. '
                + (op.why_whole if isinstance(op, Op) else "")
                + "Remove that rule."
            )
    for variable in (v for v in graph.all_variables if v.trainable):
        stored = mesh.partition(variable.shape.dims, stored=True)
        for dim, axis in zip(variable.shape.dims, stored.axes, strict=True):
            if axis:
                _check_division("storage_layout", dim, variable.shape.dims, axis, mesh.axes[axis])


def _check_shape(dims: tuple[mtf.Dimension, ...], mesh: MeshSpec) -> None:
    taken: dict[str, str] = {}
    for dim in dims:
        if axis := mesh.layout.get(dim.name):
            if axis in taken:
                tensor = ", ".join(dim.name for dim in dims)
                raise MeshformerError(
                    f'layout "{taken[axis]}:{axis};{dim.name}:{axis}" splits two dimensions of '
                    f"one tensor [{tensor}] over mesh axis {axis}.\nRemove one of the rules, or "
                    "give each its own axis in mesh_shape."
                )
            taken[axis] = dim.name
            _check_division("layout", dim, dims, axis, mesh.axes[axis])


def _check_division(hparam: str, dim: mtf.Dimension, dims: Dims, axis: str, devices: int) -> None:
    """Raises an error unless `devices` divides `dim`, which is one of a tensor's `dims`."""
    if dim.size % devices == 0:
        return
    below = dim.size - dim.size % devices
    sizes = either([size for size in (below, below + devices) if size])
    if dim.name == "vocab":
        sizes = f"a multiple of {devices}"
    setting = STANDARD_DIMS.get(dim.name, dim.name)
    if dim.name == "heads" and any(x.name.startswith("delta_") for x in dims):
        setting = "delta_net_key_heads"
    divisors = [n for n in range(1, min(dim.size, 4 * devices) + 1) if dim.size % n == 0]
    nearest = sorted(sorted(divisors[1:] or divisors, key=lambda n: abs(n - devices))[:3])
    raise MeshformerError(
        f'{hparam} "{dim.name}:{axis}" splits {dim.name} ({dim.size}) over mesh axis {axis} '
        f"({devices}), and {devices} does not divide {dim.size}.\nSet "
        f"{setting} to {sizes}, or give the {axis} axis "
        f"{either(nearest)} {'device' if nearest == [1] else 'devices'}."
    )


def dimension_names(graph: mtf.Graph) -> set[str]:
    names = {dim.name for dims in _shapes(graph.operations) for dim in dims}
    return names | {LAYERS_DIM} if has_pipeline(graph) else names


def check_names(graph: mtf.Graph, mesh: MeshSpec) -> None:
    """Refuses a layout that names a dimension which is neither standard nor in the model.

    Without this check, a misspelt rule would silently replicate the whole model.
    """
    present = dimension_names(graph)
    for dim in mesh.named:
        if dim not in present and dim not in STANDARD_DIMS:
            raise MeshformerError(
                f"the layout names the dimension {dim!r}, which the model does not have. "
                + suggestion(dim, present & STANDARD_DIMS.keys() or present)
            )


def warn_of_idle_axes(graph: mtf.Graph, mesh: MeshSpec) -> None:
    present = dimension_names(graph)
    used = {axis for dim, axis in (*mesh.layout.items(), *mesh.storage.items()) if dim in present}
    for axis, size in mesh.axes.items():
        if size > 1 and axis not in used:
            log.warning(
                f"mesh axis {axis} ({size}) splits nothing, so its devices all do the same work. "
                f"Add a rule such as layout=batch:{axis}."
            )
