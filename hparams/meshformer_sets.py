"""Our own sets."""

from typing import Any

from meshformer.config.hparams import HParams

from .family import register_family


def _modern() -> HParams:
    """Llama's blocks under AdamW, on one device until `mesh_shape` names `batch` or `model`.

    The rate stays flat until shortly before the end, so a run of any length gets most of it.
    """
    return HParams().update(
        mesh_shape="",
        activation="swiglu",
        position_encoding="rotary",
        scale_attention=True,
        scale_shared_logits=False,
        activation_dtype="float32",
        master_dtype="float32",
        optimizer="AdamW",
        optimizer_adam_beta1=0.9,
        optimizer_adam_beta2=0.98,
        optimizer_adam_epsilon=1e-8,
        weight_decay=0.1,
        clip_grad_norm=1.0,
        learning_rate_schedule="constant*linear_warmup*linear_decay",
    )


def _size(d_model: int, d_ff: int, heads: int, rate: float, steps: int) -> dict[str, Any]:
    return {
        "d_model": d_model,
        "d_ff": d_ff,
        "num_heads": heads,
        "d_kv": d_model // heads,
        "initializer_range": round(0.5 * d_model**-0.5, 3),
        "learning_rate_constant": rate,
        "train_steps": steps,
        "learning_rate_warmup_steps": steps // 50,
        "learning_rate_decay_steps": steps // 10,
    }


def _language_model(blocks: int, batch_size: int, max_length: int) -> dict[str, Any]:
    return {
        "transformer_type": "decoder",
        "decoder_layers": ["att", "drd"] * blocks,
        "batch_size": batch_size,
        "max_length": max_length,
        "layer_prepostprocess_dropout": 0.0,
        "attention_dropout": 0.0,
        "relu_dropout": 0.0,
        "label_smoothing": 0.0,
        "sampling_method": "random",
        "sampling_temp": 0.8,
    }


def _translation(blocks: int, batch_size: int, max_length: int) -> dict[str, Any]:
    return {
        "encoder_layers": ["att", "drd"] * blocks,
        "decoder_layers": ["att", "enc_att", "drd"] * blocks,
        "batch_size": batch_size,
        "max_length": max_length,
        "layer_prepostprocess_dropout_broadcast_dims": "",
        "attention_dropout": 0.0,
        "relu_dropout": 0.0,
    }


def _llama(blocks: int, batch_size: int, max_length: int, **mesh: Any) -> dict[str, Any]:
    """Llama 3's shapes. Weights and optimizer state are stored split over the batch's axis."""
    return {
        **_language_model(blocks, batch_size, max_length),
        **_HALF_PRECISION,
        "num_memory_heads": 8,
        "rope_theta": 500000.0,
        "norm_epsilon": 1e-5,
        "optimizer_adam_beta2": 0.95,
        "shared_embedding_and_softmax_weights": False,
        "storage_layout": "d_model:batch",
        **mesh,
    }


_TINY = _size(128, 384, 4, rate=3e-3, steps=2000)
_HALF_PRECISION = {"activation_dtype": "bfloat16"}

register_family(
    "meshformer_",
    _modern,
    {
        # A byte-level model that learns visibly in two minutes on two cores.
        "demo": {
            **_language_model(4, 16, 128),
            **_size(128, 384, 4, rate=3e-3, steps=600),
            "mesh_shape": "all:2",
            "layout": "batch:all",
            "learning_rate_warmup_steps": 50,
            "learning_rate_decay_steps": 400,
            "sampling_temp": 0.7,
        },
        "lm_tiny": _language_model(4, 16, 128) | _TINY,
        "lm_small": _language_model(6, 32, 256) | _size(384, 1024, 6, rate=1.5e-3, steps=5000),
        "lm_base": {
            **_language_model(12, 256, 1024),
            **_size(768, 2048, 12, rate=6e-4, steps=20000),
            **_HALF_PRECISION,
            "num_memory_heads": 4,
        },
        # For 8, 64 and 512 GPUs of 80 GB.
        "llama_1b": {
            **_llama(16, 128, 4096, mesh_shape="batch:8", num_microbatches=4),
            **_size(2048, 8192, 32, rate=4e-4, steps=50000),
            "shared_embedding_and_softmax_weights": True,
        },
        "llama_8b": {
            **_llama(32, 128, 8192, mesh_shape="batch:64", num_microbatches=2),
            **_size(4096, 14336, 32, rate=3e-4, steps=100000),
        },
        "llama_70b": {
            **_llama(80, 512, 8192, mesh_shape="batch:512", recompute_grads=True),
            **_size(8192, 28672, 64, rate=1.5e-4, steps=350000),
        },
        "translate_tiny": _translation(2, 32, 64) | _TINY | {"learning_rate_constant": 2e-3},
        "translate_base": {
            **_translation(6, 128, 256),
            **_size(512, 1408, 8, rate=7e-4, steps=100000),
            **_HALF_PRECISION,
        },
        "moe_tiny": {
            **_language_model(4, 16, 128),
            **_TINY,
            "decoder_layers": ["att", "drd", "att", "moe"] * 2,
            "layout": f"{HParams().layout};experts:batch;expert_hidden:model",
            "moe_num_experts": 8,
            "moe_hidden_size": 192,
            "moe_second_policy_train": "all",
            "moe_second_policy_eval": "all",
            "moe_capacity_factor_train": 2.5,
            # Room for every token, so that evaluation scores what decoding computes.
            "moe_capacity_factor_eval": 8.0,
        },
    },
)
