"""Made-up text in the place of the public data sets."""

import random
from pathlib import Path


def sentences(count, language="en"):
    """About as long as Multi30k's. The German of a sentence is each of its words backwards."""
    choose = random.Random(count)
    words = ["".join(choose.choices("abcdefgh", k=2 + rank % 5)) for rank in range(300)]
    weights = [1 / (rank + 1) for rank in range(300)]
    for _ in range(count):
        row = choose.choices(words, weights, k=max(3, round(choose.gauss(12, 4))))
        yield " ".join(word[::-1] if language == "de" else word for word in row) + " ."


def write_lines(path, lines):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def fetch(download, tmp_dir):
    """In the place of `Download.fetch`."""
    name = download.url.rpartition("/")[2].removesuffix(".gz")
    count = 20 if name.startswith("val") else 3000
    return write_lines(Path(tmp_dir, name), sentences(count, name.rpartition(".")[2]))
