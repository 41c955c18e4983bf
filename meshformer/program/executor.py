"""Joins the two halves: programs from their source, run on a back end."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshformer.config.mesh import Partition
from meshformer.config.modes import ModeKeys
from meshformer.config.roles import Role
from meshformer.program.backend import Backend, Executable
from meshformer.program.program import (
    CacheShape,
    Program,
    ProgramSource,
    Signature,
    Step,
    rows_of,
    signature_of,
)

Loaded = tuple[Program, Executable]


class Executor:
    """Compiles and loads each step once for each signature."""

    def __init__(self, source: ProgramSource, backend: Backend) -> None:
        self.source, self.backend = source, backend
        self.loaded: dict[tuple[Step, Signature], Loaded] = {}

    def load(self, step: Step, signature: Signature) -> Loaded:
        if (step, signature) not in self.loaded:
            program = self.source.program(step, signature)
            rows = None if step.cache else self.partition_of_rows(rows_of(signature))
            self.loaded[step, signature] = program, self.backend.load(program, rows)
        return self.loaded[step, signature]

    def partition_of_rows(self, count: int) -> Partition:
        dims = self.source.batch_format(ModeKeys.TRAIN).batch_axes(count)
        return self.source.shapes.mesh_for(count).partition(dims)

    def run(self, step: Step, feed: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return self.load(step, signature_of(feed))[1](feed)

    def free(self, cache: CacheShape) -> None:
        """Drops a KV cache, and the steps that work on it."""
        for key in [key for key in self.loaded if key[0].cache == cache]:
            variables = self.loaded.pop(key)[0].variables.values()
            self.backend.forget(spec.name for spec in variables if spec.role == Role.SCRATCH)
