"""What is known of the graph that is being built, apart from its operations."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshformer.compat import mtf, tf

if TYPE_CHECKING:
    from meshformer.ops.loop import LayerLoop


@dataclass
class GraphState:
    # Set by the compiler: whether equal blocks may be built as a loop, and which rows are real.
    allows_loops: bool = False
    row_mask: tf.Tensor | None = None
    # Whether this graph is part of decoding, which an encoder's layers get no cache to see.
    is_decoding: bool = False
    # The loop whose body is being built.
    loop: "LayerLoop | None" = None


def graph_state(graph: mtf.Graph) -> GraphState:
    return vars(graph).setdefault("meshformer_state", GraphState())
