"""Lowers the graphs of several microbatches side by side, so that their pipelines run as one.

An ordinary pipeline has one graph for all microbatches, and sums over them at different points than
gradient accumulation does. Exact mode must give the same bits as gradient accumulation. So in exact
mode each microbatch keeps its own graph, and only the stages' work is interleaved.
"""

import functools
from collections.abc import Mapping, Sequence

from meshformer.compat import mtf, tf
from meshformer.compiler.loops import lower_all
from meshformer.compiler.meshes.base import SlicedMesh
from meshformer.compiler.pipeline import Pipeline
from meshformer.errors import InexactError
from meshformer.ops.variables import roles
from meshformer.program import Role, joint_feed
from meshformer.program.scalars import EARLIER_WEIGHT, IS_FIRST, PREFIX, PROCEED


def features_of_each(features: Mapping[str, tf.Tensor]) -> list[dict[str, tf.Tensor]]:
    """Splits a joint feed into each microbatch's features, each with the step's scalars.

    `joint_outputs` later combines the scalars that microbatches usually pass on to each other.
    """
    first, *others = joint_feed.split(features)
    scalars = {name: x for name, x in first.items() if name.startswith(PREFIX)}
    scalars |= {name: tf.zeros([]) for name in (EARLIER_WEIGHT, IS_FIRST) if others}
    return [first, *(own | scalars for own in others)]


def joint_outputs(parts: Sequence[dict[str, tf.Tensor]]) -> dict[str, tf.Tensor]:
    """Joins the outputs of several microbatches into one dict.

    The last microbatch's scalars get the values that they would have if the microbatches had run
    one after another.
    """
    *earlier, last = parts
    if not earlier:
        return last
    for name, combine in {EARLIER_WEIGHT: tf.add, PROCEED: tf.minimum}.items():
        last = last | {name: functools.reduce(combine, (part[name] for part in parts))}
    return joint_feed.join([*earlier, last])


def lower_together(meshes: Sequence[mtf.Mesh], impl: SlicedMesh) -> list[mtf.Lowering]:
    """Lowers the graphs of `meshes`, which must have the same operations and nested loops."""
    for op in meshes[0].graph.operations if len(meshes) > 1 else ():
        if isinstance(op, mtf.RandomOperation):
            raise InexactError(
                op.name,
                "draws one stream of numbers for all microbatches of a pipeline",
                "Use the model's noise, or remove the layout's rule for layers.",
            )
    has_state = {Role.MODEL_STATE, Role.RECURRENT_STATE} & {*roles(meshes[0].graph).values()}
    if len(meshes) == 1 or has_state:
        # A microbatch must see the state that the one before it has left.
        return [mtf.Lowering(mesh.graph, {mesh: impl}, autostack=False) for mesh in meshes]
    lowerings = [mtf.Lowering(mtf.Graph(), {mesh: impl}, autostack=False) for mesh in meshes]
    for same_ops in zip(*(mesh.graph.operations for mesh in meshes), strict=True):
        runs = list(zip(same_ops, lowerings, strict=True))
        if isinstance(same_ops[0], Pipeline):
            same_ops[0].lower(lowerings[0], runs[1:])
        else:
            for op, lowering in runs:
                lower_all([op], lowering)
    return lowerings
