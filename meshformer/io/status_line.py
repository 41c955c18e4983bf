"""The last line of a terminal, which is redrawn in place while other output scrolls above it.

Rich draws what is on the line, but its `Live` does not place it. That class sends standard output
to the bar's own stream, breaks long lines for good, and leaves the cursor hidden if the process is
killed. Here the cursor never moves up, so no line that has been written can be erased.
"""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

# Gives the line for a console's present width, or None while there is nothing to show.
Render = Callable[["Console"], "RenderableType | None"]

_REDRAW_SECONDS = 0.2
_TO_START, _ERASE_REST = "\r", "\x1b[K"


def _can_redraw() -> bool:
    if not (sys.stderr and sys.stderr.isatty()):
        return False
    from rich.console import Console

    return Console(stderr=True).is_interactive


class _SharedStream:
    """Stands in for a stream, and takes the status line away before each write to it."""

    def __init__(self, stream: IO[Any], line: "StatusLine") -> None:
        self._stream, self._line, self._is_terminal = stream, line, stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "_SharedStream":
        return _SharedStream(self.__getattr__("buffer"), self._line)

    def write(self, data: Any) -> int:
        with self._line.lock:
            # A pipe may lead to this terminal too, as under `| tee`.
            self._line.erase()
            count = self._stream.write(data)
            # A forked child keeps half a line in its buffer, or the parent would draw over it.
            if data and self._is_terminal and self._line.is_showing:
                self._stream.flush()
                self._line.follow(ends_line=data[-1:] in ("\n", b"\n"))
            return count


class StatusLine:
    """A line on standard error, which a thread keeps up to date inside `showing`."""

    def __init__(self, render: Render) -> None:
        self.lock = threading.RLock()
        self._render = render
        self._terminal: TextIO | None = None
        self._text = ""
        self._is_drawn = self._is_mid_line = False

    @property
    def is_showing(self) -> bool:
        return self._terminal is not None

    def forget_after_fork(self) -> None:
        """Leaves the terminal to the parent, whose thread may have held the lock at the fork."""
        self.lock, self._terminal = threading.RLock(), None

    @contextlib.contextmanager
    def showing(self) -> Iterator[None]:
        """Shows the line during the block, if standard error is a terminal that can redraw it."""
        if not _can_redraw():
            yield
            return
        from rich.console import Console

        # A copy of the descriptor stays on the terminal while TensorFlow's banner is held back.
        with open(os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding) as terminal:
            self._terminal, self._is_mid_line = terminal, False
            stop, console = threading.Event(), Console(file=terminal, force_terminal=True)
            thread = threading.Thread(target=self._keep_drawing, args=(console, stop), daemon=True)
            thread.start()
            try:
                with self._sharing_streams():
                    yield
            finally:
                with self.lock:
                    stop.set()
                    self.clear()
                    self._terminal = None

    @contextlib.contextmanager
    def _sharing_streams(self) -> Iterator[None]:
        def shared(stream: IO[str] | None) -> Any:
            return stream and _SharedStream(stream, self)

        with contextlib.ExitStack() as stack:
            # The handler of `logging.basicConfig` keeps the stream that it was made with.
            for handler in (*logging.root.handlers, *logging.getLogger("meshformer").handlers):
                stream = vars(handler).get("stream")
                if isinstance(handler, logging.StreamHandler) and stream in (
                    sys.stdout,
                    sys.stderr,
                ):
                    handler.stream = shared(stream)
                    stack.callback(setattr, handler, "stream", stream)
            stack.enter_context(contextlib.redirect_stdout(shared(sys.stdout)))
            stack.enter_context(contextlib.redirect_stderr(shared(sys.stderr)))
            yield

    def _keep_drawing(self, console: "Console", stop: threading.Event) -> None:
        # A terminal that has hung up must not end the job.
        with contextlib.suppress(OSError):
            while not stop.wait(_REDRAW_SECONDS):
                with self.lock:
                    if not stop.is_set():
                        self._refresh(console)

    def _refresh(self, console: "Console") -> None:
        # Rich would believe $COLUMNS, which is out of date after a resize. Some terminals wrap as
        # soon as the last column is written, so that one stays empty.
        columns = os.get_terminal_size(console.file.fileno()).columns or 80
        console.size = max(1, columns - 1), 1
        if (line := self._render(console)) is None:
            self.clear()
            return
        with console.capture() as captured:
            console.print(line, end="", no_wrap=True, overflow="crop")
        if not (self._is_drawn or self._is_mid_line):
            # Text may have been left without a line end before the streams were shared. A row of
            # spaces then wraps to a new row, and from the start of a row it stays in that row.
            self._send(" " * columns)
        self._text = captured.get()
        self._draw()

    def _send(self, text: str) -> None:
        if terminal := self._terminal:
            with contextlib.suppress(OSError):
                os.write(terminal.fileno(), text.encode(terminal.encoding, "replace"))

    def _draw(self) -> None:
        if self._text and not self._is_mid_line:
            self._send(_TO_START + self._text + _ERASE_REST)
            self._is_drawn = True

    def erase(self) -> None:
        """Takes the line off the screen until it is next drawn."""
        if self._is_drawn:
            self._send(_TO_START + _ERASE_REST)
            self._is_drawn = False

    def clear(self) -> None:
        """Erases the line and forgets its text, which is out of date."""
        with self.lock:
            self.erase()
            self._text = ""

    def follow(self, ends_line: bool) -> None:
        """Draws the line again below other output, unless that has stopped in mid-line."""
        self._is_mid_line = not ends_line
        self._draw()
