"""How a tensor of Hugging Face's lies in one of our weights. Imports and exports share these."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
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
    Our values are theirs plus `offset`.
    """

    theirs: str
    ours: str
    axes: Axes
    part: int | slice | None = None
    rows: int | None = None
    offset: float = 0.0

    def _held(self, shape: tuple[int, ...]) -> range:
        if isinstance(self.part, int):
            return range(self.part, self.part + 1)
        return range(shape[0])[self.part or slice(self.rows)]

    def _arranged(self, part: np.ndarray) -> np.ndarray:
        return part.transpose([axis for group in self.axes for axis in group])

    def their_shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        part = ours[1:] if isinstance(self.part, int) else (len(self._held(ours)), *ours[1:])
        sizes = (part[axis] for group in self.axes for axis in group)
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
        held, first = self._held(shape), region[0]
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
        self._arranged(values)[...] = read(tuple(box)).reshape(unmerged)[tuple(wanted)]
        if self.offset:
            values += self.offset

    def take(self, shape: tuple[int, ...], read: Callable[[Region], np.ndarray]) -> np.ndarray:
        """Their tensor in float32, from no more of our weight of `shape` than it holds."""
        held = self._held(shape)
        values = read((slice(held.start, held.stop), *(slice(0, size) for size in shape[1:])))
        values = values.astype(np.float32, copy=False)
        part = values[0] if isinstance(self.part, int) else values
        tensor = self._arranged(part).reshape(self.their_shape(shape))
        return tensor - self.offset if self.offset else tensor


def by_weight(mappings: Iterable[WeightMapping]) -> dict[str, list[WeightMapping]]:
    """The mappings of each weight, under its full name."""
    groups: dict[str, list[WeightMapping]] = {}
    for mapping in mappings:
        groups.setdefault(f"transformer/{mapping.ours}", []).append(mapping)
    return groups


def attention_mappings(
    theirs: Mapping[str, str], ours: str, is_grouped: bool = False, biased: str = ""
) -> Iterator[WeightMapping]:
    """`theirs` has the name of the linear layer for each of q, k, v and o."""
    for stacked in ["qo", "kv"] if is_grouped else ["qkvo"]:
        for index, part in enumerate(stacked):
            axes = MODEL_BY_HEADS if part == "o" else HEADS_BY_MODEL
            yield WeightMapping(f"{theirs[part]}.weight", f"{ours}/{stacked}", axes, index)
    for stacked in (["q", "kv"] if is_grouped else ["qkv"]) if biased else []:
        for index, part in enumerate(stacked):
            yield WeightMapping(f"{theirs[part]}.bias", f"{ours}/{stacked}_bias", ((0, 1),), index)
    if "o" in biased:
        yield WeightMapping(f"{theirs['o']}.bias", f"{ours}/o_bias", VECTOR)


def dense_mappings(theirs: str, ours: str, axes: Axes = TRANSPOSED) -> Iterator[WeightMapping]:
    yield WeightMapping(f"{theirs}.weight", f"{ours}/kernel", axes)
    yield WeightMapping(f"{theirs}.bias", f"{ours}/bias", VECTOR)
