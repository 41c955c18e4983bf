"""Reports to MLflow, which is configured by its own variables, such as MLFLOW_TRACKING_URI."""

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from meshformer.training.trackers.base import DEFAULT_PROJECT, ChartKey, Ending, Tracker

_STATUS = {Ending.FINISHED: "FINISHED", Ending.INTERRUPTED: "KILLED", Ending.FAILED: "FAILED"}
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 250, 6000


def _valid(name: str) -> str:
    """A name that MLflow accepts, since a metric's name may include a file's or a label's."""
    parts = (re.sub(r"[^\w.\- ]", "_", x) if x.strip(".") else "_" for x in name.split("/"))
    return "/".join(parts)[-_MAX_NAME_LENGTH:].lstrip("/")


@contextlib.contextmanager
def _by_default(variable: str, value: str) -> Iterator[None]:
    """Gives one of MLflow's environment variables a value for a while, unless the user has."""
    is_chosen = variable in os.environ
    os.environ.setdefault(variable, value)
    try:
        yield
    finally:
        if not is_chosen:
            del os.environ[variable]


class MLflow(Tracker):
    """MLflow through its plain client, as `start_run` would send the user and Git's remote."""

    name = "mlflow"
    advice = "Check MLFLOW_TRACKING_URI, which may be a server or sqlite:///mlflow.db"

    @functools.cached_property
    def _client(self) -> Any:
        import mlflow

        return mlflow.MlflowClient()

    def _experiment_id(self) -> str:
        from mlflow.exceptions import MlflowException

        if number := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return str(self._client.get_experiment(number).experiment_id)
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        if not (found := self._client.get_experiment_by_name(name)):
            try:
                return str(self._client.create_experiment(name))
            except MlflowException:
                # Another run may have made it at the same moment.
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
        if found.lifecycle_stage != "active":
            raise MlflowException(
                f"the experiment {name!r} is deleted. Restore it, or name another"
            )
        return str(found.experiment_id)

    def connect(self) -> None:
        # MLflow would try an absent server for four minutes, in silence.
        with _by_default("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2"):
            self._experiment_id()

    def _exists(self, run_id: str) -> bool:
        from mlflow.exceptions import MlflowException

        try:
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def open(self, key: ChartKey | None) -> ChartKey:
        if key and self._exists(key["id"]):
            self._id = key["id"]
            self._client.update_run(self._id, status="RUNNING")
        else:
            run = self._client.create_run(self._experiment_id(), run_name=self.title)
            self._id = run.info.run_id
        return {"id": self._id}

    def describe(self, step: int, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param, RunTag

        known, params, tags = self._client.get_run(self._id).data.params, [], []
        for setting, value in settings.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            name, text = _valid(setting), text[:_MAX_VALUE_LENGTH]
            if name not in known:
                params.append(Param(name, text))
            elif known[name] != text:
                # MLflow refuses to change a parameter.
                tags.append(RunTag(_valid(f"{name} after step {step}"), text))
        self._client.log_batch(self._id, params=params, tags=tags)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        points = [Metric(_valid(name), x, now, step) for name, x in metrics.items()]
        self._client.log_batch(self._id, metrics=points)

    def finish(self, ending: Ending) -> None:
        # MLflow would print the server's address, with any password, among the command's results.
        with _by_default("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true"):
            self._client.set_terminated(self._id, _STATUS[ending])
