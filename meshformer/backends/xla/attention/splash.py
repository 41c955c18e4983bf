"""Splash attention, Pallas's kernel for TPUs. On other devices it is interpreted, for tests."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from meshformer.backends.xla.attention.base import Array, Kernel, Segments
from meshformer.backends.xla.runtime import jax
from meshformer.program.attention import Block

_SMALLEST_TILE, _LARGEST_TILE = 128, 512


@dataclass(frozen=True)
class Splash(Kernel):
    interpret: bool

    def __str__(self) -> str:
        return "splash"

    def refusal(self, block: Block) -> str | None:
        # A TPU would round float32 operands to bfloat16.
        if block.dtype != "bfloat16" and not self.interpret:
            return block.dtype
        if block.length % _SMALLEST_TILE or block.memory_length % _SMALLEST_TILE:
            return f"a length that is no multiple of {_SMALLEST_TILE}"
        return f"d_kv={block.d_kv}" if block.d_kv % 64 else None

    def _function(self, block: Block, segments: Segments, **options: bool) -> Callable[..., Any]:
        """Returns the kernel for this block, as a function of q, k and v."""
        splash = importlib.import_module("jax.experimental.pallas.ops.tpu.splash_attention")
        shape = block.length, block.memory_length
        mask = splash.CausalMask(shape) if block.causal else splash.FullMask(shape)
        if block.window:
            reach = block.window - 1
            mask = splash.LocalMask(shape, (reach, 0 if block.causal else reach), block.lag)
        queries, keys = (math.gcd(size, _LARGEST_TILE) for size in shape)
        tiles = splash.BlockSizes(queries, keys, keys, queries, keys, keys, queries, keys)
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * block.heads),
            block_sizes=tiles,
            interpret=self.interpret,
            **options,
        )
        ids = splash.SegmentIds(*segments) if block.segments else None
        return lambda q, k, v: jax.vmap(kernel)(q, k, v, ids)

    def forward(self, block: Block, segments: Segments, *qkv: Array) -> tuple[Array, Array]:
        y, (log_sum,) = self._function(block, segments, save_residuals=True)(*qkv)
        return y, log_sum

    def backward(self, block: Block, segments: Segments, *arrays: Array) -> tuple[Array, ...]:
        """Computes the gradients without repeating the forward pass.

        The saved output and log sums replace the residuals of `jax.vjp`, so XLA drops its forward
        pass.
        """
        dy, y, log_sum, *qkv = arrays
        _, pull = jax.vjp(self._function(block, segments), *qkv)

        def kept(residual: Array) -> Array:
            if any(residual is x for x in qkv):
                return residual
            alike = (
                x for x in (y, log_sum) if (x.shape, x.dtype) == (residual.shape, residual.dtype)
            )
            return next(alike, residual)

        return jax.tree.map(kept, pull)(dy)
