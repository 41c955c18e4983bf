"""Tensor2Tensor's sets for `mtf_unitransformer` and `mtf_bitransformer`, with its values.

Where one of them sets a value that its model never read, ours does what the set's name says.
"""

from typing import Any

from meshformer.config.hparams import HParams

from .family import built_in_set, register_family

Values = dict[str, Any]

ENCODER_BLOCK = ["self_att", "drd"]
DECODER_BLOCK = ["self_att", "enc_att", "drd"]
LOCAL_BLOCK = ["local_self_att", "enc_att", "drd"]


def _base() -> HParams:
    return HParams().update(
        batch_size=4,
        d_model=1024,
        label_smoothing=0.0,
        z_loss=1e-4,
        layer_prepostprocess_dropout=0.0,
        attention_dropout=0.0,
        relu_dropout=0.0,
        shared_embedding_and_softmax_weights=False,
        learning_rate_schedule="rsqrt_decay*linear_decay",
        moe_num_experts=32,
        moe_hidden_size=32768,
    )


@built_in_set
def mtf_unitransformer_base() -> HParams:
    return _base().update(transformer_type="decoder", layers=ENCODER_BLOCK * 6, max_length=1024)


@built_in_set
def mtf_bitransformer_base() -> HParams:
    return _base().update(
        encoder_layers=ENCODER_BLOCK * 6, decoder_layers=DECODER_BLOCK * 6, sampling_temp=0.0
    )


def _dense_lm(size: int, **values: Any) -> Values:
    """Each size doubles the heads and the hidden width."""
    return {
        "batch_size": 128,
        "learning_rate_decay_steps": 65536,
        "d_ff": 8192 << size,
        "d_kv": 256,
        "num_heads": 8 << size,
        "mesh_shape": "batch:32" if size < 2 else "model:4;batch:8",
        **values,
    }


def _dense_tr(size: int, **values: Any) -> Values:
    return {
        "batch_size": 128,
        "learning_rate_decay_steps": 51400,
        "label_smoothing": 0.1,
        "layer_prepostprocess_dropout": 0.1,
        "attention_dropout": 0.1,
        "relu_dropout": 0.1,
        "d_ff": 4096 << size,
        "num_heads": 8 << size,
        "mesh_shape": "batch:32" if size < 2 else "model:4;batch:8",
        **values,
    }


def _local_tr(**values: Any) -> Values:
    return _dense_tr(0, decoder_layers=LOCAL_BLOCK * 6, local_attention_radius=32) | values


def _heads(memory_heads: int, heads: int) -> Values:
    return {"decoder_num_memory_heads": memory_heads, "decoder_num_heads": heads}


_TINY: Values = {"batch_size": 2, "d_model": 128, "d_ff": 512, "num_heads": 4, "mesh_shape": ""}
_ALL_LAYERS = ["self_att", "local_self_att", "moe_1d", "moe_2d", "drd"]
_ALL_TINY = _TINY | {"moe_num_experts": 4, "moe_expert_x": 4, "moe_hidden_size": 512}
_LOCAL_PAIR = ["local_self_att"] * 2
_LM_V1: Values = {
    "batch_size": 128,
    "outer_batch_size": 4,
    "learning_rate_decay_steps": 65536,
    "mesh_shape": "b0:4;b1:8",
    "layout": "outer_batch:b0;inner_batch:b1,expert_x:b1,expert_y:b0",
    "layers": ([*_LOCAL_PAIR, "drd", *ENCODER_BLOCK, *_LOCAL_PAIR, "moe_2d"] * 4)[:-1],
}
_SHARED: Values = {"shared_embedding_and_softmax_weights": True}
_ENDE = _SHARED | {"learning_rate_decay_steps": 20000, "layer_prepostprocess_dropout": 0.2}

register_family(
    "",
    mtf_unitransformer_base,
    {
        "mtf_unitransformer_tiny": _TINY | {"layers": ENCODER_BLOCK * 2},
        "mtf_unitransformer_all_layers_tiny": _ALL_TINY | {"layers": _ALL_LAYERS},
        "mtr_lm_dense": _dense_lm(0),
        **{f"mtr_lm_dense_{size}": _dense_lm(size) for size in range(4)},
        "mtr_lm_dense_0_h1_16": _dense_lm(0, num_heads=16, num_memory_heads=1),
        "mtr_lm_v1": _LM_V1,
        "mtr_lm_v1_h1_8": _LM_V1 | {"num_memory_heads": 1},
    },
)
register_family(
    "mtf_bitransformer_",
    mtf_bitransformer_base,
    {
        "tiny": _TINY | {"encoder_layers": ENCODER_BLOCK * 2, "decoder_layers": DECODER_BLOCK * 2},
        "all_layers_tiny": {
            **_ALL_TINY,
            "encoder_layers": _ALL_LAYERS,
            "decoder_layers": [*_ALL_LAYERS[:2], "enc_att", *_ALL_LAYERS[2:]],
        },
    },
)
register_family(
    "mtr_tr_",
    mtf_bitransformer_base,
    {
        **{f"dense_{size}": _dense_tr(size) for size in range(4)},
        "dense_3_88": _dense_tr(3, mesh_shape="model:8;batch:16"),
        "dense_3_fast": _dense_tr(3, local_attention_radius=32, **_heads(8, 128)),
        "dense_0_h4": _dense_tr(0, decoder_num_heads=4),
        "dense_0_h16": _dense_tr(0, decoder_num_heads=16),
        "dense_0_h1_1": _dense_tr(0, decoder_num_heads=1),
        "dense_0_h1_8": _dense_tr(0, **_heads(1, 8)),
        "dense_0_h1_16": _dense_tr(0, **_heads(1, 16)),
        "dense_0_h2_16": _dense_tr(0, **_heads(2, 16)),
        "dense_0_extra_logit": _dense_tr(0, extra_logit=True),
        "dense_0_shared_kv": _dense_tr(0, decoder_shared_kv=True),
        "dense_local_0": _local_tr(),
        "dense_local_0_w8": _local_tr(local_attention_radius=8),
        "dense_local_0_h1_16": _local_tr(**_heads(1, 16)),
        "dense_local_0_h1_16_shared": _local_tr(**_heads(1, 16), **_SHARED),
        "dense_local_0_h1_16_shared_kv": _local_tr(**_heads(1, 16), decoder_shared_kv=True),
        "dense_local_0_h1_8_kv256": _local_tr(**_heads(1, 8), d_kv=256),
        "enfr_v0": _local_tr(**_heads(1, 16)),
        "ende_v0": _local_tr(**_heads(1, 16), **_ENDE),
        "ende_deep": _local_tr(
            **_heads(1, 8),
            **_ENDE,
            d_ff=2048,
            encoder_num_heads=4,
            encoder_layers=ENCODER_BLOCK * 12,
            decoder_layers=LOCAL_BLOCK * 12,
        ),
    },
)
