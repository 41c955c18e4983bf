"""Keras's hooks, and the built-in callbacks."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import meshformer as mf
from examples.regression import Regression
from meshformer.compat import tf
from tests.helpers import assert_close, assert_identical, metrics, tiny_hparams

X = np.random.default_rng(0).normal(size=(7, 3))
Y = X @ np.ones((3, 4))
# Training moves away from these, so the validation loss rises from the first epoch on.
OPPOSITE = X, -5 * Y


@pytest.fixture
def trainer():
    hparams = tiny_hparams("all:2", "batch:all", optimizer="SGD", learning_rate_constant=0.1)
    return mf.Trainer(hparams, model=Regression)


def hooks_called(model, base):
    calls = []

    def hook(name):
        def record(self, *arguments, logs=None):
            numbers = [x for x in arguments if isinstance(x, int)]
            calls.append((name, *numbers))

        return record

    names = [name for name in vars(tf.keras.callbacks.Callback) if name.startswith("on_")]
    recorder = type("Recorder", (base,), {name: hook(name) for name in names})()
    arguments = {"batch_size": 4, "verbose": 0, "callbacks": [recorder]}
    model.fit(X, Y, epochs=2, validation_data=OPPOSITE, **arguments)
    model.evaluate(X, Y, **arguments)
    model.predict(X, **arguments)
    return calls


def test_hooks_are_called_as_keras_calls_them(trainer):
    model = tf.keras.Sequential([tf.keras.layers.Dense(4)])
    model.compile("sgd", "mse", run_eagerly=True)
    expected = hooks_called(model, tf.keras.callbacks.Callback)
    assert len(expected) == 38
    assert hooks_called(trainer, mf.callbacks.Callback) == expected
    assert hooks_called(trainer, tf.keras.callbacks.Callback) == expected


def test_a_callback_sees_the_trainer_and_can_stop_it_within_an_epoch(trainer):
    class Stop(mf.callbacks.Callback):
        def on_batch_end(self, batch, logs):
            self.model.stop_training, self.logs = self.model.step == 3, logs

    stop = Stop()
    history = trainer.fit(X, Y, epochs=9, callbacks=[stop], verbose=0)
    assert (trainer.step, history.epoch) == (3, [0, 1])
    assert stop.params == {"verbose": 0, "epochs": 9, "steps": 2}
    assert stop.logs["mae"] == history.history["mae"][-1]


@pytest.mark.parametrize("module", [mf.callbacks, tf.keras.callbacks], ids=["ours", "keras"])
def test_early_stopping_waits_and_restores_the_best_weights(trainer, module):
    stopping = module.EarlyStopping(patience=2, restore_best_weights=True)
    fitted = trainer.fit(X, Y, epochs=9, validation_data=OPPOSITE, callbacks=[stopping], verbose=0)
    assert (fitted.epoch, stopping.stopped_epoch) == ([0, 1, 2], 2)
    assert trainer.evaluate(*OPPOSITE)["loss"] == fitted.history["val_loss"][0]


def test_early_stopping_names_a_figure_that_is_missing(trainer, caplog):
    trainer.fit(X, Y, callbacks=[mf.callbacks.EarlyStopping("los")], verbose=0)
    assert "no los. Did you mean loss" in caplog.text


def test_checkpoints_and_logs_make_a_runs_folder(trainer, tmp_path):
    callbacks = [
        mf.callbacks.ModelCheckpoint(tmp_path, keep=1),
        mf.callbacks.TensorBoard(tmp_path),
        mf.callbacks.MetricsLog(tmp_path),
    ]
    fitted = trainer.fit(X, Y, epochs=3, validation_data=OPPOSITE, callbacks=callbacks, verbose=0)
    losses = dict(zip([2, 4, 6], fitted.history["val_loss"], strict=True))
    assert_close(metrics(tmp_path, "eval"), losses)
    events = EventAccumulator(str(tmp_path / "eval")).Reload().Tensors("loss")
    assert_close({event.step: tf.make_ndarray(event.tensor_proto) for event in events}, losses)

    assert_identical(mf.load(tmp_path, model=Regression).get_weights(), trainer.get_weights())
    best = mf.load(tmp_path, model=Regression, step=2)
    assert best.evaluate(*OPPOSITE)["loss"] == losses[2]
    with pytest.raises(mf.MeshformerError, match="step 4"):
        mf.load(tmp_path, model=Regression, step=4)
    with pytest.raises(mf.MeshformerError, match="holds a checkpoint of step 6"):
        best.fit(X, Y, callbacks=callbacks)
    assert best.step == 2


@pytest.mark.parametrize("module", [mf.callbacks, tf.keras.callbacks], ids=["ours", "keras"])
@pytest.mark.parametrize(
    ("name", "epochs"), [("val_accuracy", 4), ("val_auc", 4), ("f1", 4), ("val_mae", 2)]
)
def test_early_stopping_knows_which_way_a_metric_improves(trainer, module, name, epochs):
    class Rises(mf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            logs[name] = float(epoch)

    callbacks = [Rises(), module.EarlyStopping(name, patience=1)]
    assert len(trainer.fit(X, Y, epochs=4, callbacks=callbacks, verbose=0).epoch) == epochs


def test_keras_arguments_for_the_validation_batch_and_the_form_of_results(trainer):
    class Counts(mf.callbacks.Callback):
        def on_test_batch_end(self, batch, logs):
            self.batches = batch + 1

    counts = Counts()
    trainer.fit(X, Y, validation_data=(X, Y), validation_batch_size=2, callbacks=counts, verbose=0)
    assert counts.batches == 4
    logs = trainer.evaluate(X, Y, return_dict=True)
    assert trainer.evaluate(X, Y, return_dict=False) == [logs["loss"], logs["mae"]]
