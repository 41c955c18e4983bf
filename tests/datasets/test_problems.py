import pytest

from meshformer.data import DataSpec, TrainBatches, prepare
from meshformer.problems import test_problem_hparams


def test_sizes_for_a_model_without_data():
    assert test_problem_hparams(7, 9).vocab_size == {"inputs": 7, "targets": 9}
    assert not test_problem_hparams(None, 9).has_inputs
    assert not test_problem_hparams(0, 9, hparams=object()).has_inputs


@pytest.mark.parametrize(("name", "step"), [("algorithmic_copy", 1), ("algorithmic_reverse", -1)])
def test_algorithmic_tasks_are_evaluated_on_new_strings(name, step):
    data = prepare(DataSpec(problem=name), True)
    decode = data.vocabulary.decode
    answers = {decode(inputs): decode(targets) for inputs, targets in data.eval}
    assert len(answers) == 1000
    assert all(answer == digits[::step] for digits, answer in answers.items())
    assert answers.keys().isdisjoint(decode(inputs) for inputs, _ in data.train)


def test_python_docs_are_running_text_even_for_a_model_with_an_encoder():
    data = prepare(DataSpec(problem="languagemodel_python_docs"), has_inputs=True)
    assert not data.has_inputs and len(data.train) > 200_000
    assert "Assert statements are a convenient way" in data.vocabulary.decode(data.train.tokens[:])


def test_tiny_shakespeare_has_the_usual_split(shared_data):
    folder = shared_data / "tinyshakespeare"
    data = prepare(DataSpec(problem="languagemodel_tiny_shakespeare", tmp_dir=folder), False)
    assert (len(data.train), len(data.eval), data.vocabulary.size) == (1_003_854, 111_540, 65 + 3)
    assert min(data.train.tokens[:].min(), data.eval.tokens[:].min()) == 3


@pytest.mark.parametrize(
    ("name", "start"),
    [("translate_ende_multi30k", "Zwei junge"), ("translate_ende_multi30k_tok", "zwei junge")],
)
def test_multi30k_packs_tightly(name, start, shared_data):
    data = prepare(DataSpec(problem=name, tmp_dir=shared_data / "multi30k"), True)
    assert (len(data.train), len(data.eval), data.vocabulary.size) == (29_000, 1014, 8000)
    assert data.vocabulary.decode(data.train[0][1]).startswith(start)
    for max_length in (64, 128, 256):
        batch = TrainBatches(data.train, 256, max_length, seed=0).get(0)
        assert (batch["targets"] != 0).mean() > 0.97
