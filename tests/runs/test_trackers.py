"""--report_to, with wandb offline and MLflow on a local store."""

import json
import shutil
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import meshformer as mf
from meshformer.checkpoint.publishing import public_metrics, public_name, public_settings
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.checkpoint.settings import RunSettings
from meshformer.config.run_config import RunConfig
from meshformer.errors import MeshformerError
from meshformer.io.credentials import reason_for, without_credentials
from meshformer.training.trackers import callback, sending, trackers_for
from meshformer.training.trackers.base import Ending, Tracker
from tests.helpers import COMMAND, ENVIRONMENT, LM, metrics, tiny_trainer
from tests.runs.conftest import TINY_LM

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """MLflow's store of plain files, which is much quicker to set up than its database."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return tmp_path / "store"


@pytest.fixture
def fake(monkeypatch):
    """Takes MLflow's place. Its `trouble` is called before each point is taken."""

    class Fake(Tracker):
        name, advice, points, endings = "mlflow", "Try again", [], []
        trouble = connect = describe = staticmethod(lambda *_: None)

        def open(self, key):
            return {"id": "1"}

        def log(self, step, metrics):
            self.trouble(step)
            self.points.extend([step] if "train/loss" in metrics else [])

        def finish(self, ending):
            self.endings.append(ending)

    monkeypatch.setitem(callback.TRACKERS, "mlflow", Fake)
    return Fake


def mlflow_runs(uri=None):
    import mlflow

    client = mlflow.MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name("meshformer").experiment_id])


def history(client, run, name):
    points = client.get_metric_history(run.info.run_id, name)
    return [(x.step, x.value) for x in sorted(points, key=lambda x: (x.timestamp, x.step))]


def wandb_records(path):
    """The records of an offline run. Its file is a LevelDB log, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 2**15 < 7:
            place += -place % 2**15
        _, size, kind = struct.unpack_from("<IHB", data, place)
        parts, place = parts + data[place + 7 : place + 7 + size], place + 7 + size
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def test_mlflow_has_one_chart_of_the_whole_run(trained, store, book, tmp_path):
    (config := tmp_path / "config.yaml").write_text("report_to: [tensorboard, mlflow]")
    mf.train(trained, config=config, train_steps=6)
    # As after a crash, the steps 5 and 6 are lost, and are taken again with another rate.
    before = metrics(trained, "train")
    shutil.rmtree(trained / "checkpoints/step-00000006")
    mf.train(trained.rename(moved := tmp_path / "moved"), hparams="learning_rate_constant=0.5")

    client, (run,) = mlflow_runs()
    after = metrics(moved, "train")
    assert after[6] != before[6]
    assert history(client, run, "train/loss") == [*before.items(), (5, after[5]), (6, after[6])]
    assert dict(history(client, run, "eval/loss")) == metrics(moved, "eval")
    assert (run.info.run_name, run.info.status) == ("run", "FINISHED")
    assert (run.data.params["train_data"], run.data.params["d_model"]) == ('["book.txt"]', "16")
    assert run.data.tags["learning_rate_constant after step 4"] == "0.5"
    assert str(book.parent) not in str(run.data.to_dictionary())
    stored = json.loads((moved / "mlflow_run.json").read_text())
    assert stored["chart"] == {"id": run.info.run_id}

    # A chart that is gone is made again, with all that the run has logged.
    client.delete_run(run.info.run_id)
    mf.train(moved)
    client, (again,) = mlflow_runs()
    assert history(client, again, "train/loss") == list(after.items())


def test_mlflow_takes_any_name_and_any_number(store, tmp_path):
    (tracker,) = trackers_for(("mlflow",), RunFolder(tmp_path / "run"), is_chief=True)
    tracker.open(None)
    tracker.log(1, {"eval/a (validation)/loss": 1.0, "eval/f1/..": 0.5, "train/loss": float("nan")})
    names = mlflow_runs()[1][0].data.metrics.keys()
    assert names == {"eval/a _validation_/loss", "eval/f1/_", "train/loss"}


def test_wandb_goes_on_in_its_chart_and_gets_no_secret(trained, book, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", f"--key={SECRET}"])
    monkeypatch.setenv("WANDB_PROJECT", "first")
    mf.train(trained, report_to="wandb", train_steps=6)
    shutil.rmtree(trained / "checkpoints/step-00000006")
    monkeypatch.setenv("WANDB_PROJECT", "second")
    mf.train(trained)

    files = sorted(trained.glob("wandb/offline-run-*/*.wandb"), key=lambda x: x.stat().st_mtime_ns)
    records = [record for path in files for record in wandb_records(path)]
    runs = {(x.run.run_id, x.run.project) for x in records if x.HasField("run")}
    assert runs == {(json.loads((trained / "wandb_run.json").read_text())["chart"]["id"], "first")}
    rows = [
        {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in record.history.item}
        for record in records
    ]
    losses = metrics(trained, "train")
    points = [(x["step"], x["train/loss"]) for x in rows if "train/loss" in x]
    assert points == [(step, losses[step]) for step in (1, 2, 3, 4, 5, 6, 5, 6)]
    assert any(x.metric.glob_name == "*" and x.metric.step_metric == "step" for x in records)
    sent = "".join(map(str, records))
    assert "book.txt" in sent and not list(trained.glob("wandb/offline-run-*/files/*"))
    assert not [x for x in (SECRET, str(book.parent), f'"{socket.gethostname()}"') if x in sent]


def test_a_tracker_that_fails_gets_the_points_once_it_recovers(trained, fake, caplog):
    failed = threading.Event()

    class Recovery(mf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            assert failed.wait(10)
            fake.trouble = staticmethod(lambda _: None)

    def fail(step):
        if step == 5:
            failed.set()
            raise ConnectionError(f"no answer from https://me:{SECRET}@host/api?sig={SECRET}")

    fake.trouble = staticmethod(fail)
    assert mf.train(trained, report_to="mlflow", train_steps=8, callbacks=Recovery()).step == 8
    assert (fake.points, fake.endings) == ([*range(1, 9)], [Ending.FINISHED])
    assert caplog.text.count("no answer from https://host/api. The run goes on") == 1


def test_a_tracker_that_hangs_holds_up_neither_training_nor_a_resume(
    trained, fake, caplog, monkeypatch
):
    monkeypatch.setattr(sending, "CLOSING_SECONDS", 0.05)
    stored = {"format_version": 1, "chart": {"id": "1"}, "sent_up_to": [4, True]}
    (trained / "mlflow_run.json").write_text(json.dumps(stored))
    fake.trouble = fake.connect = staticmethod(lambda *_: threading.Event().wait())
    assert mf.train(trained, report_to="mlflow", train_steps=6).step == 6
    assert "mlflow lacks the metrics from step 5 on" in caplog.text
    monkeypatch.setattr(sending, "CLOSING_SECONDS", 10)
    fake.trouble = staticmethod(lambda _: None)
    for _ in range(2):
        mf.train(trained)
        assert fake.points == [5, 6]


def test_a_chart_gets_the_steps_that_it_missed_without_any_notice(trained, fake):
    mf.train(trained, report_to="mlflow")
    # A run that is killed during an outage leaves the same files as one that does not report.
    mf.train(trained, report_to="tensorboard", train_steps=6)
    mf.train(trained, report_to="mlflow")
    assert fake.points == [1, 2, 3, 4, 5, 6]


def test_an_evaluator_reports_to_a_chart_of_its_own(trained, store):
    class NextCheckpoint(mf.callbacks.Callback):
        def on_test_end(self, logs):
            if self.model.step == 2:
                aside.rename(newest)

    newest = trained / "checkpoints/step-00000004"
    aside = newest.rename(trained / "aside")
    flags = {"report_to": "mlflow", "eval_steps": 2, "eval_timeout_mins": 0.1}
    mf.train(trained, schedule="continuous_eval", callbacks=NextCheckpoint(), **flags)
    client, (run,) = mlflow_runs()
    assert (run.info.run_name, run.info.status) == ("run (evaluator)", "FINISHED")
    logged = [(x["step"], x["loss"]) for x in RunFolder(trained).read_metrics()[-2:]]
    assert history(client, run, "eval/loss") == logged and dict(logged).keys() == {2, 4}
    assert "train/loss" not in run.data.metrics and not (trained / "mlflow_run.json").exists()


def test_fit_and_evaluate_report_through_a_callback(store, tmp_path):
    class Interruption(mf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            raise KeyboardInterrupt

    trainer, ids = tiny_trainer(**LM), np.full((4, 8), 3)
    tracking = mf.callbacks.ReportTo("mlflow", tmp_path / "new", every=1)
    first = trainer.fit(ids, batch_size=4, epochs=2, callbacks=tracking, verbose=0).history["loss"]
    loss = trainer.evaluate(ids, batch_size=4, callbacks=tracking, verbose=0)["loss"]
    assert mlflow_runs()[1][0].info.status == "FINISHED"
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(ids, batch_size=4, callbacks=[tracking, Interruption()], verbose=0)
    client, (run,) = mlflow_runs()
    steps, losses = zip(*history(client, run, "train/loss"), strict=True)
    assert steps == (1, 2, 3) and losses[:2] == pytest.approx(first)
    assert history(client, run, "eval/loss") == [(2, loss)] and run.info.status == "KILLED"
    with pytest.raises(MeshformerError, match="must be wandb or mlflow, and is 'comet'"):
        mf.callbacks.ReportTo("comet", tmp_path)


def test_mlflow_does_not_print_the_password_of_its_server(tmp_path, monkeypatch, capsys):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
            info = {"run_id": "1", "experiment_id": "0", "lifecycle_stage": "active"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"run": {"info": info}, "run_info": info}).encode())

        do_POST = do_GET

    requests = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://me:{SECRET}@127.0.0.1:{server.server_port}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        tracker = callback.TRACKERS["mlflow"](tmp_path)
        tracker.open({"id": "1"})
        tracker.finish(Ending.FINISHED)
        server.shutdown()
    assert "FINISHED" in requests[-1] and SECRET not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_a_disabled_wandb_leaves_no_chart_to_resume(trained):
    command = [*COMMAND, "train", f"--output_dir={trained}", "--report_to=wandb"]
    subprocess.run(command, env=ENVIRONMENT | {"WANDB_MODE": "disabled"}, check=True)
    assert not (trained / "wandb_run.json").exists()


def test_mistakes_are_refused_before_anything_is_written(cli, book, tmp_path, fake, monkeypatch):
    def refusal(name):
        flags = f"--train_data={book}", f"--output_dir={tmp_path}/run", f"--report_to={name}"
        return cli("train", *TINY_LM, *flags, status=2).err

    def fail():
        raise OSError(f"cannot open postgresql://me:{SECRET}@db/runs")

    assert "must be tensorboard, wandb or mlflow, and is 'comet'" in refusal("mlflow,comet")
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install 'meshformer[wandb]'" in refusal("wandb")
    fake.connect = staticmethod(fail)
    assert "cannot open postgresql://db/runs. Try again" in refusal("mlflow")
    assert not list(tmp_path.iterdir())
    assert trackers_for(("mlflow",), RunFolder(tmp_path), is_chief=False) == []
    (tmp_path / "mlflow_run.json").write_text("{}")
    with pytest.raises(MeshformerError, match="meshformer did not write it"):
        trackers_for(("mlflow",), RunFolder(tmp_path), is_chief=True)


@pytest.mark.parametrize(
    ("source", "public"),
    [
        ("/home/ada/data/chats.jsonl", "chats.jsonl"),
        ("/Users/ada/Ada_adapter.jsonl", "USER_adapter.jsonl"),
        ("/home/ada", "USER"),
        (f"s3://key:{SECRET}/x@bucket", "bucket"),
        (f"s3://bucket/a.csv?X-Amz-Signature={SECRET}/x&b=1", "a.csv"),
        ("/data/rewards.py:is_right", "rewards.py:is_right"),
        ("owner/model@v1", "owner/model@v1"),
        (f"/home/ada/hub/models--owner--model/snapshots/{'a' * 40}", f"owner/model@{'a' * 40}"),
        ("hf://datasets/owner/name@v1:en", "hf://datasets/owner/name@v1:en"),
    ],
)
def test_public_names(source, public):
    assert public_name(source) == public
    assert SECRET not in without_credentials(source)


def test_a_refused_header_is_logged_without_its_token():
    error = ValueError(f"Invalid return character(s) in header value: 'Bearer {SECRET}\\n'")
    assert reason_for(error).endswith("header value: 'Bearer ...'")


def test_the_metrics_of_a_mixture_name_no_folder():
    train = "/home/ada/secret/a.txt", "/x/home/ada/secret/a.txt", "s3://bucket/a.txt"
    config = RunConfig.of({"train_data": train, "eval_data": ["/d/ada/set", "/d/bob/set"]})
    expected = {
        "home/ada/secret/a.txt/epochs": "a.txt 1/epochs",
        "x/home/ada/secret/a.txt/epochs": "a.txt 2/epochs",
        "s3:/bucket/a.txt/epochs": "a.txt 3/epochs",
        "bob/set (validation)/f1/a/b": "set 2 (validation)/f1/a/b",
        "a.txt/loss": "a.txt/loss",
        "f1/a/b": "f1/a/b",
    }
    settings = RunSettings(mf.HParams(), "mtf_transformer", 0, config=config)
    assert list(public_metrics(expected, settings)) == list(expected.values())


def test_labels_and_templates_are_not_taken_for_paths():
    labels, template = ["/Arts/Music", "/News/Music"], "/* {name} */"
    config = RunConfig.of({"input_template": template})
    values = public_settings(RunSettings(mf.HParams(class_labels=labels), "m", 0, config=config))
    assert (list(values["class_labels"]), values["input_template"]) == (labels, template)


@pytest.mark.slow
def test_of_two_workers_one_reports_to_both_trackers(book, tmp_path):
    flags = f"--train_data={book}", "--output_dir=run", "--report_to=wandb,mlflow", "--workers=2"
    mesh = "--hparams=mesh_shape=all:2,layout=batch:all"
    loop = "--train_steps=2", "--log_step_count_steps=1", "--eval_steps=1"
    command = [*COMMAND, "train", *TINY_LM, mesh, *flags, *loop]
    subprocess.run(command, env=ENVIRONMENT, cwd=tmp_path, check=True)
    # With no MLFLOW_TRACKING_URI, the store is a database in the working folder.
    client, (run,) = mlflow_runs(f"sqlite:///{tmp_path}/mlflow.db")
    assert history(client, run, "train/loss") == list(metrics(tmp_path / "run", "train").items())
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == 1
