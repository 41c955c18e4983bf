"""The update rules against recorded and NumPy results, with weights split and replicated."""

import numpy as np
import pytest

import meshformer as mf
from meshformer import mtf
from meshformer.compat import tf
from tests.helpers import (
    IMPLS,
    LM,
    T2T,
    assert_close,
    loss_curve,
    make_batch,
    tiny_hparams,
    tiny_trainer,
)

RECORDED = np.load(T2T / "adafactor" / "expected.npz")
NAMES = {"matrix": ["rows", "columns"], "vector": ["entries"]}
MESHES = [
    ("", "", "simd"),
    ("a:2;b:2", "rows:a;columns:b", "simd"),
    ("a:2", "columns:a", "placement"),
    ("a:2;b:2", "rows:a;columns:b", "xla"),
]


class GivenGradients(mf.MtfModel):
    """A loss whose gradients are the batch's one row."""

    def mtf_model_fn(self, features, mesh):
        loss = 0
        for name, dims in NAMES.items():
            gradient = self.import_feature(mesh, features[name], *dims)
            start = tf.constant_initializer(RECORDED[f"{name}/initial"])
            weight = mtf.get_variable(mesh, name, gradient.shape.dims[1:], initializer=start)
            loss += mtf.einsum([weight, gradient], gradient.shape.dims[:1])
        return loss, loss


def steps(mesh, **values):
    """The trainer after each of the three recorded gradients."""
    trainer = mf.Trainer(tiny_hparams(*mesh, batch_size=1, **values), model=GivenGradients)
    for step in range(3):
        logs = trainer.train_on_batch(
            {name: RECORDED[f"{name}/grads"][step, None] for name in NAMES}
        )
        yield step, trainer, logs


def changes(weights):
    return {name: weights[name] - RECORDED[f"{name}/initial"] for name in NAMES}


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_adafactor_matches_tensor2tensor(mesh):
    for step, trainer, _ in steps(mesh, optimizer="Adafactor"):
        expected = {name: RECORDED[f"{name}/values"][step] for name in NAMES}
        assert_close(changes(trainer.get_weights()), changes(expected), 1e-4)
        for name, slot in [("matrix", "vr"), ("matrix", "vc"), ("vector", "v")]:
            assert_close(trainer.get_slot(name, slot), RECORDED[f"{name}/slot_{slot}"][step])


@pytest.mark.parametrize(
    ("optimizer", "mesh"),
    [
        *zip(["Adam", "AdamW", "SGD", "AdamW"], MESHES, strict=True),
        ("SGD", MESHES[1]),
        ("SGD", MESHES[3]),
    ],
    ids=str,
)
def test_adam_adamw_and_sgd_with_clipping_match_numpy(optimizer, mesh):
    weights = {name: RECORDED[f"{name}/initial"].astype(np.float64) for name in NAMES}
    m, v = dict.fromkeys(NAMES, 0), dict.fromkeys(NAMES, 0)
    settings = {"clip_grad_norm": 0.5, "weight_decay": 0.3, "learning_rate_constant": 2.0}
    for step, trainer, logs in steps(mesh, optimizer=optimizer, **settings):
        grads = {name: RECORDED[f"{name}/grads"][step] for name in NAMES}
        # The vector is on every device, and counts once.
        norm = np.sqrt(sum((grad.astype(np.float64) ** 2).sum() for grad in grads.values()))
        assert norm > 0.5
        assert logs["gradient_norm"] == pytest.approx(norm, rel=1e-6)
        for name, grad in grads.items():
            update = grad = grad * 0.5 / norm
            if optimizer != "SGD":
                m[name], v[name] = 0.85 * m[name] + 0.15 * grad, 0.997 * v[name] + 0.003 * grad**2
                correction = np.sqrt(1 - 0.997 ** (step + 1)) / (1 - 0.85 ** (step + 1))
                update = correction * m[name] / (np.sqrt(v[name]) + 1e-6)
            if optimizer == "AdamW" and name == "matrix":
                update = update + 0.3 * weights[name]
            weights[name] = weights[name] - 2.0 * update
        assert_close(changes(trainer.get_weights()), changes(weights), 1e-4)


def test_adafactor_with_momentum_and_adam_decay_is_adam_without_its_first_correction():
    settings = {
        "beta1": 0.5,
        "beta2": 0.9,
        "decay_type": "Adam",
        "factored": False,
        "clipping_threshold": 1e9,
        "multiply_by_parameter_scale": False,
    }
    values = {f"optimizer_adafactor_{name}": value for name, value in settings.items()}
    moved = m = v = 0
    for step, trainer, _ in steps(MESHES[0], optimizer="Adafactor", **values):
        grad = RECORDED["matrix/grads"][step].astype(np.float64)
        v = 0.9 * v + 0.1 * grad**2
        m = 0.5 * m + 0.5 * 0.01 * grad / np.sqrt(v / (1 - 0.9 ** (step + 1)) + 1e-30)
        moved -= m
        assert_close(changes(trainer.get_weights())["matrix"], moved, 1e-4)


WIDE = {**LM, "d_model": 128, "d_ff": 128, "optimizer": "Adafactor", "clip_grad_norm": 0.5}


@pytest.fixture(scope="module")
def plain_run():
    trainer = tiny_trainer(**WIDE)
    return loss_curve(trainer, 6), trainer.get_weights()


ALL_WAYS = {
    "storage_layout": "d_ff:a;vocab:a;d_model:b",
    "num_microbatches": 2,
    "recompute_grads": True,
}


@pytest.mark.parametrize(
    ("impl", "values"),
    [
        ("xla", {"storage_layout": "d_model:a"}),
        ("simd", {"num_microbatches": 2}),
        ("placement", {"recompute_grads": True}),
        *((impl, ALL_WAYS) for impl in IMPLS),
    ],
)
def test_ways_to_save_memory_give_the_plain_run(plain_run, impl, values):
    mesh = ("a:2;b:2", "batch:a;length:b") if len(values) > 1 else ("a:2", "batch:a")
    trainer = tiny_trainer(*mesh, impl, **WIDE, **values)
    assert_close(loss_curve(trainer, 6), plain_run[0])
    assert_close(trainer.get_weights(), plain_run[1], 1e-4)


def test_microbatches_of_only_filling_count_for_nothing():
    batch = make_batch(rows=1)
    plain, parts = (tiny_trainer(**LM, optimizer="SGD", num_microbatches=n) for n in (1, 4))
    assert parts.train_on_batch(batch)["loss"] == pytest.approx(plain.train_on_batch(batch)["loss"])
    assert_close(parts.get_weights(), plain.get_weights())
