"""Tensor2Tensor's `mtf_transformer_*` sets, with its values."""

from typing import Any

from meshformer.config.hparams import HParams

from .family import built_in_set, register_family


@built_in_set
def mtf_transformer_base() -> HParams:
    return HParams()


@built_in_set
def mtf_transformer_tiny() -> HParams:
    return mtf_transformer_base().update(
        batch_size=8,
        d_model=128,
        d_ff=512,
        encoder_layers=["att", "drd"] * 2,
        decoder_layers=["att", "enc_att", "drd"] * 2,
        activation_dtype="float32",
        mesh_shape="batch:2;model:4",
    )


def _language_model(blocks: int) -> dict[str, Any]:
    return {
        "transformer_type": "decoder",
        "decoder_layers": ["att", "drd"] * blocks,
        "label_smoothing": 0.0,
        "sampling_method": "random",
    }


def _paper(size: int, mesh_shape: str, d_ff: int, **values: Any) -> dict[str, Any]:
    """The Mesh TensorFlow paper's models: each size doubles the heads and the hidden width."""
    return {
        "d_model": 1024,
        "d_ff": int(d_ff * 2.0**size),
        "num_heads": int(8 * 2.0**size),
        "shared_embedding_and_softmax_weights": False,
        "mesh_shape": mesh_shape,
        **values,
    }


def _paper_lm(size: int, mesh_shape: str, **values: Any) -> dict[str, Any]:
    defaults = {"batch_size": 256, "d_kv": 256, "learning_rate_decay_steps": 13600}
    return _paper(size, mesh_shape, 8192, **(_language_model(6) | defaults | values))


def _paper_tr(size: int, mesh_shape: str, **values: Any) -> dict[str, Any]:
    defaults = {"batch_size": 128, "learning_rate_decay_steps": 51400}
    return _paper(size, mesh_shape, 4096, **(defaults | values))


register_family(
    "mtf_transformer_",
    mtf_transformer_tiny,
    {
        "tiny_lm": _language_model(2),
        "tiny_denoising": {
            **_language_model(2),
            "max_length": 1024,
            "decoder_type": "denoising",
            "noising_spec_train": {"type": "random_zipfian", "prob": 0.3},
            "noising_use_eval_during_train": 0.5,
        },
        "tiny_8gpu": {"mesh_shape": "model:8"},
        "single": {"mesh_shape": ""},
        "enc_single": {"mesh_shape": "", "transformer_type": "encoder"},
    },
)
register_family(
    "mtf_transformer_",
    mtf_transformer_base,
    {
        "base_lm": _language_model(6),
        "lm_baseline": _paper_lm(-1, "batch:8", batch_size=128, learning_rate_decay_steps=27200),
        "paper_lm_m1": _paper_lm(-1, "batch:32"),
        "paper_lm_0": _paper_lm(0, "batch:32"),
        "paper_lm_1": _paper_lm(1, "model:4;batch:8"),
        "paper_lm_2": _paper_lm(2, "model:4;batch:8"),
        "paper_lm_3": _paper_lm(3, "model:8;batch:16"),
        "paper_lm_4": _paper_lm(4, "batch:16;model:32"),
        "paper_lm_5": _paper_lm(5, "batch:16;model:32"),
        "paper_tr_m1": _paper_tr(-1, "batch:32"),
        "paper_tr_0": _paper_tr(0, "batch:32"),
        "paper_tr_0_a32": _paper_tr(0, "batch:32", activation_dtype="float32"),
        "paper_tr_0_nf": _paper_tr(0, "batch:32", optimizer_adafactor_factored=False),
        "paper_tr_1": _paper_tr(1, "model:4;batch:8"),
        "paper_tr_2": _paper_tr(2, "model:4;batch:8"),
        "paper_tr_3": _paper_tr(3, "model:8;batch:16"),
        "paper_tr_4": _paper_tr(4, "model:8;batch:16"),
        "paper_tr_0_mesh_8": _paper_tr(0, "batch:8"),
        "paper_tr_0_mesh_8_v2": _paper_tr(0, "batch:8", batch_size=32),
        "paper_tr_0_mesh_128": _paper_tr(0, "batch:128", batch_size=512),
        "paper_tr_0_mesh_512": _paper_tr(0, "batch:512", batch_size=2048),
        "paper_tr_4_mesh_16_8": _paper_tr(4, "batch:8;model:16"),
        "paper_tr_6_mesh_64_8": _paper_tr(6, "model:64;batch:8"),
    },
)
