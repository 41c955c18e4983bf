"""QLoRA's 4-bit NormalFloat weights: their values, and how a device holds its slice of them.

The values are those of bitsandbytes without double quantization. A matrix is flattened as
[outputs, inputs] and cut into blocks of 64. Each block has a float32 scale, which is its largest
magnitude, and each value becomes the code of the nearest of 16 levels times that scale.

Blocks belong to the whole matrix, so they do not depend on the mesh. A block that straddles two
devices has its scale on both.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from meshformer.checkpoint.snapshot import Snapshot
from meshformer.config.mesh import Region

BLOCK = 64
# The levels that the QLoRA paper (Dettmers et al., 2023) lists. They are quantiles of the normal
# distribution, scaled to lie from -1 to 1.
LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
# Codes and scales are packed into int32 words, since not every mesh can gather bytes.
WORD = np.dtype(np.int32)
CODE_BITS, PHASE_BITS = 4, 8
# Each value takes its code, and its share of its block's float32 scale.
BYTES_PER_VALUE = CODE_BITS / 8 + 4 / BLOCK

_BORDERS = (LEVELS[:-1] + LEVELS[1:]) / 2
# The two levels that each byte of codes stands for.
_PAIRS = np.stack([np.tile(LEVELS, 16), np.repeat(LEVELS, 16)], -1)
# The number of values quantized at a time, which is small enough for the CPU's cache.
_CHUNK = 2**16

Read = Callable[[Region], np.ndarray]


class Matrices(NamedTuple):
    """Says which axes of a weight are its matrices' inputs and outputs.

    Any other axes stack several matrices. `transposed` lists the entries of the first axis in which
    inputs and outputs are swapped.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    transposed: tuple[int, ...] = ()


def _sizes(region: Region) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in region)


def _within(region: Region, outer: Region) -> Region:
    pairs = zip(region, outer, strict=True)
    return tuple(slice(span.start - base.start, span.stop - base.start) for span, base in pairs)


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / (8 * WORD.itemsize))


def _as_words(data: np.ndarray) -> np.ndarray:
    return np.pad(data.ravel(), (0, -data.size % WORD.itemsize)).view(WORD)


def _block_scales(matrix: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(matrix, order="C").ravel()
    return np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.size, BLOCK))


def _codes(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Returns the 4-bit codes of an array of [groups, values], with one scale for each group."""
    # bitsandbytes multiplies by the reciprocal too. Dividing would give a few values another code.
    factors = 1 / np.maximum(scales, np.float32(1e-38)).reshape(-1, 1)
    codes, stride = np.zeros(groups.shape, np.uint8), _CHUNK // groups.shape[1]
    for start in range(0, len(groups), stride):
        rows = np.s_[start : start + stride]
        scaled = groups[rows] * factors[rows]
        for border in _BORDERS:
            codes[rows] += (scaled > border).view(np.uint8)
    return codes


@dataclass(frozen=True)
class Packing:
    """The packed form of a slice of `sizes`, cut from a stack of matrices of `shape`.

    `order` lists the `stacked` axes, then the outputs, then the inputs. In that order the slice
    consists of *runs* of values that follow each other in the whole matrix. Its words hold:

    1. The codes, in the order of the weight's own axes, so that using them takes no transpose.
    2. For each run, the scales of the blocks that it touches.
    3. For each run its *phase*, which is how far into a block it begins, unless no run needs one.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    order: tuple[int, ...]
    stacked: int

    def _run_length(self, sizes: tuple[int, ...]) -> int:
        length = 1
        for axis in reversed(self.order[self.stacked :]):
            length *= sizes[axis]
            if sizes[axis] < self.shape[axis]:
                break
        return length

    @property
    def run_length(self) -> int:
        """The length of each run. All slices have one size, so runs begin at multiples of it."""
        return self._run_length(self.sizes)

    @property
    def runs(self) -> int:
        return math.prod(self.sizes) // self.run_length

    @property
    def group(self) -> int:
        """The size of the groups of a run's values that share a scale, whatever the run's phase."""
        return math.gcd(self.run_length, BLOCK)

    @property
    def has_phases(self) -> bool:
        """Whether the phases are stored. If not, a run's n-th group has the run's n-th scale."""
        return self.group not in (BLOCK, self.run_length)

    @property
    def blocks(self) -> int:
        """The most blocks that a run can touch."""
        return math.ceil((BLOCK - self.group + self.run_length) / BLOCK)

    @property
    def sections(self) -> list[int]:
        """How many words the codes, the scales and the phases take."""
        phases = _words(self.runs, PHASE_BITS) if self.has_phases else 0
        return [_words(math.prod(self.sizes), CODE_BITS), self.runs * self.blocks, phases]

    def _whole_blocks(self, region: Region) -> Region:
        """Widens a region until it cuts through no block."""
        wide = list(region)
        for axis in reversed(self.order[self.stacked :]):
            if self._run_length(_sizes(tuple(wide))) % BLOCK:
                wide[axis] = slice(0, self.shape[axis])
        return tuple(wide)

    def _group_scales(self, scales: np.ndarray, phases: np.ndarray) -> np.ndarray:
        """Turns the scales of [runs, blocks] into the scale of each group, [runs, groups]."""
        places = phases[:, None] + np.arange(0, self.run_length, self.group)
        return np.take_along_axis(scales, places // BLOCK, 1)

    def pack(self, region: Region, read: Read) -> np.ndarray:
        """Quantizes a region of the values that `read` gives, a matrix at a time."""
        wide, inner = self._whole_blocks(region), self.order[self.stacked :]
        values = read(wide).transpose(self.order)
        own = tuple(_within(region, wide)[axis] for axis in inner)
        # Where each run of one matrix begins, among the values that were read of that matrix.
        firsts = np.unravel_index(
            np.arange(0, math.prod(_sizes(own)), self.run_length), _sizes(own)
        )
        firsts = tuple(index + span.start for index, span in zip(firsts, own, strict=True))
        block, phases = np.divmod(np.ravel_multi_index(firsts, values.shape[self.stacked :]), BLOCK)

        codes, scales = np.empty(self.sizes, np.uint8), []
        for index in np.ndindex(values.shape[: self.stacked]):
            matrix = np.ascontiguousarray(values[index], np.float32)
            touched = block[:, None] + np.arange(self.blocks)
            scales.append(_block_scales(matrix).take(touched, mode="clip"))
            groups = matrix[own].reshape(-1, self.group)
            found = _codes(groups, self._group_scales(scales[-1], phases))
            codes.transpose(self.order)[index] = found.reshape(_sizes(own))

        flat = np.pad(codes.ravel(), (0, codes.size % 2))
        words = [_as_words(flat[::2] | flat[1::2] << CODE_BITS), np.ravel(scales).view(WORD)]
        if self.has_phases:
            words.append(_as_words(np.tile(phases.astype(np.uint8), len(scales))))
        return np.concatenate(words)

    def unpack(self, words: np.ndarray) -> np.ndarray:
        """Dequantizes the slice to float32. `ops.quantized` does the same on a device."""
        codes, scales, phases = np.split(words, np.cumsum(self.sections)[:-1])
        scales = scales.view(np.float32).reshape(self.runs, self.blocks)
        if self.has_phases:
            scales = self._group_scales(scales, phases.view(np.uint8)[: self.runs])
        scales = scales.repeat(self.group).reshape([self.sizes[axis] for axis in self.order])
        values = _PAIRS[codes.view(np.uint8)].ravel()[: scales.size].reshape(self.sizes)
        values *= scales.transpose(np.argsort(self.order))
        return values


@dataclass(frozen=True)
class Nf4:
    """The packed form of a slice of `sizes`, cut from a weight of `shape`: one vector of words."""

    matrices: Matrices
    shape: tuple[int, ...]
    sizes: tuple[int, ...]

    def parts(self) -> Iterator[tuple[slice, Packing]]:
        """Divides the slice's first axis into parts whose matrices are all transposed, or none."""
        inputs, outputs, transposed = self.matrices
        stack = tuple(axis for axis in range(len(self.shape)) if axis not in inputs + outputs)
        start = 0
        for is_transposed, entries in itertools.groupby(
            range(self.sizes[0]), transposed.__contains__
        ):
            count = len(list(entries))
            order = stack + (inputs + outputs if is_transposed else outputs + inputs)
            packing = Packing(self.shape, (count, *self.sizes[1:]), order, len(stack))
            yield slice(start, start + count), packing
            start += count

    @property
    def lengths(self) -> list[int]:
        """How many words each of the `parts` takes."""
        return [sum(packing.sections) for _, packing in self.parts()]

    def pack(self, region: Region, read: Read) -> np.ndarray:
        """Quantizes a region to words. It also reads the rest of any block that it cuts."""
        first, words = region[0].start, []
        for entries, packing in self.parts():
            part = slice(first + entries.start, first + entries.stop), *region[1:]
            words.append(packing.pack(part, read))
        return np.concatenate(words)

    def unpack(self, words: np.ndarray) -> np.ndarray:
        pairs = zip(self.parts(), np.split(words, np.cumsum(self.lengths)[:-1]), strict=True)
        parts = [packing.unpack(own) for (_, packing), own in pairs]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]


def as_quantized(snapshot: Snapshot, weights: Mapping[str, Matrices]) -> Snapshot:
    """Returns a snapshot in which these `weights` read as if quantized and dequantized again."""

    def read(name: str, region: Region) -> np.ndarray:
        if not (matrices := weights.get(name)):
            return snapshot.read(name, region)
        shape, inner = snapshot.shapes[name], matrices.inputs + matrices.outputs
        wide = tuple(slice(0, shape[i]) if i in inner else span for i, span in enumerate(region))
        transposed = tuple(entry - wide[0].start for entry in matrices.transposed)
        held = Nf4(matrices._replace(transposed=transposed), shape, _sizes(wide))
        words = held.pack(wide, functools.partial(snapshot.read, name))
        return held.unpack(words)[_within(region, wide)]

    return replace(snapshot, read=read)
