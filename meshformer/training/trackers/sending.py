"""Feeds a tracker from a thread of its own, so that training never waits for it."""

import collections
import dataclasses
import logging
import numbers
import threading
from collections.abc import Mapping
from typing import Any

from meshformer.checkpoint.publishing import public_metrics, public_settings
from meshformer.checkpoint.settings import RunSettings
from meshformer.io.credentials import reason_for
from meshformer.io.files import read_json, validated, write_json
from meshformer.training.trackers.base import ChartKey, Ending, Tracker

log = logging.getLogger(__name__)

# How long a run that has ended waits for its tracker.
CLOSING_SECONDS = 60
_FORMAT_VERSION = 1
# A line of metrics.jsonl: its `step`, its `split` and its metrics.
Record = Mapping[str, Any]
# Orders the records: the step, and whether the record is of the evaluation that follows it.
Position = tuple[int, bool]


@dataclasses.dataclass(frozen=True)
class StoredChart:
    """What a run keeps of its chart in a tracker."""

    chart: ChartKey
    # The last record that the tracker has taken. It is kept up to date, since a run may be killed.
    sent_up_to: Position = (-1, False)


def stored_chart(tracker: Tracker) -> StoredChart | None:
    if not (path := tracker.file).exists():
        return None
    return validated(StoredChart, read_json(path, _FORMAT_VERSION), f"{path} is damaged")


def _position(record: Record) -> Position:
    return record["step"], record["split"] == "eval"


class Sender:
    """Sends records to a tracker until it is closed, and retries a failure with the next record.

    The run goes on after `step` with `settings`. Of its `earlier` records, those that the chart
    lacks are sent first.
    """

    def __init__(
        self, tracker: Tracker, step: int, settings: RunSettings, earlier: list[Record]
    ) -> None:
        self._tracker, self._first_step, self._earlier = tracker, step, earlier
        self._settings, self._values = settings, public_settings(settings)
        self._unsent = collections.deque[Record]()
        self._key: ChartKey | None = None
        self._is_open = self._is_described = self._is_failing = False
        self._ending: Ending | None = None
        self._news = threading.Event()
        self._news.set()
        self._thread = threading.Thread(target=self._keep_sending, name=tracker.name, daemon=True)
        self._thread.start()

    def add(self, record: Record) -> None:
        self._unsent.append(record)
        self._news.set()

    def close(self, ending: Ending) -> None:
        self._ending = ending
        self._news.set()
        self._thread.join(CLOSING_SECONDS)
        if steps := [x["step"] for x in self._unsent.copy()]:
            log.warning(
                f"{self._tracker.name} lacks the metrics from step {min(steps):,} on. The same "
                "command sends them from metrics.jsonl when it is run again."
            )

    def _keep_sending(self) -> None:
        ending = None
        while not ending:
            self._news.wait()
            self._news.clear()
            ending = self._ending
            try:
                self._send(ending)
                self._is_failing = False
            except Exception as error:
                if not self._is_failing:
                    log.warning(
                        f"cannot report to {self._tracker.name}: {reason_for(error)}. The run goes "
                        "on, and the metrics are sent if the tracker recovers."
                    )
                self._is_failing = True

    def _send(self, ending: Ending | None) -> None:
        if not self._is_open:
            self._open()
        if not self._is_described:
            self._tracker.describe(self._first_step, self._values)
            self._is_described = True
        while self._unsent:
            self._log(self._unsent[0])
            self._store(_position(self._unsent.popleft()))
        if ending:
            self._tracker.finish(ending)

    def _open(self) -> None:
        stored = stored_chart(self._tracker)
        self._key = self._tracker.open(stored.chart if stored else None)
        self._is_open = True
        # A new chart begins with all that the run has logged before.
        is_resumed = stored and self._key == stored.chart
        sent = stored.sent_up_to if stored and is_resumed else StoredChart.sent_up_to
        missing = sorted((x for x in self._earlier if _position(x) > sent), key=_position)
        self._unsent.extendleft(reversed(missing))
        self._earlier = []
        self._store(sent)

    def _log(self, record: Record) -> None:
        """Sends a record's numbers, under names such as train/loss."""
        values = {n: x for n, x in record.items() if n != "step" and isinstance(x, numbers.Real)}
        named = public_metrics(values, self._settings)
        points = {f"{record['split']}/{name}": float(x) for name, x in named.items()}
        self._tracker.log(record["step"], points)

    def _store(self, sent_up_to: Position) -> None:
        if self._key:
            stored = dataclasses.asdict(StoredChart(self._key, sent_up_to))
            write_json(self._tracker.file, stored, _FORMAT_VERSION)
