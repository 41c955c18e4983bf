"""How far a pass over a source has come."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from meshformer.data.store.source import TextSource

log = logging.getLogger(__name__)

T = TypeVar("T")

_BAR_SECONDS, _LOG_SECONDS = 0.1, 30


def tracked(items: Iterable[T], source: TextSource, task: str) -> Iterator[T]:
    """A bar on a terminal, and elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import Progress

    has_bar = sys.stderr.isatty() and log.isEnabledFor(logging.WARNING)
    pause = _BAR_SECONDS if has_bar else _LOG_SECONDS
    due = time.monotonic() + pause
    with Progress(console=Console(stderr=True), transient=True, disable=not has_bar) as bar:
        row = bar.add_task(task, total=None if source.share_read() is None else 1)
        for item in items:
            yield item
            if time.monotonic() > due:
                due, share = time.monotonic() + pause, source.share_read()
                bar.update(row, completed=share)
                if share is not None and not has_bar:
                    log.info(f"{task}: {share:.0%}.")
