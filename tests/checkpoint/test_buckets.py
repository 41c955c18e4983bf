"""Runs, models and data in object stores. The servers are on loopback."""

import gzip
import hashlib
import json
import re

import pyarrow.parquet
import pytest

import meshformer as mf
from meshformer.checkpoint import UnreadableCheckpointError, open_store
from meshformer.data.readers.files import find_files
from meshformer.interop.huggingface.files import Tensors
from meshformer.io.files import as_path, upload
from tests.checkpoint.conftest import ROWS, VALUE, save
from tests.datasets import helpers
from tests.helpers import LM, ROOT, T2T, assert_identical, metrics, tiny_trainer
from tests.processes import Process, training_flags, without


def names(folder):
    return [re.sub("-[0-9a-f]{8}(?=.safe)", "", str(x.relative_to(folder))) for x in folder.below()]


def test_only_the_index_commits_and_a_step_is_replaced_whole(server, place):
    store = open_store(place / "checkpoints")
    save(store, 1)
    for step in (1, 2):
        with server.fault("fail", "PUT .*index.json"), pytest.raises(mf.MeshformerError):
            save(store, step, -VALUE)
    assert store.steps() == [1]
    assert_identical(store.open(1).read("w"), VALUE)

    save(store, 1, 2 * VALUE)
    store.clean_up()
    assert_identical(store.open(1).read("w"), 2 * VALUE)
    files = ["index.json", "worker-00000-00000.safetensors", "worker-00001-00000.safetensors"]
    assert names(store.root) == [f"step-00000001/{name}" for name in files]
    save(store, 3)
    store.prune(1)
    assert names(store.root) == [f"step-00000003/{name}" for name in files]


def test_passing_errors_are_retried_and_a_reader_moves_only_its_slices(server, place):
    store = open_store(place / "checkpoints")
    with server.fault("fail_once", "(PUT .*index|GET .*00001-00000)"):
        save(store, 1)
        assert len(server.requests("PUT .*index")) == 2
        assert_identical(store.open(1).read("w", ROWS[1]), VALUE[3:])
    reads = server.requests("GET .*safetensors")
    assert reads and all(re.search(r"worker-00001.* bytes=\d+-\d+", line) for line in reads)


def test_a_store_that_fails_is_not_taken_for_an_empty_or_a_damaged_one(server, place):
    store = open_store(place / "checkpoints")
    save(store, 1)
    checkpoint = store.open(1)
    with server.fault("fail", "step-"):
        for action in (store.steps, lambda: checkpoint.read("w")):
            with pytest.raises(UnreadableCheckpointError, match="No checkpoint was changed"):
                action()

    file = next(store.folder(1).glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(mf.MeshformerError, match="is damaged"):
        store.open(1).read("w")
    store.set_aside(1)
    store.clean_up()
    assert store.steps() == [] and file in store.folder(1).below()


def test_cleaning_up_leaves_the_folders_of_others(place):
    store = open_store(place / "checkpoints")
    others = [".step-notes/a", "step-00000002-old/a", "step-000000003/a", "step-4/a", "step-notes"]
    for name in [*others, "step-00000002/worker-00000.json"]:
        (store.root / name).write_bytes(b"x")
    store.clean_up()
    store.prune(1)
    assert sorted(names(store.root)) == sorted(others)


def test_every_failure_is_an_os_error_that_names_the_url(server, place):
    (file := place / "a" / "b.txt").write_bytes(b"text")
    with file.open("rb") as stream, server.fault("fail", "bucket"):
        for action in (file.is_file, stream.read, lambda: list(place.glob("*/*.txt"))):
            with pytest.raises(OSError, match=str(place)) as caught:
                action()
            assert not isinstance(caught.value, FileNotFoundError)
    assert file.read_text("utf-8") == "text"


def test_names_are_taken_literally_and_only_patterns_match(place):
    folder = place / "lr::[1]"
    files = [folder / name for name in ("a*.txt", "ab.txt", "b/.c/d.txt", "b/e/f.txt", "gh::i")]
    for file in files:
        file.write_bytes(file.name.encode())
    folder.fs.pipe_file(f"{folder.path}/b/", b"")  # As a console makes a folder.
    assert str(files[-1]) == f"{place}/lr::[1]/gh::i" and files[-1].read_bytes() == b"gh::i"
    assert list(folder.below()) == files and list(folder.glob("*.txt")) == files[:2]
    assert find_files(str(folder)) == [*files[:2], *files[3:]]
    assert find_files(f"{place}/**/[af]*.txt") == [*files[:2], files[3]]
    assert find_files(f"{place}/*/b/?") == [files[3]]
    files[0].unlink()
    assert list(folder.below()) == files[1:]


def test_what_names_prepared_data_is_the_plain_url_and_the_etag(place):
    (file := place / "a.txt").write_bytes(b"text")
    etag = f'"{hashlib.md5(b"text").hexdigest()}"'
    assert file.version() == next(place.iterdir()).version() == etag
    assert str(as_path("s3://bucket/")) == str(place.parent) == "s3://bucket"


@pytest.mark.slow
def test_two_workers_killed_in_a_save_resume_to_the_same_run(server, place, cli, tmp_path):
    flags = training_flags(tmp_path, mesh_impl="xla")
    flags += ["--local_eval_frequency=2", "--train_steps=6"]
    run, whole = place / "run", tmp_path / "whole"
    with (
        server.fault("stall", "PUT .*step-00000004/worker-00001") as is_stalled,
        Process([*flags, f"--output_dir={run}", "--workers=2"], server.environment) as process,
    ):
        process.wait_until(is_stalled)
        process.kill_with_workers()
    assert "Resuming from step 2" in cli(*flags, f"--output_dir={run}").err
    cli(*flags, f"--output_dir={whole}")
    assert_identical(mf.load(str(run)).get_weights(), mf.load(whole).get_weights())
    (run / "metrics.jsonl").download(tmp_path / "metrics.jsonl")
    assert metrics(tmp_path, "train") == pytest.approx(metrics(whole, "train"), rel=1e-6)
    assert any(run.glob("train/events.out.tfevents.*")) and (run / "run.yaml").is_file()


def test_a_model_is_adapted_and_exported_from_bucket_to_bucket(server, place, cli, tmp_path):
    model = ROOT / "tests" / "data" / "tokenizers" / "two_end_ids"
    upload(model, place / "base")
    (place / "text.txt").write_bytes(b"a b c d " * 100)
    flags = [
        f"--warm_start_from={place}/base",
        f"--train_data={place}/text.txt",
        "--schedule=train",
    ]
    flags += ["--hparams=lora_rank=2,max_length=8,batch_size=2", "--local_eval_frequency=1"]
    cli("train", *flags, f"--output_dir={place}/run", "--train_steps=2")
    assert len(list(place.glob("run/checkpoints/frozen-*"))) == 1
    server.requests("")
    for folder in (place / "out", tmp_path / "out"):
        cli("export", f"--output_dir={place}/run", f"--export_dir={folder}", "--format=huggingface")
    assert server.requests("PUT")[-1].endswith("/out/config.json all")
    there, here = Tensors(place / "out"), Tensors(tmp_path / "out")
    assert there.shapes == here.shapes
    for name, shape in here.shapes.items():
        region = tuple(slice(size // 2, size) for size in shape)
        assert_identical(there.read(name, region), here.read(name, region))
    assert (
        "is not empty"
        in cli("export", f"--output_dir={place}/run", f"--export_dir={place}/out", status=2).err
    )


def test_data_is_read_from_a_bucket_and_prepared_once_for_all_machines(
    place, tmp_path, monkeypatch, caplog
):
    rows = [{"text": f"the document of number {number}"} for number in range(40)]
    (folder := tmp_path / "data" / "tables").mkdir(parents=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet")
    (folder / "README.md").write_text("No example.")
    (folder / "../b.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    upload(folder.parent, place)

    def prepared(root, **flags):
        files = (f"{root}/tables", f"{root}/*.jsonl.gz")
        return helpers.prepared(
            helpers.DECODER, train_data=files, data_weights="1,1", vocab="chars", **flags
        )

    expected, flags = prepared(folder.parent).fingerprint, {"data_dir": f"{place}/prepared"}
    for machine in ("first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        caplog.clear()
        with caplog.at_level("INFO", "meshformer"):
            assert prepared(place, **flags).fingerprint == expected
        assert ("Tokenising" in caplog.text) == (machine == "first")
    (place / "b.jsonl.gz").write_bytes(gzip.compress(b'{"text": "another one"}\n' * 40))
    assert prepared(place, **flags).fingerprint != expected
    with pytest.raises(mf.MeshformerError, match=f"there is no file {place}/c"):
        find_files(f"{place}/c*")


def test_tensor2tensors_records_are_read_from_a_bucket(place):
    upload(folder := T2T / "t2t_run" / "data_dir", place)
    flags = ({"problem": "numbers_to_words", "data_dir": x} for x in (place, folder))
    there, here = (helpers.prepared(helpers.ENCDEC, **x).fingerprint for x in flags)
    assert there == here


def test_a_missing_bucket_and_a_missing_client_are_named(server, tmp_path):
    with pytest.raises(mf.MeshformerError, match="cannot write to s3://none/run: No such"):
        tiny_trainer(**LM).save("s3://none/run")
    assert not as_path("s3://none").exists()
    with pytest.raises(mf.MeshformerError, match="only s3://BUCKET/"):
        as_path("s3://bucket[12]/run")
    with Process(["eval", "--output_dir=gs://none/run"], without(tmp_path, "gcsfs")) as process:
        assert "pip install gcsfs" in process.finish(2).err
