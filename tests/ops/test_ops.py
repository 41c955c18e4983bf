"""Each fused operation against TensorFlow's autodiff of a plain version.

Sizes are turned down, so that these tiny tensors go through XLA, in several chunks and strips.
"""

import numpy as np
import pytest

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.layers.rotary import rotary_tables
from meshformer.ops import contraction, fusion
from meshformer.ops.convolution import short_convolution
from meshformer.ops.slicewise import mend_gradients
from meshformer.program import Target, hashing
from meshformer.program.initializers import Normal
from meshformer.program.target import Tiling
from tests.helpers import IMPLS, assert_close
from tests.layer_helpers import loaded

SIZES = {"batch": 2, "length": 12, "heads": 2, "d_kv": 4, "d_model": 6, "vocab": 10, "distance": 7}
SIZES |= {"memory_heads": 1, "one": 1, "wide": 64}
HEADS, ROWS = "batch heads length d_kv", "batch length d_model"


def dims(names):
    return [mtf.Dimension(name, SIZES[name]) for name in names.split()]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(fusion, "COMPILE_FROM", 1)
    monkeypatch.setattr(contraction, "ALIASED_STRIDE", 2)
    monkeypatch.setattr(Target, "tiling", Tiling(1, 16, 1, 4))


def check(ours, plain, floats, constants=(), layout="", mesh_shape="a:2", impls=("simd", "xla")):
    """`floats` name the dimensions of each input; `constants` are (dimensions, value)."""
    random = np.random.default_rng(0)
    values = [random.normal(size=[d.size for d in dims(n)]).astype(np.float32) for n in floats]
    inputs = list(map(tf.constant, values))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = plain(*inputs, *(value for _, value in constants))
    dy = random.normal(size=y.shape).astype(np.float32)
    expected = dict(
        enumerate([y, *map(tf.convert_to_tensor, tape.gradient(y, inputs, tf.constant(dy)))])
    )

    def build(features, mesh):
        given = [*zip(floats, values, strict=True), *constants]
        xs = [mtf.import_tf_tensor(mesh, value, dims(names)) for names, value in given]
        y = ours(*xs)
        grads = mtf.gradients([y], xs[: len(floats)], [mtf.import_tf_tensor(mesh, dy, y.shape)])
        return dict(enumerate([y, *grads]))

    for impl in impls:
        results = loaded(build, {}, mesh_shape if layout else "", layout, impl)({})
        assert_close({key: np.asarray(x) for key, x in results.items()}, expected)


@pytest.mark.parametrize(
    ("a", "b", "result"),
    [
        (ROWS, "vocab d_model", "batch length vocab"),
        (ROWS, "heads d_model d_kv", HEADS),
        (HEADS, "heads d_model d_kv", "heads batch length d_model"),
        ("one d_model", "heads d_model wide", "one heads wide"),
        ("one heads d_kv", "heads wide d_kv", "one wide"),
    ],
)
def test_contract(a, b, result):
    letters = (
        "".join("abcdefghijk"[list(SIZES).index(n)] for n in x.split()) for x in (a, b, result)
    )
    equation = "{},{}->{}".format(*letters)
    check(
        lambda x, y: ops.contract(x, y, dims(result)),
        lambda x, y: tf.einsum(equation, x, y),
        [a, b],
    )


IDS = "batch length", np.random.default_rng(0).integers(0, 9, (2, 12), np.int32)


@pytest.mark.parametrize("layout", ["", "vocab:a"])
def test_lookup(layout):
    check(ops.lookup, tf.gather, ["vocab d_model"], [IDS], layout)


@pytest.mark.parametrize("layout", ["", "d_model:a"])
def test_norms(layout):
    def plain(x, scale, bias):
        x -= tf.reduce_mean(x, -1, keepdims=True)
        return x / tf.sqrt(tf.reduce_mean(x**2, -1, keepdims=True) + 0.1) * scale + bias

    def ours(x, scale, bias):
        return ops.add_bias(ops.layer_norm(x, scale, 0.1), bias)

    check(ours, plain, [ROWS, "d_model", "d_model"], layout=layout)


def test_activations():
    check(lambda x: ops.activate("relu", x), tf.nn.relu, [ROWS])
    check(lambda x: ops.activate("gelu", x), tf.nn.gelu, [ROWS])
    check(lambda x, y: ops.activate("swish", x, y), lambda x, y: tf.nn.silu(x) * y, [ROWS] * 2)


@pytest.mark.parametrize("layout", ["", "vocab:a"])
def test_softmax_loss(layout):
    def plain(x, table, targets, weights):
        logits = tf.einsum("bld,vd->blv", x, table[:9])
        wanted = 0.8 * tf.one_hot(targets, 9) + 0.2 / 9
        z_loss = 0.1 * tf.reduce_logsumexp(logits, -1) ** 2
        return tf.reduce_sum(
            weights * (tf.nn.softmax_cross_entropy_with_logits(wanted, logits) + z_loss)
        )

    weights = "batch length", (IDS[1] % 3).astype(np.float32)
    check(
        lambda *xs: ops.softmax_loss(*xs, 9, 0.2, 0.1)[0],
        plain,
        [ROWS, "vocab d_model"],
        [IDS, weights],
        layout,
    )


@pytest.mark.parametrize("layout", ["", "vocab:a;batch:b", "length:a;d_model:b"])
def test_token_log_probs(layout):
    def plain(x, table, bias, targets):
        logits = tf.einsum("bld,vd->blv", x, table[:9]) + bias[:9]
        return tf.gather(tf.nn.log_softmax(logits), targets, batch_dims=2)

    def ours(x, table, bias, targets):
        return ops.token_log_probs(x, table, targets, 9, bias)

    check(ours, plain, [ROWS, "vocab d_model", "vocab"], [IDS], layout, "a:2;b:2", IMPLS)


def test_token_log_probs_refuses_rows_in_another_order():
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    x, table, targets = (mtf.zeros(mesh, dims(n)) for n in (ROWS, "vocab d_model", "length batch"))
    with pytest.raises(ValueError, match="dimensions of the targets"):
        ops.token_log_probs(x, table, targets, 9)


SEGMENTS = "batch length", np.array([[1] * 5 + [2] * 7, [1] * 11 + [0]], np.int32)


@pytest.mark.parametrize(
    ("pattern", "layout", "mesh_shape"),
    [
        (ops.Pattern(dropout=0.3), "", ""),
        (ops.Pattern(causal=True), "", ""),
        (ops.Pattern(causal=True, window=3), "length:a", "a:2"),
        (ops.Pattern(window=3), "", ""),
        (ops.Pattern(window=3), "length:a", "a:4"),
        # Rings that are long enough for XLA to run them as a loop.
        (ops.Pattern(causal=True, dropout=0.3), "length:a", "a:12"),
        (ops.Pattern(window=4), "length:a", "a:6"),
    ],
    ids=str,
)
def test_attention(pattern, layout, mesh_shape, monkeypatch):
    if layout:
        monkeypatch.setattr(fusion, "COMPILE_FROM", 2**20)
        monkeypatch.setattr(Target, "tiling", Tiling(1, 16, 1, 2))
    distance = np.arange(12) - np.arange(12)[:, None]
    keys = "batch heads length", np.arange(48, dtype=np.int32).reshape(2, 2, 12)

    def plain(q, k, v, bias, segments, keys):
        allowed = segments[:, None, :, None] == segments[:, None, None, :]
        allowed &= (np.abs(distance) < (pattern.window or 12)) & ~(pattern.causal & (distance > 0))
        scores = tf.matmul(q, k, transpose_b=True) + tf.gather(
            bias, distance.clip(-3, 3) + 3, axis=1
        )
        kept = hashing.fold_array(keys[..., None], np.arange(12)) >= pattern.dropout * 2**32
        weights = tf.nn.softmax(tf.where(allowed, scores, -1e9)) * kept / (1 - pattern.dropout)
        return weights @ v

    def ours(q, k, v, bias, segments, keys):
        conditions = ops.Conditions(
            bias, query_segment=segments, key_segment=segments, dropout_keys=keys
        )
        return ops.attention(q, k, v, conditions, pattern)

    floats = [HEADS, HEADS, HEADS, "heads distance"]
    check(ours, plain, floats, [SEGMENTS, keys], layout, mesh_shape=mesh_shape)


def test_a_query_that_sees_no_key_gives_zeros():
    def ours(q, k, v, visible):
        return ops.attention(q, k, v, ops.Conditions(key_segment=visible), ops.Pattern())

    def plain(q, k, v, visible):
        return tf.nn.softmax(tf.matmul(q, k, transpose_b=True)) @ v * visible[:, None, :, None]

    visible = "batch length", np.array([[1] * 12, [0] * 12], np.int32)
    check(ours, plain, [HEADS] * 3, [visible], "length:a")


def test_rotate_and_repeat_heads():
    def ours(x, position):
        tables = rotary_tables(position, x.shape[-1], 100.0)
        return ops.repeat_heads(ops.rotate(x, *tables), *dims("heads"))

    def plain(x, position):
        angles = (position[:, None, :, None] * np.array([1, 0.1])).astype(np.float32)
        (a, b), cos, sin = tf.split(x, 2, -1), np.cos(angles), np.sin(angles)
        return tf.repeat(tf.concat([a * cos - b * sin, b * cos + a * sin], -1), 2, axis=1)

    check(ours, plain, ["batch memory_heads length d_kv"], [IDS], "heads:a")


def test_dropout_is_a_hash_of_the_indices():
    def plain(x, seeds):
        keys = hashing.fold_array(hashing.fold_array(seeds, 7)[:, None, None], np.arange(6))
        return x * (keys >= 0.25 * 2**32) / 0.75

    def ours(x, seeds):
        return ops.dropout(x, seeds, 7, 0.25, dims("d_model"))

    check(ours, plain, [ROWS], [("batch", np.array([3, -4], np.int32))], "d_model:a")


@pytest.mark.parametrize("truncated", [False, True])
def test_initial_weights_are_normal_and_uncorrelated(truncated):
    values = Normal("w", 0.5, truncated).slice((slice(0, 400), slice(0, 400)), seed=0)
    assert abs(values.mean()) < 0.005
    assert values.std() == pytest.approx(0.5, rel=0.01)
    assert (np.abs(values).max() < 1.14) == truncated
    # The largest singular value of a random matrix is close to 2 sqrt(n) deviations.
    assert np.linalg.norm(values, 2) == pytest.approx(2 * 20 * 0.5, rel=0.03)


def test_a_slice_far_into_a_tensor_of_over_2_to_the_32_elements_is_its_own():
    initializer, columns = Normal("w", 1.0), slice(0, 2**12)
    first, far = (initializer.slice((slice(i, i + 1), columns), 0)[0] for i in (0, 2**20))
    assert abs(np.corrcoef(first, far)[0, 1]) < 0.06


def test_slicewise_sums_the_gradient_of_a_broadcast_input_over_the_devices():
    def function(x, w):
        return x * w, tf.sin(w)

    def ours(x, w):
        y, z = mtf.slicewise(function, [x, w], [x.shape, w.shape], [x.dtype] * 2, x.shape.dims)
        mend_gradients(y.graph)
        return y + z

    check(ours, lambda x, w: sum(function(x, w)), [ROWS, "d_model"], layout="batch:a", impls=IMPLS)


def test_slicewise_sums_the_gradient_of_its_only_input_if_that_is_broadcast():
    def ours(w):
        shape = mtf.Shape(dims("batch d_model"))
        y = mtf.slicewise(lambda w: tf.sin(w)[None], [w], shape, w.dtype, shape.dims)
        mend_gradients(y.graph)
        return y

    check(ours, lambda w: tf.stack([tf.sin(w)] * 2), ["d_model"], layout="batch:a", impls=IMPLS)


def test_a_convolution_that_continues_from_a_cache_refuses_to_give_a_gradient():
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    x, kernel, before = (
        mtf.zeros(mesh, dims(names)) for names in (ROWS, "heads d_model", "batch one d_model")
    )
    y = short_convolution(x, kernel, before=before)
    with pytest.raises(NotImplementedError, match="continues from a cache"):
        mtf.gradients([y], [kernel], [mtf.ones_like(y)])


@pytest.mark.parametrize("impl", IMPLS)
def test_a_cast_to_integers_truncates_the_whole_sum(impl):
    def build(features, mesh):
        halves = mtf.import_tf_tensor(mesh, np.full(2, 0.5, np.float32), dims("batch"))
        return {"sum": ops.cast(ops.contract(halves, 2 * halves, []), tf.int32)}

    assert np.asarray(loaded(build, {}, "a:2", "batch:a", impl)({})["sum"]) == 1
