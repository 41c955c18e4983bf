"""What an experiment tracker must be able to do."""

import abc
import enum
from typing import Any, ClassVar

from meshformer.checkpoint.publishing import public_name
from meshformer.io.files import AnyPath

# The project or experiment of a user who has named none.
DEFAULT_PROJECT = "meshformer"
# What a tracker needs to find a run's chart again. It is stored, so it holds no address or key.
ChartKey = dict[str, Any]


class Ending(enum.Enum):
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    FAILED = "failed"


class Tracker(abc.ABC):
    """A tracker's chart of the run in `folder`. Any method may raise an error or be slow."""

    # The value of --report_to, which is also the name of the package and of our extra.
    name: ClassVar[str]
    # What to try when `connect` fails.
    advice: ClassVar[str]

    def __init__(self, folder: AnyPath, is_evaluator: bool = False) -> None:
        self.folder, self.is_evaluator = folder.absolute(), is_evaluator
        # The file that identifies the chart, and the name that a new chart gets.
        self.file = self.folder / f"{self.name}_{'evaluator' if is_evaluator else 'run'}.json"
        self.title = public_name(str(self.folder)) + (" (evaluator)" if is_evaluator else "")

    @abc.abstractmethod
    def connect(self) -> None:
        """Checks that the tracker can be used, without making a chart."""

    @abc.abstractmethod
    def open(self, key: ChartKey | None) -> ChartKey | None:
        """Resumes the chart of `key`, or else makes one, and returns the open chart's key.

        It returns None if the user has switched the tracker off, so that it discards all points.
        """

    @abc.abstractmethod
    def describe(self, step: int, settings: dict[str, Any]) -> None:
        """Records the settings with which the run goes on after `step`."""

    @abc.abstractmethod
    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Adds points. After a resume, `step` may lie before points that the chart has."""

    @abc.abstractmethod
    def finish(self, ending: Ending) -> None:
        """Sends what is left, and marks the chart as ended."""
