"""cuDNN's flash attention, for NVIDIA's GPUs from Ampere on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from meshformer.backends.xla import internals
from meshformer.backends.xla.attention.base import Array, Kernel, Segments, allowed, jnp
from meshformer.backends.xla.runtime import jax
from meshformer.program.attention import Block

# Earlier versions give NaNs only for some inputs, so a trial would not catch them.
OLDEST_VERSION = (9, 18)
# The most entries that a mask may have. Each takes two bytes.
_LARGEST_MASK = 2**30
# The bias of a masked score. More negative numbers would overflow inside cuDNN.
_HIDDEN = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}


def swapped(x: Array) -> Array:
    """Swaps the axes of heads and length, since cuDNN packs only [rows, length, heads, d_kv]."""
    return x.swapaxes(1, 2)


def _mock(block: Block, *arrays: Array, **operands: Any) -> Sequence[Array]:
    """A custom call that needs as much memory as cuDNN's, and can be compiled but not run."""
    slots = operands["q_seqlen"].shape[1] if "q_seqlen" in operands else 1
    if len(arrays) == 3:
        log_sum = (block.rows * slots, block.heads, block.length), "float32"
        results, scratch = [arrays[0], jax.ShapeDtypeStruct(*log_sum)], 0
    else:
        results, scratch = list(arrays[:3]), block.cudnn_scratch(slots)
    call = jax.ffi.ffi_call("mock_cudnn", [*results, jax.ShapeDtypeStruct((scratch,), "uint8")])
    return call(*arrays, *(x for x in operands.values() if isinstance(x, jax.Array)))[:-1]


@dataclass(frozen=True)
class Cudnn(Kernel):
    """cuDNN's attention for rows that hold one segment each.

    cuDNN cannot compile without a GPU's driver, so the kernel `is_mocked` when compiling for a
    topology.
    """

    is_mocked: bool = field(default=False, kw_only=True)

    def __str__(self) -> str:
        return "cuDNN"

    def refusal(self, block: Block) -> str | None:
        if block.dtype not in _HIDDEN:
            return block.dtype
        if block.d_kv % 8 or block.d_kv > 256:
            return f"d_kv={block.d_kv}"
        return self._mask_refusal(block)

    def _mask_refusal(self, block: Block) -> str | None:
        return "this window" if block.window and not block.causal else None

    def _operands(self, block: Block, segments: Segments) -> dict[str, Any]:
        return {"sliding_window_length": block.window}

    def _call(self, block: Block, *arrays: Array, **operands: Any) -> Sequence[Array]:
        if self.is_mocked:
            return _mock(block, *arrays, **operands)
        return internals.cudnn_attention(*arrays, causal=block.causal, **operands)

    def forward(self, block: Block, segments: Segments, *qkv: Array) -> tuple[Array, Array]:
        y, log_sum = self._call(block, *map(swapped, qkv), **self._operands(block, segments))
        return swapped(y), log_sum

    def backward(self, block: Block, segments: Segments, *arrays: Array) -> tuple[Array, ...]:
        (dy, y, log_sum, *qkv), more = arrays, self._operands(block, segments)
        grads = self._call(block, *map(swapped, qkv), log_sum, swapped(y), swapped(dy), **more)
        return tuple(map(swapped, grads))


@dataclass(frozen=True)
class CudnnWithMask(Cudnn):
    """cuDNN's attention for any pattern, with a mask entry for each pair of query and key."""

    def __str__(self) -> str:
        return "cuDNN with a mask"

    def _mask_refusal(self, block: Block) -> str | None:
        if block.length % 2 or block.memory_length % 2:
            return "an odd length"
        # The empty half of the last tile of keys can give NaN gradients where all scores are low.
        if block.memory_length % 128 == 64:
            return "a length that is an odd multiple of 64"
        rows = block.rows if block.segments else 1
        is_large = rows * block.length * block.memory_length > _LARGEST_MASK
        return "a mask for rows this long" if is_large else None

    def _operands(self, block: Block, segments: Segments) -> dict[str, Any]:
        bias = jnp.where(allowed(block, segments), 0, _HIDDEN[block.dtype])
        return {"bias": bias.astype(block.dtype)[:, None]}
