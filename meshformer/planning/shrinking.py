"""Scales a large model down to one that runs anywhere, and is split in the same way."""

import collections
import math
from collections.abc import Callable

from meshformer.compiler import Compiler
from meshformer.compiler.checks import STANDARD_DIMS
from meshformer.config.groups import (
    AttentionConfig,
    BatchConfig,
    ExpertsConfig,
    GemmaConfig,
    LatentAttentionConfig,
    MeshConfig,
    PositionsConfig,
    TransformerConfig,
)
from meshformer.config.groups.delta_net import DeltaNetConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import AUTO_LAYOUT, LAYERS_DIM, MeshSpec, join_pairs, parse_mesh_shape
from meshformer.config.options import Origin
from meshformer.config.registry import LAYERS
from meshformer.layers.stack import equal_groups
from meshformer.models.base import MtfModel
from meshformer.planning.costs import training_step
from meshformer.planning.hardware import profile
from meshformer.planning.search import rank_layouts
from meshformer.program.shapes import mesh_spec

# Each device is a thread here, and they all take turns on a few cores.
MOST_DEVICES = 64
# The least sizes, which grow to what the mesh divides.
_SIZES = {
    **{"d_model": 24, "d_ff": 40, "length": 32},
    **{"experts": 4, "expert_x": 2, "expert_y": 2, "expert_hidden": 28},
}
_HEADS, _D_KV, _LATENT, _ROWS, _VOCAB_SIZE, _LAYERS_OF_A_TYPE = 4, 8, 12, 6, 61, 2


def _fewer_devices(mesh_shape: str) -> str:
    """The largest axes shrink to divisors of themselves, so a legal layout stays legal."""
    axes = parse_mesh_shape(mesh_shape)
    while math.prod(axes.values()) > MOST_DEVICES:
        axis = max(axes, key=axes.__getitem__)
        axes[axis] //= next(n for n in range(2, axes[axis] + 1) if axes[axis] % n == 0)
    return join_pairs(axes.items())


def _fewer_layers(layers: list[str], groups: int) -> list[str]:
    """A pipeline keeps one block for each of its `groups`."""
    if groups > 1 and layers:
        blocks = equal_groups([LAYERS.get(name) for name in layers])[-1]
        return layers[: len(layers) // blocks] * groups
    seen: collections.Counter[str] = collections.Counter()
    kept = []
    for layer in layers:
        seen[layer] += 1
        if seen[layer] <= _LAYERS_OF_A_TYPE:
            kept.append(layer)
    return kept


def _smaller(size: int, least: int, multiple: int) -> int:
    return min(size, multiple * math.ceil(least / multiple))


def _fewer_heads(small: HParams, parts: int) -> None:
    """Grouped heads stay grouped, and memory heads that were split stay so."""
    prefixes = ("", "encoder_", "decoder_")
    groups = 1
    for name in (*(f"{x}num_memory_heads" for x in prefixes), "gemma_global_memory_heads"):
        count = small.built_in_values()[name]
        if count and count % parts == 0:
            count = _smaller(count, 2, parts)
            small.assign(Origin.DERIVED, **{name: count})
        groups = math.lcm(groups, count or 1)
    for name in (f"{prefix}num_heads" for prefix in prefixes):
        least, multiple = max(_HEADS, 2 * groups), math.lcm(groups, parts)
        small.assign(
            Origin.DERIVED, **{name: _smaller(small.built_in_values()[name], least, multiple)}
        )


def _smaller_delta_net(config: DeltaNetConfig, parts: int) -> None:
    """Grouped heads stay grouped, and a row stays several chunks long."""
    group = min(2, config.delta_net_value_heads // config.delta_net_key_heads)
    config.delta_net_key_heads = _smaller(config.delta_net_key_heads, 2, parts)
    config.delta_net_value_heads = max(1, group) * config.delta_net_key_heads
    for name in ("delta_net_key_size", "delta_net_value_size", "delta_net_chunk_size"):
        config.update(**{name: min(config[name], _D_KV)})


def _narrower_head(width: int, least: int, positions: PositionsConfig) -> int:
    """LongRoPE lists a factor for each pair of entries, and a rotated part must be whole pairs."""
    if positions.longest_short_text:
        return width
    rotated = {size: int(size * positions.partial_rotary_factor) for size in range(least, width)}
    return next((size for size, part in rotated.items() if part and part % 2 == 0), width)


def _smaller_latents(small: HParams, parts: Callable[[str], int]) -> None:
    config = small[LatentAttentionConfig]
    config.latent_q_rank = _smaller(config.latent_q_rank, _LATENT, parts("q_latent"))
    config.latent_kv_rank = _smaller(config.latent_kv_rank, _LATENT, parts("kv_latent"))
    config.latent_value_dim = _smaller(config.latent_value_dim, _D_KV, parts("d_value"))
    if not small[PositionsConfig].longest_short_text:
        config.latent_rope_dim = min(config.latent_rope_dim, _D_KV // 2)


def _smaller_gemma(
    config: GemmaConfig, positions: PositionsConfig, parts: Callable[[str], int]
) -> None:
    """Global heads stay wider than the others. The blocks' embeddings follow the vocabulary."""
    config.gemma_global_d_kv = _narrower_head(config.gemma_global_d_kv, 2 * _D_KV, positions)
    width = _smaller(config.gemma_embedding_size, _LATENT, parts("d_block_embedding"))
    config.gemma_embedding_size, config.gemma_embedding_rows = width, 0


def _simpler_routing(experts: ExpertsConfig, hidden_parts: int) -> None:
    """For the experts that are left: a token still has a choice, of groups too."""
    count, hidden = experts.moe_num_experts, _SIZES["expert_hidden"]
    experts.moe_shared_hidden_size = _smaller(experts.moe_shared_hidden_size, hidden, hidden_parts)
    experts.moe_top_k = min(experts.moe_top_k, max(2, count // 2))
    if experts.moe_expert_groups > 1:
        experts.moe_expert_groups, experts.moe_top_groups = 1 if count % 2 else 2, 1


def shrunk(hparams: HParams, model_class: type[MtfModel]) -> HParams:
    """Sizes that the hparams do not name, in a user's own model or layers, stay as they are."""
    small = hparams.copy()
    config, batch = small[MeshConfig], small[BatchConfig]
    attention, experts = small[AttentionConfig], small[ExpertsConfig]
    if config.layout == AUTO_LAYOUT:
        hardware = profile(None, MeshSpec.parse(config.mesh_shape, "").size)
        config.layout = rank_layouts(small, model_class, hardware)[0].choice.layout
    # Shrinking must not mend a layout that the real run would refuse.
    training_step(Compiler(small, model_class))
    config.mesh_shape = _fewer_devices(config.mesh_shape)
    mesh = mesh_spec(small)

    def parts(dim: str) -> int:
        return mesh.axes.get((mesh.storage | mesh.layout).get(dim, ""), 1)

    for dim, least in _SIZES.items():
        name, multiple = STANDARD_DIMS[dim], parts(dim)
        if dim == "length":
            multiple *= attention.compression_factor
        small.assign(
            Origin.DERIVED, **{name: _smaller(small.built_in_values()[name], least, multiple)}
        )
    experts.moe_group_size = min(experts.moe_group_size, batch.max_length)
    _simpler_routing(experts, parts("expert_hidden"))
    _fewer_heads(small, parts("heads"))
    if "delta_net" in (*small.stack_layers("encoder"), *small.stack_layers("decoder")):
        _smaller_delta_net(small[DeltaNetConfig], parts("heads"))
    attention.d_kv = _narrower_head(attention.d_kv, _D_KV, small[PositionsConfig])
    _smaller_gemma(small[GemmaConfig], small[PositionsConfig], parts)
    _smaller_latents(small, parts)
    attention.local_attention_window_size = min(
        attention.local_attention_window_size, max(1, batch.max_length // 4)
    )
    stages = mesh.parts(LAYERS_DIM)
    groups = stages * config.pipeline_rounds if stages > 1 else 1
    for stack in ("encoder", "decoder"):
        layers = _fewer_layers(small.stack_layers(stack), groups)
        small.assign(Origin.DERIVED, **{f"{stack}_layers": layers, f"{stack}_replicate_factor": 1})

    if batch.outer_batch_size:
        batch.outer_batch_size = _smaller(batch.outer_batch_size, 2, parts("outer_batch"))
    rows = batch.outer_batch_size * parts("inner_batch") or parts("batch")
    config.num_microbatches = min(config.num_microbatches, max(2, stages))
    batch.batch_size = rows * config.num_microbatches * math.ceil(_ROWS / rows)

    small[TransformerConfig].vocab_divisor = math.lcm(8, parts("vocab"))
    if problem := small.problem_hparams:
        special = max(problem.start_id, *problem.stop_ids, problem.pad_id or 0)
        least = max(_VOCAB_SIZE, special + 1)
        problem.vocab_size = {side: min(size, least) for side, size in problem.vocab_size.items()}
    # The sizes of layers that the model lacks have shrunk too, and no user asked for that.
    return small.attributed_to(Origin.DERIVED)
