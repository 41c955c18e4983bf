"""Describes the custom call that attention leaves in a program, for a fused kernel to replace.

The call's operands are those of the kernel, followed by the results of our own attention. A back
end without a suitable kernel returns those results. Otherwise they are unused, and XLA removes the
code that computes them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

# The suffixes of the features that `count_segments` reads.
SEGMENT_FEATURES = ("_segmentation", "inputs_mask")
# cuDNN takes the segments of packed rows by their offsets, with this many slots for each row.
SLOTS = 8
# If cuDNN would need more bytes of scratch memory than this for the gradients of packed rows, it
# computes them in pieces.
_MOST_SCRATCH = 2**31


class Block(NamedTuple):
    """One attention call: a device's queries, and the keys that the device holds at one time.

    The queries are [rows, heads, length, d_kv], and query i is at the position of key i + `lag`.
    `may_be_hidden` means that the keys come from another device, and may all be masked.

    With `segments`, a query sees only the keys of its own segment. `shared` means that the keys
    have the same segments as the queries, and `counted` that `count_segments` has counted them.
    `unfit` names a feature of this call that no kernel supports, if there is one.
    """

    kernel: str
    dtype: str
    rows: int
    heads: int
    memory_heads: int
    length: int
    memory_length: int
    d_kv: int
    causal: bool = False
    window: int | None = None
    lag: int = 0
    may_be_hidden: bool = False
    segments: bool = False
    shared: bool = False
    counted: bool = False
    unfit: str | None = None

    @property
    def most_slots(self) -> int:
        """The most slots in a row of one call to cuDNN. Long and short segments get separate calls.

        If the keys have segments of their own, either the queries or the keys can make a segment
        long, which doubles the number.
        """
        return SLOTS if self.shared else 2 * SLOTS

    def cudnn_scratch(self, slots: int = 1) -> int:
        """Estimates the bytes that cuDNN needs for the gradients, with `slots` in each row.

        Every slot gets buffers of a whole row's length, full or not: the queries' gradient and two
        numbers for each query in float32 and, with grouped heads, each head's gradients of k and v.
        """
        size = 4 * self.length * (self.d_kv + 2)
        if self.memory_heads < self.heads:
            size += 2 * 2 * self.memory_length * self.d_kv
        return self.rows * slots * self.heads * size

    def piece(self) -> "Block":
        """Returns the largest part of the block whose gradients fit in cuDNN's scratch memory.

        This is for packed rows. If the whole block does not fit, each row of the piece is one
        memory head of one of the block's rows.
        """
        slots = self.most_slots
        if self.cudnn_scratch(slots) <= _MOST_SCRATCH:
            return self
        one = self._replace(rows=1, heads=self.heads // self.memory_heads, memory_heads=1)
        count, most = self.rows * self.memory_heads, _MOST_SCRATCH // one.cudnn_scratch(slots)
        return one._replace(rows=max((n for n in range(1, most + 1) if count % n == 0), default=1))


def count_segments(batch: Mapping[str, np.ndarray]) -> int | None:
    """Returns the largest number of segments in any row of a batch, counting padding as one.

    The result is None unless every row's segments are numbered in rising order, with the padding at
    the end.
    """
    sides = [batch[n] for n in ("inputs_segmentation", "targets_segmentation") if n in batch]
    if "inputs_mask" in batch:
        sides.append(batch["inputs_mask"] * batch.get("inputs_segmentation", 1))
    # Subtracting 1 as unsigned integers turns the padding's 0 into the largest number.
    if any((np.diff((ids - 1).astype(np.uint32).astype(np.int64)) < 0).any() for ids in sides):
        return None
    most = max((int(ids.max()) for ids in sides), default=1)
    has_padding = any(not ids.all() for ids in sides)
    return most + 1 if has_padding else most
