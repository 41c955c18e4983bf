"""The shapes to which batches are padded. The mesh can split each, and each is compiled once."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from meshformer.config.groups import (
    AttentionConfig,
    BatchConfig,
    ExpertsConfig,
    GemmaConfig,
    MeshConfig,
    PositionsConfig,
    TaskConfig,
    TransformerConfig,
)
from meshformer.config.groups.gemma import GEMMA_LAYERS, GLOBAL_MEMORY_HEADS
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM, MICROBATCH_DIM, MeshSpec
from meshformer.errors import MeshformerError

# Rows are padded to max_length, or to a half or a quarter of it and so on, down to this many
# tokens. Longer rows are padded to twice max_length and so on, up to the model's context.
SHORTEST_LENGTH = 32
BATCH_DIMS = ("batch", "outer_batch", "inner_batch")
EXPERT_LAYERS = {"moe", "moe_1d", "hmoe", "moe_2d"}


def mesh_spec(hparams: HParams) -> MeshSpec:
    """Parses the mesh and the layout, and adds the rules that the given ones imply.

    Memory heads are split like the heads, or replicated if there are too few of them. A pipeline's
    stages divide the microbatches among them for the work before and after the pipeline, such as
    the loss.
    """
    config, stacks = hparams[MeshConfig], map(hparams.for_stack, ["encoder", "decoder"])
    spec = MeshSpec.parse(config.mesh_shape, config.layout, config.storage_layout)
    counts = [stack[AttentionConfig].num_memory_heads for stack in stacks]
    counts.append(hparams[TaskConfig].teacher_hparams.get("num_memory_heads", 0))
    if "heads" in spec.layout and not any(count % spec.parts("heads") for count in counts):
        spec.layout.setdefault("memory_heads", spec.layout["heads"])
    count = hparams[GemmaConfig].gemma_global_memory_heads
    is_grouped = 0 < count < hparams[AttentionConfig].num_heads
    if is_grouped and "heads" in spec.layout and count % spec.parts("heads") == 0:
        spec.layout.setdefault(GLOBAL_MEMORY_HEADS, spec.layout["heads"])
    stages_have_own_axis = list(spec.layout.values()).count(spec.layout.get(LAYERS_DIM, "")) == 1
    if stages_have_own_axis and config.num_microbatches % spec.parts(LAYERS_DIM) == 0:
        spec.layout.setdefault(MICROBATCH_DIM, spec.layout[LAYERS_DIM])
    return spec


def _length_multiple(hparams: HParams) -> int:
    """Returns the number that each device's part of the padded length must be a multiple of."""
    model = hparams[TransformerConfig]
    layers = {*model.encoder_layers, *model.decoder_layers}
    has_experts = layers & EXPERT_LAYERS
    if hparams[GemmaConfig].gemma_experts:
        has_experts |= layers.intersection(GEMMA_LAYERS)
    if has_experts and hparams[ExpertsConfig].moe_padding_takes_capacity:
        return hparams[BatchConfig].max_length
    return hparams[AttentionConfig].compression_factor if "compressed_att" in layers else 1


class BatchShapes:
    """The `lengths` to which a model's batches are padded, and the multiple of their rows.

    With `fixed`, as for stored programs, every batch is padded to `max_length`.
    """

    def __init__(self, hparams: HParams, fixed: bool = False) -> None:
        self.fixed = fixed
        self.mesh = mesh = mesh_spec(hparams)
        batch, microbatches = hparams[BatchConfig], hparams[MeshConfig].num_microbatches
        if batch.batch_size % microbatches:
            raise MeshformerError(
                f"num_microbatches ({microbatches}) does not divide batch_size "
                f"({batch.batch_size}). Change one of them."
            )
        outer = batch.outer_batch_size
        self.row_multiple = outer * mesh.parts("inner_batch") if outer else mesh.parts("batch")
        multiple = mesh.parts("length") * _length_multiple(hparams)
        self.lengths = [batch.max_length]
        # In exact mode a product's grid depends on the padded length, so that length must not
        # depend on the mesh.
        is_exact = hparams[MeshConfig].exact
        least = math.inf if fixed or is_exact else max(SHORTEST_LENGTH, 2 * multiple)
        while (half := multiple * math.ceil(self.lengths[0] / 2 / multiple)) >= least:
            self.lengths.insert(0, half)
        self.max_length = batch.max_length
        context = 0 if fixed else hparams.context_length() // multiple * multiple
        while self.lengths[-1] < context:
            self.lengths.append(min(2 * self.lengths[-1], context))
        if is_exact and len(self.lengths) > 1 and context != hparams.context_length():
            # The last length is the context rounded down for this mesh, so it would differ between
            # meshes.
            self.lengths.pop()
        # LongRoPE rotates long texts differently, so short ones need a cache length of their own.
        self.longest_short_text = short = hparams[PositionsConfig].longest_short_text
        if short and short < self.lengths[-1] and short % multiple == 0 and not fixed:
            self.lengths = sorted({*self.lengths, short})

    @property
    def limit(self) -> str:
        """The longest length as a phrase for a message, such as "max_length is 256"."""
        name = "max_length" if self.lengths[-1] == self.max_length else "the model's context"
        return f"{name} is {self.lengths[-1]}"

    def padded_length(self, tokens: int) -> int:
        return next(length for length in self.lengths if length >= tokens)

    def is_short(self, tokens: int) -> bool:
        """Whether the model has LongRoPE, and rotates a text of this many tokens as a short one."""
        return tokens <= (self.longest_short_text or 0)

    def cache_length(self, read: int, wanted: int, may_move: bool) -> int:
        """Returns the length of the cache for a text of `read` tokens that may grow to `wanted`.

        With LongRoPE, a short text gets a short cache. If it outgrows that, it moves to a longer
        cache and is read again. Without `may_move`, a text that could outgrow it is refused.
        """
        length, short = self.padded_length(wanted), self.longest_short_text or 0
        if not self.is_short(read) or self.is_short(length):
            return length
        problem = (
            f"rope_scaling of the type longrope rotates texts of up to {short:,} tokens "
            "differently from longer ones"
        )
        if short not in self.lengths:
            raise MeshformerError(
                f"{problem}, and there is no cache of that length. "
                + (
                    f"Compile with max_length={short}, or decode without --precompiled."
                    if self.fixed
                    else "Decode with a layout that does not split the length."
                )
            )
        if wanted > short and not may_move:
            raise MeshformerError(
                f"{problem}, and beams cannot switch between the two as they grow from "
                f"{read:,} tokens to {wanted:,}. Set max_new_tokens to {short + 1 - read:,} or "
                "less, or beam_size=1."
            )
        return short

    def batches(self, lengths: Sequence[int], rows: int) -> Iterator[tuple[list[int], int]]:
        """Groups items of similar length, and yields each batch's indexes and its padded rows.

        A batch has `rows` rows. If its items are longer than `max_length` it has fewer, so that it
        holds no more tokens than a usual batch.
        """
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        padded_lengths = (max(self.padded_length(lengths[n]), self.max_length) for n in order)
        start = 0
        for length, group in itertools.groupby(padded_lengths):
            end, wanted = start + len(list(group)), max(1, rows * self.max_length // length)
            size = self.row_multiple * math.ceil(wanted / self.row_multiple)
            yield from ((order[n : min(n + size, end)], size) for n in range(start, end, size))
            start = end

    def mesh_for(self, rows: int) -> MeshSpec:
        """Returns the mesh for a batch of `rows`, without the batch's rules if it cannot be split.

        Such a batch runs whole on every device.
        """
        if rows % self.row_multiple == 0:
            return self.mesh
        layout = {dim: axis for dim, axis in self.mesh.layout.items() if dim not in BATCH_DIMS}
        return dataclasses.replace(self.mesh, layout=layout)
