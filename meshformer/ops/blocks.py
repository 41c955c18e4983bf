"""The equal blocks of layers that one loop runs, and their assignment to pipeline stages."""

import re
from dataclasses import dataclass

from meshformer.compat import mtf
from meshformer.config.mesh import LAYERS_DIM
from meshformer.ops.base import Devices


@dataclass(frozen=True)
class Blocks:
    """The blocks of one loop, each given by the variable scopes of its layers.

    An example of `scopes` is (("att_0", "drd_1"), ("att_2", "drd_3")). In a pipeline, the blocks
    are assigned to the `stages` round-robin, `depth` consecutive blocks at a time.
    """

    scopes: tuple[tuple[str, ...], ...]
    stages: int = 1
    depth: int = 1

    def __len__(self) -> int:
        return len(self.scopes)

    @property
    def held(self) -> int:
        """The number of blocks that each device holds."""
        return len(self) // self.stages

    def place(self, index: int) -> tuple[int, int]:
        """Returns the stage of block `index`, and its position among that stage's blocks."""
        round_, stage = divmod(index // self.depth, self.stages)
        return stage, round_ * self.depth + index % self.depth

    def stage_axis(self, on: Devices) -> int | None:
        """Returns the mesh axis along which the stages lie, or None without a pipeline."""
        return on.axis(mtf.Dimension(LAYERS_DIM, self.stages)) if self.stages > 1 else None

    def names(self, name: str) -> list[str]:
        """Translates a name from the first block into the corresponding name in each block."""
        pattern = "|".join(map(re.escape, self.scopes[0]))
        if not (found := re.search(rf"(?<![^/])({pattern})(?![^/#])", name)):
            return [name] * len(self)
        layer = self.scopes[0].index(found[1])
        return [name[: found.start()] + own[layer] + name[found.end() :] for own in self.scopes]
