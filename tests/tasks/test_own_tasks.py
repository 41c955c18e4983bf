"""Users' own tasks and models, written with public names only."""

import json
import math
import re
import runpy

import numpy as np
import pytest

import meshformer as mf
from meshformer import mtf
from meshformer.config.registry import TASKS
from meshformer.config.run_config import RunConfig
from meshformer.data import ByteVocabulary, DataSpec, prepare
from tests.helpers import (
    IMPLS,
    LM,
    NO_DROPOUT,
    ROOT,
    VOCAB_SIZE,
    assert_close,
    assert_identical,
    assert_same_as_unsplit,
    lm,
    make_batch,
    metrics,
    overrides,
    tiny_hparams,
    tiny_trainer,
)


@mf.register_task
class Anchored(mf.tasks.LanguageModel):
    own_hparams = {"kl_weight": 0.5}
    metrics = {"kl": "min", "loss": "min"}

    def loss(self, outputs):
        log_ratio = outputs.reference.log_probs() - outputs.log_probs()
        kl = mtf.exp(log_ratio) - log_ratio - 1
        outputs.add_metric("kl", kl)
        return outputs.cross_entropy() + self.hparams.kl_weight * outputs.mean(kl)


@mf.register_task
class Weighted(mf.tasks.RecordTask):
    """Each answer's log-probability, weighted by its reward, with a bonus for each token."""

    columns = ("question", "answer", "reward")
    features = {"reward": mf.tasks.Feature(), "place": mf.tasks.Feature(int, per_token=True)}

    def encode(self, record, encoder):
        example = encoder.example(record["question"], record["answer"])
        return {
            "targets": example,
            "reward": float(record["reward"]),
            "place": range(len(example.ids)),
        }

    def loss(self, outputs):
        log_probs = outputs.log_probs()
        outputs.add_metric("place", outputs.feature("place"))
        sums = mtf.reduce_sum(log_probs, reduced_dim=log_probs.shape[-1])
        return outputs.mean(-outputs.feature("reward") * sums)


@mf.register_task
class Preferred(mf.tasks.RecordTask):
    columns = ("prompt", "chosen", "rejected")
    token_features = ("chosen", "rejected")

    def encode(self, record, encoder):
        return {x: encoder.example(record["prompt"], record[x]) for x in self.token_features}

    def loss(self, outputs):
        def gain(outputs):
            ratio = outputs.log_probs() - outputs.reference.log_probs()
            return mtf.reduce_sum(ratio, reduced_dim=ratio.shape[-1])

        return outputs.mean(mtf.softplus(gain(outputs.of("rejected")) - gain(outputs)))


def targets(seed=0):
    return {"targets": make_batch(seed)["targets"]}


def log_probs(trainer, batch):
    """The log-probability of each real target, computed in NumPy from the whole logits."""
    logits = trainer.predict(batch, verbose=0).astype(np.float64)
    logits -= np.log(np.exp(logits).sum(-1, keepdims=True))
    return np.take_along_axis(logits, batch["targets"][..., None], -1)[..., 0][batch["targets"] > 0]


def test_the_reference_is_the_starting_model_without_dropout_or_metrics():
    trainer, batch = tiny_trainer(**LM, task="anchored"), targets()
    start = log_probs(trainer, batch)
    # Only the model's own dropout makes the two differ before the first update.
    assert trainer.evaluate(batch, verbose=0)["kl"] == pytest.approx(0, abs=1e-6)
    for _ in range(8):
        trainer.train_on_batch(batch)
    now, logs = log_probs(trainer, batch), trainer.evaluate(batch, verbose=0)
    kl = np.mean(np.exp(start - now) - (start - now) - 1)
    assert kl > 0.01
    assert_close([logs["kl"], logs["loss"]], [kl, 0.5 * kl - now.mean()])

    plain = tiny_trainer(**LM)
    plain.set_weights(trainer.get_weights())
    usual = plain.evaluate(batch, verbose=0)
    assert logs.keys() == {*usual, "kl"}
    assert_close({name: logs[name] for name in usual} | {"loss": usual["loss"]}, usual)


@pytest.mark.parametrize("impl", IMPLS)
def test_a_kl_term_is_the_same_on_any_mesh(impl):
    layout = "batch:a;heads:b;d_ff:b;vocab:b"
    assert_same_as_unsplit("a:2;b:2", layout, impl, targets, **LM, task="anchored")


def weighted_batch(seed=0):
    rewards = np.random.default_rng(seed).normal(size=4).astype(np.float32)
    return targets(seed) | {"reward": rewards, "place": np.tile(np.arange(8), (4, 1))}


def preferred_batch(seed=0):
    return dict(zip(["chosen", "rejected"], make_batch(seed).values(), strict=True))


def step_with_experts(loss, batch, monkeypatch, **values):
    monkeypatch.setattr(Preferred, "loss", lambda _, outputs: loss(outputs))
    model = lm("moe", moe_num_experts=2, moe_hidden_size=8, moe_dropless=True, moe_loss_coef=1.0)
    return tiny_trainer(**model | NO_DROPOUT | values, task="preferred").train_on_batch(batch)


def row_loss(outputs):
    log_probs = outputs.log_probs()
    return outputs.mean(-mtf.reduce_sum(log_probs, reduced_dim=log_probs.shape[-1]))


def test_the_experts_loss_beside_a_mean_over_rows_does_not_depend_on_the_padding(monkeypatch):
    # Short rows are padded to 33 tokens on one device, and to 34 with the length split.
    losses = [
        step_with_experts(row_loss, preferred_batch(), monkeypatch, max_length=66, **mesh)["loss"]
        for mesh in ({}, {"mesh_shape": "a:2", "layout": "length:a"})
    ]
    assert_close(*losses)


def test_the_experts_loss_of_each_pass_counts_once(monkeypatch):
    orders = [
        lambda outputs: row_loss(outputs) + row_loss(outputs.of("rejected")),
        lambda outputs: row_loss(outputs.of("rejected")) + row_loss(outputs),
    ]
    first, second = (step_with_experts(x, preferred_batch(), monkeypatch) for x in orders)
    assert_close(first["loss"], second["loss"])


def test_means_over_the_tokens_of_two_texts_are_refused(monkeypatch):
    def loss(outputs):
        return outputs.cross_entropy() + outputs.of("rejected").cross_entropy()

    with pytest.raises(mf.MeshformerError, match=r"tokens of chosen and .* tokens of rejected"):
        step_with_experts(loss, preferred_batch(), monkeypatch)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize(
    ("task", "batch"), [("weighted", weighted_batch), ("preferred", preferred_batch)]
)
def test_a_tasks_own_features_and_a_second_text_are_the_same_on_any_mesh(task, batch, impl):
    assert_same_as_unsplit("a:2;b:2", "batch:a;vocab:b", impl, batch, **LM, task=task)


def test_a_run_keeps_its_reference_when_it_resumes_and_exports_without_it(
    tmp_path, cli, monkeypatch
):
    (tmp_path / "book.txt").write_text("one two three four five " * 20)
    llama = "position_encoding=rotary,activation=swiglu,scale_attention=true"
    hparams = f"{overrides(**LM, **NO_DROPOUT)},{llama},scale_shared_logits=false"
    flags = {"train_data": tmp_path / "book.txt", "log_step_count_steps": 1}
    base = {"hparams_set": "mtf_transformer_single", "hparams": hparams, "task": "anchored"}
    mf.train(tmp_path / "base", train_steps=3, **base, **flags)
    flags |= {"warm_start_from": tmp_path / "base", "task": "anchored"}
    flags["hparams"] = "kl_weight=2,learning_rate=0.01,learning_rate_schedule=constant"
    mf.train(tmp_path / "whole", train_steps=4, **flags)
    mf.train(tmp_path / "parts", train_steps=2, **flags)
    first = json.loads((tmp_path / "parts" / "metrics.jsonl").read_text().splitlines()[0])
    # The source had a reference of its own, and the new run's is the source's trained weights.
    assert first["kl"] == pytest.approx(0, abs=1e-6)
    (tmp_path / "base").rename(tmp_path / "gone")
    mf.train(tmp_path / "parts", train_steps=4)
    assert_identical(metrics(tmp_path / "parts", "train"), metrics(tmp_path / "whole", "train"))
    assert_close(mf.evaluate(tmp_path / "parts")["loss"], metrics(tmp_path / "whole", "eval")[4])
    assert len(list((tmp_path / "parts" / "checkpoints").glob("frozen-*"))) == 1
    with pytest.raises(mf.MeshformerError, match="would change the task's reference model"):
        mf.train(tmp_path / "parts", train_steps=5, hparams="frozen_weights=[*embedding*]")
    # The task's first metric ranks the checkpoints, and the KL divergence grows.
    assert mf.load(tmp_path / "parts", step="best").step == 2

    monkeypatch.delitem(TASKS._entries, "anchored")
    run = f"--output_dir={tmp_path}/parts"
    assert "task anchored, which is not registered" in cli("eval", run, status=2).err
    cli("export", run, "--format=huggingface", f"--export_dir={tmp_path}/out")
    exported, batch = mf.load(tmp_path / "out"), targets()
    assert_close(
        log_probs(exported, batch), log_probs(mf.load(tmp_path / "parts", "task="), batch), 1e-2
    )


RECORDS = [("a", "bc", 1.5), ("de", "f", -1), ("g", "hij", 0.25)]


def test_a_task_reads_its_own_columns_into_its_own_features(tmp_path):
    rows = "".join(f"{q},{a},{reward}\n" for q, a, reward in RECORDS)
    (tmp_path / "rated.csv").write_text(f"question,answer,reward\n{rows}")
    hparams = overrides(**LM, mesh_shape="all:2", layout="batch:all", num_microbatches=2)
    data = dict.fromkeys(["train_data", "eval_data"], tmp_path / "rated.csv")
    flags = {"hparams_set": "mtf_transformer_single", "hparams": hparams, "task": "weighted"}
    trainer = mf.train(tmp_path / "run", train_steps=2, **flags, **data)

    encode, end = ByteVocabulary().encode, [ByteVocabulary.eos_id]
    scores = trainer.score([encode(x[0]) for x in RECORDS], [encode(x[1]) + end for x in RECORDS])
    logs = mf.evaluate(tmp_path / "run")
    assert_close(logs["loss"], -np.mean(scores * [x[2] for x in RECORDS]))
    # The start id has the place 0, so the answers lie at 2 to 4, 3 to 4 and 2 to 5.
    assert (logs["place"], logs["tokens"]) == (pytest.approx(30 / 9), 9)
    assert "perplexity" not in logs and trainer.generate(["a"], max_new_tokens=2)

    (tmp_path / "rated.csv").write_text("question,answer,reward\na,b,1\nc,d,high\n")
    with pytest.raises(mf.MeshformerError, match=r"rated\.csv, line 3: .*'high'"):
        mf.train(tmp_path / "other", **flags, **data)


def test_a_record_may_hold_two_texts_that_are_compared_with_the_reference(tmp_path):
    pairs = [("a", "bc", "d"), ("ef", "g", "hij")]
    rows = "".join(f"{','.join(pair)}\n" for pair in pairs)
    (tmp_path / "pairs.csv").write_text(f"prompt,chosen,rejected\n{rows}")
    flags = dict.fromkeys(["train_data", "eval_data"], tmp_path / "pairs.csv")
    layers = {"transformer_type": "decoder", "decoder_layers": ["att", "drd"] * 2}
    hparams = overrides(**layers, mesh_impl="xla", mesh_shape="all:2", layout="vocab:all")
    flags |= {"hparams_set": "mtf_transformer_single", "hparams": hparams, "task": "preferred"}
    trainer = mf.train(tmp_path / "run", train_steps=3, **flags)

    def margins(trainer):
        encode, end = ByteVocabulary().encode, [ByteVocabulary.eos_id]
        prompts = [encode(pair[0]) for pair in pairs]
        good, bad = (trainer.score(prompts, [encode(x[n]) + end for x in pairs]) for n in (1, 2))
        return good - bad

    start = mf.Trainer(tiny_hparams(**layers), vocabulary=ByteVocabulary())
    gains = margins(trainer) - margins(start)
    assert gains.min() > 0.1
    assert_close(metrics(tmp_path / "run", "eval")[3], np.log1p(np.exp(-gains)).mean(), 1e-4)


def test_a_records_texts_lose_the_same_part_of_their_prompt(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("prompt,chosen,rejected\nabcdefghij,x,uvw\n")
    trainer = mf.Trainer(
        tiny_hparams(**LM, task="preferred", max_length=8), vocabulary=ByteVocabulary()
    )
    task, spec = trainer.model.transformer.task, DataSpec(RunConfig.of({"train_data": path}))
    (row,) = task.rows(prepare(spec, task, trainer.vocabulary).train).in_order()
    texts = [trainer.vocabulary.spell(row[x].tolist()) for x in task.token_features]
    assert texts == ["ghijx<eos>", "ghijuvw<eos>"]


def test_a_task_that_does_not_suit_the_model_is_refused():
    with pytest.raises(mf.MeshformerError, match=r"anchored does not suit.*sequence_to_sequence"):
        tiny_trainer(task="anchored")


def test_perplexity_is_of_the_cross_entropy_whatever_a_model_adds_to_the_loss():
    class Penalised(mf.MtfTransformer):
        def mtf_model_fn(self, features, mesh):
            logits, loss = super().mtf_model_fn(features, mesh)
            return logits, loss + 1

    trainer = mf.Trainer(tiny_hparams(**LM), vocab_size=VOCAB_SIZE, model=Penalised)
    logs = trainer.evaluate(targets(), verbose=0)
    assert logs["perplexity"] == pytest.approx(math.exp(logs["loss"] - 1), rel=1e-5)


def test_the_example_of_a_task_stays_closer_to_its_start_with_a_kl_term(capsys):
    runpy.run_path(str(ROOT / "examples" / "custom_task.py"), run_name="__main__")
    free, held = map(float, re.findall(r"KL ([\d.]+)", capsys.readouterr().out))
    assert held < free
