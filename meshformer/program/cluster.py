"""The processes of a run, and the small messages that they exchange between steps."""

import contextlib
from typing import Any

import numpy as np

from meshformer.errors import MeshformerError


class Cluster:
    """A cluster of one process, and the base class for clusters of several.

    All workers must call the same methods in the same order.
    """

    index, size = 0, 1

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def exchange(self, document: Any) -> list[Any]:
        """Sends a JSON document, and returns those of all workers once all have called."""
        return [document]

    def gather(self, *values: int) -> np.ndarray:
        """Returns every worker's integers, as an array of [workers, values]."""
        return np.array(self.exchange([int(value) for value in values]), np.int64)

    def barrier(self) -> None:
        self.gather(0)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Marks a wait for the devices. If all workers wait for too long, their step has hung."""
        return contextlib.nullcontext()

    def leave(self) -> None:
        """Waits for all workers. After that, a worker that exits is not reported as lost."""

    def require_agreement(self, settings: dict[str, Any]) -> None:
        chief, *others = self.exchange(settings)
        for worker, other in enumerate(others, 1):
            differences = [
                f"{name} is {chief.get(name)!r} on worker 0 "
                f"and {other.get(name)!r} on worker {worker}"
                for name in sorted(chief.keys() | other.keys())
                if chief.get(name) != other.get(name)
            ]
            if differences:
                self.leave()
                raise MeshformerError(
                    f"the workers disagree: {'; '.join(differences)}.\n"
                    "Give every worker the same flags and the same data."
                )
