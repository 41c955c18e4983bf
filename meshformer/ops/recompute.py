"""Activation checkpointing: marks operations that the backward pass may run again."""

import contextlib
from collections.abc import Iterator

from meshformer.compat import mtf
from meshformer.ops.graph import graph_state


@contextlib.contextmanager
def recomputable(graph: mtf.Graph, enabled: bool = True) -> Iterator[None]:
    """Marks the operations that are built in this context as recomputable, if `enabled`.

    Their results are then recomputed for the backward pass, instead of being kept in memory.
    """
    start = len(graph.operations)
    yield
    if enabled:
        graph_state(graph).recomputable.update(graph.operations[start:])
