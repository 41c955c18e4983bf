"""Which of several files are read, and in which direction."""

import json
import os
from pathlib import Path

import pytest

from meshformer.data import parts_of, prepare
from meshformer.data.readers import schemas
from meshformer.data.readers.files import find_files
from meshformer.data.store.source import StoredSource
from meshformer.errors import MeshformerError
from tests.datasets.helpers import ENCDEC, spec_and_task

CACHED = "cache-0a1b2c3d4e5f6a7b.arrow"


def names_of(write, names, split, pattern="set"):
    for name in names.split():
        write(f"set/{name}", "")
    return " ".join(os.path.relpath(x, "set") for x in find_files(pattern, split))


@pytest.mark.parametrize(
    ("train", "validation", "others"),
    [
        ("train.jsonl", "dev.jsonl", "test.jsonl README.md dataset_infos.json"),
        ("d/train-0-of-2.parquet d/train-1-of-2.parquet", "d/validation-0.parquet", "d/test-0.pq"),
        ("train/data.arrow", "validation/data.arrow", f"train/{CACHED} test/data.arrow state.json"),
        ("train/the_test.txt", "val/a.txt", "test/train_times.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("data.arrow", "data.arrow", f"{CACHED} state.json"),
        ("latest.txt valley.txt", "latest.txt valley.txt", ""),
        ("model.py test.py train.py", "model.py test.py train.py", ""),
    ],
)
def test_a_folder_is_read_by_its_splits(train, validation, others, write):
    names = f"{train} {validation} {others}"
    assert names_of(write, names, "train") == train
    assert names_of(write, names, "validation") == validation


@pytest.mark.parametrize(
    ("names", "split", "error"),
    [
        ("test.csv train.csv", "validation", r"none of its files is the validation.*test\.csv"),
        ("test.csv", "train", "none of its files is the train split"),
        ("more.csv test.csv train.csv", "train", r"unclear.*more\.csv \(no split\)"),
    ],
)
def test_a_folder_without_a_clear_split_is_refused_and_a_glob_is_not(names, split, error, write):
    with pytest.raises(MeshformerError, match=error):
        names_of(write, names, split)
    assert names_of(write, names, split, "set/**") == names


def test_a_glob_leaves_out_cached_copies(write):
    assert names_of(write, f"data.arrow {CACHED}", "train", "set/*.arrow") == "data.arrow"


def prepared(stored=None, **flags):
    return prepare(*spec_and_task(ENCDEC, stored, vocab="bytes", **flags))


def inputs(data, split):
    return [data.vocabulary.decode(x[n][0]) for x in parts_of(split) for n in range(len(x))]


def test_one_folder_gives_the_training_and_the_evaluation_data(write):
    for name in ("train", "validation", "test"):
        write(f"set/{name}.jsonl", json.dumps({"source": name, "target": "x"}))
    data = prepared(train_data="set", eval_data="set")
    assert (inputs(data, data.train), inputs(data, data.eval)) == (["train"], ["validation"])
    os.rename("set", "gone")
    assert prepared(data.sources, train_data="set", eval_data="set").fingerprint == data.fingerprint


@pytest.mark.parametrize("train_data", ["set", "set/*.jsonl"])
def test_a_new_run_does_not_train_on_evaluation_files_that_it_has_not_named(
    train_data, write, caplog
):
    for name in ("a", "holdout"):
        write(f"set/{name}.jsonl", json.dumps({"source": name, "target": "x"}))
    flags = {"train_data": train_data, "eval_data": "set/holdout.jsonl"}
    with pytest.raises(MeshformerError, match="includes 1 file of the evaluation data"):
        prepared(**flags)
    with pytest.raises(MeshformerError, match="includes 2 files of the evaluation data"):
        prepared(train_data=train_data, eval_data=["set/a.jsonl", "set/holdout.jsonl"])
    stored = prepared(train_data=train_data).sources
    named = flags | {"train_data": ["set/a.jsonl", "set/holdout.jsonl"]}
    for data in (prepared(stored, **flags), prepared(**named)):
        assert (inputs(data, data.train), inputs(data, data.eval)) == (
            ["a", "holdout"],
            ["holdout"],
        )
    assert caplog.text.count("includes 1 file of the evaluation data") == 2


@pytest.mark.parametrize("flags", [{}, {"data_weights": "1,1"}])
def test_a_translation_has_one_direction_in_all_its_files(flags, write):
    first = write("en_de.jsonl", json.dumps({"translation": {"en": "house", "de": "Haus"}}))
    second = write("de_en.jsonl", json.dumps({"translation": {"de": "Baum", "en": "tree"}}))
    held_out = write("more.csv", "de,en\nHund,dog\n")
    # The tokens that each file has by itself are not taken for those of the other direction.
    alone = prepared(train_data=second, eval_data=held_out)
    assert inputs(alone, alone.train) + inputs(alone, alone.eval) == ["Baum", "Hund"]
    flags = flags | {"train_data": [first, second], "eval_data": held_out}
    data = prepared(**flags)
    assert inputs(data, data.train) + inputs(data, data.eval) == ["house", "tree", "dog"]
    assert prepared(data.sources, **flags).fingerprint == data.fingerprint
    for path in first, second, held_out:
        os.remove(path)
    assert prepared(data.sources, **flags).fingerprint == data.fingerprint


def test_a_run_without_a_spec_goes_on_from_its_tokens_of_a_refused_file(write, monkeypatch):
    path = write("a.csv", "chosen,rejected\nA a.,B b.\n")
    with monkeypatch.context() as released:
        released.setattr(schemas, "refuse_preferences", lambda table: None)
        data = prepared(train_data=path, data_dir="data")
    (index,) = Path("data").glob("*/tokens-*/index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"spec": None}))
    stored = {name: StoredSource(x.tokens) for name, x in data.sources.items()}
    assert prepared(stored, train_data=path, data_dir="data").fingerprint == data.fingerprint
