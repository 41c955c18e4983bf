"""Shows the progress of slow work: as a bar on a terminal, and elsewhere as occasional log lines.

All progress goes through `Activity`. Activities nest, and the terminal's one status line shows the
innermost that has lasted long enough to be worth reading.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from meshformer.errors import printable
from meshformer.io.status_line import StatusLine
from meshformer.io.units import counted, on_clock

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

log = logging.getLogger(__name__)

# Work that ends sooner shows nothing, so that quick calls do not flicker.
DELAY_SECONDS = 0.5
LOG_SECONDS = 30
_SHORTEST_BAR, _LONGEST_BAR = 3, 40

# One way to word a line: the text before the bar, and the text after it.
Wording = tuple[str, str]


class Activity:
    """A context manager that shows the progress of some work, as `advance` moves it to `total`.

    `unit` is the noun for what is counted. Without one, the line gives a percentage. While any open
    activity `is_hidden`, nothing is drawn.
    """

    def __init__(
        self, name: str, total: float | None = None, unit: str = "", is_hidden: bool = False
    ) -> None:
        self.name, self.total, self.unit, self.is_hidden = name, total, unit, is_hidden
        self.done = 0.0
        self.began = self._logged = time.monotonic()

    def __enter__(self) -> Self:
        self.began = self._logged = time.monotonic()
        _display.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _display.remove(self)

    def advance(self, amount: float = 1) -> None:
        self.done += amount
        if time.monotonic() > self._logged + LOG_SECONDS and not _display.line.is_showing:
            self._logged = time.monotonic()
            if (count := self._count()) and not self.is_hidden:
                log.info(f"{self.name}: {count}.")

    def hide(self) -> None:
        self.is_hidden = True
        _display.line.clear()

    def _count(self) -> str:
        # Shares of a unit add up to slightly less than a whole one.
        done = int(self.done + 1e-6)
        if self.unit and self.total:
            return f"{done:,} of {counted(int(self.total), self.unit)}"
        if self.total:
            return f"{self.done / self.total:.0%}"
        return counted(done, self.unit) if self.unit else ""

    def wordings(self) -> Iterator[Wording]:
        """Ways to word the line, the fullest first. The first that fits the terminal is shown."""
        seconds = time.monotonic() - self.began
        clock = on_clock(seconds)
        if self.total and self.done:
            clock = f"{on_clock(seconds * max(0, self.total / self.done - 1))} left"
        count = self._count()
        yield self.name, f"{count}  {clock}".strip()
        share = f"{self.done / self.total:.0%}" if self.total else count
        yield self.name.split()[0], f"{share} {clock}".strip()


def _line_of(activity: Activity, console: "Console") -> "RenderableType":
    from rich.cells import cell_len
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    wordings = [(printable(x), printable(y)) for x, y in activity.wordings()]

    def spare(wording: Wording) -> int:
        return console.width - cell_len("  ".join(wording))

    # The bar keeps an eighth of the line, however many details would fit in its place.
    fitting = (x for x in wordings if spare(x) >= max(_SHORTEST_BAR, console.width // 8))
    before, after = wording = next(fitting, wordings[-1])
    width = min(_LONGEST_BAR, max(_SHORTEST_BAR, spare(wording)))
    segments = console.render(ProgressBar(activity.total or None, activity.done, width))
    bar = Text.assemble(*((x.text, x.style or "") for x in segments))
    # Without colours, Rich leaves out the part that is still to do.
    bar.align("left", width)
    return Text.assemble(before, " ", bar, " ", after)


class _Display:
    """The open activities of this process, the outermost first."""

    def __init__(self) -> None:
        self.line, self.is_chief = StatusLine(self._render), True
        self._open: list[Activity] = []
        self._showing = contextlib.ExitStack()

    def add(self, activity: Activity) -> None:
        with self.line.lock:
            if not self._open and self.is_chief and log.isEnabledFor(logging.WARNING):
                self._showing.enter_context(self.line.showing())
            self._open.append(activity)

    def remove(self, activity: Activity) -> None:
        with self.line.lock:
            self._open.remove(activity)
            if not self._open:
                self._showing.close()

    def _render(self, console: "Console") -> "RenderableType | None":
        due = [x for x in self._open if time.monotonic() >= x.began + DELAY_SECONDS]
        if not due or any(x.is_hidden for x in self._open):
            return None
        return _line_of(due[-1], console)


_display = _Display()
# A user's reward function or data generator may start processes that print.
os.register_at_fork(after_in_child=_display.line.forget_after_fork)


def set_chief(is_chief: bool) -> None:
    """Records whether this worker is the chief, since only the chief draws on the terminal."""
    _display.is_chief = is_chief
