"""Converts a batch to the arrays that a step is fed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshformer.errors import MeshformerError
from meshformer.program.batch_format import Batch
from meshformer.program.hashing import seed_key

# The features that `make_feed` adds to every batch.
ADDED_FEATURES = ("row_mask", "row_index", "step_seed")


def _narrowed(array: np.ndarray) -> np.ndarray:
    """Converts an array to 32 bits, in which models compute, unless its integers need more."""
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind in "iu" and array.dtype != np.int32:
        fits = np.array_equal(narrow := array.astype(np.int32), array)
        return narrow if fits else array
    return array


def as_arrays(batch: Any) -> Batch:
    """Converts a dict of features to NumPy arrays, and checks that their numbers of rows agree."""
    if not isinstance(batch, Mapping) or not batch:
        given = "an empty one" if isinstance(batch, Mapping) else type(batch).__name__
        raise MeshformerError(
            f'a batch is a dict of arrays such as {{"targets": ids}}, not {given}.'
        )
    arrays = {}
    for name, value in batch.items():
        try:
            array = np.asarray(value)
        except ValueError:
            raise MeshformerError(f"the rows of {name} differ in length. Pad them.") from None
        if array.dtype.kind not in "biuf" or not array.ndim or not len(array):
            raise MeshformerError(
                f"{name} must be numbers with at least one row, and is {array.dtype} of the shape "
                f"{array.shape}."
            )
        arrays[name] = _narrowed(array)
    if len({len(array) for array in arrays.values()}) > 1:
        rows = ", ".join(f"{name} has {len(array)}" for name, array in arrays.items())
        raise MeshformerError(f"the features differ in their number of rows: {rows}.")
    return arrays


def row_count(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def real_rows(feed: Batch) -> int:
    """Returns the number of rows in a feed that are not padding."""
    return int(feed["row_mask"].sum())


def make_feed(batch: Batch, rows: int, seed: int = 0, step: int = 0, repeat: bool = False) -> Batch:
    """Pads a prepared batch to `rows`, and adds the `ADDED_FEATURES`.

    The new rows are zeros or, with `repeat`, copies of the last row.
    """
    real = row_count(batch)

    def filled(array: np.ndarray) -> np.ndarray:
        widths = [(0, rows - real)] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, widths, "edge") if repeat else np.pad(array, widths)

    if real < rows:
        batch = {name: filled(array) for name, array in batch.items()}
    return batch | {
        "row_mask": (np.arange(rows) < real).astype(np.float32),
        "row_index": np.arange(rows, dtype=np.int32),
        "step_seed": np.full(rows, seed_key(seed, step), np.uint32).view(np.int32),
    }
