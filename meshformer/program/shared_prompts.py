"""Batches in which the rows of a group share one copy of their prompt.

The prompt is cut into one slice for each row of the group. A row holds its slice, followed by its
own completion, so every layer computes each token of the prompt once. Only attention needs the
whole prompt, and it takes the keys and values of the other slices from the neighbouring rows.

The feature `SHARED` is [rows, rows of a group, tokens of a slice]. It is 1 where the slices hold a
token, and 0 for padding. The padding comes before the prompt, so that the distances from the prompt
to the completion are the true ones.
"""

import math

import numpy as np

from meshformer.config.groups import (
    BatchConfig,
    DropoutConfig,
    LoraConfig,
    MeshConfig,
    PositionsConfig,
)
from meshformer.config.hparams import HParams
from meshformer.program.batch_format import Batch
from meshformer.program.shapes import BatchShapes

SHARED = "targets_shared"
# These layers work on each token alone, or see other tokens only through `attend_within_text`.
_LAYERS = {"att", "self_att", "local_att", "local_self_att", "nope_att", "local_nope_att", "drd"}


def can_share(hparams: HParams, shapes: BatchShapes, group: int) -> bool:
    """Whether sharing prompts leaves the results unchanged, and keeps each group on one device."""
    rows = hparams[BatchConfig].batch_size // hparams[MeshConfig].num_microbatches
    rates = (x for name, x in hparams[DropoutConfig].values().items() if name.endswith("dropout"))
    return (
        set(hparams.stack_layers("decoder")) <= _LAYERS
        and not (any(rates) or hparams[LoraConfig].lora_dropout)
        and not hparams[PositionsConfig].longest_short_text
        and hparams[PositionsConfig].position_encoding != "relative"
        and rows % (group * shapes.row_multiple) == 0
        and shapes.mesh.parts("length") == 1
        and not (shapes.fixed or hparams[MeshConfig].exact)
    )


def _rounded_up(count: int, least: int) -> int:
    """Rounds `count` up to a power of two of at least `least`, since each length is compiled."""
    return max(least, 1 << (count - 1).bit_length())


def share_prompts(plain: Batch, group: int, longest_answer: int, shapes: BatchShapes) -> Batch:
    """Rewrites a batch so that each `group` of rows shares its prompt, if that shortens the rows.

    `plain` has one example in each row. Its prompt is everything before the first target that
    `targets_mask` includes.
    """
    batch = {name: np.asarray(x) for name, x in plain.items()}
    targets, counted = batch["targets"], batch["targets_mask"] > 0
    (rows, length), firsts = targets.shape, counted.argmax(1)[:, None]
    # A prompt's last token predicts the answer's first, so each row keeps that one for itself.
    inputs = np.concatenate([batch["targets_start"][:, :1], targets[:, :-1]], 1)
    prompts = np.where(np.arange(length) < firsts, inputs, -1).reshape(-1, group, length)
    needed = int((np.count_nonzero(batch["targets_segmentation"], 1) - firsts[:, 0]).max())
    width = _rounded_up(math.ceil(firsts.max() / group), 8)
    own = max(needed, min(_rounded_up(needed, 16), longest_answer))
    if (prompts != prompts[:, :1]).any() or width + own >= shapes.padded_length(length):
        return batch

    shared = (firsts + np.arange(-group * width, 0)).reshape(rows, group, width)
    places = np.hstack([shared[np.arange(rows), np.arange(rows) % group], firsts + np.arange(own)])
    is_own = (places >= firsts) & (places < length)
    places = places.clip(0, length - 1)

    def moved(x: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x, places, 1)

    del batch["targets_segmentation"]
    batch = {name: moved(x) * is_own if x.ndim > 1 else x for name, x in batch.items()}
    # The model shifts the targets one position to the right to make its inputs.
    batch["targets"][:, :width] = moved(inputs)[:, 1 : width + 1]
    return batch | {"targets_start": moved(inputs), "targets_position": places, SHARED: shared >= 0}
