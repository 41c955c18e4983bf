"""`resolve` and the declarations of flags, which need no files and no runtime."""

import copy

import numpy as np
import pytest

import meshformer as mf
from meshformer.checkpoint.settings import RunSettings
from meshformer.cli.main import program
from meshformer.config.options import Origin
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.program.schedule import learning_rate
from meshformer.runs.config_file import config_text, read_config
from meshformer.runs.earlier import Earlier, Start
from meshformer.runs.resolve import resolve


def first_run(**flags):
    return resolve(RunConfig.of(flags), mf.get_hparams("meshformer_lm_tiny"), None).settings


def resumed(settings, **flags):
    request = RunConfig().assign(Origin.STORED, **settings.config.stored())
    request = request.overridden_by(RunConfig.of(flags))
    return resolve(request, None, Earlier(Start.RESUME, settings, True, step=7))


def test_each_value_knows_its_origin_and_no_argument_is_changed():
    source = first_run(hparams="d_model=8")
    source.hparams.attributed_to(Origin.SOURCE)
    request = RunConfig.of({"hparams": "batch_size=2", "train_steps": "9"})
    named, earlier = mf.get_hparams("meshformer_demo"), Earlier(Start.FROM_PRETRAINED, source, True)
    before = request.copy(), named.copy(), source.hparams.copy()
    hparams = resolve(request, named, earlier).settings.hparams
    assert (request, named, source.hparams) == before
    assert (hparams.d_model, hparams.batch_size, hparams.train_steps) == (8, 2, 9)
    names = "z_loss", "optimizer", "d_model", "train_steps", "batch_size"
    origins = Origin.DEFAULT, Origin.SET, Origin.SOURCE, Origin.DERIVED, Origin.USER
    assert tuple(map(hparams.origin_of, names)) == origins


def test_a_free_change_is_not_recorded_and_another_is():
    settings = first_run(hparams="mesh_shape=all:2", train_steps=9)
    run = resumed(settings, hparams="mesh_shape=all:4,weight_decay=0.5", local_eval_frequency=3)
    assert [(x.step, x.name, x.new) for x in run.changes] == [(7, "weight_decay", 0.5)]
    assert (run.last_step, run.settings.hparams.mesh_shape) == (9, "all:4")


@pytest.mark.parametrize(
    ("flags", "stop", "end"),
    [
        ({}, 500, 2000),
        ({"train_steps": 900}, 900, 900),
        ({"train_steps": 900, "hparams": "train_steps=2000"}, 900, 2000),
        ({"hparams": "train_steps=3000"}, 3000, 3000),
    ],
)
def test_where_a_resumed_run_stops_and_where_its_schedule_ends(flags, stop, end):
    run = resumed(first_run(train_steps=500, hparams="train_steps=2000"), **flags)
    assert (run.last_step, run.settings.hparams.train_steps) == (stop, end)


def test_the_rate_that_was_named_last_holds_and_a_stored_run_keeps_its_own():
    def peak(settings):
        return max(learning_rate(settings.hparams, step) for step in range(300))

    def stored(settings):
        document = settings.to_json() | {"format_version": 4}
        return RunSettings.from_json(document, None)

    first = stored(first_run(hparams="learning_rate=0.5"))
    assert peak(first) == peak(resumed(first).settings) == 0.5
    usual = first.hparams.learning_rate_constant
    second = stored(resumed(first, hparams={"learning_rate_constant": usual}).settings)
    assert peak(second) == peak(first_run())
    assert peak(resumed(second, hparams="learning_rate=0.5").settings) == 0.5
    # An earlier release stored the override, and did not read it.
    first.hparams.assign(Origin.STORED, learning_rate_is_peak=False)
    assert peak(resumed(first, hparams="learning_rate=0.5").settings) == peak(first_run())


def test_a_config_file_whose_aliases_expand_to_gigabytes_is_refused(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text("train_data: &files [a, b]\neval_data: *files\n")
    assert read_config(file).eval_data == ("a", "b")
    file.write_text(f"vocab: &x {'x' * 400_000}\ntrain_data: [{'*x,' * 20_000}]\n")
    with pytest.raises(mf.MeshformerError, match="aliases"):
        read_config(file)


def test_a_change_dates_from_the_checkpoint_that_a_run_falls_back_to():
    changed = resumed(first_run(), hparams="batch_size=2").settings
    run = resolve(changed.config, None, Earlier(Start.RESUME, changed, True, step=3))
    assert [(x.step, x.name) for x in run.changes] == [(3, "batch_size")]
    assert run.settings.changes == run.changes


def test_a_pretrained_model_decides_its_experts_and_the_form_of_its_adapters():
    source = first_run(hparams="moe_loss_coef=0,lora_fused_qkv=true")
    earlier, named = Earlier(Start.FROM_PRETRAINED, source, True), mf.get_hparams("meshformer_demo")
    hparams = resolve(RunConfig(), named, earlier).settings.hparams
    assert (hparams.moe_loss_coef, hparams.lora_fused_qkv) == (0, True)


def test_values_as_python_programs_have_them():
    flags = RunConfig.of({"eval_steps": np.int64(2), "hparams": {"use_bias": np.True_}})
    hparams = first_run(**flags.given()).hparams
    copy.copy(hparams).use_bias = False
    assert (flags.eval_steps, hparams.use_bias) == (2, True)


def test_a_flag_a_key_and_a_keyword_are_one_declaration(tmp_path):
    options = {name for x in program.get_command(None, "train").params for name in x.opts}
    assert {f"--{name}" for name in FLAGS["train"]} <= options
    keywords = {"train_data": ["a", "b"], "epochs": 1e-3, "input_column": 2, "data_weights": [3, 1]}
    config = RunConfig.of(keywords | {"hparams": {"mesh_shape": "", "class_labels": ["a,b", "no"]}})
    (tmp_path / "mine.yaml").write_text(config_text(config))
    assert read_config(tmp_path / "mine.yaml") == config
    assert (config.input_column, config.data_weights) == ("2", "3,1")
