"""Users' own models in all three loops, against NumPy and Keras."""

import numpy as np
import pytest

import meshformer as mf
from examples import regression
from examples.regression import Regression
from meshformer import mtf
from meshformer.compat import tf, tf1
from tests.helpers import (
    IMPLS,
    LM,
    assert_close,
    assert_identical,
    device_slices,
    tiny_hparams,
    tiny_trainer,
)

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(7, 3)), RANDOM.normal(size=(7, 4))
WEIGHTS = RANDOM.random(7)
OUTPUTS = mtf.Dimension("outputs", 4)
SPLIT = ("all:2", "batch:all")


def trainer_of(model, *mesh, **values):
    values = {"optimizer": "SGD", "learning_rate_constant": 0.1} | values
    return mf.Trainer(tiny_hparams(*mesh, **values), model=model)


def three_loops(trainer, x=X, y=Y, **arguments):
    history = trainer.fit(x, y, epochs=2, shuffle=False, verbose=0, **arguments).history
    results = {f"final {name}": value for name, value in trainer.evaluate(x, y, verbose=0).items()}
    return history | results | {"predictions": trainer.predict(x, verbose=0)}


@pytest.fixture(scope="module")
def from_keras():
    trainer = trainer_of(Regression)
    trainer.build({"inputs": X})
    model = tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(4)])
    model.set_weights([trainer.get_weights()[f"dense/{name}"] for name in ("kernel", "bias")])
    model.compile(tf.keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    history = model.fit(X, Y, 4, 2, 0, sample_weight=WEIGHTS, shuffle=False).history
    results = model.evaluate(X, Y, 4, 0, return_dict=True)
    results = {f"final {name}": value for name, value in results.items()}
    return history | results | {"predictions": model.predict(X, verbose=0)}


@pytest.mark.parametrize(
    ("mesh", "values"),
    [
        ((), {}),
        (SPLIT, {}),
        ((*SPLIT, "placement"), {}),
        (("a:2;b:2", "batch:a;outputs:b"), {"num_microbatches": 2}),
        (("all:3", "features:all", "placement"), {}),
        (("all:3", "features:all", "xla"), {}),
        (("a:2;b:2", "outer_batch:a;inner_batch:b"), {"outer_batch_size": 2}),
    ],
    ids=str,
)
def test_regression_gives_what_keras_gives(from_keras, mesh, values):
    trainer = trainer_of(Regression, *mesh, **values)
    assert_close(three_loops(trainer, sample_weight=WEIGHTS), from_keras)


def test_the_example_learns(capsys):
    regression.main()
    assert capsys.readouterr().err.splitlines()[-1].startswith("epoch 5/5  loss 0.0000  mae 0.000")


class Stock(mf.MtfModel):
    """Written with Mesh TensorFlow's own layers and variables, and a scalar loss."""

    def mtf_model_fn(self, features, mesh):
        x = self.import_feature(mesh, features["inputs"], "features")
        hidden = mtf.Dimension("hidden", 6)
        x = mtf.tanh(mtf.layers.dense(x, hidden, x.shape.dims[-1:], name="first"))
        # The batch dimension does not come first.
        y = mtf.einsum([mtf.get_variable(mesh, "w", [hidden, OUTPUTS]), x], [OUTPUTS, x.shape[0]])
        y *= mtf.get_variable(mesh, "gain", [], initializer=tf1.ones_initializer())
        if self.mode == mf.ModeKeys.PREDICT:
            return y, None
        error = y - self.import_feature(mesh, features["targets"], "outputs")
        return y, self.reduced(mtf.square(error))

    reduced = staticmethod(mtf.reduce_mean)


class StockByRow(Stock):
    reduced = staticmethod(mtf.identity)


@pytest.mark.parametrize("impl", IMPLS)
def test_a_scalar_loss_is_exact_for_a_batch_that_the_mesh_does_not_divide(impl):
    expected = three_loops(trainer_of(StockByRow))
    assert expected["predictions"].shape == (7, 4)
    mesh = "a:2;b:2", "batch:a;hidden:b", impl
    assert_close(three_loops(trainer_of(Stock, *mesh, storage_layout="outputs:a")), expected)


def test_a_scalar_loss_is_refused_what_it_cannot_honour():
    with pytest.raises(mf.MeshformerError, match="scalar that ignores sample_weight"):
        trainer_of(Stock).fit(X, Y, sample_weight=WEIGHTS)
    with pytest.raises(mf.MeshformerError, match="would count the padding"):
        trainer_of(Stock, num_microbatches=2).fit(X, Y)


class Pooling(mf.MtfModel):
    """Divides by each row's length, which a row of nothing would turn into NaN."""

    sequence_features = ("inputs",)

    def mtf_model_fn(self, features, mesh):
        ids = self.import_feature(mesh, features["inputs"], "length")
        mask = self.import_feature(mesh, features["inputs_mask"], "length")
        table = mf.layers.normal_weight(mesh, "table", [mtf.Dimension("vocab", 8), OUTPUTS], 1.0)
        total = mtf.reduce_sum(mf.ops.lookup(table, ids) * mask, reduced_dim=ids.shape[-1])
        y = total / mtf.reduce_sum(mask, reduced_dim=ids.shape[-1])
        labels = self.import_feature(mesh, features["targets"])
        return y, mtf.layers.softmax_cross_entropy_with_logits(y, labels, OUTPUTS)


ROWS, LABELS = [[0, 1, 2], [3], [4, 0], [5, 6, 7, 0, 1], [2]], [0, 3, 1, 1, 2]


@pytest.mark.parametrize("impl", IMPLS)
def test_ragged_rows_are_masked_and_classes_weighted(impl):
    trainer = trainer_of(Pooling, "a:2;b:2", "batch:a;length:b", impl, learning_rate_constant=0)
    history = trainer.fit(ROWS, LABELS, class_weight={1: 2.5}, verbose=0).history
    logits = np.array([trainer.get_weights()["table"][row].mean(0) for row in ROWS])
    losses = np.log(np.exp(logits).sum(1)) - logits[range(5), LABELS]
    assert_close(history["loss"], [np.mean(losses * [1, 1, 2.5, 2.5, 1])])


class Tagger(mf.MtfModel):
    sequence_features = ("inputs", "targets")

    def mtf_model_fn(self, features, mesh):
        x, targets = (self.import_feature(mesh, features[n], "length") for n in self.sides)
        y = x * mtf.get_variable(mesh, "gain", [], initializer=tf1.constant_initializer(2))
        return y, mtf.square(y - targets)


def test_a_loss_for_each_position_takes_token_weights_and_a_users_mask():
    trainer, y, weights, mask = trainer_of(Tagger, *SPLIT), Y[:, :3], np.abs(X), X > -0.5
    results = trainer.evaluate({"inputs": X, "targets_mask": mask}, y, sample_weight=weights)
    assert_close(results["loss"], (weights * (2 * X - y) ** 2)[mask].mean())
    assert_close(trainer.predict({"inputs": X, "targets": y}), 2 * X)


def test_a_faulty_first_batch_does_not_shape_the_model():
    trainer = trainer_of(Regression, *SPLIT)
    with pytest.raises(mf.MeshformerError, match="no weights until it has seen a batch"):
        trainer.get_weights()
    for message, x, y in [
        (r'inputs int32\[3\].*needs floats.*\n.*x is "inputs"', X.astype(int), Y),
        (r'targets float32\[3\].*outputs of the sizes 4 and 3.*\n.*y is "targets"', X, X),
        ('needs the feature "targets"', X, None),
        (r"expects a feature of \[batch, features\]", X[:, 0], Y),
    ]:
        with pytest.raises(mf.MeshformerError, match=message):
            trainer.fit(x, y)
    assert trainer.predict(X).shape == (7, 4)
    with pytest.raises(mf.MeshformerError, match=r"dense/kernel the shape \(4, 4\)"):
        trainer.fit(Y, Y)
    assert_close(three_loops(trainer), three_loops(trainer_of(Regression)))
    assert_close(trainer.predict([[1, 2, 3]]), trainer.predict([[1.0, 2.0, 3.0]]))

    trainer = trainer_of(Pooling)
    with pytest.raises(mf.MeshformerError, match="inputs float32"):
        trainer.fit(np.ones((5, 3)), LABELS)
    trainer.fit(ROWS, LABELS, verbose=0)
    with pytest.raises(mf.MeshformerError, match="inputs must hold integers"):
        trainer.fit(np.ones((5, 3)), LABELS)


def test_a_saved_model_goes_on_training_on_another_mesh(tmp_path):
    trainer = trainer_of(Regression, *SPLIT, optimizer="Adam")
    trainer.fit(X, Y, verbose=0)
    trainer.save(tmp_path)
    loaded = mf.load(tmp_path, "layout=outputs:all", model=Regression)
    assert_identical(loaded.get_weights(), trainer.get_weights())
    assert_close(three_loops(loaded), three_loops(trainer))


class OneVariable(mf.MtfModel):
    """Each row's gradient is its input."""

    def mtf_model_fn(self, features, mesh):
        variable = mtf.get_variable(mesh, "x", [], initializer=tf1.constant_initializer(2.0))
        loss = self.import_feature(mesh, features["inputs"]) * variable
        return loss, loss


@pytest.mark.parametrize("impl", IMPLS)
def test_adam_averages_unequal_gradients_and_every_replica_keeps_the_same_slots(impl):
    betas = {"optimizer_adam_beta1": 0.2, "optimizer_adam_beta2": 0.2}
    values = {"optimizer": "Adam", "learning_rate_constant": 0.01, "batch_size": 2, **betas}
    trainer = trainer_of(OneVariable, *SPLIT, impl, **values)
    for x, m, v in [(1.99, 1.2, 1.8), (1.98, 1.44, 2.16)]:
        trainer.train_on_batch({"inputs": [1.0, 2.0]})
        assert_close([trainer.get_slot("x", "m"), trainer.get_slot("x", "v")], [m, v], 1e-6)
        for name, value in {"x": x, "x_slot_m": m, "x_slot_v": v}.items():
            assert_close(device_slices(trainer, name), [value, value], 1e-6)
    with pytest.raises(mf.MeshformerError, match=r"keeps no 'vr' for x\. It keeps: m, v"):
        trainer.get_slot("x", "vr")
    with pytest.raises(mf.MeshformerError, match="unknown weight 'y'"):
        trainer.get_slot("y", "m")


def test_microbatches_of_a_scalar_loss_give_the_plain_update():
    batch, weights = {"inputs": X[:4], "targets": Y[:4]}, []
    for count in (1, 2):
        (trainer := trainer_of(Stock, num_microbatches=count)).train_on_batch(batch)
        weights.append(trainer.get_weights())
    assert_close(*weights)


def test_steps_that_would_ruin_the_weights_or_do_nothing_are_named(caplog):
    values = {"learning_rate_schedule": "linear_decay", "train_steps": 0, "recompute_grads": True}
    trainer = trainer_of(Regression, **values)
    with pytest.raises(mf.MeshformerError, match="targets holds NaN"):
        trainer.fit(X, Y * np.nan)
    assert np.isfinite(trainer.fit(X, Y, verbose=0).history["loss"]).all()
    assert caplog.text.count("these steps change no weight") == 1
    assert "recompute_grads saves nothing" in caplog.text


def test_a_bug_of_ours_below_a_users_model_is_not_blamed_on_the_features(monkeypatch):
    monkeypatch.setattr("meshformer.ops.contract", None)
    with pytest.raises(TypeError, match="not callable"):
        trainer_of(Regression).build({"inputs": X})


def test_a_librarys_error_below_a_built_in_model_is_not_blamed_on_the_features(monkeypatch):
    trainer = tiny_trainer(**LM)
    monkeypatch.setattr("meshformer.models.transformer.layer_stack", lambda *_: int("three"))
    with pytest.raises(ValueError, match="three") as caught:
        trainer.predict({"targets": [[2, 3]]}, verbose=0)
    assert not isinstance(caught.value, mf.MeshformerError)
