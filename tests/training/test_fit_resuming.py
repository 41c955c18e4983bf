"""`fit` with epochs shorter than its data goes on where it stopped."""

import numpy as np
import pytest

import meshformer as mf
from examples.regression import Regression
from meshformer.compat import tf
from tests.helpers import assert_identical, tiny_hparams

X = np.random.default_rng(0).normal(size=(32, 3))
Y = X @ np.ones((3, 4))
BATCHES = [{"inputs": X[i : i + 4], "targets": Y[i : i + 4]} for i in range(0, 32, 4)]
DATA = {
    "arrays": lambda: {"inputs": X, "targets": Y},
    "list": lambda: BATCHES,
    "dataset": lambda: tf.data.Dataset.from_tensor_slices((X, Y)).batch(4),
    "generator": lambda: iter(BATCHES * 2),
}


def fresh():
    return mf.Trainer(tiny_hparams(), model=Regression)


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_a_save_and_a_load_after_any_epoch_change_nothing(data, tmp_path):
    whole, trainer = fresh(), fresh()
    whole.fit(data(), epochs=5, steps_per_epoch=3, verbose=0)
    for epoch in range(5):
        trainer.fit(data(), initial_epoch=epoch, epochs=epoch + 1, steps_per_epoch=3, verbose=0)
        trainer.save(tmp_path)
        trainer = mf.load(tmp_path, model=Regression)
    assert trainer.step == whole.step
    assert_identical(trainer.get_weights(), whole.get_weights())


def test_other_data_starts_at_its_beginning_and_a_generator_keeps_its_own_place():
    trainer, expected, same = fresh(), fresh(), iter([BATCHES[0]] * 4)
    for data in (BATCHES, BATCHES[4:], same, same):
        trainer.fit(data, steps_per_epoch=2, verbose=0)
    expected.fit([*BATCHES[:2], *BATCHES[4:6], *[BATCHES[0]] * 4], verbose=0)
    assert_identical(trainer.get_weights(), expected.get_weights())
