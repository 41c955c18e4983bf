"""Evaluation, and the bad input that a trainer refuses."""

import numpy as np
import pytest

import meshformer as mf
from tests.helpers import (
    IMPLS,
    LM,
    assert_close,
    assert_identical,
    make_batch,
    packed_batch,
    tiny_trainer,
)
from tests.reference import log_softmax


@pytest.fixture(scope="module")
def trainer():
    """Half trained, so that some guesses and some examples are right."""
    trainer = tiny_trainer(learning_rate_constant=0.03)
    for _ in range(12):
        trainer.train_on_batch(packed_batch())
        trainer.train_on_batch(make_batch())
    return trainer


@pytest.mark.parametrize(
    ("layout", "impl"), [("batch:a;vocab:b", IMPLS[0]), ("length:a", IMPLS[1])]
)
@pytest.mark.parametrize("batch", [make_batch(rows=7), packed_batch()], ids=["7 rows", "packed"])
def test_evaluation_counts_each_token_and_example_once(trainer, batch, layout, impl):
    logits, targets = trainer.predict(batch), batch["targets"]
    examples = (
        batch.get("targets_segmentation", targets > 0) * 10 + np.arange(len(targets))[:, None]
    )
    real, right = targets > 0, logits.argmax(-1) == targets
    loss = -np.take_along_axis(log_softmax(logits), targets[..., None], -1)[real].mean()
    expected = {
        "loss": loss,
        "perplexity": np.exp(loss),
        "tokens": real.sum(),
        "accuracy": right[real].mean(),
        "accuracy_per_sequence": np.mean([right[examples == n].all() for n in set(examples[real])]),
    }
    assert 0 < expected["accuracy_per_sequence"] < 1

    split = tiny_trainer("a:2;b:2" if ":b" in layout else "a:2", layout, impl)
    split.set_weights(trainer.get_weights())
    assert_close(split.evaluate(batch), expected)


def test_a_short_row_gives_the_logits_that_it_has_in_a_long_one(trainer):
    batch = make_batch()
    short = {"inputs": batch["inputs"][1:2, :3], "targets": batch["targets"][1:2, :5]}
    assert_close(trainer.predict(short), trainer.predict(batch)[1:2, :5])


@pytest.mark.parametrize(
    ("mesh_shape", "layout", "values", "message"),
    [
        ("all:2", "bach:all", {}, "'bach', which the model does not have. Did you mean batch"),
        ("", "bach:all", {}, "'bach'"),
        ("all:2", "", {"storage_layout": "d_modle:all"}, "Did you mean d_model"),
        (
            "model:4",
            "heads:model",
            {"num_heads": 6},
            r"heads \(6\) over mesh axis model \(4\), and 4 does not divide 6.\n"
            "Set num_heads to 4 or 8, or give the model axis 2, 3 or 6 devices",
        ),
        ("all:3", "batch:all", {}, "Set batch_size to 3 or 6"),
        ("all:3", "vocab:all", {}, "Set vocab_divisor to a multiple of 3"),
        ("all:3", "", {"storage_layout": "d_model:all"}, "storage_layout .* 3 does not divide 16"),
        ("all:2", "batch:all;heads:all", {}, "two dimensions of one tensor"),
        ("all:2", "d_kv:all", {}, "needs whole"),
        ("all:4", "batch:all", {"num_microbatches": 2}, "one of 2 microbatches"),
        ("", "", {"num_microbatches": 3}, r"\(3\) does not divide batch_size \(4\)"),
        ("", "", {"decoder_layers": ["atn"]}, "unknown layer type 'atn'. Did you mean att"),
        ("", "", {"encoder_layers": ["enc_att"]}, "belongs in decoder_layers"),
        ("", "", {"num_memory_heads": 3}, "must divide num_heads"),
        ("", "", {"learning_rate_schedule": "rsqrt_decai"}, "Did you mean rsqrt_decay"),
        ("", "", {"relu_dropout_broadcast_dims": "heads"}, "batch, length, d_ff"),
        ("all:1024", "", {}, "limit for logical CPU devices is 512"),
    ],
)
def test_a_model_that_does_not_fit_its_mesh_is_refused(mesh_shape, layout, values, message):
    with pytest.raises(mf.MeshformerError, match=message):
        tiny_trainer(mesh_shape, layout, **values)


def test_a_rule_for_an_absent_axis_is_legal_and_an_idle_axis_gets_a_warning(caplog):
    tiny_trainer("model:2", "batch:batch;heads:model")
    assert caplog.text == ""
    tiny_trainer("batch:2;model:2", "heads:model")
    assert "mesh axis batch (2) splits nothing" in caplog.text


GOOD = make_batch()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (GOOD | {"targets": np.full((4, 8), 37)}, r"targets\[0, 0\] is 37, outside the vocabulary"),
        (GOOD | {"inputs": -GOOD["inputs"]}, "between 0 and 36"),
        (make_batch(length=9), "rows of 9 tokens, and max_length is 8"),
        (GOOD | {"targets": GOOD["targets"] * 1.0}, "targets must hold integers"),
        (GOOD | {"inputs": GOOD["inputs"][:3]}, "3.* 4|4.* 3"),
        ({"targets": GOOD["targets"]}, 'no "inputs"'),
        (GOOD | {"target_position": GOOD["targets"]}, "Did you mean targets_position"),
        (GOOD | {"targets_position": np.full((4, 8), 8)}, "outside max_length=8"),
        (GOOD | {"targets_segmentation": np.full((4, 8), 2)}, "needs inputs_segmentation too"),
    ],
)
def test_a_bad_batch_is_refused_and_changes_nothing(trainer, batch, message):
    weights, step = trainer.get_weights(), trainer.step
    with pytest.raises(mf.MeshformerError, match=message):
        trainer.train_on_batch(batch)
    assert trainer.step == step
    assert_identical(trainer.get_weights(), weights)


def test_weights_that_do_not_fit_are_named_and_none_is_set():
    trainer = tiny_trainer(**LM)
    before = trainer.get_weights()
    given = {name: 0 * x for name, x in before.items()} | {"extra": [1.0]}
    given["transformer/positional_embedding"] = np.zeros((9, 16))
    del given["transformer/targets_embedding"]
    with pytest.raises(mf.MeshformerError) as error:
        trainer.set_weights(given)
    for part in ["[9, 16] there and [8, 16]", "targets_embedding is missing", "extra is not in"]:
        assert part in str(error.value)
    assert_identical(trainer.get_weights(), before)
