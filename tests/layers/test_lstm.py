"""The LSTM against Keras's, on meshes, in decoding, and with its state carried."""

import numpy as np
import pytest

import meshformer as mf
from examples import lstm_classifier
from examples.lstm_classifier import Classifier
from meshformer import mtf
from meshformer.compat import tf
from meshformer.layers.lstm import run_lstm
from meshformer.program import Role
from tests.helpers import (
    IMPLS,
    LM,
    assert_close,
    assert_identical,
    assert_same_as_unsplit,
    make_batch,
    overrides,
    packed_batch,
    tiny_hparams,
    tiny_trainer,
)
from tests.reference import log_softmax

RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.normal(size=(8, 8, width)).astype(np.float32) for width in (3, 5))
MASK = RANDOM.random((8, 8)) > 0.3
PARTS = ["kernel", "recurrent_kernel", "bias"]
SPLIT = ("all:2", "batch:all")
LSTM_LM = LM | {"decoder_layers": ["lstm"]}


class Bare(mf.MtfModel):
    def mtf_model_fn(self, features, mesh):
        x = self.import_feature(mesh, features["inputs"], "length", "features")
        real = self.import_feature(mesh, features["real"], "length") if "real" in features else None
        y = run_lstm(x, mtf.Dimension("units", 5), real, stateful=self.hparams.stateful)
        if self.mode == mf.ModeKeys.PREDICT:
            return y, None
        return y, mtf.square(y - self.import_feature(mesh, features["targets"], "length", "units"))


def with_keras(*mesh, stateful=False):
    """A trainer, and Keras's layer with the same weights."""
    trainer = mf.Trainer(tiny_hparams(*mesh, stateful=stateful), model=Bare)
    trainer.build({"inputs": X, "targets": Y})
    layer = tf.keras.layers.LSTM(5, return_sequences=True, stateful=stateful)
    layer.build((4, 8, 3))
    np.testing.assert_array_equal(trainer.get_weights()["lstm/bias"].ravel(), layer.cell.bias)
    trainer.set_weights({f"lstm/{n}": x for n, x in in_our_shapes(layer.get_weights()).items()})
    return trainer, layer


def in_our_shapes(arrays):
    return {n: np.reshape(x, (*x.shape[:-1], 4, 5)) for n, x in zip(PARTS, arrays, strict=True)}


@pytest.mark.filterwarnings("ignore:Layer 'lstm")
@pytest.mark.parametrize(
    ("mesh", "mask"), [((), None), (SPLIT, MASK[:4]), ((*SPLIT, "placement"), MASK[:4])]
)
def test_outputs_and_gradients_are_those_of_keras(mesh, mask):
    trainer, layer = with_keras(*mesh)
    with tf.GradientTape() as tape:
        outputs = layer(X[:4], mask=None if mask is None else tf.constant(mask))
        loss = tf.reduce_mean((outputs - Y[:4]) ** 2)
    grads = in_our_shapes(tape.gradient(loss, layer.trainable_weights))
    batch = {"inputs": X[:4], "targets": Y[:4]} | ({} if mask is None else {"real": mask})
    expected = {"outputs": outputs, "loss": loss}
    expected |= {f"gradients/lstm/{name}": grad for name, grad in grads.items()}
    assert_close(trainer.gradients(batch), expected)


@pytest.mark.parametrize("impl", IMPLS)
def test_the_state_carries_as_in_keras_until_it_is_reset(impl):
    trainer, layer = with_keras(*SPLIT, impl, stateful=True)
    assert trainer.model.variables()["lstm/carried_state"].spec.partition.slice_shape == (2, 2, 5)
    expected = np.concatenate([layer(X[:4]), layer(X[4:])])
    assert_close(trainer.predict(X), expected)
    assert_close(trainer.predict(X[:4]), layer(X[:4]))

    # Training carries it too, and a row that a short batch lacks keeps its own.
    trainer.reset_states()
    trainer.hparams.learning_rate_constant = 0
    trainer.fit(X[:5], Y[:5], shuffle=False, verbose=0)
    assert_close(trainer.predict(X[4:])[1:], expected[5:])


ROWS = [RANDOM.integers(10, size=RANDOM.integers(1, 9)) for _ in range(11)]
LABELS = [int(3 in row) for row in ROWS]


def classifier(*mesh):
    return mf.Trainer(tiny_hparams(*mesh, stateful=True), model=Classifier)


def three_loops(trainer):
    history = trainer.fit(ROWS, LABELS, epochs=3, shuffle=False, verbose=0).history
    results = {f"final {name}": x for name, x in trainer.evaluate(ROWS, LABELS).items()}
    return history | results | {"predictions": trainer.predict(ROWS)}


@pytest.mark.slow
def test_a_stateful_classifier_is_the_same_on_one_device_and_on_two_and_once_saved(tmp_path):
    expected = three_loops(classifier())
    assert expected["loss"][-1] < expected["loss"][0]
    for impl in IMPLS:
        trainer = classifier(*SPLIT, impl)
        assert_close(three_loops(trainer), expected)

    trainer.save(tmp_path)
    loaded = mf.load(tmp_path, "mesh_shape=all:4,mesh_impl=simd", model=Classifier)
    carried = trainer.predict(ROWS)
    assert_close(loaded.predict(ROWS), carried)
    loaded.reset_states()
    assert not np.allclose(loaded.predict(ROWS), carried, atol=1e-3)


def test_the_example_learns(capsys):
    lstm_classifier.main()
    assert "'accuracy': 1.0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("layout", "impl", "make"),
    [
        ("batch:a;d_model:b", "simd", make_batch),
        ("batch:a;vocab:b", "placement", packed_batch),
        ("batch:a;d_model:b", "xla", packed_batch),
    ],
)
def test_the_layer_type_gives_the_unsplit_result(layout, impl, make):
    layers = {"encoder_layers": ["lstm"], "decoder_layers": ["lstm", "enc_att"]}
    assert_same_as_unsplit("a:2;b:2", layout, impl, make, **layers, recompute_grads=True)


def test_a_packed_example_starts_afresh():
    trainer, ids = tiny_trainer(**LSTM_LM), make_batch()["inputs"][:1]
    packed = trainer.predict({"targets": ids, "targets_segmentation": [[1] * 3 + [2] * 5]})
    assert_close(packed[:, 3:], trainer.predict(ids[:, 3:]))


def test_decoding_follows_the_logits_and_leaves_the_carried_state_alone():
    trainer = tiny_trainer(
        *SPLIT, **LSTM_LM, stateful=True, shared_embedding_and_softmax_weights=False
    )
    prompts = [[5, 6, 7], [8], [9, 10], [11]]
    trainer.predict(make_batch()["targets"])
    state = trainer.backend.whole(*trainer.model.variables(Role.RECURRENT_STATE))
    outputs = trainer.generate(prompts, max_new_tokens=4)
    assert_identical(trainer.backend.whole(*trainer.model.variables(Role.RECURRENT_STATE)), state)

    trainer.reset_states()
    logits = trainer.predict(
        [[*prompt, *new] for prompt, new in zip(prompts, outputs, strict=True)]
    )
    for prompt, new, row in zip(prompts, outputs, logits, strict=True):
        new = new[new > 0].tolist()
        assert new
        assert (row[len(prompt) :, 1:].argmax(-1) + 1)[: len(new)].tolist() == new


def test_each_beam_keeps_its_own_state():
    layers = {"encoder_layers": ["lstm"], "decoder_layers": ["lstm", "enc_att"]}
    trainer = tiny_trainer(**layers, shared_embedding_and_softmax_weights=False)
    inputs = make_batch()["inputs"]
    ids, scores = trainer.generate(inputs, beam_size=3, alpha=0.0, return_scores=True)
    logits = trainer.predict({"inputs": inputs, "targets": ids})
    chosen = np.take_along_axis(log_softmax(logits), ids[..., None], -1)[..., 0]
    assert_close(scores, (chosen * (ids > 0)).sum(1))


def test_what_cannot_work_is_refused_with_the_reason(cli, tmp_path):
    for mesh, values, message in [
        (("all:2", "length:all"), LSTM_LM, "splits length.* needs the whole state"),
        ((), LSTM_LM | {"num_microbatches": 2}, "microbatches would have to share"),
        ((), LM, "no state to carry"),
    ]:
        with pytest.raises(mf.MeshformerError, match=message):
            tiny_trainer(*mesh, **values, stateful=True)

    trainer, ids = tiny_trainer(**LSTM_LM, stateful=True), make_batch(rows=8)["targets"]
    shuffled = tf.data.Dataset.from_tensor_slices(ids).shuffle(8).batch(4)
    for message, data, arguments in [
        ("shuffling would break. Pass shuffle=False", ids, {}),
        ("shuffling would break. Take shuffle out of x", shuffled, {}),
        (r"hparams.batch_size \(4\) rows", ids, {"batch_size": 8, "shuffle": False}),
        ("packed rows restart", packed_batch(), {"shuffle": False}),
    ]:
        with pytest.raises(mf.MeshformerError, match=message):
            trainer.fit(data, **arguments)
    assert trainer.step == 0

    (tmp_path / "text.txt").write_text("one line\n" * 50)
    result = cli(
        "train",
        f"--train_data={tmp_path / 'text.txt'}",
        "--hparams_set=mtf_transformer_single",
        f"--hparams={overrides(**LSTM_LM, stateful=True)}",
        f"--output_dir={tmp_path / 'run'}",
        status=2,
    )
    assert "This command shuffles its data" in result.err
