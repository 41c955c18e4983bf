"""The part of a model that runs on the host: what its batches hold, and how they are padded."""

from collections.abc import Sequence

import numpy as np

from meshformer.config.groups import BatchConfig, MeshConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import Dim
from meshformer.config.modes import ModeKeys
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.errors import MeshformerError
from meshformer.io.units import counted

Batch = dict[str, np.ndarray]

SAMPLE_WEIGHT = "sample_weight"


def padded(array: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Pads the axes after the first with zeros at their end, to at least `sizes`."""
    missing = [max(0, size - own) for size, own in zip(sizes, array.shape[1:], strict=False)]
    missing += [0] * (array.ndim - 1 - len(missing))
    return np.pad(array, [(0, n) for n in [0, *missing]]) if any(missing) else array


def padded_rows(
    rows: Sequence[Sequence[float]], length: int | None = None, dtype: type = np.int32
) -> np.ndarray:
    """Stacks rows into one array, padded with zeros to `length` or else to the longest row."""
    array: np.ndarray = np.zeros((len(rows), length or max(1, *map(len, rows))), dtype)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


class BatchFormat:
    """The base class of `MtfModel`, which needs no TensorFlow. A precompiled run has only this."""

    # Features of [batch, length, ...]. They are padded to one of a few lengths, so that few steps
    # are traced, and each comes with a float `NAME_mask` that is 0.0 for padding.
    sequence_features: tuple[str, ...] = ()

    def __init__(
        self,
        hparams: HParams,
        mode: ModeKeys | str = ModeKeys.TRAIN,
        problem_hparams: ProblemHParams | None = None,
    ) -> None:
        self.hparams = hparams
        self.mode = ModeKeys(mode)
        self.problem_hparams = problem_hparams or hparams.problem_hparams

    @property
    def sides(self) -> list[str]:
        """The names of the features that the arguments `x` and `y` of `fit` become."""
        return ["inputs", "targets"]

    @property
    def has_task_head(self) -> bool:
        """Whether the model is a transformer that predicts something other than tokens."""
        return False

    @property
    def passes(self) -> int:
        """The number of programs that run in turn for a batch, on equal parts of its rows."""
        return self.hparams[MeshConfig].num_microbatches

    def example_batch(self) -> Batch | None:
        """Returns one row of a typical batch, or None to build the weights from the first batch."""
        return None

    def prepare_batch(self, batch: Batch, lengths: Sequence[int]) -> Batch:
        """Checks a batch before it reaches a device, and pads it to one of a few `lengths`."""
        names = [name for name in self.sequence_features if name in batch]
        batch = dict(batch)
        for name in names:
            shape = batch[name].shape[:2]
            if len(shape) < 2 or shape[1] > lengths[-1]:
                raise MeshformerError(
                    f"{name} must be [rows, length, ...] with a length of at most max_length "
                    f"({lengths[-1]}), and has the shape {batch[name].shape}."
                )
            mask = batch.get(f"{name}_mask", np.ones(shape))
            if mask.shape != shape:
                raise MeshformerError(f"{name}_mask has the shape {mask.shape}, and not {shape}.")
            batch[f"{name}_mask"] = (mask != 0).astype(np.float32)
        longest = max((batch[name].shape[1] for name in names), default=0)
        length = next(length for length in lengths if length >= longest)
        names += [f"{name}_mask" for name in names]
        if "targets" in names:
            names.append(SAMPLE_WEIGHT)
        return {name: padded(x, [length]) if name in names else x for name, x in batch.items()}

    def finish_predictions(self, outputs: np.ndarray, batch: Batch) -> np.ndarray:
        """Cuts from the outputs the positions that `prepare_batch` added.

        The outputs are taken to be a sequence if `targets` is among the `sequence_features`.
        """
        if "targets" not in self.sequence_features:
            return outputs
        lengths = [batch[n].shape[1] for n in ("targets", *self.sequence_features) if n in batch]
        return outputs[:, : lengths[0]] if lengths else outputs

    def batch_axes(self, rows: int) -> list[Dim]:
        outer = self.hparams[BatchConfig].outer_batch_size
        if not outer:
            return [("batch", rows)]
        if rows % outer:
            raise MeshformerError(
                f"outer_batch_size ({outer}) does not divide the batch of {counted(rows, 'row')}. "
                f"Make batch_size a multiple of {outer}."
            )
        return [("outer_batch", outer), ("inner_batch", rows // outer)]
