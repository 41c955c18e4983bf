"""The callbacks that report to a tracker: from a run, from an evaluator, and from `fit`."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator

from meshformer.backends import cluster_spec
from meshformer.checkpoint.run_folder import RunFolder
from meshformer.errors import MeshformerError, either
from meshformer.io.credentials import reason_for
from meshformer.io.files import AnyPath, as_path
from meshformer.model.metrics import Logs
from meshformer.training.callbacks import Callback
from meshformer.training.reporting import Reporter
from meshformer.training.trackers.base import Ending, Tracker
from meshformer.training.trackers.ml_flow import MLflow
from meshformer.training.trackers.sending import Record, Sender, stored_chart
from meshformer.training.trackers.weights_and_biases import WeightsAndBiases

TRACKERS: dict[str, type[Tracker]] = {x.name: x for x in (WeightsAndBiases, MLflow)}


def _check(tracker: Tracker, is_chief: bool, way_out: str) -> None:
    """Refuses a tracker that is not installed, or that is new to the run and does not work.

    A tracker that has worked before is not tried here, so that its outage prevents no resume.
    """
    if not importlib.util.find_spec(name := tracker.name):
        raise MeshformerError(
            f"reporting to {name} needs the package {name}, which is not installed. Install it "
            f"with `pip install 'meshformer[{name}]'`, or {way_out}."
        )
    if not is_chief or stored_chart(tracker):
        return
    try:
        tracker.connect()
    except Exception as error:  # Each library has errors of its own, and lets others through.
        raise MeshformerError(
            f"cannot report to {name}: {reason_for(error)}. {tracker.advice}. To go on without "
            f"it, {way_out}."
        ) from None


def trackers_for(
    names: tuple[str, ...], folder: RunFolder, is_chief: bool, is_evaluator: bool = False
) -> list[Tracker]:
    """The trackers of --report_to that this worker reports to, after checking them."""
    trackers = [TRACKERS[name](folder.path, is_evaluator) for name in names if name in TRACKERS]
    for tracker in trackers:
        _check(tracker, is_chief, "give --report_to=tensorboard")
    return trackers if is_chief else []


class Tracking(Reporter):
    """Sends the records of metrics.jsonl to a tracker, whose chart is open while a loop runs."""

    def __init__(
        self, tracker: Tracker, every: int = 100, is_interrupted: Callable[[], bool] = lambda: False
    ) -> None:
        super().__init__(every)
        self._tracker, self._is_interrupted = tracker, is_interrupted
        self._sender: Sender | None = None
        self._is_training = self._has_ended = False

    def _belongs(self, record: Record) -> bool:
        """Whether a record that was logged before the loop began belongs in the chart."""
        return bool(record["step"] <= self.model.step)

    def _begin(self) -> None:
        self._has_ended = False
        if self._is_chief and not self._sender:
            with (folder := RunFolder(self._tracker.folder)).writing():
                earlier: list[Record] = list(filter(self._belongs, folder.read_metrics()))
            self._sender = Sender(self._tracker, self.model.step, self.model.settings, earlier)

    def on_train_begin(self, logs: Logs) -> None:
        super().on_train_begin(logs)
        self._is_training = True
        self._begin()

    def on_test_begin(self, logs: Logs) -> None:
        self._begin()
        super().on_test_begin(logs)

    def report(self, step: int, split: str, metrics: Logs) -> None:
        assert self._sender
        self._sender.add({**metrics, "step": step, "split": split})

    def on_test_end(self, logs: Logs) -> None:
        super().on_test_end(logs)
        self._has_ended = not self._is_training

    def on_train_end(self, logs: Logs) -> None:
        self._has_ended = True

    def finish(self) -> None:
        """Sends what is left, and marks the chart with the way in which the loop ended."""
        sender, self._sender, self._is_training = self._sender, None, False
        ending = Ending.FINISHED if self._has_ended else Ending.FAILED
        if self._is_interrupted() or isinstance(sys.exception(), KeyboardInterrupt):
            ending = Ending.INTERRUPTED
        if sender:
            sender.close(ending)

    def close(self) -> None:
        self.finish()


class ReportTo(Tracking):
    """Sends the metrics to the `tracker` "wandb" or "mlflow", every `every` steps and each epoch.

    A file in `folder` identifies the chart, so a later call with that folder continues the same
    chart. The tracker's own environment variables say where the chart is kept.
    """

    def __init__(self, tracker: str, folder: str | AnyPath, every: int = 100) -> None:
        if tracker not in TRACKERS:
            raise MeshformerError(f"the tracker must be {either(TRACKERS)}, and is {tracker!r}.")
        super().__init__(TRACKERS[tracker](as_path(folder)), every)
        _check(self._tracker, cluster_spec().index == 0, "leave this callback out")


class _EvaluatorTracking(Tracking):
    """Keeps an evaluator's chart open from one evaluation to the next."""

    def _belongs(self, record: Record) -> bool:
        is_alike = record.get("evaluation") == self._evaluation_label.get("evaluation")
        return record["split"] == "eval" and is_alike and super()._belongs(record)

    def close(self) -> None:
        pass


@contextlib.contextmanager
def tracking_evaluations(names: tuple[str, ...], folder: RunFolder) -> Iterator[list[Callback]]:
    """Yields the callbacks with which an evaluator reports to the trackers of --report_to.

    It has a chart of its own, since two processes must not write to one run of wandb, and the
    first to end would mark the chart as ended.
    """
    trackers = trackers_for(names, folder, cluster_spec().index == 0, is_evaluator=True)
    callbacks = [_EvaluatorTracking(x) for x in trackers]
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            stack.callback(callback.finish)
        yield list(callbacks)
