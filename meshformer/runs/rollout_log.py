"""What a run reports of its sampled batches: the means of their metrics, and a few samples."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from meshformer.data import Vocabulary
from meshformer.model.metrics import Logs
from meshformer.tasks.policy import Completion

_SHOWN, _SHOWN_CHARACTERS = 3, 300


class RolloutLog:
    """Collects values and samples until they are taken. `part` names the data that is read."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.part = ""
        self._vocabulary = vocabulary
        self._values: dict[str, list[float]] = collections.defaultdict(list)
        self._samples: list[dict[str, Any]] = []

    def add_values(self, name: str, values: Sequence[float] | np.ndarray) -> None:
        """Counts the values, apart from any NaN, towards the metric `name` and that of the part."""
        known = [x for x in map(float, values) if x == x]
        for key in {name, f"{self.part}/{name}" if self.part else name}:
            self._values[key] += known

    def take_means(self) -> Logs:
        """The mean of each metric since the last call."""
        values, self._values = self._values, collections.defaultdict(list)
        return {name: float(np.mean(x)) for name, x in values.items() if x}

    def keep_samples(self, completions: Sequence[Completion]) -> None:
        """Keeps the first few completions, in the place of any earlier ones."""
        self._samples = [
            {
                "prompt": self._vocabulary.decode(x.prompt)[-_SHOWN_CHARACTERS:],
                "completion": x.text[:_SHOWN_CHARACTERS],
            }
            for x in completions[:_SHOWN]
        ]

    def add_rewards(self, rewards: Sequence[float]) -> None:
        """Gives the kept samples their rewards, which are in the order of the completions."""
        for sample, reward in zip(self._samples, rewards, strict=False):
            sample["reward"] = reward

    def take_samples(self) -> str:
        """The kept samples as lines of text, in which a group's prompt appears once."""
        lines, samples, self._samples = [], self._samples, []
        for prompt, group in itertools.groupby(samples, lambda sample: sample["prompt"]):
            rest = (x for sample in group for x in sample.items() if x[0] != "prompt")
            lines += [f"{role:12}{x!r}" for role, x in [("prompt", prompt), *rest]]
        return "\n".join(lines)
