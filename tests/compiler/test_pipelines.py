"""`layout=layers:AXIS` gives the unsplit numbers, while each stage holds only its own layers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshformer as mf
from meshformer.compat import mtf
from meshformer.compiler import Compiler
from meshformer.compiler.lowering import lower
from meshformer.compiler.pipeline import Schedule
from meshformer.config.registry import LAYERS
from meshformer.program import Target
from tests.helpers import (
    assert_close,
    assert_identical,
    assert_same_as_unsplit,
    lm,
    loss_curve,
    make_batch,
    packed_batch,
    tiny_hparams,
    tiny_trainer,
)

IMPLS = ["simd", "xla"]


def assert_same_steps(trainer, plain, steps=2):
    for step in range(steps):
        found, expected = (x.train_on_batch(make_batch(step)) for x in (trainer, plain))
        assert_close(found | {"flops": 0}, expected | {"flops": 0})


@given(st.integers(2, 13), st.integers(1, 3), st.integers(1, 14))
def test_each_block_meets_each_microbatch_once_and_after_the_block_before(stages, rounds, count):
    schedule = Schedule(stages, rounds, count)
    ticks, stage = np.indices((schedule.ticks, stages))
    laps, microbatch, active = map(np.asarray, schedule.at(ticks, stage))
    when = np.full((rounds * stages, count), -1)
    when[(laps * stages + stage)[active], microbatch[active]] = ticks[active]
    assert active.sum() == when.size and when.min() == 0 and when.max() == schedule.ticks - 1
    assert (np.diff(when, axis=0) > 0).all()
    if count >= stages:
        assert (schedule.ticks, schedule.idle) == (rounds * count + stages - 1, stages - 1)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.slow
def test_a_packed_encoder_decoder_with_data_and_tensor_splits(impl):
    values = {"encoder_replicate_factor": 2, "decoder_replicate_factor": 2, "use_bias": True}
    values |= {"position_encoding": "relative", "attention_dropout_broadcast_dims": ""}
    mesh = "s:2;a:2;b:2", "layers:s;batch:a;heads:b;d_ff:b;vocab:b", impl
    trainer = assert_same_as_unsplit(*mesh, packed_batch, num_microbatches=2, **values)
    plain, inputs = tiny_trainer(**values), [[3, 4, 5, 1], [6, 1]]
    assert list(trainer.get_weights()) == list(plain.get_weights())
    way = {"beam_size": 2} if impl == "simd" else {"sampling_temp": 1.0}
    np.testing.assert_array_equal(
        *(x.generate(inputs, batch_size=2, **way) for x in (trainer, plain))
    )


@pytest.mark.parametrize("impl", IMPLS)
def test_rounds_stored_split_recomputed_under_adafactor_and_moved(impl, tmp_path):
    """Adafactor's statistics, the gradient's norm and the checkpoint are those of single layers."""
    values = lm(*["drd"] * 6, optimizer="Adafactor", clip_grad_norm=0.5, d_model=128, d_ff=128)
    savings = {"storage_layout": "d_model:a", "recompute_grads": True}
    savings |= {"num_microbatches": 2, "pipeline_rounds": 2}
    trainer = tiny_trainer("a:2;s:3", "batch:a;layers:s", impl, **values, **savings)
    plain = tiny_trainer(**values)
    assert_same_steps(trainer, plain)
    name = "transformer/decoder/drd_4/dense_relu_dense/wi/kernel"
    assert_close(trainer.get_slot(name, "vr"), plain.get_slot(name, "vr"), 1e-4)

    trainer.save(tmp_path)
    moved = mf.load(tmp_path, "mesh_impl=simd,mesh_shape=,num_microbatches=1")
    assert_identical(moved.get_weights(), trainer.get_weights())
    assert_close(loss_curve(moved, 2), loss_curve(trainer, 2))
    moved.save(tmp_path)
    back = mf.load(tmp_path, f"mesh_impl={impl},mesh_shape=s:2,pipeline_rounds=3")
    assert_identical(back.get_weights(), moved.get_weights())
    assert_identical(back.get_slot(name, "vc"), moved.get_slot(name, "vc"))


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.slow
def test_experts_and_a_split_length_keep_the_losses_and_each_layers_metrics(impl):
    values = lm(*["att", "moe"] * 2, moe_num_experts=4, moe_hidden_size=8, optimizer="AdamW")
    values |= {"position_encoding": "rotary", "moe_padding_takes_capacity": False}
    layout = "layers:s;length:a;experts:a"
    trainer, plain = (
        tiny_trainer("s:2;a:2", layout, impl, num_microbatches=4, **values),
        tiny_trainer(**values),
    )
    assert_same_steps(trainer, plain)
    short = make_batch(rows=3)
    assert_close(trainer.evaluate(short), plain.evaluate(short))


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.slow
def test_adapters_train_and_decode_over_rounds(impl):
    values = lm(*["att"] * 8, lora_rank=2, lora_dropout=0.2, optimizer="SGD")
    rounds = {"num_microbatches": 4, "pipeline_rounds": 2}
    trainer, plain = (
        tiny_trainer("s:2", "layers:s", impl, **values, **rounds),
        tiny_trainer(**values),
    )
    assert_same_steps(trainer, plain)
    assert_close(trainer.get_weights(), plain.get_weights())
    np.testing.assert_array_equal(*(x.generate([[3, 4], [5]]) for x in (trainer, plain)))


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.slow
def test_twelve_stages_each_hold_one_layer(impl):
    values = lm(*["drd"] * 12, num_microbatches=2)
    trainer = assert_same_as_unsplit("s:12", "layers:s;", impl, **values)
    for name, variable in trainer.model.variables().items():
        if "drd_" in name:
            stage = int(name.split("/")[2].removeprefix("drd_"))
            assert variable._devices == [stage] and variable.spec.leading == (1,)


def test_each_stage_carries_its_own_state():
    values = lm("lstm", "lstm", stateful=True)
    assert_same_steps(tiny_trainer("s:2", "layers:s", **values), tiny_trainer(**values))


def test_what_an_idle_stage_computes_need_not_be_finite(monkeypatch):
    @mf.layers.repeatable
    def rough(x, context):
        """The second stage has a meaning only for what the first one gives."""
        y = context.dense(x, context.dims.d_model, context.dims.d_ff, "in")
        y = context.dense(y, context.dims.d_ff, context.dims.d_model, "out")
        return y + mtf.log(x + context.weight("floor", [], 1.0)) + 100

    LAYERS.names()
    monkeypatch.setitem(LAYERS._entries, "rough", rough)
    values = lm("rough", "rough", norm_position="post", use_bias=True, num_microbatches=2)
    trainers = tiny_trainer("s:2", "layers:s", **values), tiny_trainer(**values)
    start = {f"transformer/decoder/rough_{i}/floor": np.float32(x) for i, x in enumerate([9, 0])}
    start["transformer/decoder/layer_norm_bias"] = np.repeat([[0.0], [9.0], [0.0]], 16, 1)
    for trainer in trainers:
        trainer.set_weights(trainer.get_weights() | start)
    assert_close(*(trainer.gradients(make_batch()) for trainer in trainers))


def test_gradients_are_reduced_once_and_the_program_does_not_grow_with_the_microbatches():
    def program(count):
        values = lm("drd", "drd", batch_size=16, num_microbatches=count)
        values["problem_hparams"] = mf.ProblemHParams({"targets": 37})
        hparams = tiny_hparams("a:2;s:2", "batch:a;layers:s", **values)
        return lower(Compiler(hparams, mf.MtfTransformer, Target("xla")).check(), Target("xla"))

    few, many = program(4), program(8)
    assert few.code.count("dot_general") == many.code.count("dot_general")
    # The stage's two kernels, and a tick's rows forth and back.
    assert [x.bytes for x in many.traffic if x.axes == ("a",)] == [16 * 32 * 4] * 2
    assert [x.bytes for x in many.traffic if x.kind == "shift"] == [8 * 16 * 4] * 2 * 9


@pytest.mark.parametrize(
    ("mesh", "values", "message"),
    [
        (("s:4", "layers:s"), lm(*["att", "drd"] * 6), "4 equal groups(.|\n)*into 2, 3 or 6"),
        (("s:2", "layers:s"), lm(*["drd"] * 6, pipeline_rounds=2), "2 stages of 2 rounds needs 4"),
        (("s:2", "layers:s"), lm("att", "drd"), "decoder's 2 layers(.|\n)*No group"),
        (("s:2", "layers:s;batch:s"), lm("drd", "drd"), "that axis cannot also split batch"),
        (("s:2", "layers:s", "placement"), lm("drd", "drd"), "Set mesh_impl=simd"),
        (("s:2", "layers:s"), lm("drd", "drd", frozen_weights=["*drd_0*"]), "by their numbers"),
    ],
)
def test_what_cannot_be_a_pipeline_is_refused(mesh, values, message):
    with pytest.raises(mf.MeshformerError, match=message):
        tiny_trainer(*mesh, **values)
