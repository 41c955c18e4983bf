"""The source of every random draw in one pass over a batch."""

import collections
import copy
import re
from collections.abc import Callable, Sequence

from meshformer.compat import mtf, tf1
from meshformer.errors import MeshformerError
from meshformer.ops.graph import graph_state
from meshformer.ops.random import Salt
from meshformer.program.hashing import salt


class Noise:
    """The seeds of a pass's random draws, such as its dropout masks.

    Both tensors are [batch...] and change with each step. `row_seeds` differ from row to row, and
    `step_seeds` are the same in all rows.
    """

    def __init__(self, row_seeds: mtf.Tensor, step_seeds: mtf.Tensor) -> None:
        self.row_seeds = row_seeds
        self.step_seeds = step_seeds
        self._draws: collections.Counter[str] = collections.Counter()

    def mapped(self, part: Callable[[mtf.Tensor], mtf.Tensor]) -> "Noise":
        """Returns the seeds of the rows that `part` selects. The count of draws stays shared."""
        noise = copy.copy(self)
        noise.row_seeds, noise.step_seeds = part(self.row_seeds), part(self.step_seeds)
        return noise

    def seeds(self, shared: set[str]) -> mtf.Tensor:
        """Returns the seeds for a mask that is broadcast along the dimensions `shared`."""
        return self.step_seeds if "batch" in shared else self.row_seeds

    def salt(self) -> Salt:
        """Returns a hash of the next draw's variable scope and its number in that scope."""
        scope = tf1.get_variable_scope().name
        self._draws[scope] += 1
        name, loop = f"{scope}#{self._draws[scope]}", graph_state(self.row_seeds.graph).loop
        return loop.constant([*map(salt, loop.blocks.names(name))]) if loop else salt(name)


def shared_dims(dropout: str, broadcast_dims: str, names: Sequence[str]) -> set[str]:
    """Returns the dimensions along which the mask of the hparam `dropout` is broadcast.

    `broadcast_dims` lists them, by name or by their index in `names`.
    """
    by_number = {str(i - back): name for i, name in enumerate(names) for back in (0, len(names))}
    shared = {by_number.get(item, item) for item in re.findall(r"[^;,\s]+", broadcast_dims)}
    if unknown := shared - set(names):
        raise MeshformerError(
            f"{dropout}_broadcast_dims names {', '.join(sorted(unknown))}, but the dimensions "
            f"there are {', '.join(names)} (0 to {len(names) - 1})."
        )
    return shared
