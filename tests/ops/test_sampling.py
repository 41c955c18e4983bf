"""The choice of tokens on the devices, against the same rule in NumPy."""

import numpy as np
import pytest

from meshformer.compat import mtf
from meshformer.ops.sampling import Sampler, choose_tokens
from tests.helpers import IMPLS, assert_close
from tests.layer_helpers import loaded
from tests.reference import log_softmax

ROWS, SIZE = 400, 22


def drawn(logits, uniform, temperature, top_k, top_p):
    if not temperature:
        return logits.argmax()
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    ids = np.argsort(-logits, kind="stable")[: top_k or None]
    mass = np.cumsum(weights[ids])
    ids = np.sort(ids[: np.searchsorted(mass, top_p * mass[-1]) + 1])
    mass = np.cumsum(weights[ids])
    return ids[np.searchsorted(mass, uniform * mass[-1], side="right")]


def feed(logits, temperature, top_k, top_p):
    settings = np.float64(temperature), np.int32(top_k), np.float64(top_p), np.bool_(True)
    given = {"logits": logits.astype(np.float32), "uniform": np.random.default_rng(1).random(ROWS)}
    return given | dict(zip(Sampler._fields, settings, strict=True))


@pytest.fixture(scope="module", params=IMPLS)
def choose(request):
    def build(features, mesh):
        dims = [("batch", ROWS), ("vocab", 24)]
        x = {n: mtf.import_tf_tensor(mesh, x, dims[: x.shape.rank]) for n, x in features.items()}
        results = choose_tokens(x.pop("logits"), x.pop("uniform"), Sampler(**x), SIZE)
        return dict(zip(["ids", "scores"], results, strict=True))

    return loaded(
        build, feed(np.ones((ROWS, 24)), 0, 0, 1), "a:2;b:3", "batch:a;vocab:b", request.param
    )


@pytest.mark.parametrize(
    "settings",
    [(0, 0, 1), (1, 0, 1), (0.5, 5, 1), (1, 0, 0.75), (2, 7, 0.6), (1, 3, 1e-9), (1, 99, 1)],
    ids=str,
)
def test_the_same_tokens_as_on_the_host_with_ties_too(choose, settings):
    given = feed(np.random.default_rng(0).normal(size=(ROWS, 24)).round(1), *settings)
    found, real = choose(given), given["logits"][:, :SIZE]
    ids = [drawn(*row, *settings) for row in zip(real, given["uniform"], strict=True)]
    assert np.asarray(found["ids"]).tolist() == ids
    assert_close(np.asarray(found["scores"]), log_softmax(real)[np.arange(ROWS), ids])


def test_sampling_follows_the_distribution(choose):
    logits = np.tile(np.log([0.1, 0.4, 0.2, 0.3] + [1e-30] * 20), (ROWS, 1))
    counts = np.bincount(np.asarray(choose(feed(logits, 1, 0, 0.75))["ids"]))
    assert counts[0] == 0
    np.testing.assert_allclose(counts / ROWS, [0, 4 / 9, 2 / 9, 3 / 9], atol=0.05)
