"""Text from files as people save them: any BOM, any line end, packed or not."""

import codecs
import contextlib
import gzip
import itertools
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO

from meshformer.config.errors import MeshformerError
from meshformer.config.files import local_path

TextSource = str | os.PathLike[str] | IO[bytes]

MAX_LINE_LENGTH = 2**24
_BLOCK_SIZE = 2**16
# A text with no LF in this many characters, but with CRs, comes from a classic Mac program.
_LINE_END_PROBE = 2**20
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def read_lines(source: TextSource, encoding: str | None = None) -> Iterator[str]:
    """The lines of a file or a binary stream without their ends, blank ones included.

    Only LF and CRLF end a line (and CR, in a text that has no LF). A form feed or U+2028 is
    text, so it cannot shift one file against another. A stream's lines come as they arrive.
    """
    for lines in read_line_groups(source, encoding):
        yield from lines


def read_line_groups(source: TextSource, encoding: str | None = None) -> Iterator[list[str]]:
    """The same lines, in groups of those that can be had without waiting."""
    count, unfinished = 0, ""
    for piece in read_text(source, encoding):
        *lines, unfinished = (unfinished + piece).split("\n")
        count += len(lines)
        # Files that were joined with `cat` keep their byte-order marks.
        if lines:
            yield [line.removeprefix("\ufeff") for line in lines]
        if len(unfinished) > MAX_LINE_LENGTH:
            raise MeshformerError(
                f"{_name_of(source)}, line {count + 1}: it is longer than {MAX_LINE_LENGTH:,} "
                "characters. Put each example on a line of its own."
            )
    if unfinished:
        yield [unfinished.removeprefix("\ufeff")]


def read_text(source: TextSource, encoding: str | None = None) -> Iterator[str]:
    """The text of a file or a binary stream in pieces of bounded size, with LF for line ends."""
    check_encoding(encoding)
    name = _name_of(source)
    try:
        with contextlib.ExitStack() as stack:
            stream = source
            if isinstance(stream, str | os.PathLike):
                stream = stack.enter_context(open(local_path(os.fspath(stream)), "rb"))
            yield from _with_lf(_decode(_blocks(stream), encoding, name))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MeshformerError(
            f"cannot unpack {name}: {error}. It is damaged or incomplete: fetch it again."
        ) from error
    except OSError as error:
        raise MeshformerError(f"cannot read {name}: {error.strerror or error}.") from error


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise MeshformerError(
            f"unknown encoding {encoding!r}. Use one of Python's names, such as utf-8, cp1252, "
            "latin-1, utf-16-le or shift_jis."
        ) from None


def _name_of(source: TextSource) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return str(getattr(source, "name", "the input"))


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    packed = hasattr(stream, "peek") and stream.peek(2).startswith(b"\x1f\x8b")
    unpacked = gzip.GzipFile(fileobj=stream, mode="rb") if packed else stream
    # read1 returns what a pipe has now, where read would wait for a whole block.
    read = getattr(unpacked, "read1", unpacked.read)
    return iter(lambda: read(_BLOCK_SIZE), b"")


def _decode(blocks: Iterator[bytes], encoding: str | None, name: str) -> Iterator[str]:
    head = b""
    for start in blocks:
        head += start
        if not any(mark.startswith(head) for mark in _BYTE_ORDER_MARKS):
            break
    mark = next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark) or encoding or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()

    line = 1
    for block in itertools.chain([head.removeprefix(mark)], blocks, [None]):
        try:
            text = decoder.decode(block or b"", final=block is None)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise MeshformerError(
                f"{name}, line {line}: byte 0x{error.object[error.start]:02x} is not valid "
                f"{encoding.upper()}. Save the file as UTF-8, or name its encoding, such as "
                "--encoding=cp1252."
            ) from None
        except UnicodeError as error:
            raise MeshformerError(
                f"cannot read {name} as {encoding}: {error}. Try --encoding={encoding}-le."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise MeshformerError(
                f"{name}, line {line}: it holds a zero byte, so this is not {encoding.upper()} "
                "text. Save the file as UTF-8 text, or try --encoding=utf-16-le."
            )
        line += text.count("\n")
        yield text


def _with_lf(pieces: Iterator[str]) -> Iterator[str]:
    head = ""
    for piece in pieces:
        head += piece
        if "\n" in piece or len(head) > _LINE_END_PROBE:
            break
    line_end = re.compile(r"(?<!\r)\r+\n" if "\n" in head else r"\r\n?")

    held = ""
    for piece in itertools.chain([head], pieces):
        text = held + piece
        # The LF that belongs to a final CR may start the next piece.
        body = text.rstrip("\r") if len(held) < _BLOCK_SIZE else text
        held = text[len(body) :]
        if body:
            yield line_end.sub("\n", body) if "\r" in body else body
    if held:
        yield line_end.sub("\n", held + "\n")
