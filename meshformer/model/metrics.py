"""Adds up the metrics of many steps."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshformer.program.task_format import TaskFormat

Logs = dict[str, float]
# Metrics whose names match this are better when they are higher.
_BETTER_IF_HIGHER = re.compile(
    r"acc|precision|recall|sensitivity|specificity|similarity|bleu|chrf|rouge"
    r"|(^|[_/])(auc|auroc|match|f\d|iou|dice|r2)($|[_/\d])"
)


def best_of(metric: str) -> str:
    """Guesses from a metric's name whether its best value is the "max" or the "min"."""
    is_higher = _BETTER_IF_HIGHER.search(metric.lower()) and not metric.endswith(("loss", "error"))
    return "max" if is_higher else "min"


class Totals:
    """Each metric's running total and count, so that its mean does not depend on the batching."""

    def __init__(self, task: TaskFormat | None) -> None:
        self._task = task
        # The number of target tokens in the loss, if the model reports it.
        self.tokens: int | None = None
        self._sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])

    def add(self, outputs: Mapping[str, Any], rows: int) -> None:
        """Adds the outputs of a step. A loss without a `loss_weight` is weighted by `rows`.

        A step returns each metric as NAME/total and NAME/count. A total that is a vector stands for
        the metrics NAME/0, NAME/1 and so on, which share the count.
        """
        weight = float(outputs.get("loss_weight", rows))
        self._sums["loss"][0] += float(outputs["loss"]) * weight
        self._sums["loss"][1] += weight
        if "tokens" in outputs:
            self.tokens = (self.tokens or 0) + round(float(outputs["tokens"]))
        for key, value in outputs.items():
            name, _, part = key.rpartition("/")
            if part != "total":
                continue
            totals, count = np.asarray(value), float(outputs[f"{name}/count"])
            names = [f"{name}/{index}" for index in range(totals.size)] if totals.ndim else [name]
            for own, total in zip(names, totals.ravel().tolist(), strict=True):
                sums = self._sums[own]
                sums[0] += total
                sums[1] += count

    def merge(self, other: "Totals") -> None:
        if other.tokens is not None:
            self.tokens = (self.tokens or 0) + other.tokens
        for name, (total, count) in other._sums.items():
            self._sums[name][0] += total
            self._sums[name][1] += count

    def means(self) -> Logs:
        # The cross-entropy is reported as the perplexity, and is most often the loss too.
        # A name that begins with an underscore is a sum that only the task's `summarize` reads.
        sums = {
            name: x
            for name, x in self._sums.items()
            if name != "cross_entropy" and not name.startswith("_")
        }
        return {name: total / count if count else total for name, (total, count) in sums.items()}

    def report(self) -> Logs:
        """Returns the means, and the metrics that the task derives, such as the perplexity."""
        logs = self.means()
        if self._task:
            for name, value in self._task.summarize(self._sums).items():
                logs.setdefault(name, value)
        if self.tokens is not None:
            logs["tokens"] = self.tokens
        return logs
