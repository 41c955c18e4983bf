"""Scores, hidden states and classes of texts, against transformers and the harness's own model."""

import json

import numpy as np
import pytest

import meshformer as mf
from tests.helpers import assert_close
from tests.interop.pretrained import SPLIT, theirs

TEXTS = ["one two three", "two", "three <eos> one, two, one"]
ANSWERS = [" two", " one three!", ""]


def forward(model, ids, **options):
    import torch

    options = {name: torch.tensor([x]) for name, x in options.items()}
    with torch.no_grad():
        return model(torch.tensor([ids]), **options)


def log_prob(logits, ids):
    return sum(float(row.log_softmax(-1)[i]) for row, i in zip(logits, ids, strict=True))


@pytest.mark.parametrize(
    "mesh", [f"{SPLIT},mesh_impl=xla", "mesh_shape=a:2,layout=batch:a,mesh_impl=placement"]
)
def test_a_language_models_scores_and_states(pretrained, cli, tmp_path, mesh):
    source = pretrained("qwen3")
    model, trainer = theirs(source), mf.load(source, f"{mesh},batch_size=2")
    prompts, answers = ([trainer.vocabulary.encode(x) for x in side] for side in (TEXTS, ANSWERS))
    pairs = zip(prompts, answers, strict=True)
    expected = [log_prob(forward(model, x + y).logits[0, len(x) - 1 : -1], y) for x, y in pairs]
    assert_close(trainer.score(TEXTS, ANSWERS), expected)
    assert_close(trainer.score(prompts, answers), expected)
    assert trainer.score(TEXTS[0], ANSWERS[0]) == pytest.approx(expected[0], 1e-5)

    states = [forward(model.model, ids).last_hidden_state[0].numpy() for ids in prompts]
    assert_close(dict(enumerate(trainer.hidden_states(TEXTS))), dict(enumerate(states)))
    assert_close(trainer.embed(TEXTS), [x.mean(0) for x in states])

    if "xla" in mesh:
        rows = ({"prompt": x, "completion": y} for x, y in zip(TEXTS, ANSWERS, strict=True))
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        out = cli("score", f"--output_dir={source}", f"--score_file={tmp_path}/a.jsonl").out
        lines = list(map(json.loads, out.splitlines()))
        assert [x["tokens"] for x in lines] == list(map(len, answers))
        assert_close([x["log_prob"] for x in lines], expected)
        with pytest.raises(
            mf.MeshformerError, match="target 2 has 30 tokens, and max_length is 24"
        ):
            trainer.score(["a", "b"], ["c", "#" * 30])


def test_a_translation_is_scored_with_its_end(pretrained, tmp_path):
    source, answers = pretrained("t5"), ["two", "one three!", "x"]
    model, trainer = theirs(source), mf.load(source, f"{SPLIT},max_length=32")
    inputs, targets = (
        [[*trainer.vocabulary.encode(x), 1] for x in side] for side in (TEXTS, answers)
    )
    pairs = zip(inputs, targets, strict=True)
    expected = [log_prob(forward(model, x, labels=y).logits[0], y) for x, y in pairs]
    assert_close(trainer.score(TEXTS, answers), expected)
    logs = trainer.evaluate(TEXTS, answers, verbose=0)
    assert logs["tokens"] == sum(map(len, targets))
    assert logs["loss"] * logs["tokens"] == pytest.approx(-sum(expected), 1e-5)

    ids, scores = trainer.generate(
        inputs[:1], beam_size=2, alpha=0, max_new_tokens=4, write_beam_scores=True
    )
    assert_close(scores, trainer.score(inputs[:1], ids))
    (tmp_path / "a.tsv").write_text("".join(map("{}\t{}\r\n".format, TEXTS, answers)), "utf-8-sig")
    found = mf.score(source, tmp_path / "a.tsv", hparams="max_length=32")
    assert_close([x["log_prob"] for x in found], expected)


def test_classes_and_the_states_of_a_bare_encoder(pretrained):
    model, trainer = (
        theirs(pretrained("bert_classifier")),
        mf.load(pretrained("bert_classifier"), SPLIT),
    )
    rows = [[*trainer.vocabulary.encode(text), 1] for text in TEXTS]
    odds = [forward(model, ids).logits[0].softmax(-1).numpy() for ids in rows]
    assert trainer.classify(TEXTS) == [
        {"label": model.config.id2label[x.argmax()], "score": pytest.approx(x.max(), 1e-5)}
        for x in odds
    ]
    with pytest.raises(mf.MeshformerError, match="gives a text a probability"):
        trainer.score(TEXTS, TEXTS)

    model, trainer = theirs(pretrained("bert_bare")), mf.load(pretrained("bert_bare"))
    mean = forward(model, rows[2]).last_hidden_state[0].numpy().mean(0)
    assert_close(trainer.embed(TEXTS[2], normalize=True), mean / np.linalg.norm(mean))
    assert trainer.embed([]).shape == (0, 16)
    with pytest.raises(mf.MeshformerError, match="has no classifier"):
        trainer.classify(TEXTS)


def test_the_harness_gets_what_its_own_model_gives(pretrained, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import meshformer.interop.harness  # noqa: F401

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    rows = [{"q": text, "options": ["one", "three two"], "long": text * 5} for text in TEXTS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    common = {
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "doc_to_text": "q",
    }
    until = {"until": ["e", "\n"], "max_gen_toks": 8, "do_sample": False}
    tasks = {
        "multiple_choice": {"doc_to_choice": "options", "doc_to_target": 1},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "long"},
        "generate_until": {"doc_to_target": "q", "generation_kwargs": until},
    }
    for kind, task in tasks.items():
        (tmp_path / f"{kind}.yaml").write_text(
            json.dumps(common | task | {"task": kind, "output_type": kind})
        )

    def responses(model, arguments):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        samples = lm_eval.simple_evaluate(
            model,
            f"pretrained={pretrained('gpt2')},{arguments}",
            list(tasks),
            batch_size=2,
            device="cpu",
            task_manager=manager,
            bootstrap_iters=0,
        )["samples"]
        return [[sample["filtered_resps"] for sample in samples[kind]] for kind in tasks]

    *ours, our_texts = responses("meshformer", "mesh_shape=all:2,layout=vocab:all;heads:all")
    *expected, texts = responses("hf", "dtype=float32")
    assert_close(dict(enumerate(ours)), dict(enumerate(expected)))
    assert our_texts == texts and any(text for (text,) in texts)
