"""Exact mode trains to the same bytes on every mesh, and to float32's numbers up to rounding."""

import numpy as np
import pytest

from meshformer.backends.xla import options
from meshformer.program import Target
from tests.exact.mixes import (
    EXPERTS,
    OPTIMIZED,
    SIZES,
    batch_for,
    exact_trainer,
    random_mesh,
    random_model,
    trained,
)
from tests.helpers import assert_close, assert_identical, lm, tiny_trainer

slow = pytest.mark.slow
# One mix for each optimizer, of those that compile quickly.
QUICK_SEEDS = 4, 6, 17


@pytest.mark.parametrize(
    "seed", [x if x in QUICK_SEEDS else pytest.param(x, marks=slow) for x in [*range(12), 17]]
)
def test_a_random_mix_has_the_same_hashes_on_a_random_mesh(seed, monkeypatch):
    model = random_model(seed)
    # Even steps have packed rows.
    steps = (0, 2, 4) if seed % 4 else (1, 3, 5)
    if seed % 4 == 2:
        monkeypatch.setattr(options, "_EXACT", options._EXACT | OPTIMIZED)
    assert trained(model, random_mesh(seed, model), steps) == trained(model, None, steps)


GEMMA = {"gemma_embedding_size": 4, "gemma_experts": True, "moe_dropless": True, **EXPERTS}
GEMMA_BLOCKS = ["gemma_local_store", "gemma_local_reuse", "gemma_local_reuse"]
TEAMS = {"moe_expert_x": 2, "moe_expert_y": 3, "moe_hidden_size": 12}
FACTORED = {"optimizer": "Adafactor", "d_model": 128, "d_ff": 192}


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        pytest.param(
            lm("att", "att", num_microbatches=4, batch_size=8, position_encoding="relative"),
            {"mesh_shape": "a:2", "layout": "layers:a"},
            id="microbatches in a pipeline",
            marks=slow,
        ),
        pytest.param(
            lm("moe", "moe", "moe", "moe", num_microbatches=3, moe_scores="sigmoid", **EXPERTS),
            {"mesh_shape": "a:2", "layout": "layers:a", "pipeline_rounds": 2},
            id="rounds of a pipeline",
            marks=slow,
        ),
        pytest.param(
            lm("drd", "drd", ema_decay=0.9, **FACTORED),
            {"mesh_shape": "a:2;b:3", "layout": "batch:a;d_ff:b", "storage_layout": "d_model:a"},
            id="factored moments",
            marks=slow,
        ),
        pytest.param(
            lm(*GEMMA_BLOCKS, position_encoding="rotary", **GEMMA),
            {"mesh_shape": "a:2;b:3", "layout": "batch:a;heads:b", "scan_layers": True},
            id="shared keys",
            marks=slow,
        ),
        pytest.param(
            lm("hmoe", "lstm", **TEAMS),
            {"mesh_shape": "a:2;b:3", "layout": "batch:a;expert_x:a;expert_y:b"},
            id="teams and an LSTM",
            marks=slow,
        ),
        pytest.param(
            lm("att", "drd", lora_rank=2, frozen_dtype="nf4", activation_dtype="float16"),
            {"mesh_shape": "a:2;b:3", "layout": "batch:a;d_ff:b"},
            id="QLoRA in float16",
            marks=slow,
        ),
    ],
)
def test_other_models_have_the_same_hashes(model, mesh):
    model = SIZES | {"batch_size": 6} | model
    assert trained(model, mesh) == trained(model)


def test_the_size_of_a_tile_changes_no_bit(monkeypatch):
    model = SIZES | lm("local_att", batch_size=6, local_attention_window_size=3)
    model |= {"position_encoding": "relative", "masked_word_head": True}
    whole = exact_trainer(model).gradients(batch_for(model, 0))
    tiling = Target("xla").tiling._replace(
        loss_elements=1, loss_rows=40, attention_elements=1, attention_rows=8
    )
    monkeypatch.setattr(Target, "tiling", tiling)
    assert_identical(exact_trainer(model).gradients(batch_for(model, 0)), whole)


@pytest.mark.parametrize("seed", [4, *(pytest.param(x, marks=slow) for x in (0, 1, 2, 3, 5, 16))])
def test_gradients_are_those_of_float32(seed):
    model = random_model(seed) | {"activation_dtype": "float32", "num_microbatches": 1}
    batch = batch_for(model, 0)
    assert_close(exact_trainer(model).gradients(batch), tiny_trainer(**model).gradients(batch))


@pytest.mark.parametrize(
    ("vocab_size", "rows", "length"),
    [
        (150_000, 2, 8),
        pytest.param(4000, 2**12, 8, marks=slow),
        pytest.param(37, 1, 8192, marks=slow),
    ],
)
def test_many_small_probabilities_are_not_rounded_away(vocab_size, rows, length):
    model = lm("att", vocab_size=vocab_size, batch_size=rows, max_length=length, num_heads=1)
    batch = {"targets": np.random.default_rng(0).integers(2, vocab_size, (rows, length))}
    ours, usual = exact_trainer(model).gradients(batch), tiny_trainer(**model).gradients(batch)
    assert_close(ours, usual)


@slow
def test_an_evaluation_is_that_of_float32():
    model = SIZES | lm("drd", batch_size=6)
    split = exact_trainer(model, {"mesh_shape": "a:2;b:3", "layout": "batch:a;vocab:b"})
    batch = batch_for(model, 0)
    logs = [
        x.model.test_step(batch).report()
        for x in (split, exact_trainer(model), tiny_trainer(**model))
    ]
    assert logs[0] == logs[1] == pytest.approx(logs[2], rel=1e-5) and "accuracy" in logs[0]


@pytest.mark.parametrize("optimizer", [pytest.param(x, marks=slow) for x in ("Adafactor", "Muon")])
def test_updates_are_those_of_float32(optimizer):
    model = (
        SIZES | lm("drd", batch_size=6, clip_grad_norm=0.1) | FACTORED | {"optimizer": optimizer}
    )
    trainers = exact_trainer(model), tiny_trainer(**model)
    ours, usual = (x.train_on_batch(batch_for(model, 0)) for x in trainers)
    assert ours["gradient_norm"] == pytest.approx(usual["gradient_norm"], rel=1e-5)
    assert_close(*(x.get_weights() for x in trainers))
