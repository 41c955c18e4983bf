"""Low-rank adapters (LoRA)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.config.fine_tuning import TOKEN_ROWS
from meshformer.config.groups import LoraConfig
from meshformer.errors import MeshformerError
from meshformer.layers.weights import normal_weight, weight
from meshformer.ops.base import Dims
from meshformer.ops.variables import mark_matrix
from meshformer.program.initializers import Constant


def with_token_rows(table: mtf.Tensor, name: str, size: int, config: LoraConfig) -> mtf.Tensor:
    """Adds a trained row to the frozen embedding `table` for each id in `lora_tokens`.

    `name` is the table's name, and `size` is the size of the vocabulary.
    """
    ids = config.lora_tokens
    if not (config.lora_rank and ids):
        return table
    if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < size:
        raise MeshformerError(
            f"lora_tokens must be different ids from 0 to {size - 1}, and is {ids}."
        )
    (vocab, d_model), tokens = table.shape.dims, mtf.Dimension("lora_tokens", len(ids))
    rows = weight(table.mesh, name + TOKEN_ROWS, [tokens, d_model], Constant(0.0))
    places = mtf.import_tf_tensor(table.mesh, tf.one_hot(ids, vocab.size), [tokens, vocab])
    return table + ops.contract(places, rows, [vocab, d_model])


@dataclass(frozen=True)
class Adapter:
    """The LoRA adapter of the projection `name`. It calls `dropout(x, rate)` on its input."""

    name: str
    config: LoraConfig
    dropout: Callable[[mtf.Tensor, float], mtf.Tensor]

    @property
    def scale(self) -> float:
        return self.config.lora_alpha / self.config.lora_rank

    def matrices(
        self, mesh: mtf.Mesh, reduced: Dims, new: Dims, stack: Dims = ()
    ) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Creates the float32 weights A, [*stack, rank, *reduced], and B, [*stack, *new, rank]."""
        rank = mtf.Dimension("lora_rank", self.config.lora_rank)
        # This is the standard deviation of peft's uniform initializer.
        deviation = (3 * math.prod(dim.size for dim in reduced)) ** -0.5
        name = f"{self.config.first_matrix(self.name)}_lora_a"
        a = normal_weight(mesh, name, [*stack, rank, *reduced], deviation, truncated=True)
        b = weight(mesh, f"{self.name}_lora_b", [*stack, *new, rank], Constant(0.0))
        return mark_matrix(a, [rank], reduced), mark_matrix(b, new, [rank])

    def add_to(self, y: mtf.Tensor, x: mtf.Tensor, reduced: Dims) -> mtf.Tensor:
        """Adds the adapter's term to `y`, which is the projection of `x` over `reduced`.

        The adapter is never merged into the frozen matrix, since backpropagation would then compute
        a gradient of that matrix's full size.
        """
        rows = [dim for dim in x.shape if dim not in reduced]
        a, b = self.matrices(x.mesh, reduced, [dim for dim in y.shape if dim not in rows])
        if self.config.lora_dropout:
            x = self.dropout(x, self.config.lora_dropout)
        low = ops.contract(x, ops.cast(a, x.dtype), [*rows, a.shape[0]]) * self.scale
        return y + ops.contract(low, ops.cast(b, x.dtype), y.shape.dims)
