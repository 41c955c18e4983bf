"""The hparams that say what a model computes from its weights."""

import re

from meshformer.config.hparams import HParams

ARCHITECTURE = [
    name
    for name in HParams().names()
    if re.fullmatch(
        r"""transformer_type | (en|de)coder_.* | d_(model|ff|kv) | num_(memory_)?heads | shared_.*
        | scale_.* | activation | norm.* | qk_norm | (use|attention)_bias | position_.*
        | max_position_embeddings | type_vocab_size | rope_.* | query_pre_attn_scalar
        | (relative|local)_attention_.* | extra_logit | vocab_divisor | moe_.*
        | compression_factor | masked_word_head | class_labels | classifier_pooler
        | lora_fused_qkv""",
        name,
        re.VERBOSE,
    )
]
ADAPTERS = ["lora_rank", "lora_alpha", "lora_targets"]
