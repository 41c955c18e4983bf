"""The model under Mesh TensorFlow's stock classes, in a graph with a session."""

import json

import numpy as np
import pytest

import meshformer as mf
from meshformer import hparams as hparams_sets
from meshformer import mtf, problems
from meshformer.compat import tf1 as tf
from tests.helpers import T2T, assert_close, make_batch, tiny_hparams, tiny_trainer

DEFAULT_LAYOUT = "batch:batch;vocab:model;d_ff:model;heads:model"


def run_stock(model, features, mesh_shape, layout, checkpoint=None, with_gradients=False):
    with tf.Graph().as_default(), tf.Session() as session:
        mesh = mtf.Mesh(mtf.Graph(), "mesh")
        devices = [""] * mtf.convert_to_shape(mesh_shape).size
        impl = mtf.placement_mesh_impl.PlacementMeshImpl(mesh_shape, layout, devices)
        logits, loss = model.mtf_model_fn(features, mesh)
        results = {"logits": logits, "loss": loss}
        if with_gradients:
            weights = list(mesh.graph.trainable_variables)
            grads = mtf.gradients([loss], [weight.value for weight in weights])
            results |= {f"grad/{w.name}": grad for w, grad in zip(weights, grads, strict=True)}
        lowering = mtf.Lowering(mesh.graph, {mesh: impl})
        exported = {name: lowering.export_to_tf_tensor(x) for name, x in results.items()}
        session.run(tf.global_variables_initializer())
        if checkpoint:
            tf.train.Saver().restore(session, str(checkpoint))
        session.run(lowering.copy_masters_to_slices())
        return session.run(exported)


def single_logits(transformer_type, mesh_shape, layout):
    hparams = hparams_sets.mtf_transformer_single()
    hparams.batch_size, hparams.max_length, hparams.transformer_type = 2, 6, transformer_type
    hparams.problem_hparams = p_hparams = problems.test_problem_hparams(128, 128, hparams)
    model = mf.MtfTransformer(hparams, mf.ModeKeys.TRAIN, p_hparams)
    hparams.mesh_shape, hparams.layout = mesh_shape, layout
    features = {n: x[:, :, None, None] for n, x in make_batch(0, 2, 6, 128).items()}
    return run_stock(model, features, hparams.mesh_shape, hparams.layout)["logits"]


@pytest.mark.parametrize(
    ("transformer_type", "meshes"),
    [
        ("encdec", [("all:2", "batch:all"), ("all:2", "length:all")]),
        ("encdec", [("batch:2;model:2", DEFAULT_LAYOUT)]),
        ("encoder", [("batch:2;model:2", DEFAULT_LAYOUT)]),
    ],
)
def test_logits_on_the_meshes_that_tensor2tensor_tested(transformer_type, meshes):
    unsplit = single_logits(transformer_type, "", "")
    assert unsplit.shape == (2, 6, 128)
    for mesh in meshes:
        assert_close(single_logits(transformer_type, *mesh), unsplit)


def test_the_stock_classes_and_the_trainer_agree():
    problem = problems.test_problem_hparams(37, 37)
    model = mf.MtfTransformer(tiny_hparams(), mf.ModeKeys.TRAIN, problem)
    stock = run_stock(model, make_batch(), "all:2", "vocab:all;heads:all", with_gradients=True)
    ours = tiny_trainer().gradients(make_batch())
    assert_close(stock.pop("logits")[..., :37], ours.pop("outputs"))
    assert_close(stock, {name.replace("gradients/", "grad/"): x for name, x in ours.items()})


def test_a_problem_without_inputs_gives_a_language_model():
    hparams = tiny_hparams(problem_hparams=problems.test_problem_hparams(None, 37))
    trainer = mf.Trainer(hparams)
    assert not [name for name in trainer.get_weights() if "enc" in name]
    assert trainer.predict({"targets": make_batch()["targets"]}).shape == (4, 8, 37)


def recorded(name):
    """A model of Tensor2Tensor's, its features, and what it computed."""
    values, expected = (
        json.loads((T2T / name / "hparams.json").read_text()),
        np.load(T2T / name / "expected.npz"),
    )
    read = [
        "d_model",
        "d_ff",
        "d_kv",
        "num_heads",
        "max_length",
        "transformer_type",
        "encoder_layers",
        "decoder_layers",
        "label_smoothing",
    ]
    hparams = mf.get_hparams("mtf_transformer_single").update(**{key: values[key] for key in read})
    hparams.problem_hparams = problems.test_problem_hparams(128, 128)
    features = {key: expected[key] for key in expected if key.startswith(("inputs", "targets"))}
    return hparams, features, expected


@pytest.mark.parametrize("name", ["encdec", "decoder", "encoder"])
def test_the_logits_loss_and_gradients_that_tensor2tensor_recorded(name):
    hparams, features, expected = recorded(name)
    model, checkpoint = mf.MtfTransformer(hparams, mf.ModeKeys.EVAL), T2T / name / "model.ckpt-0"
    results = run_stock(model, features, "", "", checkpoint, with_gradients=name == "decoder")
    np.testing.assert_allclose(results.pop("logits"), expected["logits"], atol=1e-4, rtol=0)
    # Tensor2Tensor counts padding in the denominator.
    share = (features["targets"] != 0).mean()
    assert_close(
        {key: share * x for key, x in results.items()}, {key: expected[key] for key in results}
    )
    assert len(results) == 1 + sum(key.startswith("grad/") for key in expected)


def test_smoothed_loss_and_the_first_packed_example_that_tensor2tensor_recorded():
    hparams, features, expected = recorded("encdec")
    hparams.update(layer_prepostprocess_dropout=0, attention_dropout=0, relu_dropout=0)
    loss = run_stock(mf.MtfTransformer(hparams), features, "", "", T2T / "encdec/model.ckpt-0")[
        "loss"
    ]
    assert_close(loss * (features["targets"] != 0).mean(), expected["loss_smoothed"])

    hparams, features, expected = recorded("encdec_packed")
    model, checkpoint = mf.MtfTransformer(hparams, "eval"), T2T / "encdec_packed/model.ckpt-0"
    logits, first = (
        run_stock(model, features, "", "", checkpoint)["logits"],
        features["targets_segmentation"] == 1,
    )
    np.testing.assert_allclose(logits[first], expected["logits"][first], atol=1e-4, rtol=0)
