"""Nothing is cut that the model's context could hold, and one rule cuts the rest."""

import json

import numpy as np
import pytest

import meshformer as mf
from meshformer.data import ByteVocabulary
from meshformer.data.cutting import cut_prompt
from meshformer.planning import advice
from tests.helpers import IMPLS, LM, assert_close, metrics, tiny_hparams

# Its rows have 16 tokens, and its context 64.
MODEL = {"position_encoding": "rotary", "max_position_embeddings": 64, "max_length": 16}
LONG = "a long prompt, which needs 40 tokens: "


def trainer_of(*mesh, **values):
    hparams = tiny_hparams(*mesh, **LM | MODEL | {"batch_size": 8} | values)
    return mf.Trainer(hparams, vocabulary=ByteVocabulary())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    trainer_of().save(folder := tmp_path_factory.mktemp("lengths") / "source")
    return folder


def write_examples(path, *prompts):
    path.write_text("\n".join(json.dumps({"prompt": x, "completion": "yes"}) for x in prompts))
    return path


def test_rows_grow_to_the_longest_example_and_a_step_keeps_its_tokens(source, tmp_path, caplog):
    data = write_examples(tmp_path / "long.jsonl", "short", LONG)
    flags = {"warm_start_from": source, "train_data": data, "eval_data": data, "train_steps": 1}
    fitted = mf.train(tmp_path / "fitted", **flags).hparams
    assert (fitted.max_length, fitted.batch_size) == (64, 2)
    assert "dropped" not in caplog.text
    mf.train(tmp_path / "named", hparams="max_length=64,batch_size=2", **flags)
    assert metrics(tmp_path / "fitted", "eval") == metrics(tmp_path / "named", "eval")

    evaluated = mf.evaluate(source, eval_data=data)
    assert evaluated["tokens"] == 2 * len("yes.")
    assert_close(
        evaluated["loss"], mf.evaluate(source, eval_data=data, hparams="max_length=64")["loss"]
    )


@pytest.mark.parametrize(
    "mesh",
    [
        "mesh_shape=all:4,layout=batch:all",
        pytest.param(
            "mesh_shape=a:2;b:2,layout=outer_batch:a;inner_batch:b,outer_batch_size=2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_fitted_batch_is_the_same_on_a_mesh_that_does_not_divide_it(
    source, tmp_path, caplog, monkeypatch, mesh
):
    data = write_examples(tmp_path / "long.jsonl", *(LONG[:n] for n in range(33, 39)))
    flags = {"warm_start_from": source, "train_data": data, "schedule": "train", "train_steps": 2}
    flags["log_step_count_steps"] = 1
    mf.train(tmp_path / "whole", **flags)
    assert "empty row" not in caplog.text
    # With so little memory the planner is asked too, and it has to count the empty rows.
    monkeypatch.setattr(advice, "memory_at_hand", lambda devices: 1)
    assert mf.train(tmp_path / "split", hparams=mesh, **flags).hparams.batch_size == 2
    assert "2 empty rows" in caplog.text and "batch_size=4" in caplog.text
    assert_close(*(metrics(tmp_path / run, "train") for run in ("whole", "split")))


@pytest.mark.slow
def test_a_fitted_batch_is_filled_on_a_resume_by_workers_and_in_stored_programs(
    source, tmp_path, cli
):
    data = write_examples(tmp_path / "long.jsonl", *(LONG[:n] for n in range(33, 39)))
    flags = [f"--warm_start_from={source}", f"--train_data={data}", "--schedule=train"]
    steps = "--log_step_count_steps=1", "--hparams=train_steps=3"
    whole, moved = (f"--output_dir={tmp_path / run}" for run in ("whole", "moved"))
    cli("train", whole, *flags, *steps)
    cli("train", moved, *flags, *steps, "--train_steps=1")
    mesh = "--hparams=mesh_shape=all:4,layout=batch:all,mesh_impl=xla,train_steps=3"
    cli("train", moved, mesh, "--workers=2", "--train_steps=2")
    cli("compile", moved, mesh)
    cli("train", moved, mesh, "--precompiled")
    assert_close(*(metrics(tmp_path / run, "train") for run in ("whole", "moved")))
    assert "does not divide" in cli("train", moved, "--hparams=batch_size=2", status=2).err


def test_a_given_length_holds_and_new_data_on_a_resume_is_fitted(source, tmp_path, caplog):
    short = write_examples(tmp_path / "short.jsonl", "a", "b")
    long = write_examples(tmp_path / "long.jsonl", "short", LONG)
    flags = {"warm_start_from": source, "eval_data": short, "train_steps": 0}
    given = mf.train(tmp_path / "given", train_data=long, hparams="max_length=32", **flags)
    assert given.hparams.max_length == 32 and "loses its prompt's beginning" in caplog.text
    assert mf.train(tmp_path / "run", train_data=short, **flags).hparams.max_length == 16
    assert mf.train(tmp_path / "run", train_data=long).hparams.max_length == 64
    assert mf.train(tmp_path / "run").hparams.batch_size == 2


@pytest.mark.parametrize(
    ("mesh", "values"),
    [
        *((("all:2", "length:all", impl), {}) for impl in IMPLS),
        ((), {"decoder_layers": ["att", "moe"], "moe_dropless": True, "moe_hidden_size": 8}),
    ],
)
def test_scoring_and_decoding_read_a_whole_prompt_that_fits_the_context(mesh, values, caplog):
    short, whole = trainer_of(*mesh, **values), trainer_of(max_length=64, **values)
    prompts, answers = [LONG, "short"], ["yes", "no"]
    assert_close(short.score(prompts, answers), whole.score(prompts, answers))
    rows = [ByteVocabulary().encode(prompt) for prompt in prompts]
    outputs = [x.generate(rows, max_new_tokens=20) for x in (short, whole)]
    np.testing.assert_array_equal(*outputs)
    assert "only its last" not in caplog.text and "texts lose" not in caplog.text


def test_training_scoring_and_decoding_cut_a_prompt_alike(source, tmp_path):
    trainer, prompt = mf.load(source), "0123456789" * 7
    # Of the context's 64 tokens, the answer and its end token take 4.
    kept, answer = (trainer.vocabulary.encode(x) for x in (prompt[-60:], "yes"))
    (wanted,) = trainer.score([kept], [[*answer, 1]])
    whole = trainer.vocabulary.encode(prompt)
    assert_close(trainer.score([whole], [[*answer, 1]])[0], wanted)
    data = write_examples(tmp_path / "long.jsonl", prompt)
    assert_close(mf.evaluate(source, eval_data=data)["loss"], -wanted / 4)
    assert_close(trainer.evaluate([prompt], ["yes"], verbose=0)["loss"], -wanted / 4)
    np.testing.assert_array_equal(*trainer.generate([whole, kept], max_new_tokens=4))
    # A score is never of a part of its target.
    assert_close(*trainer.score([prompt, prompt[-4:]], ["y" * 60] * 2))


@pytest.mark.parametrize(
    ("ids", "new_tokens", "start", "kept", "limit"),
    [
        ([1, 2, 3, 4, 5, 6], 9, [1], [1, 2, 3, 4, 5, 6], 1),
        ([1, 2, 3, 4, 5, 6, 7], 2, [1], [1, 4, 5, 6, 7], 2),
        ([1, 2, 3, 4, 5, 6, 7], 9, [1, 2], [1, 2, 6, 7], 3),
        ([2, 3, 4, 5, 6, 7, 8], 9, [1], [5, 6, 7, 8], 3),
    ],
)
def test_a_prompt_to_continue_keeps_its_start_and_half_of_the_context(
    ids, new_tokens, start, kept, limit
):
    assert cut_prompt(ids, new_tokens, 6, start) == (kept, limit)


def test_an_encoders_input_keeps_its_end_token(tmp_path):
    trainer = mf.Trainer(tiny_hparams(max_length=8), vocabulary=ByteVocabulary())
    long, kept = "abcdefghijk", "abcdefg"
    assert_close(*trainer.score([long, kept], ["x", "x"]))
    assert_close(*(trainer.evaluate([x], ["x"], verbose=0)["loss"] for x in (long, kept)))


def test_a_share_that_drops_examples_has_its_own_rows_and_is_not_inherited(source, tmp_path):
    data = write_examples(tmp_path / "long.jsonl", "short", LONG)
    flags = {"train_data": data, "eval_data": data, "train_steps": 0}
    hparams = "max_length=16,prompt_share=1"
    first = mf.train(tmp_path / "first", warm_start_from=source, hparams=hparams, **flags)
    second = mf.train(
        tmp_path / "second", warm_start_from=tmp_path / "first", hparams="max_length=16", **flags
    )
    rows = [x.settings.data_orders[0].readers[0].rows_per_epoch for x in (first, second)]
    assert rows == [1, 2]
