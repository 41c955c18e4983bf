"""What a run from a pretrained model chooses for itself, and what it leaves as it was given."""

import json
from unittest import mock

import pytest

import meshformer as mf
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.checkpoint.settings import RunSettings
from meshformer.config.fine_tuning_defaults import batch_size, row_length
from meshformer.config.options import Origin
from meshformer.config.run_config import RunConfig
from meshformer.data import ByteVocabulary
from meshformer.data.batching.order import Reader
from meshformer.interop.describing import hparams_of
from meshformer.interop.huggingface.source import read_config
from meshformer.program.schedule import learning_rate
from meshformer.runs.earlier import Earlier, Start
from meshformer.runs.resolve import DataStatistics, resolve
from tests.helpers import LM, tiny_hparams
from tests.interop.pretrained import LLAMA, write_model

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 576,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 1,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def model(tmp_path):
    def described(**config):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | config))
        hparams = read_config(tmp_path / "config.json")[2].attributed_to(Origin.SOURCE)
        settings = RunSettings(hparams, "mtf_transformer", 0, pretrained=mock.sentinel.files)
        return Earlier(Start.FROM_PRETRAINED, settings, True)

    return described


def run_from(earlier, hparams="", rows=800, named=None, fitted=None, **flags):
    request, problem = RunConfig.of({"hparams": hparams, **flags}), earlier.settings.hparams
    if earlier.start == Start.RESUME:
        stored = RunConfig().assign(Origin.STORED, **earlier.settings.config.stored())
        request = stored.overridden_by(request)
    readers = [Reader("data", "1", "x", rows)]
    data = DataStatistics(problem.problem_hparams, fitted or {}, readers, {}, "x", "y", False)
    return resolve(request, named, earlier, data)


def after(run, start):
    run.settings.hparams.attributed_to(Origin.STORED)
    return Earlier(start, run.settings, True, step=7 if start == Start.RESUME else 0)


def rates(run):
    return [learning_rate(run.settings.hparams, step) for step in range(run.last_step + 1)]


@pytest.mark.parametrize(
    ("width", "hparams", "peak"),
    [
        (576, "", 6.9e-5),
        (576, "lora_rank=8", 1.4e-3),
        (576, "lora_rank=64", 1.4e-3),
        (4096, "", 9.8e-6),
        (4096, "lora_rank=8", 2e-4),
        (4096, "lora_rank=8,lora_alpha=64", 4.9e-5),
        (64, "", 7.8e-5),
        (576, "learning_rate=0.5", 0.5),
        (576, "learning_rate_constant=0.5", 0.5),
    ],
)
def test_the_rate_rises_to_a_peak_that_suits_the_width_and_falls_to_zero(
    model, width, hparams, peak
):
    found = rates(run_from(model(hidden_size=width), hparams, train_steps=100))
    assert [found[n] / peak for n in (5, 10, 80, 90, 100)] == pytest.approx([0.5, 1, 1, 0.5, 0])


def test_a_classifier_and_t5_have_rates_of_their_own(model):
    assert max(rates(run_from(model(model_type="t5", d_model=768, hidden_size=768)))) == 1.3e-4
    run = run_from(model(hidden_size=768), fitted={"class_labels": ["no", "yes"]})
    assert max(rates(run)) == 3.9e-5


@pytest.mark.parametrize(
    ("rows", "steps"), [(1, 1), (10, 10), (96, 40), (800, 300), (4000, 1000), (80_000, 10_000)]
)
def test_the_length_follows_from_the_data(model, rows, steps):
    run = run_from(model(), rows=rows)
    assert run.last_step == run.settings.hparams.train_steps == steps
    assert max(rates(run)) > 0


@pytest.mark.parametrize(
    ("flags", "stop", "end"),
    [
        ({"epochs": 2}, 200, 200),
        ({"hparams": "train_steps=70"}, 70, 70),
        ({"hparams": "train_steps=70", "train_steps": 30}, 30, 70),
    ],
)
def test_the_schedule_fits_a_length_that_is_given(model, flags, stop, end):
    run = run_from(model(), **flags)
    hparams = run.settings.hparams
    assert run.last_step == stop
    assert 10 * hparams.learning_rate_warmup_steps == 5 * hparams.learning_rate_decay_steps == end


@pytest.mark.parametrize(
    ("tokens", "shortest", "length"), [(5000, 50, 64), (100_000, 50, 512), (10**9, 50, 1024)]
)
def test_small_data_gets_short_rows(model, tokens, shortest, length):
    assert row_length(model().settings.hparams, tokens, shortest) == length


def adapters(hparams):
    return hparams.lora_targets, hparams.lora_alpha, hparams.lora_experts


@pytest.mark.parametrize(
    ("family", "given", "chosen"),
    [
        ("llama", "", (["all-linear"], 16, "all")),
        ("llama", "lora_targets=[],lora_alpha=8", ([], 8, "all")),
        ("llama", "task=dpo", ([], 8, "all")),
        ("mixtral", "", (["all-linear"], 16, "shared")),
        ("mixtral", "lora_experts=all", (["all-linear"], 16, "all")),
        ("mixtral", "lora_targets=[up_proj]", (["up_proj"], 16, "all")),
    ],
)
def test_train_and_plan_choose_the_same_adapters(model, tmp_path, family, given, chosen):
    earlier, given = model(model_type=family, num_key_value_heads=2), f"lora_rank=4,{given}"
    assert adapters(run_from(earlier, given).settings.hparams) == chosen
    assert adapters(hparams_of(str(tmp_path), given)[0]) == chosen


def test_a_schedule_a_set_and_a_post_training_task_keep_their_own_rates(model):
    assert set(rates(run_from(model(), "learning_rate_schedule=constant"))) == {6.9e-5}
    dpo = run_from(model(), "lora_rank=4", task="dpo")
    assert (set(rates(dpo)), dpo.last_step, dpo.chosen) == ({1e-5}, 1000, set())
    named = mf.get_hparams("meshformer_lm_tiny")
    run = run_from(model(), named=named, hparams_set="meshformer_lm_tiny")
    assert (run.last_step, run.chosen) == (named.train_steps, set())
    assert run.settings.hparams.learning_rate_schedule == named.learning_rate_schedule


def test_a_resumed_run_chooses_nothing_again(model):
    first = run_from(model(), "lora_rank=4")
    again = run_from(after(first, Start.RESUME), rows=80)
    assert again.settings.hparams.values() == first.settings.hparams.values()
    # This is what a run stored before there were such defaults.
    old = model().settings
    old.hparams.update(lora_rank=4)
    resumed = run_from(Earlier(Start.RESUME, old, True, step=7))
    assert (set(rates(resumed)), resumed.last_step) == ({1e-4}, 1000)
    assert adapters(resumed.settings.hparams) == ([], 8, "all")


def test_a_run_from_a_run_inherits_what_was_given_and_chooses_the_rest_anew(model):
    first = run_from(model(), fitted={"max_length": 64})
    second = run_from(after(first, Start.FROM_RUN), "lora_rank=4", rows=96)
    direct = run_from(model(), "lora_rank=4", rows=96)
    assert second.settings.hparams.values() == direct.settings.hparams.values()

    dpo = run_from(after(first, Start.FROM_RUN), task="dpo")
    assert (set(rates(dpo)), dpo.settings.hparams.max_length) == ({1e-6}, 1024)
    assert rates(run_from(after(dpo, Start.FROM_RUN))) == rates(first)

    given = run_from(model(), "learning_rate=0.5,batch_size=2")
    later = run_from(after(given, Start.FROM_RUN))
    assert (max(rates(later)), later.settings.hparams.batch_size) == (0.5, 2)


@pytest.mark.parametrize("flags", [{"train_steps": 20}, {"epochs": 2}])
def test_a_run_never_inherits_the_length_that_was_given_for_other_data(model, flags):
    first = after(run_from(model(), **flags), Start.FROM_RUN)
    assert run_from(first).last_step == 300
    assert run_from(first, task="dpo").last_step == 1000


@pytest.mark.parametrize(
    "schedule",
    [
        "constant * linear_warmup * linear_decay",
        "linear_warmup*linear_decay",
        "constant*linear_warmup*rsqrt_decay",
        "constant*linear_warmup*single_cycle_cos_decay",
    ],
)
def test_a_schedule_that_is_given_reaches_the_default_rate(model, schedule):
    found = rates(run_from(model(), f"learning_rate_schedule={schedule}"))
    assert (found.index(max(found)), max(found)) == (30, pytest.approx(6.9e-5))


def pre_trained(name, hparams=""):
    named = mf.get_hparams(name, hparams)
    named.problem_hparams = mf.ProblemHParams({"targets": 128})
    settings = RunSettings(named.attributed_to(Origin.STORED), "mtf_transformer", 0)
    settings.hparams_set = name
    return Earlier(Start.FROM_RUN, settings, True)


@pytest.mark.parametrize(
    ("name", "earlier", "given", "peak"),
    [
        ("meshformer_lm_base", "", "", 6e-5),
        ("meshformer_lm_base", "", "lora_rank=8", 6e-4),
        ("meshformer_lm_base", "learning_rate=0.02,learning_rate_is_peak=true", "", 2e-3),
        ("meshformer_lm_base", "", "learning_rate=0.5", 0.5),
        ("mtf_transformer_base_lm", "", "", 1e-3),
        ("mtf_transformer_base_lm", "", "optimizer=AdamW", 7.8e-5),
    ],
)
def test_a_run_from_our_own_pre_training_has_a_schedule_of_its_own(name, earlier, given, peak):
    run = run_from(pre_trained(name, earlier), given, fitted={"batch_size": 8})
    found = rates(run)
    assert run.last_step == 300
    assert [found[n] / peak for n in (15, 30, 240, 270, 300)] == pytest.approx([0.5, 1, 1, 0.5, 0])
    assert rates(run_from(after(run, Start.RESUME))) == found


def test_the_rate_of_pre_training_holds_for_later_runs_and_its_set_repeats_it():
    name = "meshformer_lm_base"
    first = run_from(pre_trained(name))
    dpo = run_from(after(first, Start.FROM_RUN), task="dpo")
    assert (set(rates(dpo)), dpo.last_step) == ({1e-6}, 1000)
    assert rates(run_from(after(dpo, Start.FROM_RUN))) == rates(first)
    assert max(rates(run_from(after(first, Start.FROM_RUN), "lora_rank=8"))) == 6e-4
    for earlier in (pre_trained(name), after(first, Start.FROM_RUN)):
        again = run_from(earlier, hparams_set=name)
        assert (again.last_step, max(rates(again)), again.chosen) == (20_000, 6e-4, set())


@pytest.mark.parametrize(
    ("rows", "microbatches", "size"), [(5, 1, 8), (1000, 1, 32), (10**6, 1, 256), (5, 16, 16)]
)
def test_small_data_gets_fewer_rows_than_pre_training_had(rows, microbatches, size):
    hparams = mf.get_hparams("meshformer_lm_base", f"num_microbatches={microbatches}")
    assert batch_size(hparams, rows) == size


def test_a_run_from_a_saved_model_stores_what_it_chose(book, tmp_path):
    mf.Trainer(tiny_hparams(**LM, batch_size=64), vocabulary=ByteVocabulary()).save(tmp_path / "a")
    mf.train(tmp_path / "b", warm_start_from=tmp_path / "a", train_data=book, train_steps=0)
    stored = RunFolder(tmp_path / "b").read_settings()
    assert (stored.hparams.batch_size, stored.hparams.learning_rate_constant) == (8, 1e-3)
    assert stored.pre_training_rate == 0.01


@pytest.mark.slow
def test_a_run_says_what_it_chose_and_load_agrees(tmp_path, caplog):
    write_model(base := tmp_path / "base", LLAMA | {"max_position_embeddings": 256})
    data = tmp_path / "data.jsonl"
    data.write_text((json.dumps({"prompt": "a", "completion": "b"}) + "\n") * 4)
    flags = {"warm_start_from": base, "train_data": data, "eval_data": data}
    with caplog.at_level("INFO", "meshformer"):
        trained = mf.train(tmp_path / "run", hparams="lora_rank=2", **flags).hparams
    assert (
        "Defaults for this model and data: lora_targets=[all-linear], lora_alpha=16, "
        "max_length=32, batch_size=8, train_steps=1, learning_rate=0.0016, 0 steps of warm-up"
    ) in caplog.text
    loaded = mf.load(base, "lora_rank=2").hparams
    assert adapters(loaded) == adapters(trained)
    assert learning_rate(loaded, 10**6) == learning_rate(trained, 0)
