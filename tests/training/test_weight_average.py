"""`ema_decay`: what the average is, and that all but training uses it."""

import numpy as np
import pytest
import safetensors.numpy

import meshformer as mf
from meshformer.callbacks import EarlyStopping
from tests.helpers import (
    IMPLS,
    NO_DROPOUT,
    assert_close,
    assert_identical,
    lm,
    make_batch,
    tiny_trainer,
)

LLAMA = lm(
    *["att", "drd"] * 2,
    **NO_DROPOUT,
    activation="swiglu",
    position_encoding="rotary",
    scale_attention=True,
    scale_shared_logits=False,
)
BATCH = {"targets": make_batch(7)["targets"]}


def train(trainer, steps):
    """The weights after each step."""
    history = []
    for step in steps:
        trainer.train_on_batch(make_batch(step))
        history.append(trainer.get_weights())
    return history


def average(history):
    shares = 0.8 ** np.arange(len(history))[::-1]
    return {name: np.average([x[name] for x in history], 0, shares) for name in history[0]}


def loss(trainer):
    return trainer.evaluate(BATCH, verbose=0)["loss"]


@pytest.fixture(scope="module")
def plain():
    return tiny_trainer(**LLAMA)


def loss_with(weights, plain):
    plain.set_weights(weights)
    return pytest.approx(loss(plain), rel=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, trainer = tmp_path_factory.mktemp("averaged"), tiny_trainer(**LLAMA, ema_decay=0.8)
    history = train(trainer, range(3))
    trainer.save(folder)
    return folder, history + train(trainer, [3])


@pytest.mark.parametrize("impl", IMPLS)
def test_evaluation_and_decoding_use_the_average_and_training_does_not(impl, plain, run):
    trainer = tiny_trainer("a:2", "heads:a", impl, **LLAMA, ema_decay=0.8)
    assert loss(trainer) == loss_with(trainer.get_weights(), plain)
    history = train(trainer, range(4))
    assert_close(history[-1], run[1][-1], 1e-4)
    assert_close(trainer.get_weights(averaged=True), average(history))
    assert loss(trainer) != loss_with(history[-1], plain)
    assert loss(trainer) == loss_with(average(history), plain)
    prompts = BATCH["targets"][:, :1]
    assert_identical(*(x.generate(prompts, max_new_tokens=6) for x in (trainer, plain)))
    trainer.set_weights(history[0])
    assert loss(trainer) == loss_with(history[0], plain)


def test_it_resumes_on_another_mesh(run):
    folder, history = run
    trainer = mf.load(folder, "mesh_shape=a:2,layout=batch:a,storage_layout=d_model:a")
    assert_identical(trainer.get_weights(), history[2])
    train(trainer, [3])
    assert_close(trainer.get_weights(averaged=True), average(history), 1e-4)


def test_it_begins_in_a_run_that_had_none(plain, tmp_path):
    train(plain, range(2))
    plain.save(tmp_path)
    trainer = mf.load(tmp_path, "ema_decay=0.8")
    history = train(trainer, range(2))
    assert_close(trainer.get_weights(averaged=True), average(history))


def test_loading_averaging_and_export_take_it_unless_it_is_turned_off(run, cli, tmp_path):
    folder, history = run
    expected = average(history[:3])
    assert_close(mf.load(folder, weights_only=True).get_weights(), expected)
    assert_identical(mf.load(folder, "ema_decay=0", weights_only=True).get_weights(), history[2])
    cli("average", f"--model_dir={folder}", f"--output_dir={tmp_path}/mean")
    assert_close(mf.load(tmp_path / "mean").get_weights(), expected)
    export = f"--output_dir={folder}", f"--export_dir={tmp_path}/out", "--format=huggingface"
    cli("export", *export, "--hparams=master_dtype=float32")
    exported = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    wanted = expected["transformer/decoder/drd_1/dense_relu_dense/wo/kernel"]
    assert_close(exported["model.layers.0.mlp.down_proj.weight"], wanted.T)


def test_early_stopping_restores_what_it_measured():
    trainer = tiny_trainer(**lm("drd"), ema_decay=0.8, learning_rate_constant=0.1)
    history = trainer.fit(
        {"targets": make_batch()["targets"]},
        epochs=6,
        validation_data=BATCH,
        callbacks=[EarlyStopping(patience=9, restore_best_weights=True)],
        verbose=0,
    )
    assert loss(trainer) == pytest.approx(min(history.history["val_loss"]), rel=1e-6)
