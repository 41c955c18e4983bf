"""Checks and pads a transformer's batches of token ids.

The checks run on the host, because an error on one device would leave the others waiting.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshformer.config.groups import BatchConfig, MeshConfig, TransformerConfig
from meshformer.config.mesh import LAYERS_DIM, MICROBATCH_DIM, Dim
from meshformer.config.modes import ModeKeys
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.errors import MeshformerError, suggestion
from meshformer.program.batch_format import Batch, BatchFormat, padded
from meshformer.program.feed import as_arrays
from meshformer.program.shapes import BatchShapes
from meshformer.program.shared_prompts import SHARED
from meshformer.program.task_format import Feature, TaskFormat, choose_task

_SIDES = ("inputs", "targets")
_SUFFIXES = ("", "_segmentation", "_position", "_mask")


def _features_of(side: str) -> list[str]:
    """Returns the names of the features that describe the tokens of `side`.

    Only the inputs have token types, and only what a decoder reads has a start id.
    """
    return [side + suffix for suffix in (*_SUFFIXES, "_type" if side == "inputs" else "_start")]


def _as_ids(name: str, array: np.ndarray) -> np.ndarray:
    if array.ndim == 4 and array.shape[2:] == (1, 1):
        array = array[:, :, 0, 0]
    if array.ndim != 2 or not array.shape[1]:
        raise MeshformerError(f"{name} must be [rows, length], and has the shape {array.shape}.")
    if name.endswith("_mask"):
        return array != 0
    if array.dtype.kind not in "iu" and not (array.dtype == bool and name.endswith(_SUFFIXES[1:])):
        raise MeshformerError(f"{name} must hold integers, and holds {array.dtype}.")
    return array


def check_range(name: str, array: np.ndarray, limit: int, what: str) -> None:
    if array.size and not 0 <= array.min() <= array.max() < limit:
        row, column = np.argwhere((array < 0) | (array >= limit))[0]
        raise MeshformerError(
            f"{name}[{row}, {column}] is {array[row, column]}, outside {what}: it must lie "
            f"between 0 and {limit - 1}."
        )


def _side(batch: Batch, side: str, model: "TokenFormat", max_length: int) -> Batch:
    """Checks the features of `side`, and returns them with a mask of the real positions."""
    problem, types = model.problem, model.hparams[TransformerConfig].type_vocab_size
    if side not in batch:
        raise MeshformerError(
            f'the batch has no "{side}" (it has {", ".join(batch) or "nothing"}). A model of the '
            'type encdec or encoder needs "inputs" and "targets"; a decoder needs "targets". '
            "To get outputs from inputs alone, use generate."
        )
    arrays = {n: _as_ids(n, batch[n]) for n in _features_of(side) if n in batch}
    ids = arrays[side]
    for name, array in arrays.items():
        if array.shape != ids.shape:
            raise MeshformerError(f"{name} has the shape {array.shape}, and {side} {ids.shape}.")
    if ids.shape[1] > max_length:
        # Stored programs are limited to max_length, whatever the model's context is.
        shapes = model._shapes
        limit = f"max_length is {max_length}" if max_length == shapes.max_length else shapes.limit
        raise MeshformerError(
            f"{side} has rows of {ids.shape[1]} tokens, and {limit}. "
            "Cut the rows, or raise max_length."
        )
    size = problem.vocab_size.get(side) or problem.vocab_size["targets"]
    for name in arrays.keys() & {side, f"{side}_start"}:
        check_range(name, arrays[name], size, f"the vocabulary of {size} ids")
    if (name := f"{side}_type") in arrays:
        check_range(name, arrays[name], max(types, 1), f"type_vocab_size={types}")
    if (name := f"{side}_position") in arrays:
        check_range(name, arrays[name], max_length, f"max_length={max_length}")
    if (name := f"{side}_segmentation") in arrays:
        check_range(name, arrays[name], 2**31, "the numbers of examples")
        real = arrays[name] != 0
    else:
        real = np.ones(ids.shape, bool) if problem.pad_id is None else ids != problem.pad_id
    arrays[f"{side}_mask"] = real & arrays.get(f"{side}_mask", True)
    return {name: array.astype(np.int32) for name, array in arrays.items()}


def _prepare(
    batch: Batch,
    sides: Sequence[str],
    model: "TokenFormat",
    lengths: Sequence[int],
    own: Mapping[str, Feature],
) -> Batch:
    """Checks a batch, and pads it to the first of `lengths` that fits.

    The result has the features of `sides`, any sample weights, and the task's `own` features.
    """
    task = model.task
    every_side = {*_SIDES, *task.token_features}
    known = {
        "sample_weight",
        *task.features,
        *(x for side in every_side for x in _features_of(side)),
    }
    for name in batch:
        if name not in known:
            raise MeshformerError(f"unknown feature {name!r}. {suggestion(name, known)}")
    arrays: Batch = {}
    for side in sides:
        arrays |= _side(batch, side, model, lengths[-1])
    for side, other in (_SIDES, _SIDES[::-1]):
        segments = arrays.get(f"{side}_segmentation", np.zeros(1))
        if segments.max() > 1 and other in arrays and f"{other}_segmentation" not in arrays:
            raise MeshformerError(
                f"{side}_segmentation packs several examples in a row, so the batch needs "
                f"{other}_segmentation too."
            )
    if "sample_weight" in batch:
        weights, shape = batch["sample_weight"], arrays[sides[-1]].shape
        if weights.shape not in (shape, shape[:1]):
            raise MeshformerError(
                f"sample_weight has the shape {weights.shape}: it must be {shape[:1]}, one weight "
                f"an example, or {shape}, one a token."
            )
        weights = np.broadcast_to(weights.reshape(shape[0], -1), shape)
        arrays["sample_weight"] = weights.astype(np.float32)
    for name, feature in own.items():
        shape = arrays[sides[0]].shape[: 2 if feature.per_token else 1]
        if name not in batch or batch[name].shape != shape:
            raise MeshformerError(f"the task needs the feature {name!r}, of the shape {shape}.")
        arrays[name] = batch[name].astype(feature.stored_type)
    longest = max(arrays[side].shape[1] for side in sides)
    length = next(length for length in lengths if length >= longest)
    return {name: padded(array, [length]) for name, array in arrays.items()}


class TokenFormat(BatchFormat):
    """The `BatchFormat` of a transformer, whose features are token ids."""

    # A model with its own head sets this to an example of one row's `targets`, such as 0.0, or [0]
    # if "targets" is among its `sequence_features`. Its tokens are then the `inputs`.
    example_target: Any = None

    @functools.cached_property
    def task(self) -> TaskFormat:
        return choose_task(self.hparams, self.has_encoder)

    @property
    def has_task_head(self) -> bool:
        """Whether the model predicts something other than tokens."""
        return self.example_target is not None or not self.task.predicts_tokens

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
        kind = self.hparams[TransformerConfig].transformer_type
        if kind == "encoder" and not self.problem.has_inputs:
            raise MeshformerError("transformer_type=encoder needs a problem that has inputs.")
        return kind != "decoder" and self.problem.has_inputs

    @property
    def has_decoder(self) -> bool:
        return self.hparams[TransformerConfig].transformer_type != "encoder"

    @property
    def sides(self) -> list[str]:
        return ["inputs", "targets"] if self.has_encoder or self.has_task_head else ["targets"]

    @functools.cached_property
    def _shapes(self) -> BatchShapes:
        return BatchShapes(self.hparams)

    @property
    def passes(self) -> int:
        """The number of programs that run in turn for a batch.

        A pipeline takes all microbatches in one pass, along a dimension of their own. Predictions
        and caches have no such dimension. In exact mode each microbatch is a pass, and
        `compiler.lockstep` runs several passes together.
        """
        is_staged = self._shapes.mesh.parts(LAYERS_DIM) > 1 and self.mode != ModeKeys.PREDICT
        return 1 if is_staged and not self.hparams[MeshConfig].exact else super().passes

    def batch_axes(self, rows: int) -> list[Dim]:
        count = self.hparams[MeshConfig].num_microbatches // self.passes
        if count == 1 or rows % (count * self._shapes.row_multiple):
            return super().batch_axes(rows)
        return [(MICROBATCH_DIM, count), *super().batch_axes(rows // count)]

    @property
    def _wanted(self) -> tuple[Sequence[str], Mapping[str, Feature]]:
        """The token features and the task's other features that a batch needs in this mode.

        A prediction needs none of the task's features, which serve only the loss.
        """
        if self.mode == ModeKeys.PREDICT:
            return self.sides, {}
        return self.task.token_features or self.sides, self.task.features

    def example_batch(self) -> Batch:
        shape, (sides, own) = (1, self.hparams[BatchConfig].max_length), self._wanted
        batch: Batch = {side: np.ones(shape, np.int32) for side in sides}
        batch |= {n: np.ones(shape if x.per_token else 1, x.stored_type) for n, x in own.items()}
        if self.has_task_head and "targets" in sides:
            target = self.example_target
            batch |= as_arrays(
                {"targets": self.task.example_targets() if target is None else [target]}
            )
        return batch

    def prepare_batch(self, batch: Batch, lengths: Sequence[int]) -> Batch:
        sides, own = self._wanted
        if self.has_task_head and "targets" in sides:
            return self._with_labels(batch, lengths)
        if not self.has_decoder and self.mode == ModeKeys.PREDICT and "inputs" in batch:
            batch = {"targets": np.zeros_like(batch["inputs"]), **batch}
        if SHARED in batch:
            # `share_prompts` has already padded this batch, to a length of its own choice.
            rest = {name: x for name, x in batch.items() if name != SHARED}
            lengths = [batch["targets"].shape[1], max(batch["targets"].shape[1], lengths[-1])]
            return _prepare(rest, sides, self, lengths, own) | {
                SHARED: batch[SHARED].astype(np.int32)
            }
        return _prepare(batch, sides, self, lengths, own)

    def prepare_inputs(self, batch: Batch, lengths: Sequence[int]) -> Batch:
        """Checks and pads a batch that has only `inputs`, as for hidden states or a classifier."""
        return _prepare(batch, ["inputs"], self, lengths, {})

    def _with_labels(self, batch: Batch, lengths: Sequence[int]) -> Batch:
        """Prepares a batch whose tokens are the `inputs`, and whose `targets` are labels."""
        tokens = {name: x for name, x in batch.items() if name.startswith("inputs")}
        if tokens.get("inputs_segmentation", np.zeros(1)).max() > 1:
            raise MeshformerError(
                "a model with a head reads one text in each row, so its rows cannot be packed."
            )
        rest = {name: x for name, x in batch.items() if name not in tokens}
        tokens = self.prepare_inputs(tokens, lengths)
        if "targets" in rest:
            rest["targets"] = self.task.checked_targets(rest["targets"])
        return tokens | super().prepare_batch(rest, tokens["inputs"].shape[1:])

    def finish_predictions(self, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        if self.has_task_head:
            is_sequence = "targets" in self.sequence_features
            return outputs[:, : batch["inputs"].shape[1]] if is_sequence else outputs
        sides = (*self.task.token_features, "targets", "inputs")
        length = next(batch[side].shape[1] for side in sides if side in batch)
        return outputs[:, :length, : self.problem.vocab_size["targets"]]
