"""Sets that repeat a published result on two cores. docs/results.md has the commands."""

from meshformer.config.hparams import HParams, get_hparams

from .family import built_in_set

_TWO_DEVICES = "mesh_shape=all:2,layout=batch:all"
_MUON = {"optimizer": "Muon", "qk_norm": True, "norm_position": "sandwich", "scale_embedding": True}


@built_in_set
def meshformer_shakespeare() -> HParams:
    """nanoGPT's budget for a CPU: 0.8M parameters, and 2,000 steps of 12 x 64 characters."""
    return get_hparams("meshformer_lm_tiny", _TWO_DEVICES).update(
        batch_size=12,
        max_length=64,
        d_ff=344,
        vocab_divisor=4,
        learning_rate_constant=2e-3,
        learning_rate_warmup_steps=100,
        learning_rate_decay_steps=1600,
    )


@built_in_set
def meshformer_shakespeare_muon() -> HParams:
    """The same budget, with Muon and the norms of Gemma 3's blocks."""
    return meshformer_shakespeare().update(**_MUON, learning_rate_constant=4e-3, ema_decay=0.99)


@built_in_set
def meshformer_multi30k() -> HParams:
    """A small translation model, for a vocabulary of `bpe:6000`."""
    return get_hparams("meshformer_translate_tiny", _TWO_DEVICES).update(
        encoder_layers=["att", "drd"] * 4,
        decoder_layers=["att", "enc_att", "drd"] * 3,
        d_ff=256,
        vocab_divisor=16,
        layer_prepostprocess_dropout=0.15,
        train_steps=5000,
        learning_rate_constant=3e-3,
        learning_rate_warmup_steps=300,
        learning_rate_decay_steps=3500,
    )


@built_in_set
def meshformer_multi30k_muon() -> HParams:
    """The same model with Muon and the norms of Gemma 3's blocks, trained for 41 epochs."""
    return meshformer_multi30k().update(
        **_MUON,
        ema_decay=0.999,
        layer_prepostprocess_dropout=0.2,
        weight_decay=0.25,
        train_steps=9500,
        learning_rate_constant=4e-3,
        learning_rate_warmup_steps=200,
        learning_rate_decay_steps=7500,
    )
