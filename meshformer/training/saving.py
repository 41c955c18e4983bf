"""Writes a trainer's state as a checkpoint, on every worker at once."""

import concurrent.futures
import dataclasses
import shutil
from typing import Any

from meshformer import process
from meshformer.backends import cluster_spec
from meshformer.checkpoint import (
    CheckpointStore,
    Slice,
    write_part,
)
from meshformer.config.errors import MeshformerError, RunError
from meshformer.training.engine import Engine


class Saver:
    """Writes behind the training. All workers call each method at the same step."""

    def __init__(self, engine: Engine, store: CheckpointStore, keep: int = 0) -> None:
        self._engine, self._store, self._keep = engine, store, keep
        self._cluster = engine.backend.cluster
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "meshformer-checkpoint")
        self._pending: tuple[int, dict[str, Any], concurrent.futures.Future[None]] | None = None

    def save(self, eval_loss: float | None = None) -> None:
        self.wait()
        engine = self._engine
        variables = engine.variables()
        specs = [x.spec for x in variables.values() if x.exists or x.spec.role.defines_model]
        slices = [
            Slice(spec.name, spec.shape, region, value)
            for spec in specs
            for region, value in variables[spec.name].slices()
        ]
        state = {
            **dataclasses.asdict(engine.state),
            "optimizer": engine.hparams.optimizer,
            "roles": {spec.name: spec.role for spec in specs},
            "eval_loss": eval_loss,
            "data_pass": engine.data_pass,
        }
        folder = self._store.partial_folder(state.pop("step"))
        writing = self._thread.submit(write_part, folder, self._cluster.index, slices)
        self._pending = engine.step, state, writing
        # The next update copies what is still being written, so there must be room for it twice.
        needed = 2 * sum(part.value.nbytes for part in slices) * cluster_spec().local_size
        if needed > process.available_memory():
            concurrent.futures.wait([writing])

    def poll(self) -> None:
        """Commits the checkpoint if every worker has written its part."""
        if self._pending and self._cluster.gather(self._pending[2].done()).all():
            self.wait()

    def wait(self) -> None:
        if not self._pending:
            return
        (step, state, writing), self._pending = self._pending, None
        error = writing.exception()
        failures = list(filter(None, self._cluster.exchange(error and str(error))))
        if not failures and self._cluster.is_chief:
            try:
                self._store.commit(step, state, self._cluster.size)
                self._store.prune(self._keep)
            except MeshformerError as failure:
                failures = [str(failure)]
        if failures := self._cluster.exchange(failures)[0]:
            shutil.rmtree(self._store.partial_folder(step), ignore_errors=True)
            raise RunError(failures[0]) from error
