"""hf://datasets/... as data, against a stand-in for the hub."""

import io
import json
import shutil
import traceback
from pathlib import Path

import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow import parquet

import meshformer as mf
from meshformer.data.readers.hub import naming_hub_failures
from meshformer.errors import MeshformerError
from tests.datasets.helpers import DECODER, prepared, spec_and_task
from tests.helpers import LM, metrics, tiny_values
from tests.hub_server import TOKEN, Hub

DATA = "hf://datasets/ada/notes"
CARD = """---
license: mit
configs:
- config_name: en
  data_files:
  - split: train
    path: en/a-*
  - split: dev
    path: [en/b.jsonl, ./en/c.jsonl]
  - split: test
    path: en/d.jsonl
- config_name: no
  data_dir: norsk
- config_name: 2019
  data_files: old/*.jsonl
---
# Notes
"""
IN_CARD = "en/a-0.jsonl en/a-1.jsonl en/b.jsonl en/c.jsonl en/d.jsonl old/x.jsonl old/test.jsonl "
IN_CARD += "norsk/train.jsonl norsk/test.jsonl"
SHARDS = " ".join(
    f"data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "test_sft", "train_gen")
)


@pytest.fixture
def hub(monkeypatch):
    server = Hub()
    server.connect(monkeypatch)
    yield server
    server.stop()


def rows(word, count=3):
    return "".join(json.dumps({"text": f"{word} number {n}"}) + "\n" for n in range(count))


def push(hub, paths, card=None, revision="main"):
    """Each file's text begins with its own path."""
    files = {path: rows(path) for path in paths.split()} | {".gitattributes": "* lfs"}
    return hub.push("ada/notes", files | ({"README.md": card} if card else {}), revision)


def read(**flags):
    """The paths of the files that training reads, and of those that evaluation does."""
    spec, task = spec_and_task(DECODER, **flags)
    spec.check(task)
    return [
        " ".join(dict.fromkeys(x["targets"].split()[0] for one in side for x in one.examples()))
        for side in spec.sources(task)
    ]


@pytest.mark.parametrize(
    ("paths", "suffix", "train", "evaluation"),
    [
        ("a.jsonl b.jsonl notes.py dataset_infos.json", "", "a.jsonl b.jsonl", ""),
        ("train.jsonl dev.jsonl test.jsonl other.jsonl", "", "train.jsonl", "dev.jsonl"),
        ("train/0.jsonl test/0.jsonl", "", "train/0.jsonl", "test/0.jsonl"),
        ("train.jsonl train.csv .old/train.jsonl", "", "train.jsonl", ""),
        ("train.jsonl test.jsonl", ":train", "train.jsonl", "test.jsonl"),
        ("train.jsonl test.jsonl", ":test", "test.jsonl", ""),
        ("train.jsonl test.jsonl", "/train.jsonl", "train.jsonl", ""),
        ("train.jsonl test.jsonl", "/*.jsonl", "test.jsonl train.jsonl", ""),
        ("a/train.jsonl a/val.jsonl ab/train.jsonl", "/a/", "a/train.jsonl", "a/val.jsonl"),
        (SHARDS, ":train_sft", *SHARDS.split()[:2]),
        (SHARDS, ":train_gen", SHARDS.split()[2], ""),
    ],
)
def test_names_of_files_mark_the_splits(hub, paths, suffix, train, evaluation):
    push(hub, paths)
    assert read(train_data=DATA + suffix) == [train, evaluation]


@pytest.mark.parametrize(
    ("suffix", "train", "evaluation"),
    [
        (":en", "en/a-0.jsonl en/a-1.jsonl", "en/b.jsonl en/c.jsonl"),
        (":en:test", "en/d.jsonl", ""),
        (":no", "norsk/train.jsonl", "norsk/test.jsonl"),
        (":2019", "old/test.jsonl old/x.jsonl", ""),
    ],
)
def test_the_card_declares_configs_and_splits(hub, suffix, train, evaluation):
    push(hub, IN_CARD, "\ufeff" + CARD.replace("\n", "\r\n"))
    assert read(train_data=DATA + suffix) == [train, evaluation]
    assert set(hub.downloads) == {"README.md", *train.split(), *evaluation.split()}


def test_a_default_config_needs_no_name(hub):
    push(hub, IN_CARD, CARD.replace("data_dir: norsk", "data_dir: norsk\n  default: true"))
    assert read(train_data=DATA) == ["norsk/train.jsonl", "norsk/test.jsonl"]
    assert read(train_data=DATA, eval_data=f"{DATA}:en")[1] == "en/b.jsonl en/c.jsonl"
    assert read(train_data=f"{DATA}:test")[0] == "norsk/test.jsonl"


def test_revisions_and_paths_from_python(hub):
    first = push(hub, "first.jsonl", revision="v1")
    push(hub, "en/train/0.jsonl", revision="refs/convert/parquet")
    push(hub, "last.jsonl")
    assert read(train_data=Path(DATA))[0] == "last.jsonl"
    assert (
        read(train_data=f"{DATA}@v1")[0] == read(train_data=f"{DATA}@{first}")[0] == "first.jsonl"
    )
    assert read(train_data=f"{DATA}@refs/convert/parquet/en")[0] == "en/train/0.jsonl"


def test_it_gives_the_tokens_of_the_same_files_on_a_disk(hub, write):
    parquet.write_table(pa.table({"text": ["one", "two", "three"]}), stream := io.BytesIO())
    files = {"data/train-00000-of-00001.parquet": stream.getvalue()}
    files["data/validation-00000-of-00001.csv"] = "text,id\nfour,1\nfive,2\n"
    hub.push("ada/notes", files)
    train, evaluation = (write(name, content) for name, content in files.items())
    local = prepared(DECODER, train_data=train, eval_data=evaluation, vocab="bytes")
    assert prepared(DECODER, train_data=DATA, vocab="bytes").fingerprint == local.fingerprint
    assert sorted(hub.downloads) == sorted(files)


def test_a_mixture_evaluates_on_the_splits_only_if_all_its_parts_have_them(hub):
    push(hub, IN_CARD, CARD)
    both = {"train_data": [f"{DATA}:no", f"{DATA}:en"], "data_weights": "1,1", "vocab": "bytes"}
    assert list(prepared(DECODER, **both).eval.parts) == ["notes:no:test", "notes:en:dev"]
    assert read(train_data=[f"{DATA}:no", f"{DATA}:2019"])[1] == ""


@pytest.mark.parametrize(
    ("paths", "card", "data", "message"),
    [
        (IN_CARD, CARD, DATA, f"3 configs, and none is its default.*{DATA}:en.*2019, en, no"),
        (IN_CARD, CARD, f"{DATA}:eng", r"no config 'eng'. Did you mean en\?"),
        (IN_CARD, CARD, f"{DATA}:en:tset", r"no split 'tset'. Did you mean test\?"),
        ("en/d.jsonl", CARD, f"{DATA}:en", "names no existing file for the split 'train'"),
        ("a.jsonl", "---\nconfigs: [\n---\n", DATA, "header of .*README.md.*Name the files"),
        ("a.jsonl", "---\nconfigs:\n- data_files: [[a]]\n---\n", DATA, "`configs` is wrong"),
        (SHARDS, None, DATA, "no train split.*test_sft, train_gen, train_sft"),
        ("test.jsonl", None, DATA, f"no train split.*{DATA}:test"),
        (SHARDS.split()[1], None, DATA, f"no train split.*{DATA}:test_sft"),
        ("notes.py", None, DATA, "loading script.*@refs/convert/parquet"),
        ("photos.zip", None, DATA, "no data files.*holds photos.zip"),
        ("a.jsonl", None, f"{DATA}/a.json", r"no file .*Did you mean a.jsonl\?"),
        ("a.jsonl", None, f"{DATA}/a.jsonl:train", "only a folder can be followed by a split"),
        ("a.jsonl", None, f"{DATA}@v9", "must be one of its branches, tags or commits"),
        ("a.jsonl", None, f"{DATA}@{'0' * 40}", "must be one of its branches, tags or commits"),
        ("a.jsonl", None, f"{DATA}s", "Check the name. If it is private, log in"),
        ("a.jsonl", None, "hf://ada/notes", "Write hf://datasets/OWNER/NAME"),
        ("a.jsonl", None, "https://huggingface.co/datasets/ada/notes/tree/main", f"as {DATA}."),
    ],
)
def test_mistakes_name_the_way_out(hub, paths, card, data, message):
    push(hub, paths, card)
    with pytest.raises(MeshformerError, match=message):
        read(train_data=data)
    assert set(hub.downloads) <= {"README.md"}


def test_a_bad_record_is_named_by_its_place_on_the_hub(hub):
    hub.push("ada/notes", {"a.jsonl": rows("fine").encode() + b'{"text": "\xff"}\n'})
    with pytest.raises(MeshformerError, match=f"{DATA}/a.jsonl, line 4"):
        read(train_data=DATA)


def test_files_that_are_left_out_for_their_format_are_named(hub, caplog):
    push(hub, "one.jsonl one.csv two.jsonl three.json")
    assert read(train_data=DATA)[0] == "one.jsonl two.jsonl"
    assert caplog.text.count("leaves out 1 file such as three.json") == 1


def test_evaluation_files_within_the_training_data_are_refused(hub, caplog):
    push(hub, "a.jsonl holdout.jsonl")
    prepared(DECODER, train_data=f"{DATA}/a.*", eval_data=f"{DATA}/holdout.jsonl", vocab="bytes")
    assert "of the evaluation data" not in caplog.text
    with pytest.raises(MeshformerError, match=f"evaluation data, such as {DATA}/holdout.jsonl"):
        prepared(DECODER, train_data=DATA, eval_data=f"{DATA}/holdout.jsonl", vocab="bytes")


def test_an_error_does_not_show_the_password_of_a_mirror():
    address = "https://me:s3cr3t@mirror/api?signature=s3cr3t"
    refusal = pytest.raises(MeshformerError, match="https://mirror/api")
    with refusal as caught, naming_hub_failures("the data set"):
        raise OSError(f"Server error for url '{address}'")
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_gated_data_set_opens_after_logging_in(hub, monkeypatch):
    push(hub, "a.jsonl")
    hub.gated.add("ada/notes")
    with pytest.raises(MeshformerError, match=r"It is gated: accept its terms.*HF_TOKEN"):
        prepared(DECODER, train_data=DATA, vocab="bytes")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert read(train_data=DATA)[0] == "a.jsonl"


def test_without_the_hub_a_new_run_reads_what_was_downloaded(hub, caplog, tmp_path):
    commit = push(hub, "train.jsonl test.jsonl")
    online = read(train_data=DATA)
    hub.stop()
    assert read(train_data=DATA) == online
    assert f"is read at the commit {commit[:7]}" in caplog.text
    with pytest.raises(MeshformerError, match="Check the name and the connection"):
        read(train_data=DATA, tmp_dir=tmp_path / "elsewhere")


def test_a_run_keeps_its_commit_whatever_becomes_of_the_hub(hub, tmp_path, monkeypatch):
    def train(folder, steps, **more):
        flags = {"hparams_set": "mtf_transformer_single", "hparams": tiny_values(**LM)}
        flags |= {"train_data": DATA, "vocab": "bytes", "eval_steps": 1}
        return mf.train(folder, train_steps=steps, **flags | more).settings

    def fingerprint(steps):
        return train("run", steps).data_fingerprint

    cache = tmp_path / "cache" / "meshformer"
    push(hub, "train.jsonl test.jsonl")
    first = fingerprint(1)
    moved = push(hub, "new/train.jsonl")
    assert prepared(DECODER, train_data=DATA, vocab="bytes").fingerprint != first

    # On another machine, the files are fetched again at the run's commit.
    shutil.rmtree(cache)
    assert fingerprint(1) == first
    # With its files at hand, it asks nothing of the hub.
    hub.requests.clear()
    assert fingerprint(1) == first and not hub.requests
    # Offline, its tokens are enough.
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        shutil.rmtree(cache / "downloads/hub/ada--notes/files")
        assert fingerprint(1) == first
        shutil.rmtree(cache / "downloads")
        assert fingerprint(1) == first
        assert mf.evaluate("run", eval_steps=1)["loss"] == metrics("run", "eval")[1]
    assert train("run", 1, train_data=f"{DATA}@{moved}").data_fingerprint != first
