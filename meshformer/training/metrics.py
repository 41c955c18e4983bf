"""Adds up the metrics of many steps."""

import collections
import math
import re
from collections.abc import Mapping
from typing import Any

Logs = dict[str, float]
# A step gives each metric as NAME/total and NAME/count.
_PARTS = ("total", "count")
_BETTER_IF_HIGHER = re.compile(
    r"acc|precision|recall|sensitivity|specificity|similarity|bleu|chrf|rouge"
    r"|(^|[_/])(auc|auroc|match|f\d|iou|dice|r2)($|[_/\d])"
)


def best_of(metric: str) -> str:
    """Whether "max" or "min" is the best value of a metric of this name."""
    is_higher = _BETTER_IF_HIGHER.search(metric.lower()) and not metric.endswith(("loss", "error"))
    return "max" if is_higher else "min"


class Totals:
    """Every metric is a sum and a count, so each token or example counts once, in any batching."""

    def __init__(self, counts_tokens: bool) -> None:
        self.counts_tokens = counts_tokens
        self._sums: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])

    @property
    def loss_weight(self) -> float:
        return self._sums["loss"][1]

    def add(self, outputs: Mapping[str, Any], rows: int) -> None:
        """A step's outputs. A loss that does not say what it is a mean of counts by `rows`."""
        weight = float(outputs.get("loss_weight", rows))
        self._sums["loss"][0] += float(outputs["loss"]) * weight
        self._sums["loss"][1] += weight
        for key, value in outputs.items():
            name, _, part = key.rpartition("/")
            if part in _PARTS:
                self._sums[name][_PARTS.index(part)] += float(value)

    def merge(self, other: "Totals") -> None:
        for name, (total, count) in other._sums.items():
            self._sums[name][0] += total
            self._sums[name][1] += count

    def means(self) -> Logs:
        return {
            name: total / count if count else total for name, (total, count) in self._sums.items()
        }

    def report(self) -> Logs:
        """The means, a classifier's macro F1, and the tokens' number and perplexity."""
        logs = self.means()
        classes = [name for name in logs if name.startswith("f1/") and self._sums[name][1]]
        if classes and "f1" not in logs:
            logs["f1"] = sum(logs[name] for name in classes) / len(classes)
        if self.counts_tokens:
            logs["perplexity"] = math.exp(min(logs["loss"], 700))
            logs["tokens"] = round(self.loss_weight)
        return logs
