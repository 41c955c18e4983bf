"""How a tensor of Hugging Face's lies in one of our weights. Imports and exports share these."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from meshformer.config.mesh import Region

# For each axis of theirs, the axes of ours that it holds, merged.
Axes = tuple[tuple[int, ...], ...]

VECTOR: Axes = ((0,),)
MATRIX: Axes = ((0,), (1,))
TRANSPOSED: Axes = ((1,), (0,))
# From one projection of ours, [heads, d_model, d_kv].
HEADS_BY_MODEL: Axes = ((0, 2), (1,))
MODEL_BY_HEADS: Axes = ((1,), (0, 2))


@dataclass(frozen=True)
class WeightMapping:
    """Their tensor is `part` of our weight's first axis, with its axes arranged as `axes` says.

    `rows` is the length of their table where ours may be longer (padded) or shorter (cut).
    """

    theirs: str
    ours: str
    axes: Axes
    part: int | slice | None = None
    rows: int | None = None

    def _view(self, weight: np.ndarray) -> np.ndarray:
        part = weight[: self.rows] if self.part is None else weight[self.part]
        return part.transpose([axis for group in self.axes for axis in group])

    def their_shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        sizes = iter(self._view(np.broadcast_to(0, ours)).shape)
        shape = [math.prod(next(sizes) for _ in group) for group in self.axes]
        return self.rows or shape[0], *shape[1:]

    def put(
        self,
        values: np.ndarray,
        region: Region,
        shape: tuple[int, ...],
        read: Callable[[Region], np.ndarray],
    ) -> None:
        """Sets its share of `values`, the `region` of our weight of `shape`, from their tensor."""
        if isinstance(self.part, int):
            held = range(self.part, self.part + 1)
        else:
            held = range(shape[0])[self.part or slice(self.rows)]
        first = region[0]
        start, stop = max(held.start, first.start), min(held.stop, first.stop)
        if start >= stop:
            return
        values = values[start - first.start : stop - first.start]
        spans = [slice(start - held.start, stop - held.start), *region[1:]]
        sizes = [len(held), *shape[1:]]
        if isinstance(self.part, int):
            values, spans, sizes = values[0], spans[1:], sizes[1:]

        # Of axes that they have merged, only the first can be read in part.
        box, unmerged, wanted = [], [], []
        for outer, *inner in self.axes:
            width = math.prod(sizes[axis] for axis in inner)
            box.append(slice(spans[outer].start * width, spans[outer].stop * width))
            unmerged += [values.shape[outer], *(sizes[axis] for axis in inner)]
            wanted += [slice(None), *(spans[axis] for axis in inner)]
        order = [axis for group in self.axes for axis in group]
        values.transpose(order)[...] = read(tuple(box)).reshape(unmerged)[tuple(wanted)]

    def take(self, weight: np.ndarray) -> np.ndarray:
        return self._view(weight).reshape(self.their_shape(weight.shape))


def by_weight(mappings: Iterator[WeightMapping]) -> dict[str, list[WeightMapping]]:
    """The mappings of each weight, under its full name."""
    groups: dict[str, list[WeightMapping]] = {}
    for mapping in mappings:
        groups.setdefault(f"transformer/{mapping.ours}", []).append(mapping)
    return groups
