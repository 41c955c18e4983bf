"""Tells a mistake in the user's own code from a fault in ours, and shortens its traceback."""

import dis
import functools
import itertools
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

from meshformer.errors import MeshformerError, printable

P = ParamSpec("P")
R = TypeVar("R")

FULL_TRACEBACK_VARIABLE = "MESHFORMER_FULL_TRACEBACK"
_HOW_TO_SEE_ALL = f"Set {FULL_TRACEBACK_VARIABLE}=1 for the whole traceback."
# Our layers leave many checks of shapes to Mesh TensorFlow.
_REFUSING = ("meshformer", "mesh_tensorflow")


def wants_full_traceback() -> bool:
    return os.environ.get(FULL_TRACEBACK_VARIABLE, "") not in ("", "0")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_ours(frame: FrameType) -> bool:
    return _package(frame) == "meshformer"


def _is_users_file(name: str) -> bool:
    path = Path(name)
    is_library = {"site-packages", "dist-packages"} & set(path.parts) or any(
        path.is_relative_to(x) for x in (sysconfig.get_path("stdlib"), Path(__file__).parent)
    )
    return os.path.isfile(name) and not is_library


def _is_users(frame: FrameType) -> bool:
    # A notebook's cell has no file.
    is_main = frame.f_globals.get("__name__") == "__main__"
    return not _is_ours(frame) and (is_main or _is_users_file(frame.f_code.co_filename))


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and, as long as each is one of ours, the errors that it rewords."""
    while error:
        yield error
        # `raise ... from None` leaves the error that was caught as the context.
        cause = error.__cause__ or (error.__context__ if error.__suppress_context__ else None)
        error = cause if isinstance(error, MeshformerError) else None


def _is_refusal(error: BaseException) -> bool:
    """Whether the error comes from a `raise` statement that refuses an argument."""
    if isinstance(error, MeshformerError):
        return True
    *_, last = _entries(error)
    instruction = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    is_raised = instruction == "RAISE_VARARGS" and _package(last.tb_frame) in _REFUSING
    return is_raised and isinstance(error, ValueError | TypeError | AttributeError | LookupError)


def is_our_bug(error: BaseException) -> bool:
    """Whether a line of our own code failed, other than by refusing an argument."""
    *_, last = _entries(error)
    return _is_ours(last.tb_frame) and not _is_refusal(error)


def users_mistake(error: BaseException) -> BaseException | None:
    """The error, or the cause of it, that the user's own code is to blame for, if any.

    The user's code raised it, or called a library that did, or passed us an argument that we
    refused. Any other error from our code may be our fault, whoever called it.
    """
    for link in _chain(error):
        if isinstance(link, SyntaxError) and _is_users_file(link.filename or ""):
            return link
        frames = [x.tb_frame for x in _entries(link)]
        suspects = [x for x in frames if _is_users(x) or (_is_ours(x) and not _is_refusal(link))]
        if suspects and _is_users(suspects[-1]):
            return link
    return None


def _users_traceback(error: BaseException) -> TracebackType | None:
    kept = None
    for entry in reversed(list(_entries(error))):
        if _is_users(entry.tb_frame):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def users_frames(error: BaseException) -> traceback.StackSummary:
    """The user's own lines in an error's traceback, the innermost last."""
    return traceback.extract_tb(_users_traceback(error))


def report(error: BaseException, mistake: BaseException) -> str:
    """What the command line says of an error that `users_mistake` has traced to the user's code."""
    lines = [x for x in traceback.format_exception_only(mistake) if x.strip() != _HOW_TO_SEE_ALL]
    # A syntax error has no frame in its file, and gives its place in indented lines.
    place = list(itertools.takewhile(lambda line: line.startswith(" "), lines))
    message = "".join(lines[len(place) :])
    message = f"{error}\n" if isinstance(error, MeshformerError) else message
    hint = "" if wants_full_traceback() else _HOW_TO_SEE_ALL
    return printable("".join([message, *users_frames(mistake).format(), *place, hint]).rstrip())


def _add_note(error: BaseException, note: str) -> None:
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def note_users_call(error: BaseException) -> None:
    """Ends a whole traceback with the user's last line in it, since that may be the cause."""
    if lines := users_frames(error).format():
        _add_note(error, f"It came from this call, so check its arguments:\n{lines[-1].rstrip()}")


def shortening_tracebacks(function: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function of the Python API that may run the user's code.

    An error in that code keeps its type and its message, but its traceback shows only the user's
    lines.
    """

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            if not users_mistake(error):
                note_users_call(error)
            elif not wants_full_traceback():
                for link in _chain(error):
                    link.__traceback__ = _users_traceback(link)
                _add_note(error, _HOW_TO_SEE_ALL)
            raise

    return call
