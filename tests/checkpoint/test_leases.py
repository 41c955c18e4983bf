"""The lease that keeps a second trainer out of a folder where there is no `flock`."""

import contextlib
import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import meshformer as mf
from meshformer.checkpoint import Slice, write_part
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config.run_config import RunConfig
from meshformer.io import lease
from meshformer.io.files import as_path, create_exclusively
from meshformer.io.guards import GUARDS
from meshformer.runs.request import storing_request
from tests.buckets import serving_gcs
from tests.checkpoint.conftest import ROWS, VALUE, save
from tests.helpers import ENVIRONMENT, LM, tiny_trainer
from tests.processes import training_flags


def take_over(place):
    """Leaves what a trainer on another machine does, once it has found the lease run out."""
    number = max(int(file.name) for file in (place / ".lease").iterdir())
    (place / ".lease" / str(number + 1)).write_bytes(b'{"token": "another"}')
    (place / ".lease" / str(number)).unlink()


def contents(folder):
    files = folder.rglob("*") if isinstance(folder, Path) else folder.below()
    return {str(file): file.read_bytes() for file in files if file.is_file()}


@pytest.fixture(params=["s3", "gs", "disk without flock"])
def leased(request, tmp_path, monkeypatch):
    """An empty folder in each kind of store that needs a lease."""
    if request.param == "s3":
        yield request.getfixturevalue("place")
    elif request.param == "gs":
        with serving_gcs():
            yield as_path("gs://bucket/run")
    else:
        monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOLCK, "No")))
        yield tmp_path


def lock_once(place):
    with RunFolder(place).locked() as number:
        return number


def test_a_second_trainer_is_refused_until_the_first_has_ended(leased):
    with ThreadPoolExecutor(1) as second:
        with RunFolder(leased).locked():
            assert lock_once(leased) == 1
            with pytest.raises(mf.MeshformerError, match=f"another trainer .* {os.getpid()} on"):
                second.submit(lock_once, leased).result()
        assert second.submit(lock_once, leased).result() == 2
    assert [file.name for file in (leased / ".lease").iterdir()] == ["2"]


def test_of_two_trainers_that_find_a_folder_free_only_one_gets_it(leased, monkeypatch):
    def after_a_rival(file, data):
        create_exclusively(file, b'{"token": "rival"}')
        create_exclusively(file, data)

    monkeypatch.setattr(lease, "create_exclusively", after_a_rival)
    with pytest.raises(mf.MeshformerError, match="another trainer is running"):
        lock_once(leased)
    assert list(contents(leased / ".lease").values()) == [b'{"token": "rival"}']


def test_a_trainer_on_another_machine_keeps_its_lease_only_while_it_renews_it(leased, monkeypatch):
    monkeypatch.setattr(lease, "_machine", lambda: uuid.uuid4().hex)
    with ThreadPoolExecutor(1) as second, lease.leasing(leased, seconds=3):
        assert "another trainer" in str(second.submit(lock_once, leased).exception())

    def killed(ago, seconds):
        record = {"pid": 1, "host": "far", "renewed": time.time() - ago, "seconds": seconds}
        next((leased / ".lease").glob("[0-9]*")).write_bytes(json.dumps(record).encode())

    # Its clock may be behind ours, so a lease that seems to have just run out is watched.
    killed(ago=10, seconds=0.3)
    start = time.monotonic()
    assert lock_once(leased) and time.monotonic() - start > 0.3
    killed(ago=4000, seconds=3600)
    assert lock_once(leased)


def lease_record(folder):
    return json.loads((folder / ".lease" / "1").read_bytes())


def test_a_lease_has_a_long_term_only_while_a_step_is_compiled(tmp_path, monkeypatch):
    trainer, terms = tiny_trainer(**LM), []
    trainer.prepare_to_train()
    load = lambda *_: terms.append(lease_record(tmp_path)["seconds"])  # noqa: E731
    monkeypatch.setattr(trainer.backend, "load", load)
    with lease.leasing(tmp_path, 0.3):
        trainer.model.compile(mf.ModeKeys.EVAL, {"targets": np.ones((4, 8), np.int32)})
        while lease_record(tmp_path)["seconds"] != 0.3:
            time.sleep(0.02)
    assert terms == [900]


def test_a_long_worker_timeout_gives_no_long_lease(tmp_path):
    with lease.leasing(tmp_path, 3600):
        assert lease_record(tmp_path)["seconds"] == 300


def test_a_trainer_that_watches_a_lease_starts_once_it_is_released(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_machine", lambda: None)
    with contextlib.ExitStack() as first, ThreadPoolExecutor(1) as other:
        other.submit(first.enter_context, lease.leasing(tmp_path, 60)).result()
        monkeypatch.setattr(lease, "time", mock.Mock(wraps=time, sleep=lambda _: first.close()))
        with lease.leasing(tmp_path, 60) as number:
            assert number == 2


@pytest.mark.parametrize("is_chief", [True, False])
def test_a_rival_that_backs_off_stops_no_write(tmp_path, is_chief):
    with contextlib.ExitStack() as stack:
        stack.enter_context(lease.leasing(tmp_path, 0.06))
        if not is_chief:
            stack.close(), stack.enter_context(lease.sharing_lease(tmp_path, 1))
        (rival := tmp_path / ".lease" / "2").write_text("{}")
        threading.Timer(0.2, rival.unlink).start()
        time.sleep(0.1)
        RunFolder(tmp_path).append_metrics(1, "train", {"loss": 1.0})
        renewed = lease_record(tmp_path)["renewed"]
        time.sleep(0.3)
        assert (lease_record(tmp_path)["renewed"] > renewed) == is_chief


def test_a_mistaken_request_leaves_no_lease(leased):
    folder = RunFolder(leased / "new")
    with pytest.raises(mf.MeshformerError, match="a mistake"), storing_request(folder, RunConfig()):
        raise mf.MeshformerError("a mistake")
    assert not folder.has_begun() and not folder.path.exists()


def test_a_holder_that_renews_at_the_last_moment_keeps_its_lease(leased, monkeypatch):
    (leased / ".lease").mkdir()
    (held := leased / ".lease" / "1").write_bytes(b'{"pid": 1, "host": "far", "renewed": 0}')

    def after_a_renewal(file, data):
        held.write_bytes(b'{"pid": 1, "host": "far", "renewed": 1}')
        create_exclusively(file, data)

    monkeypatch.setattr(lease, "create_exclusively", after_a_renewal)
    with pytest.raises(mf.MeshformerError, match="held by process 1 on far"):
        lock_once(leased)
    assert list(contents(leased / ".lease")) == [str(held)]


@pytest.mark.skipif(sys.platform != "linux", reason="looks processes up in /proc")
def test_the_lease_of_a_killed_process_on_this_machine_is_free_at_once(tmp_path):
    program = (
        "import pathlib, sys; from meshformer.io.lease import leasing\n"
        "with leasing(pathlib.Path(sys.argv[1]), 3600): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, tmp_path], env=ENVIRONMENT, **pipes) as x:
        x.stdout.readline()
        with pytest.raises(BlockingIOError, match=f"process {x.pid}"), lease.leasing(tmp_path, 1):
            pass
        x.kill()
        x.wait()
    with lease.leasing(tmp_path, 1) as number:
        assert number == 2


@pytest.mark.parametrize("is_chief", [True, False])
def test_a_worker_that_has_lost_its_lease_changes_no_file(leased, is_chief, monkeypatch):
    folder = RunFolder(leased)
    store = folder.checkpoints
    with contextlib.ExitStack() as stack:
        if is_chief:
            stack.enter_context(folder.locked())
        else:
            stack.enter_context(lease.sharing_lease(leased, lock_once(leased)))
        save(store, 1), save(store, 2), folder.append_metrics(2, "train", {"loss": 1.0})
        take_over(leased)
        # The new owner is in the middle of a save, and we wake after a minute's pause.
        with mock.patch.dict(GUARDS, clear=True):
            write_part(store.partial_folder(3), 0, [Slice("w", (6, 4), ROWS[0], VALUE[:3])])
        monkeypatch.setattr(lease, "time", mock.Mock(time=lambda: time.time() + 60))
        before = contents(leased)
        for write in (
            lambda: save(store, 3, -VALUE),
            lambda: store.commit(3, {"roles": {}}, workers=1),
            lambda: store.set_aside(2),
            lambda: folder.append_metrics(3, "train", {"loss": 1.0}),
            lambda: folder.forget_metrics_after(0),
        ):
            with pytest.raises(mf.MeshformerError, match="another trainer has taken over"):
                write()
        store.prune(1), store.discard(3)
        with contextlib.suppress(mf.MeshformerError):
            store.clean_up()
    assert contents(leased) == before


def test_a_run_in_google_cloud_storage_resumes_and_keeps_a_second_trainer_out(cli, tmp_path):
    flags = [*training_flags(tmp_path, mesh_shape=""), "--schedule=train"]
    with serving_gcs(), ThreadPoolExecutor(1) as other, contextlib.ExitStack() as stack:
        flags.append(f"--output_dir={(run := as_path('gs://bucket/run'))}")
        cli(*flags, "--train_steps=1")
        other.submit(stack.enter_context, RunFolder(run).locked()).result()
        before = contents(run / "checkpoints"), (run / "run.yaml").read_bytes()
        assert "another trainer is running" in cli(*flags, "--train_steps=2", status=2).err
        assert (contents(run / "checkpoints"), (run / "run.yaml").read_bytes()) == before
        other.submit(stack.close).result()
        assert "Resuming from step 1" in cli(*flags, "--train_steps=2").err
        assert RunFolder(run).checkpoints.steps() == [1, 2]
