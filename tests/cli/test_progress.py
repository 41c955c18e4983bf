"""What a terminal shows while slow work goes on, read from a pseudo-terminal's screen."""

import contextlib
import io
import logging
import multiprocessing
import re
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import meshformer as mf
from meshformer.data.readers.hub import download_files
from meshformer.io import progress, status_line
from meshformer.io.progress import Activity
from meshformer.io.units import counted
from meshformer.training.bar import TrainingBar
from meshformer.training.optimizer import StepResult
from tests.helpers import COMMAND, ENVIRONMENT, LM
from tests.processes import training_flags
from tests.terminals import Terminal

BAR = "[━╸╺]+ *"


@pytest.fixture
def on_terminal(monkeypatch):
    """Puts a terminal in the place of standard error, on which activities show at once."""
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(status_line, "_REDRAW_SECONDS", 0.01)

    @contextlib.contextmanager
    def opened(columns=80):
        with Terminal(columns) as terminal, contextlib.redirect_stderr(terminal.stream):
            yield terminal

    return opened


def half_way(steps, logs, seconds=0.5):
    """A bar whose first step took an hour to compile, and whose second took `seconds`."""
    bar = TrainingBar(steps // 2 - 2, steps)
    now = time.perf_counter() + 3600
    bar.add(StepResult(steps // 2 - 1, logs, None, now))
    bar.add(StepResult(steps // 2, logs, None, now + seconds))
    return bar


@pytest.mark.parametrize(
    ("columns", "steps", "expected"),
    [
        (200, 1000, f"step 500/1,000 {BAR} loss 2.3456  lr 0.001  12,300 tokens/s  4:10 left"),
        (80, 1000, f"step 500/1,000 {BAR} loss 2.3456  lr 0.001  12,300 tokens/s  4:10 left"),
        (80, 10**6, f"step 500,000/1,000,000 {BAR} loss 2.3456  12,300 tokens/s  69:26:40 left"),
        (40, 1000, f"500/1000 {BAR} loss 2.35 12.3k tok/s 4m"),
        (40, 10**6, f"500000 {BAR} loss 2.35 12.3k tok/s 3d"),
        (25, 1000, f"500 {BAR} 2.35 12.3k/s 4m"),
    ],
)
def test_the_training_line_has_all_its_parts_at_any_width(on_terminal, columns, steps, expected):
    logs = {"loss": 2.3456, "tokens": 6150, "learning_rate": 0.001}
    with on_terminal(columns) as terminal, half_way(steps, logs):
        line = terminal.wait_for("")
    assert re.fullmatch(expected, line) and len(line) < columns
    assert terminal.screen.lines == []


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_while_the_line_is_drawn_can_print(on_terminal):
    def greet():
        # `print` writes the text and the line end separately, and a redraw may come between them.
        sys.stderr.write("hi")
        time.sleep(0.1)
        sys.stderr.write("\n")

    child = multiprocessing.get_context("fork").Process(target=greet)
    with on_terminal() as terminal, Activity("Working"):
        # The thread that forks is not the one that holds the lock, as in a redraw.
        with progress._display.line.lock:
            (thread := threading.Thread(target=child.start)).start()
            thread.join()
        child.join(10)
        child.kill()
    assert child.exitcode == 0 and [x[-2:] for x in terminal.screen.lines] == ["hi"]


def test_the_line_follows_a_resize_whatever_columns_says(on_terminal, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with on_terminal(80) as terminal, half_way(1000, {"loss": 2.0, "tokens": 50}):
        terminal.wait_for("100 tokens/s")
        terminal.resize(40)
        assert len(terminal.wait_for("100 tok/s")) < 40
        terminal.resize(200)
        assert len(terminal.wait_for("100 tokens/s")) > 80
    assert terminal.screen.lines == []


def test_other_output_stays_whole_and_on_its_own_stream(on_terminal, monkeypatch):
    long, results = "[/bold] " + "word " * 30 + "end", io.StringIO()
    with on_terminal(40) as terminal, contextlib.redirect_stdout(results):
        monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
        print("before, with no line end", end="", file=sys.stderr, flush=True)
        with Activity("Working"):
            terminal.wait_for("Working")
            print("a result")
            print(long, file=sys.stderr)
            logging.warning("from an earlier handler")
            print("half a", end="", file=sys.stderr)
            time.sleep(0.05)
            sys.stderr.buffer.write(b" line\n")
            terminal.wait_for("Working")
        assert sys.stdout is results and sys.stderr is terminal.stream
    # The unended line was filled up with spaces, so the next one begins a row of its own.
    expected = [f"{'before, with no line end':40}{long}", "from an earlier handler", "half a line"]
    assert terminal.screen.lines == expected and results.getvalue() == "a result\n"


def test_the_innermost_activity_shows_and_its_name_stays_text(on_terminal):
    with on_terminal() as terminal, Activity("Decoding", 4, "line") as outer:
        outer.advance()
        with Activity("Reading [red]\a"):
            terminal.wait_for(r"^Reading \[red\]\\x07 ")
        terminal.wait_for(f"^Decoding {BAR} 1 of 4 lines  0:0. left$")


@pytest.mark.parametrize("reason", ["dumb terminal", "not the chief", "hidden", "quick"])
def test_nothing_is_drawn(on_terminal, monkeypatch, reason):
    monkeypatch.setenv("TERM", "dumb" if reason == "dumb terminal" else "xterm")
    monkeypatch.setattr(progress._display, "is_chief", reason != "not the chief")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 60 if reason == "quick" else 0)
    with on_terminal() as terminal, Activity("a", is_hidden=reason == "hidden"), Activity("b"):
        time.sleep(0.1)
    assert terminal.status_lines == terminal.screen.lines == []


def test_a_file_gets_plain_lines_now_and_then(capfd, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "meshformer")
    with Activity("Evaluating", 3, "batch") as activity:
        activity.advance()
        monkeypatch.setattr(progress, "LOG_SECONDS", -1)
        activity.advance()
    assert caplog.messages == ["Evaluating: 2 of 3 batches."] and capfd.readouterr() == ("", "")


def test_fit_shows_each_kind_of_work_unless_it_is_told_not_to(on_terminal, monkeypatch):
    ended, remove = [], progress._display.remove

    def note(activity):
        ended.append((activity.name, activity.done, activity.total))
        remove(activity)

    class Watch(mf.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if self.params["verbose"]:
                terminal.wait_for(f"^step 2/2 {BAR} loss .* tokens/s  0:00 left$")
            time.sleep(0.05)

    monkeypatch.setattr(progress._display, "remove", note)
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "max_length": 8, "batch_size": 2}
    ids = np.full((4, 8), 2)
    with on_terminal() as terminal:
        trainer = mf.Trainer(mf.get_hparams("mtf_transformer_single").update(**LM, **sizes), 8)
        trainer.set_weights(trainer.get_weights())
        trainer.fit(ids, validation_data=(ids,), callbacks=Watch())
        trainer.generate(ids[:, :2], max_new_tokens=1)
    assert [line[:9] for line in terminal.screen.lines] == ["epoch 1/1"]
    weights = trainer.count_params()
    assert {
        ("Building the model", 0, None),
        ("Loading weights", weights, weights),
        ("Compiling the train step", 0, None),
        ("Evaluating", 2, 2),
        ("Decoding", 4, 4),
    } <= set(ended)
    with on_terminal() as terminal:
        trainer.fit(ids, verbose=0, callbacks=Watch())
    assert terminal.status_lines == terminal.screen.lines == []


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_training_leaves_every_log_line_on_the_screen(tmp_path, workers):
    flags = ["--train_steps=150", f"--output_dir={tmp_path}/run", f"--workers={workers}", "--json"]
    with Terminal(80) as terminal:
        results = subprocess.check_output(
            [*COMMAND, *training_flags(tmp_path), *flags],
            env=ENVIRONMENT | {"TERM": "xterm-256color"},
            stderr=terminal.stream,
            text=True,
        )
    lines = terminal.screen.lines
    steps = [int(line.split()[1]) for line in lines if re.match(r"step \d+  train  loss", line)]
    assert steps == list(range(1, 151)) and lines[-1].startswith("Step 150 is saved")
    assert results.startswith('{"step": 150') and not any("━" in line for line in lines)
    assert any(re.match(rf"step \d+/150 {BAR}", line) for line in terminal.status_lines)


@pytest.mark.parametrize("is_slow", [False, True])
def test_only_a_slow_download_draws_a_bar(is_slow, monkeypatch, tmp_path):
    drawn = io.StringIO()

    def download(name, tqdm_class, **_):
        bar = tqdm_class(total=1, file=drawn, disable=False)
        bar.start_t -= 10 if is_slow else 0
        bar.set_description("Download complete")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert download_files("owner/model", ["*"], "The model") == tmp_path
    assert ("Download complete" in drawn.getvalue()) == is_slow


def test_counts_agree_with_their_nouns():
    assert [counted(n, "batch") for n in (0, 1, 1200)] == ["0 batches", "1 batch", "1,200 batches"]
    assert [counted(n, "epoch") for n in (1.0, 0.5)] == ["1 epoch", "0.5 epochs"]
    assert [counted(n, "axis", "axes") for n in (1, 2)] == ["1 axis", "2 axes"]
