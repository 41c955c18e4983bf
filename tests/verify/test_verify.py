"""`meshformer verify` passes sound models, and catches planted faults."""

import json

import numpy as np
import pytest

import meshformer as mf
from meshformer.compat import mtf, tf
from meshformer.compiler import Compiler
from meshformer.config.registry import LAYERS, MODELS
from meshformer.ops.base import Op, like
from meshformer.planning.costs import training_step
from meshformer.planning.shrinking import MOST_DEVICES, shrunk
from meshformer.program.shapes import mesh_spec
from meshformer.verify.divergence import TOLERANCE, difference, first_divergence
from meshformer.verify.verification import verify
from tests.helpers import IMPLS, LM, make_batch, overrides, tiny_hparams, tiny_trainer

TINY_SET = "--hparams_set=mtf_transformer_single"


class Total(Op):
    """Sums the last dimension. Unless it is `complete`, it forgets the all-reduce."""

    def __init__(self, x, complete):
        super().__init__("total", [x], [(x.shape.dims[:-1], x.dtype)])
        self.complete = complete

    def compute(self, on, x):
        part = on.map(lambda x: tf.reduce_sum(x, -1), x)
        return on.summed(part, self.inputs[0].shape.dims[-1:]) if self.complete else part

    def backward(self, dy):
        return [mtf.broadcast(dy, self.inputs[0].shape)]


class Spread(Op):
    """Repeats along a dimension. It is right, and its gradient forgets the all-reduce."""

    def __init__(self, x, other):
        super().__init__("spread", [x, other], [like(other)])

    def compute(self, on, x, other):
        return on.map(lambda x, other: x[..., None] + other, x, other)

    def backward(self, dy):
        return [Total(dy, complete=False).output, dy]


def hidden(x, context):
    return context.dense(x, context.dims.d_model, context.dims.d_ff, "wi")


def forgetful(x, context):
    return x * Total(hidden(x, context), complete=False).output


def forgetful_backward(x, context):
    y = Spread(mtf.reduce_sum(x, reduced_dim=x.shape[-1]), hidden(x, context)).output
    return x * Total(y, complete=True).output * 0.01


def shifted(x, by=1):
    return mtf.shift(x, by, x.shape[-2], wrap=False)


def within_examples(y, context, by=1):
    if (segment := context.tokens.segment) is None:
        return y
    return y * mtf.to_float(mtf.equal(segment, mtf.shift(segment, by, y.shape[-2], wrap=False)))


def ignores_the_cache(x, context):
    return within_examples(shifted(x), context)


def reads_ahead(x, context):
    return within_examples(shifted(x, -1), context, -1)


def leaks(x, context):
    return context.shift("x", x) if context.cache else shifted(x)


def misreads_the_cache(x, context):
    """It is right, but for a step that takes what it has just stored for the earlier token."""
    if context.step_position is None:
        return context.shift("x", x)
    context.cache.remember("x", x)
    return x


def takes_one_token_for_many(x, context):
    if context.step_position is None:
        return context.shift("x", x)
    context.cache.remember("x", x, any_step=True)
    return mtf.broadcast(context.cache.previous("x"), x.shape)


def sound(x, context):
    return context.shift("x", x, 2) + context.carry("state", x, mtf.sigmoid(x))


@pytest.fixture
def planted(monkeypatch):
    LAYERS.names()
    mixers = ignores_the_cache, reads_ahead, leaks, misreads_the_cache, takes_one_token_for_many
    for layer in (forgetful, forgetful_backward, sound, *mixers):
        monkeypatch.setitem(LAYERS._entries, layer.__name__, layer)


def flags(layout, layers, **values):
    values = LM | {"mesh_shape": "all:2", "layout": layout, "decoder_layers": layers} | values
    return "verify", TINY_SET, f"--hparams={overrides(**values)}", "--vocab_size=37"


@pytest.mark.parametrize("impl", IMPLS)
def test_a_missing_all_reduce_is_caught_and_named(cli, planted, impl):
    out = cli(*flags("d_ff:all", ["drd", "drd", "forgetful"], mesh_impl=impl), status=1).out
    assert (
        "first tensor that differs is\n  transformer/decoder/forgetful_2/total [batch, length]"
        in out
    )


def test_a_fault_in_the_backward_pass_alone_is_caught(cli, planted):
    verdict = json.loads(cli(*flags("d_ff:all", ["forgetful_backward"]), "--json", status=1).out)
    assert verdict["largest"]["logits"]["relative"] < TOLERANCE
    assert verdict["largest"]["gradients"]["relative"] > 0.01
    assert not verdict["same"] and "spread/gradients/total" in verdict["first"]["tensor"]


def test_the_faulty_layer_passes_where_its_sum_is_not_split(cli, planted):
    out = cli(*flags("batch:all", ["forgetful"], activation_dtype="bfloat16")).out
    assert "3 steps in float32" in out and "the same, up to rounding" in out
    assert all(f"\n{kind} " in out for kind in ("logits", "loss", "gradients", "update"))


@pytest.mark.parametrize(
    ("layer", "fault"),
    [
        ("ignores_the_cache", "Decoding from the cache gives other logits"),
        ("misreads_the_cache", "Decoding from the cache gives other logits"),
        ("takes_one_token_for_many", "Decoding from the cache gives other logits"),
        ("reads_ahead", "reads later tokens"),
        ("leaks", "leaks between the examples"),
        ("sound", "the same, up to rounding"),
    ],
)
def test_a_layer_that_mixes_positions_wrongly_is_caught(cli, planted, layer, fault):
    assert fault in cli(*flags("length:all", [layer]), "--steps=1", status=layer != "sound").out


@pytest.mark.slow
def test_no_operation_of_a_sound_model_is_blamed():
    values = {"use_bias": True, "normalization": "layer"}
    split = tiny_trainer(
        "a:2;b:2",
        "length:a;heads:b;vocab:b",
        storage_layout="d_model:a",
        recompute_grads=True,
        **values,
    )
    optimizers = split.optimizer, tiny_trainer(**values).optimizer
    assert first_divergence(*optimizers, make_batch(), isolated=True, tolerance=TOLERANCE) is None


class Regression(mf.MtfModel):
    def example_batch(self):
        return {"inputs": np.zeros((1, 6), np.float32)}

    def hidden(self, x):
        return mf.layers.dense(x, x.shape[-1], mtf.Dimension("hidden", 4))

    def mtf_model_fn(self, features, mesh):
        y = self.hidden(self.import_feature(mesh, features["inputs"], "features"))
        return y, mtf.square(y - 1)


def test_a_users_model_is_verified():
    verdict = verify(tiny_hparams("all:2", "features:all"), Regression, steps=2, seed=0)
    assert (verdict.first, verdict.steps) == (None, 2)
    assert 0 < verdict.largest["gradients"].relative < TOLERANCE


def test_rounding_across_a_kink_is_no_fault():
    class Kinked(Regression):
        def hidden(self, x):
            y = super().hidden(x)
            # These terms sum to 1 from left to right, and to 0 as two halves.
            terms = mtf.import_tf_tensor(x.mesh, tf.constant([0, 2.0**25, -(2.0**25), 1]), "t:4")
            in_turn = lambda x: sum(tf.unstack(x))  # noqa: E731
            near_zero = mf.ops.local(in_turn, [terms], [], tf.float32)
            return y + 0.01 * mtf.cast(mtf.greater(near_zero, 0.5), tf.float32)

    verdict = verify(tiny_hparams("all:2", "t:all"), Kinked, steps=1, seed=0)
    assert verdict.largest["logits"].relative > TOLERANCE
    assert verdict.first is None


def test_differences():
    wanted = np.array([4.0, -np.inf, 0.0])
    assert difference("x", np.array([4.0, -np.inf, 1.0]), wanted).relative == 0.25
    assert difference("x", np.array([4.0, -np.inf, 1.0]), wanted, floor=10).relative == 0.1
    assert difference("x", np.array([4.0, -np.inf, np.nan]), wanted).relative == np.inf
    assert difference("x", np.array([2**30 + 1]), np.array([2**30])).relative == np.inf


def test_a_large_set_is_refused_and_then_shrunk(cli):
    large = "verify", "--hparams_set=mtf_transformer_paper_lm_5", "--steps=1"
    mesh = "--hparams=mesh_shape=batch:2;model:2"
    assert "Add --shrink" in cli(*large, mesh, status=2).err
    verdict = json.loads(cli(*large, mesh, "--shrink", "--json").out)
    assert (verdict["same"], verdict["mesh_shape"]) == (True, "batch:2;model:2")


def test_shrinking_does_not_mend_an_illegal_layout(cli):
    mesh = "--hparams=mesh_shape=all:3,layout=heads:all"
    assert "3 does not divide 8" in cli("verify", TINY_SET, mesh, "--shrink", status=2).err


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mtf_transformer_paper_tr_6_mesh_64_8", ""),
        ("mtf_transformer_base_lm", "num_memory_heads=2,num_microbatches=4"),
        ("mtf_transformer_base_lm", "mesh_shape=a:3,layout=length:a,max_length=96"),
        ("mtf_transformer_base_lm", "mesh_shape=batch:32,storage_layout=d_model:batch"),
        ("mtr_lm_v1", ""),
        ("mtr_tr_dense_0_h2_16", ""),
    ],
)
def test_a_shrunk_set_is_small_and_split_in_the_same_way(name, changes):
    hparams = mf.get_hparams(name, changes)
    hparams.problem_hparams = mf.ProblemHParams({"inputs": 32768, "targets": 32768})
    small = shrunk(hparams, mf.MtfTransformer)
    before, step = mesh_spec(hparams), training_step(Compiler(small, mf.MtfTransformer))
    assert (step.mesh.layout, step.mesh.storage) == (before.layout, before.storage)
    assert step.mesh.size == min(before.size, MOST_DEVICES)
    assert sum(weight.shape.size for weight in step.graph.trainable_variables) < 10**6


def test_a_registered_model_without_an_example_gets_tokens(cli, monkeypatch):
    class Bag(mf.MtfModel):
        def mtf_model_fn(self, features, mesh):
            x = self.import_feature(mesh, tf.cast(features["targets"], tf.float32), "length")
            y = mf.layers.dense(x, x.shape[-1], mtf.Dimension("hidden", 4))
            return y, mtf.square(y)

    monkeypatch.setitem(MODELS._entries, "bag", Bag)
    _, *given = flags("hidden:all", ["drd"])
    assert json.loads(cli("verify", *given, "--model=bag", "--json").out)["same"]
    assert json.loads(cli("plan", *given, "--model=bag", "--json").out)["parameters"] == 8 * 4
