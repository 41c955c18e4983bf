"""Settings and records that belong to the graph being built, which layers and operations share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from meshformer.compat import mtf, tf
from meshformer.errors import InexactError
from meshformer.ops.blocks import Blocks


class OpenLoop(Protocol):
    """The interface that a layer sees of the loop in whose body it is being built."""

    blocks: Blocks

    def constant(self, values: Sequence[int]) -> mtf.Tensor:
        """Returns a uint32 scalar that is `values[i]` in block i."""


@dataclass
class GraphState:
    """The state of one graph. The compiler sets the settings before it builds the model."""

    # The smallest number of equal blocks that run as a loop.
    loops_from: float = math.inf
    # For each row of the batch, 1 if it is real and 0 if it only pads the batch.
    row_mask: tf.Tensor | None = None
    # The number of pipeline stages of each stack, and of groups of layers that each stage runs.
    stages: int = 1
    rounds: int = 1
    # Whether the weight with a given name is frozen.
    is_frozen: Callable[[str], bool] = lambda name: False
    # The type in which the devices store the matrix with a given name.
    held_dtype: Callable[[str], tf.DType] = lambda name: tf.float32
    # Whether the frozen matrices of the blocks are stored in 4 bits instead.
    quantizes: bool = False
    # Whether the graph is for exact mode.
    exact: bool = False
    # In exact mode, the fixed-point form of each tensor that a stack's layers share.
    words: dict[mtf.Tensor, mtf.Tensor] = field(default_factory=dict)
    # Whether the graph is part of decoding. An encoder's layers have no cache that would tell them.
    is_decoding: bool = False
    # Whether values that depend only on the weights are computed once for many decoded tokens.
    reuses_weights: bool = False
    # Whether the graph is a decoding step that may use `ops.cpu_kernels`.
    has_cpu_kernels: bool = False
    # In a decoding step, [batch..., step] with 1 where there is a token and 0 elsewhere.
    live_tokens: mtf.Tensor | None = None
    # The segment ids that come straight from the batch, so that `program.attention.count_segments`
    # has counted them on the host.
    counted_segments: list[mtf.Tensor] = field(default_factory=list)
    # The operations that were built inside `recompute.recomputable`.
    recomputable: set[mtf.Operation] = field(default_factory=set)
    # The loop whose body is being built.
    loop: OpenLoop | None = None


def graph_state(graph: mtf.Graph) -> GraphState:
    """Returns the state of `graph`, which is created at the first call."""
    return vars(graph).setdefault("meshformer_state", GraphState())


def refuse_in_exact_mode(graph: mtf.Graph, name: str, action: str) -> None:
    """Raises `InexactError` if the graph is for exact mode, which the layer `name` cannot support.

    `action` is the reason, and completes the words "since it ...".
    """
    if graph_state(graph).exact:
        raise InexactError(name, action, "Use another layer, or set exact=false.")
