"""Checks and pads a batch of token ids on the host: a device that fails leaves the rest waiting."""

from collections.abc import Sequence

import numpy as np

from meshformer.config.errors import MeshformerError, suggestion
from meshformer.config.modes import ModeKeys
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.program.batch_format import Batch, BatchFormat

_SIDES = ("inputs", "targets")
_SUFFIXES = ("", "_segmentation", "_position", "_mask")
FEATURES = (
    *(side + suffix for side in _SIDES for suffix in _SUFFIXES),
    "targets_start",
    "sample_weight",
)


def _as_ids(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 4 and array.shape[2:] == (1, 1):
        array = array[:, :, 0, 0]
    if array.ndim != 2 or not array.shape[1]:
        raise MeshformerError(f"{name} must be [rows, length], and has the shape {array.shape}.")
    if name.endswith("_mask"):
        return array != 0
    if array.dtype.kind not in "iu" and not (array.dtype == bool and name not in _SIDES):
        raise MeshformerError(f"{name} must hold integers, and holds {array.dtype}.")
    return array


def _check_range(name: str, array: np.ndarray, limit: int, what: str) -> None:
    if array.size and not 0 <= array.min() <= array.max() < limit:
        row, column = np.argwhere((array < 0) | (array >= limit))[0]
        raise MeshformerError(
            f"{name}[{row}, {column}] is {array[row, column]}, outside {what}: it must lie "
            f"between 0 and {limit - 1}."
        )


def _side(batch: Batch, side: str, problem: ProblemHParams, max_length: int) -> Batch:
    """One side's features, with a mask that says which positions are real."""
    if side not in batch:
        raise MeshformerError(
            f'the batch has no "{side}" (it has {", ".join(batch) or "nothing"}). A model of the '
            'type encdec or encoder needs "inputs" and "targets"; a decoder needs "targets". '
            "To get outputs from inputs alone, use generate."
        )
    arrays = {n: _as_ids(n, batch[n]) for n in FEATURES if n.startswith(side) and n in batch}
    ids = arrays[side]
    for name, array in arrays.items():
        if array.shape != ids.shape:
            raise MeshformerError(f"{name} has the shape {array.shape}, and {side} {ids.shape}.")
    if ids.shape[1] > max_length:
        raise MeshformerError(
            f"{side} has rows of {ids.shape[1]} tokens, and max_length is {max_length}. "
            "Cut the rows, or raise max_length."
        )
    size = problem.vocab_size[side]
    for name in arrays.keys() & {side, f"{side}_start"}:
        _check_range(name, arrays[name], size, f"the vocabulary of {size} ids")
    if (name := f"{side}_position") in arrays:
        _check_range(name, arrays[name], max_length, f"max_length={max_length}")
    if (name := f"{side}_segmentation") in arrays:
        _check_range(name, arrays[name], 2**31, "the numbers of examples")
        real = arrays[name] != 0
    else:
        real = np.ones(ids.shape, bool) if problem.pad_id is None else ids != problem.pad_id
    arrays[f"{side}_mask"] = real & arrays.get(f"{side}_mask", True)
    return {name: array.astype(np.int32) for name, array in arrays.items()}


def _prepare(
    batch: Batch, sides: Sequence[str], problem: ProblemHParams, lengths: Sequence[int]
) -> Batch:
    """The features of `sides`, padded to the first of `lengths` that holds them all."""
    for name in batch:
        if name not in FEATURES:
            raise MeshformerError(f"unknown feature {name!r}. {suggestion(name, FEATURES)}")
    arrays: Batch = {}
    for side in sides:
        arrays |= _side(batch, side, problem, lengths[-1])
    for side, other in (_SIDES, _SIDES[::-1]):
        segments = arrays.get(f"{side}_segmentation", np.zeros(1))
        if segments.max() > 1 and other in arrays and f"{other}_segmentation" not in arrays:
            raise MeshformerError(
                f"{side}_segmentation packs several examples in a row, so the batch needs "
                f"{other}_segmentation too."
            )
    if "sample_weight" in batch:
        weights, shape = batch["sample_weight"], arrays["targets"].shape
        if weights.shape not in (shape, shape[:1]):
            raise MeshformerError(
                f"sample_weight has the shape {weights.shape}: it must be {shape[:1]}, one weight "
                f"an example, or {shape}, one a token."
            )
        weights = np.broadcast_to(weights.reshape(shape[0], -1), shape)
        arrays["sample_weight"] = weights.astype(np.float32)
    longest = max(array.shape[1] for array in arrays.values())
    length = next(length for length in lengths if length >= longest)
    return {
        name: np.pad(array, [(0, 0), (0, length - array.shape[1])])
        if array.shape[1] < length
        else array
        for name, array in arrays.items()
    }


class TokenFormat(BatchFormat):
    """A transformer's batches."""

    @property
    def problem(self) -> ProblemHParams:
        if self.problem_hparams is None:
            raise MeshformerError(
                "a transformer must know its vocabulary: pass vocab_size= to the Trainer, or "
                "problem_hparams to the model."
            )
        return self.problem_hparams

    @property
    def has_encoder(self) -> bool:
        if self.hparams.transformer_type == "encoder" and not self.problem.has_inputs:
            raise MeshformerError("transformer_type=encoder needs a problem that has inputs.")
        return self.hparams.transformer_type != "decoder" and self.problem.has_inputs

    @property
    def has_decoder(self) -> bool:
        return self.hparams.transformer_type != "encoder"

    @property
    def sides(self) -> list[str]:
        return ["inputs", "targets"] if self.has_encoder else ["targets"]

    def example_batch(self) -> Batch:
        return {side: np.ones((1, self.hparams.max_length), np.int32) for side in self.sides}

    def prepare_batch(self, batch: Batch, lengths: Sequence[int]) -> Batch:
        if not self.has_decoder and self.mode == ModeKeys.PREDICT and "inputs" in batch:
            batch = {"targets": np.zeros_like(batch["inputs"]), **batch}
        return _prepare(batch, self.sides, self.problem, lengths)

    def finish_predictions(self, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        length = batch["targets" if "targets" in batch else "inputs"].shape[1]
        return outputs[:, :length, : self.problem.vocab_size["targets"]]
