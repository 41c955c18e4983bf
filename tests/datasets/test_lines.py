import gzip
import io
import os

import pytest

from meshformer.config.errors import MeshformerError
from meshformer.data import read_lines
from meshformer.data.readers import lines

LINES = ["Grüße", "", "日本語 👩‍💻", "last"]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "clean": TEXT.encode(),
    "no final newline": TEXT[:-1].encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "crcrlf": TEXT.replace("\n", "\r\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
    "joined with cat": "".join(f"\ufeff{line}\n" for line in LINES).encode(),
}


@pytest.mark.parametrize("block_size", [3, 5, 2**16])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_same_lines(form, block_size, write, monkeypatch):
    monkeypatch.setattr(lines, "_BLOCK_SIZE", block_size)
    assert list(read_lines(write("a.txt", SAVED[form]))) == LINES


def test_only_real_line_ends_end_a_line():
    line = "a\rb\x0bc\x0cd\x1ce\x85f\u2028g\u2029h"
    assert list(read_lines(io.BytesIO(f"{line}\nnext\n".encode()))) == [line, "next"]


def test_a_pipe_gives_each_line_as_it_arrives():
    reading, writing = os.pipe()
    with open(reading, "rb") as stream, open(writing, "wb", buffering=0) as sender:
        received = read_lines(stream)
        for line in ("", "a", "b"):
            sender.write(f"{line}\n".encode())
            assert next(received) == line


def test_another_encoding_is_refused_at_its_line_until_it_is_named(write):
    path = write("a.txt", ("plain\n" * 20_000 + "café\n").encode("cp1252"))
    with pytest.raises(MeshformerError, match=r"a\.txt, line 20001: byte 0xe9 .*--encoding"):
        list(read_lines(path))
    assert list(read_lines(path, "cp1252"))[-1] == "café"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("abc\n".encode("utf-16-le"), None, "line 1: .*zero byte.*utf-16-le"),
        (SAVED["gzip"][:-9], None, "cannot unpack"),
        ("a\né".encode()[:-1], None, "line 2: byte 0xc3"),
        (b"a", "klingon", "unknown encoding"),
        (b"a", "base64", "unknown encoding"),
    ],
)
def test_unreadable_files_name_the_cause(content, encoding, message, write):
    with pytest.raises(MeshformerError, match=message):
        list(read_lines(write("a.txt", content), encoding))


def test_an_endless_line_is_refused(write, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_LENGTH", 10)
    with pytest.raises(MeshformerError, match="line 2: it is longer than 10"):
        list(read_lines(write("a.txt", "short\n" + "x" * 11)))
